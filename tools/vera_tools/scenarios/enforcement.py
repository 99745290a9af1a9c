"""Runs a scenario's enforcement steps through the real enforcer, over an in-memory store."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import partial

from vera.capability.caller_token import sign_caller_token
from vera.capability.enforcer import ReceiptEvent
from vera.capability.model import (
    CallRequest,
    Capability,
    find_attenuation_fault,
    find_validity_fault,
)
from vera.capability.reasons import DenialReason
from vera.capability.receipts import parse_receipt
from vera.council.records import verify_record
from vera.errors import Invalid
from vera.wire.canonical import MAX_SAFE_INTEGER, Json
from vera.wire.config_reader import ConfigValue
from vera.wire.validators import compute_digest
from vera_tools.scenarios.memory_store import CheckingEnforcer, MemoryStore, StoredCapability
from vera_tools.scenarios.outcome import Outcome, read_expectations
from vera_tools.scenarios.participants import Participants
from vera_tools.scenarios.schemas import (
    ALLOWLIST_NAMES,
    TICKET_SCHEMA,
    Schema,
    build_capability_constraints,
    to_argument_name,
)


class _Action(StrEnum):
    COMMIT = "commit"
    CHECK = "check"
    ATTENUATE = "attenuate"
    REVOKE = "revoke"
    ADVANCE_CLOCK = "advance_clock"


_REQUEST_KEYS = ("presenter", "capability_id", "tool", "destination", "recipient")
# The keys of a step that are valid with only one action.
_ACTIONS_BY_KEY = {
    "attenuate": _Action.ATTENUATE,
    "revoke": _Action.REVOKE,
    "advance_clock": _Action.ADVANCE_CLOCK,
    "between_check_and_effect": _Action.COMMIT,
}
_STEP_EXPECTATION_KEYS = ("result", "ledger_length")
_REQUEST_EXPECTATION_KEYS = ("decision", "reason", "committed", "sanction_level")
# The keys of the `enforcement` table that the bundle digest covers, with their defaults.
_BUNDLE_DEFAULTS: dict[str, Json] = {
    "schemas": [TICKET_SCHEMA],
    "sanctions": {},
    "bundle_version": "eb-1",
}


def compute_bundle_digest(enforcement: ConfigValue) -> str:
    """Return the digest of the enforcer's configuration in the table `enforcement`."""
    entries = {} if enforcement.value is None else enforcement.read_entries()
    bundle = {}
    for name, default in _BUNDLE_DEFAULTS.items():
        bundle[name] = entries[name].value if name in entries else default
    return f"sha256:{compute_digest(bundle)}"


