"""The types of tool arguments, and parsers for values that a client sends as JSON text."""

from typing import Annotated, Any

from pydantic import Field

from vera import InputError
from vera.wire.canonical import Json
from vera.wire.strict_json import parse_strict_json

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PositiveInteger = Annotated[int, Field(ge=1)]
Cursor = Annotated[int, Field(ge=0, le=2**53)] | None
JsonArgument = dict[str, Any] | list[Any] | str | None
ListArgument = str | list[str]


def parse_json_argument(value: JsonArgument, argument_name: str) -> Json:
    """Parse `value` if it is a string, because some clients send an object as its JSON text."""
    if isinstance(value, str):
        return parse_strict_json(value, argument_name)
    return value


def parse_list_argument(value: ListArgument, argument_name: str) -> list[str]:
    """Accept a list of strings, the JSON text of one, or a single string."""
    if isinstance(value, list):
        return value
    if not value.lstrip().startswith("["):
        return [value]
    items = parse_strict_json(value, argument_name)
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"`{argument_name}` must be a list of strings")
    return list(items)
