"""The tombstone's encoding, and its leaf hash."""

from hashlib import sha256

import pytest

from support.erasure import build_tombstone_line
from support.peers import Sender
from vera.transparency.merkle import hash_leaf
from vera.wire.envelope import parse_envelope
from vera.wire.tombstone import Target, build_tombstone, parse_tombstone

ENVELOPE = Sender().sign_message()
LINE = build_tombstone_line(ENVELOPE)


def test_tombstone_keeps_target_length_and_leaf():
    assert parse_tombstone(LINE).target == Target.from_envelope(ENVELOPE)
    assert len(LINE) == len(ENVELOPE.line)
    assert hash_leaf(LINE) == sha256(b"\0" + ENVELOPE.line).digest()


def test_tombstone_fits_shortest_envelope():
    envelope = parse_envelope(Sender().sign_raw_fields(body=0, topic="", ts=0, type="offer"))
    length_without_stamp = len(envelope.line) - len(envelope.fields["pow"])
    assert len(build_tombstone_line(envelope).rstrip()) <= length_without_stamp


def test_placeholder_has_its_own_leaf():
    line = build_tombstone(Target.from_envelope(ENVELOPE)).line
    assert hash_leaf(line) == sha256(b"\0" + line).digest()


@pytest.mark.parametrize(
    "line",
    [
        LINE + b"x",
        b" " + LINE,
        LINE.replace(b'"seq":1', b'"seq":0'),
        LINE.replace(b'"seq":1', b'"seq":9007199254740992'),
        LINE.replace(b"}", b',"body":"text"}'),
        ENVELOPE.line,
    ],
)
def test_other_line_is_no_tombstone(line):
    assert parse_tombstone(line) is None
    assert hash_leaf(line) == sha256(b"\0" + line).digest()
