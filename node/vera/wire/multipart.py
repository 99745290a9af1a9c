"""Splits a large JSON document across envelopes, and reassembles it by its digest."""

import codecs
from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from vera import limits
from vera.errors import InputError, Invalid
from vera.wire.canonical import Json, encode_canonical, parse_json
from vera.wire.envelope import Draft, Envelope
from vera.wire.validators import build_record_topic, compute_digest, has_exact_fields

_PART_FIELDS = {"digest", "part", "parts", "text"}
_PART_BYTES = 16_000  # JSON escaping can double this size, which still fits in a body.


class _Part(NamedTuple):
    part_index: int
    part_count: int
    content: bytes


def get_document_topic(digest: str) -> str:
    return build_record_topic("document", digest)


def encode_with_size_limit(
    document: Json, description: str, max_bytes: int = limits.MAX_RECORD_BYTES
) -> bytes:
    """Return the canonical encoding of `document`. Raises `InputError` above `max_bytes`."""
    content = encode_canonical(document)
    if len(content) > max_bytes:
        raise InputError(f"{description} is {len(content):,} bytes, and the limit is {max_bytes:,}")
    return content


def build_part_drafts(document: Json) -> list[Draft]:
    content = encode_with_size_limit(document, "the document to publish", limits.MAX_DOCUMENT_BYTES)
    digest = sha256(content).hexdigest()
    topic = get_document_topic(digest)
    offsets = range(0, len(content), _PART_BYTES)
    chunks = (content[offset : offset + _PART_BYTES] for offset in offsets)
    # Incremental decoding moves a character that spans two chunks into the second part.
    texts = list(codecs.iterdecode(chunks, "utf-8"))
    drafts = []
    for index, text in enumerate(texts):
        body = {"digest": digest, "part": index, "parts": len(texts), "text": text}
        drafts.append(Draft("announce", topic, body))
    return drafts


def assemble_document(digest: str, envelopes: Iterable[Envelope]) -> Json:
    """Return the document with `digest`, or None if no sender published all of its parts.

    Parts are grouped by sender, so that one sender cannot corrupt another's document.
    """
    groups: defaultdict[tuple[str, int], dict[int, bytes]] = defaultdict(dict)
    for envelope in envelopes:
        part = _parse_part(envelope.fields["body"], digest)
        if part is None:
            continue
        contents_by_index = groups[envelope.sender, part.part_count]
        contents_by_index.setdefault(part.part_index, part.content)
        if len(contents_by_index) < part.part_count:
            continue
        content = b"".join(contents_by_index[index] for index in range(part.part_count))
        contents_by_index.clear()
        if len(content) > limits.MAX_DOCUMENT_BYTES:
            continue
        try:
            document = parse_json(content)
            if compute_digest(document) == digest:
                return document
        except Invalid:
            continue
    return None


def _parse_part(body: Json, digest: str) -> _Part | None:
    """Return None unless `body` is a well-formed part of the document with `digest`."""
    if not has_exact_fields(body, _PART_FIELDS) or body["digest"] != digest:
        return None
    part_index = body["part"]
    part_count = body["parts"]
    if type(part_index) is not int or type(part_count) is not int or type(body["text"]) is not str:
        return None
    if not 0 <= part_index < part_count <= limits.MAX_DOCUMENT_PARTS:
        return None
    return _Part(part_index, part_count, body["text"].encode())