class EnforcementRun:
    """Runs all steps on construction. A scenario uses names in place of digests and keys."""

    def __init__(self, enforcement: ConfigValue, participants: Participants) -> None:
        fields = enforcement.read_table(
            "capabilities",
            "steps",
            audience="mvel-reference",
            now=0,
            request_defaults={},
            constraints={},
            **_BUNDLE_DEFAULTS,
            note=None,
        )
        self._participants = participants
        self._store = MemoryStore(
            audience=fields["audience"].read_text(),
            bundle=compute_bundle_digest(enforcement),
            now=fields["now"].read_number(),
            participants=participants,
        )
        self._enforcer = CheckingEnforcer(self._store)
        schemas = [Schema(item) for item in fields["schemas"].read_items()]
        self._schemas = {schema.id: schema for schema in schemas}
        sanctions = fields["sanctions"].read_entries()
        self._sanction_levels = {reason: level.read_text() for reason, level in sanctions.items()}
        self._denylists = _read_denylists(fields["constraints"])
        self._request_defaults = fields["request_defaults"].read_table(
            **dict.fromkeys(_REQUEST_KEYS), fields={}
        )
        self.signer = self._store.signer
        self.ledger: list[dict[str, Json]] = []  # One entry for each call that was executed.

        capabilities = fields["capabilities"].read_items()
        steps = fields["steps"].read_items()
        participants.reserve_signatures(len(capabilities) + len(steps))
        for capability in capabilities:
            self._add_capability(capability)
        self.steps = [self._run_step(index, step) for index, step in enumerate(steps)]

    def to_json(self) -> dict[str, Json]:
        return {
            "audience": self._store.audience,
            "enforcer_public_key": self.signer.key,
            "enforcement_bundle_hash": self._store.bundle,
            "steps": [step.actual for step in self.steps],
            "ledger": self.ledger,
        }

    def _add_capability(self, table: ConfigValue) -> None:
        fields = table.read_table(
            "capability_id",
            "scope",
            "tool",
            "destinations",
            "allowed_recipients",
            "expires_at",
            audience=self._store.audience,
            allowed_classifications=["public"],
            allowed_fields=["title", "body", "recipient", "classification"],
            transferable=False,
            parameter_schema="ticket-v1",
            policy_version="cm-v1",
            enforcement_bundle_hash=self._store.bundle,
        )
        capability_name = fields["capability_id"].read_text()
        allowlists = {name: fields[name].read_texts() for name in ALLOWLIST_NAMES}
        schema = self._schemas.get(fields["parameter_schema"].read_text())
        capability = Capability(
            id=compute_digest(capability_name),
            holder=self._read_participant_key(fields["scope"]),
            audience=fields["audience"].read_text(),
            bundle=fields["enforcement_bundle_hash"].value,
            tool=fields["tool"].read_text(),
            constraints=build_capability_constraints(allowlists, schema, self._denylists),
            expires=fields["expires_at"].value,
        )
        self._store.capabilities[capability_name] = StoredCapability(
            capability, allowlists, schema, is_transferable=fields["transferable"].read_boolean()
        )

    def _run_step(self, index: int, step: ConfigValue) -> Outcome:
        optional_keys = (*_REQUEST_KEYS, *_ACTIONS_BY_KEY, "label", "note")
        fields = step.read_table(
            **dict.fromkeys(optional_keys),
            name=f"step-{index}",
            action="commit",
            fields={},
            expect={},
        )
        name = fields["name"].read_text()
        action = _Action(fields["action"].read_choice(list(_Action)))
        for key, required_action in _ACTIONS_BY_KEY.items():
            if key in step.value and action != required_action:
                fields[key].raise_invalid(f"it is not valid with the action {action}")
        expectation_keys = list(_STEP_EXPECTATION_KEYS)
        if action in (_Action.COMMIT, _Action.CHECK):
            expectation_keys += _REQUEST_EXPECTATION_KEYS
        expected = read_expectations(fields["expect"], expectation_keys)

        match action:
            case _Action.COMMIT | _Action.CHECK:
                result = self._run_request(action, step, fields)
            case _Action.ATTENUATE:
                result = {"result": str(self._attenuate_capability(fields["attenuate"]))}
            case _Action.REVOKE:
                result = {"result": str(self._revoke_capability(fields["revoke"].read_text()))}
            case _Action.ADVANCE_CLOCK:
                result = {"result": self._advance_clock(fields["advance_clock"].read_number())}
        actual = {
            "name": name,
            "label": fields["label"].read_optional_text(name),
            "action": action.value,
            **result,
            "ledger_length": len(self.ledger),
        }
        return Outcome(actual, expected)

    def _run_request(
        self, action: _Action, step: ConfigValue, fields: dict[str, ConfigValue]
    ) -> dict[str, Json]:
        parameters = self._read_request_parameters(step, fields)
        entries = self._request_defaults["fields"].read_entries() | fields["fields"].read_entries()
        payload = {name: entry.value for name, entry in entries.items() if entry.value is not None}
        request = self._build_request(parameters, payload)
        self._store.before_lock_callbacks = self._read_callbacks(fields["between_check_and_effect"])
        if action is _Action.CHECK:
            result = self._enforcer.check_call(request)
        else:
            result = self._enforcer.start_call(request)
        is_committed = result.event == ReceiptEvent.STARTED
        if is_committed:
            self.ledger.append(parameters | {"fields": payload, "receipt": result.receipt})
        reason = str(result.reason)
        sanction_level = None if result.is_allowed else self._sanction_levels.get(reason, "S0")
        receipt = self._store.receipts.get(result.receipt or "")
        return {
            "result": reason,
            "decision": "allow" if result.is_allowed else "deny",
            "reason": reason,
            "committed": is_committed,
            "sanction_level": sanction_level,
            "verified": self._is_valid_receipt(receipt),
            "receipt": receipt,
        }

    def _read_request_parameters(
        self, step: ConfigValue, fields: dict[str, ConfigValue]
    ) -> dict[str, str]:
        parameters = {}
        for key in _REQUEST_KEYS:
            if key in step.value:
                parameters[key] = fields[key].read_text()
            else:
                parameters[key] = self._request_defaults[key].read_optional_text("")
        for key, value in parameters.items():
            if not value:
                step.raise_invalid(f"`{key}` is missing, here and in `request_defaults`")
        return parameters

    def _build_request(self, parameters: dict[str, str], payload: dict[str, Json]) -> CallRequest:
        arguments = {"destination": parameters["destination"], "recipient": parameters["recipient"]}
        for name, value in payload.items():
            arguments[to_argument_name(name)] = value
        presenter = self._participants.signers[parameters["presenter"]]
        token = sign_caller_token(presenter, self._store.audience, MAX_SAFE_INTEGER)
        return CallRequest(parameters["capability_id"], parameters["tool"], arguments, token)

    def _read_callbacks(self, table: ConfigValue) -> list[Callable[[], object]]:
        """Parse `table` eagerly, because the enforcer turns a callback's error into a denial."""
        if table.value is None:
            return []
        fields = table.read_table(revoke=None, advance_clock=None)
        if not table.value:
            table.raise_invalid("it must not be empty")
        callbacks: list[Callable[[], object]] = []
        if "revoke" in table.value:
            callbacks.append(partial(self._revoke_capability, fields["revoke"].read_text()))
        if "advance_clock" in table.value:
            callbacks.append(partial(self._advance_clock, fields["advance_clock"].read_number()))
        return callbacks

    def _attenuate_capability(self, table: ConfigValue) -> str:
        fields = table.read_table(
            "parent",
            "presenter",
            "child_id",
            "child_scope",
            **dict.fromkeys(ALLOWLIST_NAMES),
            expires_at=None,
        )
        child_name = fields["child_id"].read_text()
        holder = self._read_participant_key(fields["child_scope"])
        parent = self._store.capabilities.get(fields["parent"].read_text())
        if parent is None:
            return DenialReason.UNKNOWN_CAPABILITY
        allowlists = dict(parent.allowlists)
        for name in ALLOWLIST_NAMES:
            if fields[name].value is not None:
                allowlists[name] = fields[name].read_texts()
        expires = fields["expires_at"].value
        child = replace(
            parent.capability,
            id=compute_digest(child_name),
            holder=holder,
            constraints=build_capability_constraints(allowlists, parent.schema, self._denylists),
            expires=parent.capability.expires if expires is None else expires,
            delegator=self._read_participant_key(fields["presenter"]),
        )
        if fault := find_validity_fault(parent.build_chain(), self._store.bundle, self._store.now):
            return fault
        fault = find_attenuation_fault(child, parent.capability)
        # MCX checks the presenter first, then the child's id, and then the child's scope.
        is_id_in_use = child_name in self._store.capabilities
        if is_id_in_use and fault != DenialReason.DELEGATION_NOT_ATTENUATED:
            return "capability_id_in_use"
        if fault:
            return fault
        entry = StoredCapability(child, allowlists, parent.schema, parent)
        self._store.capabilities[child_name] = entry
        return "attenuated"

    def _revoke_capability(self, capability_name: str) -> str:
        entry = self._store.capabilities.get(capability_name)
        if entry is None:
            return DenialReason.UNKNOWN_CAPABILITY
        entry.is_revoked = True
        return "revoked"

    def _advance_clock(self, seconds: float) -> str:
        self._store.now += seconds
        return f"now={self._store.now:g}"

    def _read_participant_key(self, name: ConfigValue) -> str:
        return self._participants.signers[name.read_text()].key

    def _is_valid_receipt(self, envelope_fields: Json) -> bool:
        try:
            receipt = parse_receipt(verify_record(envelope_fields), envelope_fields)
        except Invalid:
            return False
        return receipt.enforcer == self.signer.key


def _read_denylists(constraints: ConfigValue) -> dict[str, list[str]]:
    fields = constraints.read_table(
        version="cs-1", forbidden_destinations=[], forbidden_recipients=[]
    )
    return {name: entry.read_texts() for name, entry in fields.items() if name != "version"}
