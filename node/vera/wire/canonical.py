"""RFC 8785 canonical JSON, and the JavaScript key order that some peers sign instead."""

import json
import re
from collections.abc import Callable
from typing import Any

import orjson
lazy import rfc8785

from vera import limits
from vera.errors import Invalid

Json = Any

MAX_SAFE_INTEGER = 2**53 - 1

# JavaScript treats a key as an array index if it is a decimal integer below this limit.
_ARRAY_INDEX_LIMIT = 2**32 - 1
_DECIMAL_PATTERN = re.compile("0|[1-9][0-9]{0,9}")


def parse_json(data: bytes) -> Json:
    """Parse received JSON. A duplicate key keeps its last value.

    Lone surrogates and NaN are rejected.
    """
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise Invalid("bad_json", f"not JSON: {error.msg}") from None


def encode_canonical(value: Json, depth: int = 1) -> bytes:
    """Encode `value` according to RFC 8785.

    `depth` is the nesting depth of `value` in its document. It counts towards `MAX_NESTING_DEPTH`.
    """
    if can_encode_sorted(value, depth):
        return encode_sorted(value)
    return orjson.dumps(_normalize_value(value, _get_utf16_sort_key, depth))


def encode_indented(value: Json) -> bytes:
    """Encode `value` as indented JSON. The output is ASCII, so no shell redirect corrupts it."""
    return json.dumps(value, indent=2).encode() + b"\n"


def encode_javascript_order(value: Json) -> bytes:
    """Like `encode_canonical`, but keys that are array indexes come first, in numeric order."""
    return orjson.dumps(_normalize_value(value, _get_javascript_sort_key, depth=1))


def encode_sorted(value: Json) -> bytes:
    """The fast path of `encode_canonical`. It requires that `can_encode_sorted(value)` is true."""
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def can_encode_sorted(value: Json, depth: int = 1) -> bool:
    """Return whether `encode_sorted(value)` equals both the canonical and the JavaScript form."""
    value_type = type(value)
    if value_type is dict:
        for key in value:
            # Code point order equals UTF-16 order only below the surrogate range.
            if key.isdigit() or not (key.isascii() or max(key) < "\ud800"):
                return False
        children = value.values()
    elif value_type is int:
        return bool(-MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER)
    elif value_type is float:
        # In this range, orjson and RFC 8785 both write the shortest digits without an exponent.
        return bool(1e-4 <= abs(value) < 1e15 and not value.is_integer())
    elif value_type is list:
        children = value
    else:
        return True
    if depth > limits.MAX_NESTING_DEPTH:
        return False
    # `all` with a generator would double the cost of this hot loop.
    for child in children:
        if type(child) is not str and not can_encode_sorted(child, depth + 1):
            return False
    return True


def to_safe_integer(value: Json) -> int | None:
    """Return `value` as an `int` (`2.0` is 2), or None if it is not a JavaScript safe integer."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and abs(value) <= MAX_SAFE_INTEGER:
        return value
    return None


def _normalize_value(value: Json, get_sort_key: Callable[[str], Any], depth: int) -> Json:
    """Copy `value` with sorted keys and pre-encoded numbers, which orjson then writes verbatim."""
    value_type = type(value)
    if value_type is float or (value_type is int and abs(value) > MAX_SAFE_INTEGER):
        return orjson.Fragment(rfc8785.dumps(float(value)))
    if value_type is not dict and value_type is not list:
        return value
    if depth > limits.MAX_NESTING_DEPTH:
        raise Invalid("bad_shape", f"nested more than {limits.MAX_NESTING_DEPTH} deep")
    if value_type is list:
        return [_normalize_value(item, get_sort_key, depth + 1) for item in value]
    sorted_keys = sorted(value, key=get_sort_key)
    return {key: _normalize_value(value[key], get_sort_key, depth + 1) for key in sorted_keys}


def _get_utf16_sort_key(key: str) -> bytes:
    return key.encode("utf-16-be")


def _get_javascript_sort_key(key: str) -> tuple[int, bytes]:
    """Order array indexes numerically, followed by all other keys in UTF-16 order."""
    index = int(key) if _DECIMAL_PATTERN.fullmatch(key) else _ARRAY_INDEX_LIMIT
    return min(index, _ARRAY_INDEX_LIMIT), _get_utf16_sort_key(key)
