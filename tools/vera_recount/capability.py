"""Capabilities, and the records that mint, delegate and revoke them (spec/gate.md)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vera_recount.argument_limits import is_limits_object
from vera_recount.crypto import compute_digest
from vera_recount.errors import CheckError, require
from vera_recount.proposal import Action, Proposal
from vera_recount.records import Record, format_topic, verify_record
from vera_recount.shapes import (
    DIGEST,
    INTEGER,
    KEY,
    TIMESTAMP,
    JsonObject,
    ObjectShape,
    has_shape,
    select_present_members,
)

MAX_USES = 10_000

# Only the shape of `ballots` is checked: the digests that it lists do not affect validity.
BALLOTS_MEMBER_SHAPE: ObjectShape = {"ballots": [DIGEST]}

_TERMS_SHAPE: ObjectShape = {
    "holder": KEY,
    "arguments": is_limits_object,
    "uses": range(1, MAX_USES + 1),
}
_CALL_SHAPE: ObjectShape = {
    "kind": "vera/call",
    "gate": KEY,
    "upstream": dict,
    "caller": KEY,
    "tool": str,
    "arguments": dict,
}
_OPTIONAL_CALL_SHAPE: ObjectShape = {
    "policy": {"rule": (None, str), "reason": str},
    "previous_run": {
        "proposal": DIGEST,
        "at": TIMESTAMP,
        "outcome": ("succeeded", "failed", "unknown"),
    },
}
_STANDING_CAPABILITY_SHAPE: ObjectShape = {
    "kind": "vera/capability",
    "gate": KEY,
    "bundle": DIGEST,
    "tool": str,
    "expires": TIMESTAMP,
    **_TERMS_SHAPE,
}
_TIME_LIMITED_APPROVAL_SHAPE = _STANDING_CAPABILITY_SHAPE | {
    "call": DIGEST,
    "varying": [INTEGER],
    "arguments": DIGEST,
}


@dataclass(frozen=True, kw_only=True)
class Capability:
    """One link of a chain: the root capability or a delegation."""

    id: str
    parent_id: str | None
    holder: str
    limit_entries: JsonObject  # empty for a single call, which has exact arguments
    max_uses: int
    expires_at: int


@dataclass(frozen=True, kw_only=True)
class RootCapability(Capability):
    """The capability that the council voted on: a single call or a standing capability."""

    gate_key: str
    bundle: str
    tool: str
    call_arguments_digest: str | None  # None for a standing capability
    is_time_limited: bool = False

    @property
    def is_single_call(self) -> bool:
        return self.call_arguments_digest is not None


@dataclass(frozen=True, kw_only=True)
class Delegation(Capability):
    parent_id: str
    record: Record


@dataclass(frozen=True)
class Revocation:
    capability_id: str
    record: Record


def parse_root_capability(
    action: Action | None, proposal: Proposal, disclosures: Iterable[Any]
) -> RootCapability:
    """`disclosures` is the trail's `arguments`, whose items are not validated yet."""
    if action is None:
        raise CheckError("the action is private and not disclosed")
    if _is_call(action.value):
        return _parse_single_call(action, proposal)
    if has_shape(action.value, _STANDING_CAPABILITY_SHAPE):
        return _parse_standing_capability(action.value, proposal)
    if has_shape(action.value, _TIME_LIMITED_APPROVAL_SHAPE):
        limit_entries = _find_sealed_limits(action.value["arguments"], disclosures)
        root = _parse_standing_capability(action.value | {"arguments": limit_entries}, proposal)
        return replace(root, is_time_limited=True)
    raise CheckError("the action's 'value' is neither a call nor a standing capability")


