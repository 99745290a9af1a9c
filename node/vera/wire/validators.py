"""Field validators and digest helpers that the signed record formats share."""

from collections.abc import Set
from hashlib import sha256
from typing import NoReturn, TypeGuard

from vera import limits
from vera.errors import Invalid
from vera.text.formatting import MAX_TIMESTAMP_MS
from vera.wire.canonical import Json, encode_canonical, to_safe_integer
from vera.wire.envelope import DIGEST_PATTERN

TOPIC_DIGEST_CHARS = 32


def compute_digest(value: Json) -> str:
    """Return the SHA-256 of the canonical encoding of `value`, in hexadecimal."""
    return sha256(encode_canonical(value)).hexdigest()


def is_digest(value: Json) -> TypeGuard[str]:
    return type(value) is str and DIGEST_PATTERN.fullmatch(value) is not None


def is_name(value: Json) -> bool:
    return type(value) is str and 0 < len(value) <= limits.MAX_CHARTER_NAME_CHARS


def is_timestamp(value: Json) -> bool:
    return to_safe_integer(value) is not None and 0 <= value <= MAX_TIMESTAMP_MS


def has_exact_fields(value: Json, names: Set[str]) -> bool:
    """Return whether `value` is an object whose keys are exactly `names`."""
    return type(value) is dict and value.keys() == names


def build_record_topic(record_kind: str, digest: str) -> str:
    return f"vera/{record_kind}/{digest[:TOPIC_DIGEST_CHARS]}"


def raise_ill_formed(description: str) -> NoReturn:
    raise Invalid("ill_formed", f"{description} is not well-formed")
