"""Names a guarded function for the voters. Two different functions must never share a name."""

import hmac
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from vera.errors import InputError
from vera.wire.keys import Signer

_NAME_HINT = 'add name="..." to `guarded`, a different one for each'
_SCALAR_TYPES = (str, bytes, int, float, PurePath, type(None))

_wrappers_by_identity: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()


def identify_function(function: Callable[..., Any], signer: Signer, *, has_excluded: bool) -> str:
    """Return a name for `function` that is the same in every run of the program.

    `functools.wraps` copies the name of the wrapped function, so each wrapper adds the name of its
    own code, and a keyed digest of the scalar values that it captures. `has_excluded` is whether
    some parameters are hidden from the voters.
    """
    if not inspect.isfunction(function) or not _has_unique_name(function, has_excluded):
        raise InputError(
            "a closure, lambda, bound method or callable object has no unique name", _NAME_HINT
        )
    module = function.__module__
    if module == "__main__":
        module = os.path.abspath(inspect.getfile(inspect.unwrap(function)))
    identity = f"{module}:{function.__qualname__}"
    wrappers = list(_list_wrappers(function))
    if not wrappers:
        return identity
    for wrapper in wrappers:
        captured = repr([_describe_value(value) for value in _list_captured_values(wrapper)])
        digest = hmac.digest(signer.seed, b"vera/closure/v1\n" + captured.encode(), "sha256")
        identity += f" via {_get_code_name(wrapper)} [{digest[:16].hex()}]"
    if _wrappers_by_identity.setdefault((signer.key, identity), function) is not function:
        message = (
            f"two wrappers of {function.__qualname__} differ only in objects that have no name"
        )
        raise InputError(message, _NAME_HINT)
    return identity


def _has_unique_name(function: FunctionType, has_excluded: bool) -> bool:
    if "<" not in function.__qualname__:
        return True
    # Instances of a nested function differ only in captured variables and hidden defaults.
    unwrapped = inspect.unwrap(function)
    if not inspect.isfunction(unwrapped) or "<lambda>" in function.__qualname__:
        return False
    return unwrapped.__closure__ is None and not has_excluded


def _list_wrappers(function: Callable[..., Any]) -> Iterator[FunctionType]:
    while hasattr(function, "__wrapped__"):
        if isinstance(function, FunctionType):
            yield function
        function = function.__wrapped__


def _list_captured_values(wrapper: FunctionType) -> list[object]:
    values = [*(wrapper.__defaults__ or ()), *(wrapper.__kwdefaults__ or {}).values()]
    for cell in wrapper.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    return values


def _describe_value(value: object) -> object:
    """Return `value` if it is a scalar, and otherwise the name of its code or its type."""
    if _is_scalar(value):
        return value
    if isinstance(value, tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if _is_scalar(key) and _is_scalar(item)}
    if isinstance(value, FunctionType):
        return _get_code_name(value)
    return type(value).__qualname__


def _is_scalar(value: object) -> bool:
    return isinstance(value, _SCALAR_TYPES)


def _get_code_name(function: FunctionType) -> str:
    return f"{function.__globals__.get('__name__')}:{function.__code__.co_qualname}"
