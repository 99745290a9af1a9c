"""The actions that grant a capability, and the records that mint, delegate and revoke one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vera import limits
from vera.capability.call_notes import NOTE_FIELDS, CallNotes, parse_call_notes
from vera.capability.constraints import build_exact_constraints, read_limits
from vera.capability.model import Capability
from vera.council.records import (
    Proposal,
    describe_counted_ballots,
    has_valid_ballot_digests,
    parse_record_body,
)
from vera.council.tally import BallotCount
from vera.errors import InputError
from vera.wire import keys
from vera.wire.canonical import Json, to_safe_integer
from vera.wire.config_reader import ConfigValue
from vera.wire.envelope import Draft, Envelope
from vera.wire.validators import (
    build_record_topic,
    compute_digest,
    has_exact_fields,
    is_digest,
    is_timestamp,
    raise_ill_formed,
)

# The `kind` of an action that grants one call, and of one that grants a standing capability.
CALL_ACTION_KIND = "vera/call"
STANDING_ACTION_KIND = "vera/capability"

COMMAND_UPSTREAM = {"run": "command"}
HOOK_UPSTREAM = {"hook": "tools"}

_CALL_FIELDS = {"kind", "gate", "upstream", "caller", "tool", "arguments"}
_STANDING_FIELDS = {"kind", "gate", "bundle", "holder", "tool", "arguments", "uses", "expires"}
_SEALED_FIELDS = _STANDING_FIELDS | {"call", "varying"}
_DELEGATION_FIELDS = {"root", "parent", "holder", "arguments", "uses"}


@dataclass(frozen=True)
class Delegation:
    id: str
    delegator: str
    root_id: str
    parent_id: str
    terms: Json  # Has `holder`, `arguments` and `uses`, which `derive_capability` validates.
    expires: Json


class Revocation(NamedTuple):
    root_id: str
    capability_id: str


def describe_server_upstream(argv: Sequence[str], working_directory: str) -> dict[str, Json]:
    """Return the identity of an MCP server. Its digest is signed, so these fields are fixed."""
    return {"server": list(argv), "cwd": working_directory}


def build_call_action(gate: str, upstream: Json, caller: str, tool: str, arguments: Json) -> Json:
    return {
        "kind": CALL_ACTION_KIND,
        "tool": tool,
        "arguments": arguments,
        "gate": gate,
        "upstream": upstream,
        "caller": caller,
    }


def parse_capability(proposal: Proposal, action_value: Json) -> Capability | None:
    """Return the capability that `proposal` would grant, or None if its action grants none."""
    if type(action_value) is not dict:
        return None
    if not keys.is_key(action_value.get("gate")) or type(action_value.get("tool")) is not str:
        return None
    kind = action_value.get("kind")
    if kind == CALL_ACTION_KIND and action_value.keys() - NOTE_FIELDS == _CALL_FIELDS:
        return _parse_call_capability(proposal, action_value)
    if kind == STANDING_ACTION_KIND and has_exact_fields(action_value, _STANDING_FIELDS):
        return _parse_standing_capability(proposal, action_value)
    if has_sealed_limits(action_value):
        return _parse_sealed_capability(proposal, action_value)
    return None


def has_sealed_limits(action_value: Json) -> bool:
    """Return whether `action_value` has the members of a time-limited approval."""
    return (
        has_exact_fields(action_value, _SEALED_FIELDS)
        and action_value["kind"] == STANDING_ACTION_KIND
    )


def read_call_notes(proposal: Proposal, action_value: Json) -> CallNotes:
    """Return the notes of a call, which are empty for any other action."""
    if parse_capability(proposal, action_value) is None:
        return CallNotes()
    return parse_call_notes(action_value) or CallNotes()


def _parse_call_capability(proposal: Proposal, action_value: Json) -> Capability | None:
    # Only the gate itself can propose a single call, and only privately.
    if not proposal.sealed or proposal.proposer != action_value["gate"]:
        return None
    if not keys.is_key(action_value["caller"]) or parse_call_notes(action_value) is None:
        return None
    if type(action_value["arguments"]) is not dict or type(action_value["upstream"]) is not dict:
        return None
    return Capability(
        id=proposal.digest,
        holder=action_value["caller"],
        audience=action_value["gate"],
        bundle=compute_digest(action_value["upstream"]),
        tool=action_value["tool"],
        constraints=build_exact_constraints(action_value["arguments"]),
        expires=proposal.expires,
        uses=1,
    )


def _parse_standing_capability(proposal: Proposal, action_value: Json) -> Capability | None:
    if proposal.sealed or not is_digest(action_value["bundle"]):
        return None
    template = Capability(
        id=proposal.digest,
        holder="",
        audience=action_value["gate"],
        bundle=action_value["bundle"],
        tool=action_value["tool"],
        constraints=(),
        expires=None,
    )
    return _apply_terms(template, action_value, action_value["expires"])


def _parse_sealed_capability(proposal: Proposal, action_value: Json) -> Capability | None:
    """Return a capability that covers no call. Its limits are recovered from its private call."""
    indexes = action_value["varying"]
    if not is_digest(action_value["arguments"]) or not is_digest(action_value["call"]):
        return None
    if type(indexes) is not list or any(to_safe_integer(index) is None for index in indexes):
        return None
    return _parse_standing_capability(proposal, action_value | {"arguments": {"": {"one_of": []}}})


def get_mint_topic(council: str) -> str:
    return build_record_topic("mint", council)


def build_mint_draft(council: str, capability: Capability, count: BallotCount) -> Draft:
    body = {"capability": capability.id, **describe_counted_ballots(count)}
    return Draft("announce", get_mint_topic(council), body, expires=capability.expires)


def parse_mint(envelope: Envelope, fields: Json) -> str:
    """Return the id of the minted capability."""
    body = parse_record_body(
        envelope, fields, {"capability"}, "a mint", expiring=True, optional={"ballots"}
    )
    if not has_valid_ballot_digests(body):
        raise_ill_formed("a mint")
    return str(body["capability"])


def get_delegation_topic(root_id: str) -> str:
    return build_record_topic("delegation", root_id)


def build_delegation_draft(
    root_id: str, parent_id: str, terms: dict[str, Json], expires: int
) -> Draft:
    body = {"root": root_id, "parent": parent_id, **terms}
    return Draft("announce", get_delegation_topic(root_id), body, expires=expires)


def parse_delegation(envelope: Envelope, fields: Json) -> Delegation:
    body = parse_record_body(envelope, fields, _DELEGATION_FIELDS, "a delegation", expiring=True)
    has_valid_ids = is_digest(body["root"]) and is_digest(body["parent"])
    if not has_valid_ids or envelope.topic != get_delegation_topic(body["root"]):
        raise_ill_formed("a delegation")
    return Delegation(
        id=envelope.digest.hex(),
        delegator=envelope.sender,
        root_id=body["root"],
        parent_id=body["parent"],
        terms=body,
        expires=fields["expires"],
    )


def derive_capability(root: Capability, delegation: Delegation) -> Capability | None:
    """Return the capability that `delegation` creates, or None if its terms are malformed."""
    template = replace(root, id=delegation.id, delegator=delegation.delegator)
    return _apply_terms(template, delegation.terms, delegation.expires)


def get_revocation_topic(root_id: str) -> str:
    return build_record_topic("revocation", root_id)


def build_revocation_draft(root_id: str, capability_id: str) -> Draft:
    body = {"root": root_id, "capability": capability_id}
    return Draft("announce", get_revocation_topic(root_id), body)


def parse_revocation(envelope: Envelope, fields: Json) -> Revocation:
    body = parse_record_body(envelope, fields, {"root", "capability"}, "a revocation")
    return Revocation(root_id=str(body["root"]), capability_id=str(body["capability"]))


def _apply_terms(template: Capability, terms: Json, expires: Json) -> Capability | None:
    """Return `template` with the holder, limits and uses in `terms`, or None if one is invalid."""
    uses = to_safe_integer(terms["uses"])
    if uses is None or not 0 < uses <= limits.MAX_CAPABILITY_USES:
        return None
    if not keys.is_key(terms["holder"]) or not is_timestamp(expires):
        return None
    try:
        constraints = read_limits(ConfigValue(terms["arguments"], "the limits"))
    except InputError:
        return None
    return replace(
        template, holder=terms["holder"], constraints=constraints, uses=uses, expires=int(expires)
    )
