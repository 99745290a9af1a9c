"""Limits on the arguments of a call (spec/gate.md, "Limits").

Values are compared by digest, and each is hashed once. Checking a call therefore takes one step
for each argument, whatever the size of the values and the number of runs that share them.
"""

from collections.abc import Mapping
from typing import Any

from vera_recount.crypto import compute_digest
from vera_recount.shapes import (
    NON_NEGATIVE_INTEGER,
    JsonObject,
    ObjectShape,
    has_shape,
    select_present_members,
)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # `isinstance` would accept a bool.


_FLAG_SHAPES: ObjectShape = {"any": bool, "optional": bool}
_CONSTRAINT_SHAPES: ObjectShape = {
    "equals": object,
    "one_of": list,
    "min_length": NON_NEGATIVE_INTEGER,
    "max_length": NON_NEGATIVE_INTEGER,
    "minimum": _is_number,
    "maximum": _is_number,
}


def is_limits_object(value: Any) -> bool:
    return isinstance(value, dict) and all(_is_limit_entry(entry) for entry in value.values())


def _is_limit_entry(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    if not has_shape(entry, select_present_members(entry, _FLAG_SHAPES | _CONSTRAINT_SHAPES)):
        return False
    has_constraint = any(name in entry for name in _CONSTRAINT_SHAPES)
    if entry.get("any"):
        return not has_constraint
    return has_constraint


class _ArgumentLimit:
    """The constraints on one argument."""

    def __init__(self, entry: JsonObject) -> None:
        self._min_length = entry.get("min_length")
        self._max_length = entry.get("max_length")
        self._minimum = entry.get("minimum")
        self._maximum = entry.get("maximum")
        # A value's digest must be in each of these sets.
        self._digest_sets: list[set[str]] = []
        if "equals" in entry:
            self._digest_sets.append({compute_digest(entry["equals"])})
        if "one_of" in entry:
            self._digest_sets.append({compute_digest(value) for value in entry["one_of"]})

    def is_satisfied_by(self, value: Any, value_digest: str) -> bool:
        length = len(value) if isinstance(value, str | list) else None
        number = value if _is_number(value) else None
        return (
            all(value_digest in digests for digests in self._digest_sets)
            and _is_in_range(length, self._min_length, self._max_length)
            and _is_in_range(number, self._minimum, self._maximum)
        )


def _is_in_range(quantity: float | None, minimum: float | None, maximum: float | None) -> bool:
    """Check inclusive, optional bounds. `quantity` is None if the argument has the wrong type."""
    if quantity is None:
        return minimum is None and maximum is None
    if minimum is not None and quantity < minimum:
        return False
    return maximum is None or quantity <= maximum


class ArgumentLimits:
    """The limits of one capability. `entries` must satisfy `is_limits_object`."""

    def __init__(self, entries: JsonObject) -> None:
        self._limits = {name: _ArgumentLimit(entry) for name, entry in entries.items()}
        self._required_names = {name for name in entries if not entries[name].get("optional")}

    def is_satisfied_by(self, arguments: JsonObject, digests: Mapping[str, str]) -> bool:
        """Check `arguments`. `digests` maps each argument's name to the digest of its value."""
        if not self._required_names <= arguments.keys():
            return False
        for name, value in arguments.items():
            limit = self._limits.get(name)
            if limit is None or not limit.is_satisfied_by(value, digests[name]):
                return False
        return True
