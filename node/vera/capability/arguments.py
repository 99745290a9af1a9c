"""Converts the arguments of a guarded call to the canonical form that is approved and executed."""

from vera.wire.canonical import MAX_SAFE_INTEGER, Json, encode_canonical, parse_json
from vera.wire.strict_json import raise_at_path, validate_json

_SOURCE = "the arguments"
# From this magnitude, canonical JSON uses an exponent, so every parser returns a float.
_MIN_EXPONENT_FORM = 1e21


def normalize_arguments(arguments: dict[str, Json]) -> dict[str, Json]:
    """Return `arguments` as a voter parses them: keys in canonical order, and `2.0` as `2`."""
    validated = validate_json(arguments, _SOURCE)
    _check_numbers(arguments, [])
    normalized: dict[str, Json] = parse_json(encode_canonical(validated))
    return normalized


def _check_numbers(value: Json, path: list[str | int]) -> None:
    """Reject numbers that some JSON parsers read as exact integers and others round."""
    if isinstance(value, dict):
        for name, item in value.items():
            _check_numbers(item, [*path, name])
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check_numbers(item, [*path, index])
    elif isinstance(value, int | float) and abs(value) > MAX_SAFE_INTEGER:
        if isinstance(value, float) and abs(value) >= _MIN_EXPONENT_FORM:
            return
        problem = f"the number {value} is beyond 2^53 - 1, so the tool could receive another value"
        raise_at_path(_SOURCE, path, problem, "pass it as a string")
