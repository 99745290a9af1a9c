"""The signed envelope that all records share (spec/council.md, "Records")."""

import re
from dataclasses import dataclass
from typing import Any

from vera_recount.crypto import compute_sha256, encode_canonical, is_signed_by
from vera_recount.errors import require
from vera_recount.shapes import (
    DIGEST,
    KEY,
    POSITIVE_INTEGER,
    TIMESTAMP,
    JsonObject,
    ObjectShape,
    require_shape,
    select_present_members,
)

MAX_BODY_BYTES = 32_768
TOPIC_DIGEST_LENGTH = 32

_PROOF_OF_WORK_PREFIX = "000"  # 12 zero bits, in hexadecimal
_RECORD_SHAPE: ObjectShape = {
    "v": 1,
    "from": KEY,
    "seq": POSITIVE_INTEGER,
    "prev": (None, DIGEST),
    "ts": TIMESTAMP,
    "type": "announce",
    "topic": str,
    "body": dict,
    "refs": [],
    "pow": re.compile("(?s).{0,32}"),
    "sig": str,
}


@dataclass(frozen=True)
class Record:
    """A record whose shape, proof of work and signature have been verified."""

    digest: str
    sender: str
    seq: int
    timestamp: int
    topic: str
    body: JsonObject


def format_topic(kind: str, digest: str) -> str:
    return f"vera/{kind}/{digest[:TOPIC_DIGEST_LENGTH]}"


def verify_record(
    envelope: Any,
    description: str,
    *,
    body_shape: ObjectShape,
    optional_body_shape: ObjectShape | None = None,
    header_shape: ObjectShape | None = None,
) -> Record:
    """Verify `envelope`, or raise CheckError with a message that refers to it as `description`.

    The body must have every member of `body_shape`, and may have those of `optional_body_shape`.
    `header_shape` adds members to the envelope, or restricts the standard ones.
    """
    require_shape(envelope, description, _RECORD_SHAPE | (header_shape or {}))
    body = envelope["body"]
    if optional_body_shape is not None:
        body_shape = body_shape | select_present_members(body, optional_body_shape)
    require_shape(body, f"the body of {description}", body_shape)
    body_size = len(encode_canonical(body))
    require(
        body_size <= MAX_BODY_BYTES,
        f"the body of {description} has {body_size} bytes; the limit is {MAX_BODY_BYTES}",
    )

    signed_bytes = encode_canonical(envelope, exclude=("pow", "sig"))
    work_hash = compute_sha256(signed_bytes + envelope["pow"].encode()).hex()
    require(work_hash.startswith(_PROOF_OF_WORK_PREFIX), f"{description} has an invalid 'pow'")
    is_signed = is_signed_by(envelope["from"], signed_bytes, envelope["sig"])
    require(is_signed, f"{description} has an invalid 'sig'")
    return Record(
        digest=compute_sha256(signed_bytes).hex(),
        sender=envelope["from"],
        seq=envelope["seq"],
        timestamp=envelope["ts"],
        topic=envelope["topic"],
        body=body,
    )
