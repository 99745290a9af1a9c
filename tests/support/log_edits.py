"""Builds a small log, and edits its file as another program would."""

from functools import cache

from support.peers import Sender, forge_envelope, import_envelopes
from vera import Level
from vera.wire import keys
from vera.wire.envelope import parse_envelope

MESSAGE_COUNT = 6


@cache
def _sign_messages():
    return Sender().sign_messages(MESSAGE_COUNT)


def populate_log(node):
    """Import "message 1" to "message 6" from one allowed sender, and return `node`."""
    node.allow(Sender().key, Level.POSTER)
    import_envelopes(node, _sign_messages())
    return node


def edit_log(node, transform_lines):
    """Rewrite the log with `transform_lines`, whose lines include their line feeds."""
    path = node.directory / "log.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(transform_lines(lines)))


def make_line_edit(index, transform_line):
    """Return an argument for `edit_log` that applies `transform_line` to the line at `index`."""
    return lambda lines: [*lines[:index], transform_line(lines[index]), *lines[index + 1 :]]


def overwrite_body(line):
    """Change the body, but not the stamp or the length of the line."""
    return line.replace(b"message 3", b"EVIL 3333")


def forge_line(line):
    """Change the body, and compute a valid stamp."""
    return forge_envelope(parse_envelope(line), body="EVIL").line + b"\n"


def append_unsigned_envelope(sender):
    """Return an envelope with an invalid signature. The next envelope of `sender` links to it."""
    envelope = forge_envelope(sender.sign_message(), sig=keys.encode_base64url(bytes(64)))
    return sender.continue_from(envelope)