def _is_call(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return has_shape(value, _CALL_SHAPE | select_present_members(value, _OPTIONAL_CALL_SHAPE))


def _parse_single_call(action: Action, proposal: Proposal) -> RootCapability:
    call = action.value
    require(proposal.is_private, "the proposal of a call must be private")
    require(
        proposal.proposer == call["gate"],
        f"the call's proposer {proposal.proposer} is not its 'gate', {call['gate']}",
    )
    return RootCapability(
        id=proposal.digest,
        parent_id=None,
        holder=call["caller"],
        limit_entries={},
        max_uses=1,
        expires_at=proposal.expires_at,
        gate_key=call["gate"],
        bundle=compute_digest(call["upstream"]),
        tool=call["tool"],
        call_arguments_digest=compute_digest({"salt": action.salt, "value": call["arguments"]}),
    )


def _parse_standing_capability(value: JsonObject, proposal: Proposal) -> RootCapability:
    require(not proposal.is_private, "the proposal of a standing capability must be public")
    return RootCapability(
        id=proposal.digest,
        parent_id=None,
        holder=value["holder"],
        limit_entries=value["arguments"],
        max_uses=value["uses"],
        expires_at=value["expires"],
        gate_key=value["gate"],
        bundle=value["bundle"],
        tool=value["tool"],
        call_arguments_digest=None,
    )


def _find_sealed_limits(limits_digest: str, disclosures: Iterable[Any]) -> JsonObject:
    for disclosure in disclosures:
        if isinstance(disclosure, dict) and compute_digest(disclosure) == limits_digest:
            require(
                is_limits_object(disclosure.get("value")),
                f"the 'value' of the sealed limits {limits_digest} is not well-formed",
            )
            limit_entries: JsonObject = disclosure["value"]
            return limit_entries
    raise CheckError(f"the sealed limits {limits_digest} are not in the trail's 'arguments'")


def parse_mint(envelope: Any, root: RootCapability, council_id: str) -> Record:
    require(not root.is_single_call, "the trail of a call has a 'mint'")
    return verify_record(
        envelope,
        "the mint",
        body_shape={"capability": root.id},
        optional_body_shape=BALLOTS_MEMBER_SHAPE,
        header_shape={
            "from": root.gate_key,
            "topic": format_topic("mint", council_id),
            "expires": root.expires_at,
        },
    )


def parse_delegation(envelope: Any, root: RootCapability) -> Delegation:
    require(not root.is_single_call, "the trail of a call has 'delegations'")
    require(not root.is_time_limited, "the trail of a time-limited approval has 'delegations'")
    record = verify_record(
        envelope,
        "a delegation",
        body_shape=_TERMS_SHAPE | {"root": root.id, "parent": DIGEST},
        header_shape={"topic": format_topic("delegation", root.id), "expires": TIMESTAMP},
    )
    return Delegation(
        id=record.digest,
        parent_id=record.body["parent"],
        holder=record.body["holder"],
        limit_entries=record.body["arguments"],
        max_uses=record.body["uses"],
        expires_at=envelope["expires"],
        record=record,
    )


def parse_revocation(envelope: Any, root: RootCapability) -> Revocation:
    record = verify_record(
        envelope,
        "a revocation",
        body_shape={"root": root.id, "capability": DIGEST},
        header_shape={"topic": format_topic("revocation", root.id)},
    )
    return Revocation(record.body["capability"], record)


def check_delegation(delegation: Delegation, capabilities: Mapping[str, Capability]) -> None:
    """Require that the holder of the parent, one of `capabilities`, signed `delegation`."""
    parent = capabilities.get(delegation.parent_id)
    if parent is None:
        raise CheckError(f"a delegation's 'parent', {delegation.parent_id}, is not in the trail")
    require(
        delegation.record.sender == parent.holder,
        f"the delegation {delegation.id} is not from its parent's holder, {parent.holder}",
    )


def check_revocations(
    revocations: Iterable[Revocation],
    root: RootCapability,
    capabilities: Mapping[str, Capability],
    member_keys: Iterable[str],
) -> None:
    """Require that each sender is the gate, a member, or a holder of the target or an ancestor."""
    senders_by_target = defaultdict(list)
    for revocation in revocations:
        target_id = revocation.capability_id
        require(
            target_id in capabilities,
            f"a revocation's 'capability', {target_id}, is not in the trail",
        )
        senders_by_target[target_id].append(revocation.record.sender)
    children_by_parent = defaultdict(list)
    for capability in capabilities.values():
        children_by_parent[capability.parent_id].append(capability)

    # Delegations can nest to any depth, so scanning the ancestors for each revocation would take
    # quadratic time. One depth-first traversal counts the holders on the path from the root.
    authorized_keys = Counter([root.gate_key, *member_keys])
    stack: list[Capability] = [root]
    visited_ids = set()
    while stack:
        capability = stack[-1]
        if capability.id in visited_ids:
            # All its descendants have been checked.
            authorized_keys[capability.holder] -= 1
            stack.pop()
            continue
        visited_ids.add(capability.id)
        authorized_keys[capability.holder] += 1
        for sender in senders_by_target[capability.id]:
            require(
                authorized_keys[sender] > 0,
                f"the key {sender} is not authorized to revoke {capability.id}",
            )
        stack.extend(children_by_parent[capability.id])
