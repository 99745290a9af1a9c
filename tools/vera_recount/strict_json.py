"""A JSON parser that rejects any text that two parsers could read differently."""

import json
import math
from decimal import Decimal
from typing import Any

from vera_recount.errors import CheckError, require
from vera_recount.shapes import INTEGER, JsonObject

MAX_FILE_BYTES = 16 * 2**20
MAX_FILE_DEPTH = 63
MAX_STRUCTURAL_CHARACTERS = 1_000_000
# In valid JSON, at most two strings (a key and its value) follow each structural character.
_MAX_STRINGS = 2 * MAX_STRUCTURAL_CHARACTERS

_DEPTH_MESSAGE = f"the file is nested more than {MAX_FILE_DEPTH} levels deep"


def parse_json(content: bytes) -> Any:
    """Parse `content`, or raise CheckError. An integer written as `2.0` is returned as an int."""
    require(len(content) <= MAX_FILE_BYTES, f"the file is larger than {MAX_FILE_BYTES:,} bytes")
    try:
        # Decode first: in UTF-16 and UTF-32, a byte of any character can equal a delimiter.
        text = content.decode(json.detect_encoding(content))
        _check_structural_limit(text)
        value = json.loads(
            text,
            object_pairs_hook=build_object,
            parse_int=_parse_number,
            parse_float=_parse_number,
            parse_constant=_parse_number,
        )
        # Encoding raises UnicodeEncodeError if a string has a lone surrogate.
        json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise CheckError(_DEPTH_MESSAGE) from None
    except ValueError:
        raise CheckError("the file is not JSON in valid Unicode") from None
    require(measure_depth(value) <= MAX_FILE_DEPTH, _DEPTH_MESSAGE)
    return value


def measure_depth(value: Any) -> int:
    """Return the nesting depth of `value`, which is 0 for a scalar. Does not recurse."""
    depth = 0
    values_at_depth = [value]
    while True:
        containers = [item for item in values_at_depth if isinstance(item, dict | list)]
        if not containers:
            return depth
        depth += 1
        values_at_depth = []
        for container in containers:
            values_at_depth.extend(container.values() if isinstance(container, dict) else container)


def _check_structural_limit(text: str) -> None:
    """Raise CheckError if `text` exceeds MAX_STRUCTURAL_CHARACTERS. Runs in linear time."""
    # Without the escaped backslashes and quotes, each remaining quote delimits a string.
    unescaped_text = text.replace("\\\\", "").replace('\\"', "")
    # This check bounds the memory that `split` allocates below.
    quote_count = unescaped_text.count('"')
    require(quote_count <= 2 * _MAX_STRINGS, f"the file has more than {_MAX_STRINGS:,} strings")
    text_outside_strings = "".join(unescaped_text.split('"')[::2])
    structural_count = sum(text_outside_strings.count(character) for character in "[{,")
    require(
        structural_count <= MAX_STRUCTURAL_CHARACTERS,
        f"the file has more than {MAX_STRUCTURAL_CHARACTERS:,} of '[', '{{' and ',' "
        "outside its strings",
    )


def build_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    members = dict(pairs)
    require(len(members) == len(pairs), "an object has a duplicate key")
    return members


def _parse_number(text: str) -> int | float:
    double = float(text)
    require(math.isfinite(double), "a number is not a finite double")
    if double == 0:
        # Drop the exponent, which can exceed the range of Decimal.
        text, _, _ = text.lower().partition("e")
    is_exact = Decimal(text) == Decimal(repr(double))
    require(is_exact, "a number changes its value when parsed as a double")
    if double.is_integer() and int(double) in INTEGER:
        return int(double)
    return double
