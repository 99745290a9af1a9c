"""Splits a call's arguments into those that voters see and those that the application supplies."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vera.capability.arguments import normalize_arguments
from vera.decorator.callers import Caller
from vera.decorator.snapshot import resolve_annotations, snapshot_value
from vera.errors import InputError
from vera.wire.canonical import Json


class InvalidArguments(InputError):
    """An argument's value cannot be proposed. The caller can retry with another value."""


@dataclass(frozen=True)
class BoundCall:
    arguments: dict[str, Json]  # What the policy and the voters see.
    # What the function receives: copies, so that nothing can change them during the vote.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def check_arguments(self) -> None:
        """Raise `InvalidArguments` if voters could read different values in `arguments`."""
        try:
            normalize_arguments(self.arguments)
        except InputError as error:
            raise InvalidArguments(error.message, error.hint) from None


class ParameterBinder:
    def __init__(self, function: Callable[..., Any], exclude: Collection[str]) -> None:
        self._function = function
        self._signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        self._excluded_names = frozenset([exclude] if isinstance(exclude, str) else exclude)
        names = list(self._signature.parameters)
        if unknown_names := sorted(self._excluded_names.difference(names)):
            raise InputError(
                f"`exclude` names {unknown_names[0]!r}, which is not a parameter of the function",
                f"its parameters are {', '.join(names) or 'none'}",
            )
        # Otherwise the fields of a dataclass, which may include credentials, would go to voters.
        if names[:1] == ["self"] and "self" not in self._excluded_names:
            raise InputError(
                "the parameter `self` cannot be shown to voters",
                'guard the bound method with name="...", or add exclude=["self"]',
            )

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        # Resolved at the first call, when the names in forward references exist.
        return resolve_annotations(self._function)

    def bind_call(
        self, args: Collection[Any], kwargs: Mapping[str, Any], caller: Caller
    ) -> BoundCall:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {}
        for index, (name, value) in enumerate(list(bound.arguments.items())):
            annotation = self._annotations.get(name)
            if name in self._excluded_names or caller.is_injected(index, annotation, value):
                continue
            arguments[name], bound.arguments[name] = snapshot_value(value, annotation, [name])
        return BoundCall(arguments, bound.args, bound.kwargs)
