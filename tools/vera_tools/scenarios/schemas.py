"""Translates MCX's parameter schemas and lists into constraints, in the order of MCX's checks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from vera.capability.constraints import Constraint, ConstraintKind
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue

ALLOWLIST_NAMES = (
    "destinations",
    "allowed_recipients",
    "allowed_classifications",
    "allowed_fields",
)

TICKET_SCHEMA = {
    "schema_id": "ticket-v1",
    "fields": {
        "recipient": {"one_of": "allowed_recipients", "reason": "param_recipient_not_in_scope"},
        "classification": {
            "one_of": "allowed_classifications",
            "reason": "param_classification_not_allowed",
        },
        "title": {"max_length": 200, "reason": "param_title_rejected"},
        "body": {"max_length": 2000, "reason": "param_body_rejected"},
    },
}

type NamedLists = Mapping[str, list[str]]


@dataclass(frozen=True)
class _FieldSpec:
    denial_reason: str
    max_length: int | None
    allowlist_name: str | None

    def build_constraints(self, argument: str, allowlists: NamedLists) -> Iterator[Constraint]:
        conditions: list[tuple[ConstraintKind, Json]] = []
        if self.allowlist_name:
            conditions.append((ConstraintKind.ONE_OF, allowlists[self.allowlist_name]))
        if self.max_length is not None:
            conditions.append((ConstraintKind.LENGTH, (1, self.max_length)))
            conditions.append((ConstraintKind.PRINTABLE, None))
        if not conditions:
            conditions.append((ConstraintKind.ONE_OF, []))  # An empty spec rejects every value.
        for kind, operand in conditions:
            constraint = Constraint(argument, kind, operand, self.denial_reason)
            # MCX treats an absent value as an empty string.
            yield replace(constraint, optional=constraint.is_satisfied_by({argument: ""}))


class Schema:
    def __init__(self, table: ConfigValue) -> None:
        fields = table.read_table(
            "schema_id",
            "fields",
            bind_argument="recipient",
            mismatch_reason="param_recipient_mismatch",
            extra_field_reason="param_field_not_allowed",
        )
        self.id = fields["schema_id"].read_text()
        self._field_specs = _read_field_specs(fields["fields"])
        # The argument that the payload field of the same name must equal.
        self._bound_argument = None
        if fields["bind_argument"].value is not None:
            self._bound_argument = fields["bind_argument"].read_choice(["recipient"])
        self._mismatch_reason = fields["mismatch_reason"].read_text()
        self._extra_field_reason = fields["extra_field_reason"].read_text()

    def build_constraints(self, allowlists: NamedLists) -> Iterator[Constraint]:
        bound_argument = self._bound_argument
        if bound_argument:
            if spec := self._field_specs.get(bound_argument):
                yield from spec.build_constraints(bound_argument, allowlists)
            yield Constraint(
                to_argument_name(bound_argument),
                ConstraintKind.SAME_AS,
                bound_argument,
                self._mismatch_reason,
                optional=True,
            )
        allowed_names = {"destination", "recipient", *ALLOWLIST_NAMES}
        for field_name in self._field_specs.keys() & allowlists["allowed_fields"]:
            allowed_names.add(to_argument_name(field_name))
        yield Constraint("", ConstraintKind.NAMES, allowed_names, self._extra_field_reason)
        for field_name, spec in self._field_specs.items():
            if field_name != bound_argument:
                yield from spec.build_constraints(to_argument_name(field_name), allowlists)


def to_argument_name(field_name: str) -> str:
    """Return the name of the call argument that carries a payload field."""
    return f"fields.{field_name}"


def build_capability_constraints(
    allowlists: NamedLists, schema: Schema | None, denylists: NamedLists
) -> tuple[Constraint, ...]:
    constraints = [
        Constraint(
            "destination",
            ConstraintKind.ONE_OF,
            allowlists["destinations"],
            "destination_not_allowlisted",
        ),
        Constraint(
            "destination",
            ConstraintKind.NONE_OF,
            denylists["forbidden_destinations"],
            "constraint_forbidden_destination",
        ),
    ]
    if schema is None:
        constraints.append(Constraint("", ConstraintKind.NAMES, (), "param_schema_missing"))
    else:
        constraints += schema.build_constraints(allowlists)
    constraints.append(
        Constraint(
            "recipient",
            ConstraintKind.NONE_OF,
            denylists["forbidden_recipients"],
            "constraint_forbidden_recipient",
        )
    )
    # No request has these arguments. They stop a delegation from widening a list that the schema
    # does not use.
    for name in ALLOWLIST_NAMES:
        constraints.append(Constraint(name, ConstraintKind.ONE_OF, allowlists[name], optional=True))
    return tuple(constraints)


def _read_field_specs(fields: ConfigValue) -> dict[str, _FieldSpec]:
    """Read a table of specs by name, or a list of `[name, spec]` pairs."""
    if isinstance(fields.value, dict):
        return {name: _read_field_spec(spec) for name, spec in fields.read_entries().items()}
    specs = {}
    for pair in fields.read_items():
        items = pair.read_items()
        if len(items) != 2:
            pair.raise_invalid("it must be a pair of a name and a spec")
        name_item, spec_item = items
        name = name_item.read_text()
        specs[name] = _read_field_spec(spec_item)
    return specs


def _read_field_spec(spec: ConfigValue) -> _FieldSpec:
    # A spec may have other keys, which are ignored.
    entries = spec.read_entries()
    denial_reason = entries.get("reason", spec.make_child("reason", None)).read_text()
    max_length = None
    if spec.value.get("max_length") is not None:
        max_length = entries["max_length"].read_integer(0)
    allowlist_name = None
    if spec.value.get("one_of") is not None:
        allowlist_name = entries["one_of"].read_choice(ALLOWLIST_NAMES)
    return _FieldSpec(denial_reason, max_length, allowlist_name)
