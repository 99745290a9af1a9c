"""A small schema language for JSON values, and the specification's basic types written in it.

Shape           Matches
dict            an object with exactly these members, each matching its shape
[shape]         a list whose items all match `shape`
tuple           a value that matches any of the tuple's shapes
range           an integer in the range
re.Pattern      a string that the pattern matches in full
type            an instance of the type; `object` matches any value
function        a value for which the function returns true
anything else   a value of the same type that is equal to it
"""

import re
from typing import Any

from vera_recount.errors import CheckError

type JsonObject = dict[str, Any]
type Shape = Any
type ObjectShape = dict[str, Shape]

INTEGER = range(1 - 2**53, 2**53)
NON_NEGATIVE_INTEGER = range(2**53)
POSITIVE_INTEGER = range(1, 2**53)
TIMESTAMP = range(253_402_300_800_000)  # milliseconds, until the end of the year 9999
DIGEST = re.compile("[0-9a-f]{64}")
NONCE = re.compile("[0-9a-f]{32}")
MEMBER_ID = re.compile("[0-9a-f]{32}")  # the seat of a member who has no key
NAME = re.compile("(?s).{1,64}")
# In canonical base64url, the unused bits of the last character are zero.
KEY = re.compile("[A-Za-z0-9_-]{42}[AEIMQUYcgkosw048]")
SIGNATURE = re.compile("[A-Za-z0-9_-]{85}[AQgw]")


def has_shape(value: Any, shape: Shape) -> bool:
    match shape:
        case dict():
            if not isinstance(value, dict) or value.keys() != shape.keys():
                return False
            return all(has_shape(value[name], shape[name]) for name in shape)
        case list([item_shape]):
            return isinstance(value, list) and all(has_shape(item, item_shape) for item in value)
        case tuple():
            return any(has_shape(value, alternative) for alternative in shape)
        case range():
            return type(value) is int and value in shape
        case re.Pattern():
            return isinstance(value, str) and shape.fullmatch(value) is not None
        case type():
            return isinstance(value, shape)
        case _ if callable(shape):
            return bool(shape(value))
        case _:
            # In Python `True == 1`, so the types are compared too.
            return type(value) is type(shape) and value == shape


def require_shape(value: Any, description: str, shape: ObjectShape) -> None:
    """Raise CheckError unless `value` matches `shape`. Messages refer to it as `description`."""
    if not isinstance(value, dict) or value.keys() != shape.keys():
        names = ", ".join(shape)
        raise CheckError(f"{description} is not an object with exactly the members {names}")
    for name, member_shape in shape.items():
        if not has_shape(value[name], member_shape):
            raise CheckError(f"{description} has an invalid '{name}'")


def select_present_members(value: JsonObject, optional_shape: ObjectShape) -> ObjectShape:
    """Return the entries of `optional_shape` whose names are members of `value`."""
    return {name: shape for name, shape in optional_shape.items() if name in value}
