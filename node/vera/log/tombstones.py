"""The file operations of an erasure. A tombstone has its line's length, so no offset changes."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from vera.errors import Invalid
from vera.log.head import open_stored_hashes
from vera.system import files
from vera.transparency import merkle
from vera.wire import keys
from vera.wire.envelope import Envelope, parse_envelope
from vera.wire.tombstone import Target, build_tombstone, parse_tombstone

# The digests of the records that this directory has accepted, one on each line.
ACCEPTED_RECORDS_NAME = "erasures.txt"
# The overwrite in progress, as `position offset tombstone`.
_INTENT_NAME = "log.erasing"
# What a crash, a repair or a move to a database leaves of the log.
_COPY_PATTERNS = (
    "log.torn-*",
    ".log.torn-*",
    ".log.jsonl.*",
    "damaged-*/log.jsonl",
    "damaged-*/.log.jsonl.*",
    "moved-*/log.jsonl",
)


def overwrite_line(log_path: Path, position: int, offset: int, tombstone_line: bytes) -> None:
    """Overwrite a line durably. If a power failure tears it, `finish_overwrite` completes it."""
    intent_path = log_path.with_name(_INTENT_NAME)
    files.replace_file(intent_path, b"%d %d %s" % (position, offset, tombstone_line))
    with open(log_path, "r+b") as log_file:
        _write_durably(log_file, offset, tombstone_line)
    intent_path.unlink()


def finish_overwrite(log_path: Path) -> None:
    """Repeat an interrupted `overwrite_line`, unless the log has been replaced since."""
    intent_path = log_path.with_name(_INTENT_NAME)
    if not intent_path.exists():
        return
    position, offset, line = intent_path.read_bytes().split(b" ", 2)
    tombstone = parse_tombstone(line)
    with open_stored_hashes(log_path.parent) as read_hash:
        recorded_leaf = read_hash(merkle.count_stored_hashes(int(position)))
    with open(log_path, "r+b") as log_file:
        log_file.seek(int(offset))
        stored_line = log_file.readline(len(line) + 1)
        has_same_length = stored_line.find(b"\n") == len(line)
        # An intact line has its own leaf, and the erasure record is applied to it again.
        is_torn = merkle.hash_leaf(stored_line[:-1]) != recorded_leaf
        if tombstone and tombstone.leaf == recorded_leaf and has_same_length and is_torn:
            _write_durably(log_file, int(offset), line)
    intent_path.unlink()


def save_accepted_record(directory: Path, digest: bytes) -> None:
    """Record that an erasure was authorized, so that no change of the trust files undoes it."""
    with open(directory / ACCEPTED_RECORDS_NAME, "ab", opener=files.open_owner_only) as file:
        file.write(digest.hex().encode() + b"\n")
        file.flush()
        files.sync_file(file.fileno())


def read_accepted_records(directory: Path) -> set[str]:
    path = directory / ACCEPTED_RECORDS_NAME
    return set(files.decode_text(path.read_bytes()).split()) if path.exists() else set()


def erase_from_copies(directory: Path, envelope: Envelope) -> None:
    """Overwrite `envelope` in the copies of the log that `directory` holds."""
    for pattern in _COPY_PATTERNS:
        for path in directory.glob(pattern):
            erase_from_file(path, envelope)


def erase_from_file(path: Path, envelope: Envelope) -> None:
    """Overwrite each line of `path` that is `envelope`, even if it is altered or incomplete."""
    with open(path, "r+b") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            lines_by_offset = dict(_find_lines(content, envelope))
        for offset, line in lines_by_offset.items():
            if _is_other_envelope(line, envelope):
                continue  # It only quotes the signature.
            target = Target.from_envelope(envelope)
            replacement = build_tombstone(target, merkle.hash_leaf(line), len(line)).line
            if len(replacement) > len(line):
                replacement = b" " * len(line)
            _write_durably(file, offset, replacement)


def _find_lines(content: mmap.mmap, envelope: Envelope) -> Iterator[tuple[int, bytes]]:
    # Damage to a line rarely affects both its signature and all that precedes it.
    signature = keys.encode_base64url(envelope.signature).encode()
    for marker in (signature, envelope.line[: envelope.line.rindex(signature)]):
        end = 0
        while (marker_offset := content.find(marker, end)) >= 0:
            start = content.rfind(b"\n", 0, marker_offset) + 1
            end = content.find(b"\n", marker_offset)
            if end < 0:
                end = len(content)
            yield start, content[start:end]
    tail_offset = content.rfind(b"\n") + 1
    tail = content[tail_offset:]
    if tail and envelope.line.startswith(tail.rstrip(b"\0")):
        yield tail_offset, tail


def _is_other_envelope(line: bytes, envelope: Envelope) -> bool:
    try:
        parsed = parse_envelope(line)
    except Invalid:
        return False
    return parsed.digest != envelope.digest and parsed.has_valid_signature()


def _write_durably(file: BinaryIO, offset: int, content: bytes) -> None:
    file.seek(offset)
    file.write(content)
    file.flush()
    files.sync_file(file.fileno())
