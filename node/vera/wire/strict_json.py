"""Strict validation of JSON that this node signs or acts on.

A value that two parsers could read differently is rejected, with its path in the error.
"""

import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation
from typing import NoReturn

from vera import limits
from vera.errors import InputError
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import MAX_SAFE_INTEGER, Json


class _NumberLiteral(str):
    """The source text of a number. It is converted later, when its path is known."""


class _ObjectPairs(list[tuple[str, Json]]):
    """The key-value pairs of an object in source order, including duplicate keys."""


_NUMBER_TYPES = (_NumberLiteral, int, float)
_CONTAINER_TYPES = (dict, list, tuple)
_MAX_QUOTED_NUMBER_CHARS = 40
# The closing quote is optional, so that an unterminated string is scanned only once.
_STRING_PATTERN = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def parse_strict_json(text: bytes | str, source: str) -> Json:
    """Parse user-supplied JSON and apply `validate_json`. `source` names `text` in errors."""
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        _check_value_count(text, source)
        raw_value = json.loads(
            text,
            object_pairs_hook=_ObjectPairs,
            parse_int=_NumberLiteral,
            parse_float=_NumberLiteral,
            parse_constant=_NumberLiteral,
        )
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InputError(f"{source} is empty", "it must contain one JSON value") from None
        raise InputError(
            f"{source} is not JSON: {error.msg.removesuffix(' at')} "
            f"at line {error.lineno}, column {error.colno}",
            "JSON requires straight double quotes, and allows no comments or trailing commas",
        ) from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{source} is not UTF-8 or UTF-16 (byte {error.start})", "save it as UTF-8"
        ) from None
    except RecursionError:
        raise InputError(f"{source} is nested more than {limits.MAX_NESTING_DEPTH} deep") from None
    return validate_json(raw_value, source)


def validate_json(value: object, source: str) -> Json:
    """Return a copy of `value` in built-in JSON types that canonical encoding preserves exactly.

    Raises `InputError`, in which `source` names `value`, if there is no such copy.
    """
    return _Validator(source).copy_value(value)


def raise_at_path(
    source: str, path: Sequence[str | int], problem: str, hint: str | None = None
) -> NoReturn:
    """Raise an `InputError` such as `body.json at $.items[0]: <problem>`."""
    location = source
    if path:
        location += " at $" + "".join(map(_format_path_segment, path))
    raise InputError(f"{location}: {problem}", hint)


class _Validator:
    """Copies one JSON value, and tracks the current path and the number of values."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._path: list[str | int] = []
        self._value_count = 0

    def copy_value(self, value: object) -> Json:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, _NUMBER_TYPES):
            return self._copy_number(value)
        if isinstance(value, str):
            return self._copy_string(value)
        if not isinstance(value, _CONTAINER_TYPES):
            self._raise_invalid(f"a {type(value).__name__} is not JSON")

        # The value becomes a field of an envelope, which adds one level of nesting.
        max_depth = limits.MAX_NESTING_DEPTH - 1
        if len(self._path) >= max_depth:
            raise InputError(f"{self._source} is nested more than {max_depth} deep")
        self._value_count += len(value)
        if self._value_count > limits.MAX_JSON_VALUES:
            raise _build_value_count_error(self._source)

        if isinstance(value, dict):
            return self._copy_object(value.items())
        if isinstance(value, _ObjectPairs):
            return self._copy_object(value)
        return [self._copy_child(index, item) for index, item in enumerate(value)]

    def _copy_child(self, key: str | int, child: object) -> Json:
        self._path.append(key)
        child_copy = self.copy_value(child)
        self._path.pop()
        return child_copy

    def _copy_object(self, pairs: Iterable[tuple[object, object]]) -> dict[str, Json]:
        object_copy: dict[str, Json] = {}
        for key, child in pairs:
            if not isinstance(key, str):
                self._raise_invalid(f"the key {key!r} is not a string")
            if key in object_copy:
                self._raise_invalid(
                    f"the key {quote_untrusted(key)} appears twice", "keep one of them"
                )
            object_copy[self._copy_string(key)] = self._copy_child(key, child)
        return object_copy

    def _copy_string(self, text: str) -> str:
        try:
            return text.encode().decode()
        except UnicodeEncodeError:
            self._raise_invalid("the text is not valid Unicode (a lone surrogate or a stray byte)")

    def _copy_number(self, number: str | int | float) -> int | float:
        # A subclass of float, such as NumPy's, may have a `repr` that is not a number literal.
        literal = float.__repr__(number) if isinstance(number, float) else number
        try:
            exact_value = Decimal(literal)
        except InvalidOperation:
            self._raise_invalid("the number is out of range", "write it as a string")
        if not exact_value.is_finite():
            self._raise_invalid(f"{number} is not a JSON number", "use null or a string")
        double = float(exact_value)
        if Decimal(repr(double)) != exact_value:
            excerpt = str(exact_value)[:_MAX_QUOTED_NUMBER_CHARS]
            self._raise_invalid(
                f"the number {excerpt} would change to {double:.17g}",
                "numbers are encoded as doubles; write it as a string",
            )
        if double.is_integer() and abs(double) <= MAX_SAFE_INTEGER:
            return int(double)
        return double

    def _raise_invalid(self, problem: str, hint: str | None = None) -> NoReturn:
        raise_at_path(self._source, self._path, problem, hint)


def _check_value_count(text: str, source: str) -> None:
    """Enforce `MAX_JSON_VALUES` before parsing, so that no value is allocated."""
    # Counting inside strings too gives a cheap upper bound.
    if _count_value_starts(text) <= limits.MAX_JSON_VALUES:
        return
    text_without_strings = _STRING_PATTERN.sub("", text)
    if _count_value_starts(text_without_strings) > limits.MAX_JSON_VALUES:
        raise _build_value_count_error(source)


def _count_value_starts(text: str) -> int:
    return text.count("[") + text.count("{") + text.count(",")


def _build_value_count_error(source: str) -> InputError:
    return InputError(f"{source} has more than {limits.MAX_JSON_VALUES:,} values")


def _format_path_segment(segment: str | int) -> str:
    if isinstance(segment, int):
        return f"[{segment}]"
    if segment.isidentifier():
        return f".{segment}"
    return f"[{quote_untrusted(segment)}]"
