"""Constraints on the arguments of a call. See `spec/gate.md`, Limits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from math import inf

from vera.capability.reasons import DenialReason
from vera.wire.canonical import Json, encode_canonical
from vera.wire.config_reader import ConfigValue


class ConstraintKind(Enum):
    NAMES = auto()  # The operand contains the name of every argument of the call.
    PRESENT = auto()
    ONE_OF = auto()
    NONE_OF = auto()
    LENGTH = auto()  # Of a string in code points, or of a list. The operand is (minimum, maximum).
    RANGE = auto()  # The operand is (minimum, maximum).
    PRINTABLE = auto()
    SAME_AS = auto()  # The operand is the name of another argument.


_INTERVAL_KINDS = (ConstraintKind.LENGTH, ConstraintKind.RANGE)


@dataclass(frozen=True)
class Constraint:
    argument: str
    kind: ConstraintKind
    operand: Json = None
    denial_reason: str = DenialReason.ARGUMENT_OUT_OF_SCOPE
    optional: bool = False  # Whether a call may omit the argument.

    @cached_property
    def _encoded_values(self) -> frozenset[bytes]:
        """The operand's values as canonical JSON, because `1 == True` in Python."""
        return frozenset(map(encode_canonical, self.operand))

    @property
    def is_unsatisfiable(self) -> bool:
        if self.kind in _INTERVAL_KINDS:
            minimum, maximum = self.operand
            return bool(minimum > maximum)
        return self.kind is ConstraintKind.ONE_OF and not self.operand

    def is_satisfied_by(self, arguments: Mapping[str, Json]) -> bool:
        if self.kind is ConstraintKind.NAMES:
            return all(name in self.operand for name in arguments)
        if self.argument not in arguments:
            return self.optional
        value = arguments[self.argument]
        match self.kind:
            case ConstraintKind.ONE_OF:
                return encode_canonical(value) in self._encoded_values
            case ConstraintKind.NONE_OF:
                return encode_canonical(value) not in self._encoded_values
            case ConstraintKind.LENGTH:
                return isinstance(value, str | list) and self._is_in_interval(len(value))
            case ConstraintKind.RANGE:
                return type(value) in (int, float) and self._is_in_interval(value)
            case ConstraintKind.PRINTABLE:
                return isinstance(value, str) and value.isprintable()
            case ConstraintKind.SAME_AS:
                return encode_canonical(value) == encode_canonical(arguments.get(self.operand))
            case ConstraintKind.PRESENT:
                return True

    def is_as_strict_as(self, other: Constraint) -> bool:
        """Return whether every call that satisfies this constraint provably satisfies `other`."""
        if self.kind is ConstraintKind.NAMES:
            if other.kind is ConstraintKind.NAMES:
                return set(self.operand) <= set(other.operand)
            # An optional argument that this constraint forbids cannot violate `other`.
            return other.optional and other.argument not in self.operand
        if other.kind is ConstraintKind.NAMES or self.argument != other.argument:
            return False
        if self.optional and not other.optional:
            return False
        if other.kind is ConstraintKind.PRESENT:
            return True
        if self.kind is ConstraintKind.ONE_OF and other.kind is not ConstraintKind.SAME_AS:
            return all(other.is_satisfied_by({self.argument: value}) for value in self.operand)
        if self.kind is not other.kind:
            return False
        if self.kind in _INTERVAL_KINDS:
            return all(other._is_in_interval(bound) for bound in self.operand)
        return bool(self.operand == other.operand)

    def _is_in_interval(self, number: float) -> bool:
        minimum, maximum = self.operand
        return bool(minimum <= number <= maximum)


def is_narrower(child: Sequence[Constraint], parent: Sequence[Constraint]) -> bool:
    """Return whether each constraint in `parent` is implied by a constraint in `child`."""
    names_constraints = []
    constraints_by_argument = defaultdict(list)
    for constraint in child:
        if constraint.kind is ConstraintKind.NAMES:
            names_constraints.append(constraint)
        else:
            constraints_by_argument[constraint.argument].append(constraint)
    for required in parent:
        candidates = names_constraints + constraints_by_argument[required.argument]
        if not any(candidate.is_as_strict_as(required) for candidate in candidates):
            return False
    return True


def build_exact_constraints(arguments: Mapping[str, Json]) -> tuple[Constraint, ...]:
    """Return constraints that only a call with exactly `arguments` satisfies."""
    constraints = [_build_names_constraint(arguments)]
    for name, value in arguments.items():
        constraints.append(Constraint(name, ConstraintKind.ONE_OF, [value]))
    return tuple(constraints)


def read_limits(limits: ConfigValue) -> tuple[Constraint, ...]:
    """Parse the limits of a standing capability. Raises `InputError` if they are malformed."""
    entries = limits.read_entries()
    constraints = [_build_names_constraint(entries)]
    for argument, entry in entries.items():
        constraints += _read_argument_limits(argument, entry)
    return tuple(constraints)


def validate_limits(limits: ConfigValue) -> Json:
    """Return the value of `limits` for signing. Raises `InputError` if no call can satisfy it."""
    for constraint in read_limits(limits):
        if constraint.is_unsatisfiable:
            entry = limits.read_entries()[constraint.argument]
            entry.raise_invalid("no value satisfies these limits")
    return limits.value


def _build_names_constraint(names: Iterable[str]) -> Constraint:
    return Constraint("", ConstraintKind.NAMES, frozenset(names), DenialReason.ARGUMENT_NOT_ALLOWED)


def _read_argument_limits(argument: str, entry: ConfigValue) -> list[Constraint]:
    fields = entry.read_table(
        equals=None,
        one_of=[],
        min_length=0,
        max_length=0,
        minimum=-inf,
        maximum=inf,
        any=False,
        optional=False,
    )
    provided_names = entry.value.keys()
    conditions: list[tuple[ConstraintKind, Json]] = []
    if "equals" in provided_names:
        conditions.append((ConstraintKind.ONE_OF, [fields["equals"].value]))
    if "one_of" in provided_names:
        values = [item.value for item in fields["one_of"].read_items()]
        conditions.append((ConstraintKind.ONE_OF, values))
    if provided_names & {"min_length", "max_length"}:
        max_length = fields["max_length"].read_integer(0) if "max_length" in provided_names else inf
        min_length = fields["min_length"].read_integer(0)
        conditions.append((ConstraintKind.LENGTH, (min_length, max_length)))
    if provided_names & {"minimum", "maximum"}:
        interval = fields["minimum"].read_number(), fields["maximum"].read_number()
        conditions.append((ConstraintKind.RANGE, interval))

    accepts_any_value = fields["any"].read_boolean()
    if accepts_any_value == bool(conditions):
        entry.raise_invalid('expected either limits, such as {"equals": VALUE}, or {"any": true}')
    if accepts_any_value:
        conditions.append((ConstraintKind.PRESENT, None))
    optional = fields["optional"].read_boolean()
    return [Constraint(argument, kind, operand, optional=optional) for kind, operand in conditions]
