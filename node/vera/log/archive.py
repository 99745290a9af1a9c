"""Import and export files of envelopes: NDJSON, and the bundle `{v, exportedAt, messages}`."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO

from vera import limits
from vera.errors import InputError, Invalid
from vera.log.line_reader import LineReader, batch_lines
from vera.remedies import Remedy
from vera.wire.bundle import BundleParser

# The first chunk decides the format, so it must be longer than a line of `MAX_WIRE_BYTES`.
_CHUNK_BYTES = 2 * limits.MAX_WIRE_BYTES

# The start of a single JSON document: an array, an object that spans several lines, or an object
# whose `messages` member precedes every member that an envelope can start with.
_JSON_DOCUMENT_START = re.compile(
    rb'\s*(?:\[|\{\s*\n|\{(?:\s*"(?!body|from)\w+"\s*:[^,{}\[\]]*,)*\s*"messages"\s*:)'
)
# NDJSON whose first line is corrupt. In a single document, a comma or a closing bracket would
# follow the complete object on the second line.
_CORRUPT_NDJSON_START = re.compile(rb'[^\n]{0,4096}\n\{"[^\n]*\}\r?\n(?:\{|\Z)')


def read_archive(file: BinaryIO, name: str) -> Iterator[list[bytes]]:
    """Yield batches of unverified envelope lines in file order.

    Raises `InputError`, which cites `name`, if `file` is a JSON document but not a bundle.
    """
    chunks = _read_utf8_chunks(file)
    first_chunk = next(chunks, b"")
    chunks = chain([first_chunk], chunks)
    if _JSON_DOCUMENT_START.match(first_chunk) and not _CORRUPT_NDJSON_START.match(first_chunk):
        lines = _parse_bundle(chunks, name)
    else:
        lines = _parse_ndjson(chunks)
    # Each batch costs a sync to disk, and one signature verification for each of its senders.
    yield from batch_lines(lines, limits.MAX_PAGE_BYTES)


def write_ndjson(file: BinaryIO, lines: Iterable[bytes]) -> int:
    """Write `lines` as NDJSON, and return their count."""
    line_count = 0
    for batch in batch_lines(lines):
        file.write(b"\n".join([*batch, b""]))
        line_count += len(batch)
    return line_count


def write_bundle(file: BinaryIO, lines: Iterable[bytes], now: int) -> int:
    """Write `lines` as a bundle that was exported at `now`, and return their count."""
    file.write(b'{"v":1,"exportedAt":%d,"messages":[\n' % now)
    line_count = 0
    for batch in batch_lines(lines):
        if line_count > 0:
            file.write(b",\n")
        file.write(b",\n".join(batch))
        line_count += len(batch)
    file.write(b"\n]}\n")
    return line_count


def _read_utf8_chunks(file: BinaryIO) -> Iterator[bytes]:
    first_chunk = file.read(_CHUNK_BYTES)
    later_chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
    encoding = json.detect_encoding(first_chunk)
    # A replaced byte invalidates the signature of one envelope, and the rest is still imported.
    texts = codecs.iterdecode(chain([first_chunk], later_chunks), encoding, "replace")
    return (text.encode() for text in texts)


def _parse_ndjson(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the lines that are not blank."""
    reader = LineReader(chunks)
    for lines in reader:
        yield from filter(bytes.strip, lines)
    if reader.tail.strip():
        yield reader.tail


def _parse_bundle(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    parser = BundleParser(chunks)
    try:
        yield from parser
        remainder = parser.parse_remainder()
    except Invalid as error:
        raise InputError(
            f"{name} is neither NDJSON nor a complete bundle: {error.message}",
            "export it again; envelopes already imported are verified, and duplicates are skipped",
        ) from None
    if not isinstance(remainder, dict):
        return
    if "sig" in remainder:
        yield json.dumps(remainder).encode()  # The document is a single indented envelope.
    elif not isinstance(remainder.get("messages"), list):
        raise InputError(f"{name} has no `messages` array", Remedy.GIVE_EXPORT_FILE)
