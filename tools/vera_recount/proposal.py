"""Proposals and their actions (spec/council.md, "Proposal")."""

import re
from dataclasses import dataclass
from typing import Any

from vera_recount.charter import Charter, parse_charter
from vera_recount.crypto import compute_digest
from vera_recount.errors import require
from vera_recount.records import format_topic, verify_record
from vera_recount.shapes import (
    DIGEST,
    KEY,
    NAME,
    NONCE,
    POSITIVE_INTEGER,
    TIMESTAMP,
    ObjectShape,
    require_shape,
)
from vera_recount.strict_json import measure_depth

AMENDMENT_RULE = "amend"
MAX_ACTION_DEPTH = 48

_BODY_SHAPE: ObjectShape = {
    "rule": NAME,
    "title": re.compile("(?s).{1,200}"),
    "action": DIGEST,
    "sealed": (None, DIGEST),
    "nonce": NONCE,
}
_SALT_SHAPE = KEY  # Like a key, a salt is 32 bytes in base64url.


@dataclass(frozen=True)
class Proposal:
    digest: str
    proposer: str
    rule_name: str
    action_digest: str
    is_private: bool
    expires_at: int

    @property
    def is_amendment(self) -> bool:
        return self.rule_name == AMENDMENT_RULE


@dataclass(frozen=True)
class Action:
    salt: str | None
    value: Any


def parse_proposal(envelope: Any, council_id: str, charter: Charter) -> Proposal:
    """Parse a proposal that must belong to `council_id` and name `charter`."""
    record = verify_record(
        envelope,
        "the proposal",
        body_shape=_BODY_SHAPE | {"council": council_id, "charter": charter.digest},
        optional_body_shape={"round": POSITIVE_INTEGER},
        header_shape={"expires": TIMESTAMP},
    )
    proposal = Proposal(
        digest=record.digest,
        proposer=record.sender,
        rule_name=record.body["rule"],
        action_digest=record.body["action"],
        is_private=record.body["sealed"] is not None,
        expires_at=envelope["expires"],
    )
    if proposal.is_amendment:
        can_propose_unlisted = proposal.proposer in charter.seats_by_recovery_key
    else:
        can_propose_unlisted = charter.has_wildcard
    require(
        proposal.proposer in charter.listed_keys or can_propose_unlisted,
        f"the proposer {proposal.proposer} is not listed in the charter",
    )
    if proposal.is_amendment:
        require(not proposal.is_private, "the proposal is an amendment, but 'sealed' is not null")
        expected_topic = format_topic("amendment", charter.digest)
    else:
        require("round" not in record.body, "the proposal has 'round', but is not an amendment")
        require(proposal.rule_name in charter.rules, "the proposal's 'rule' is not in the charter")
        expected_topic = format_topic("proposal", council_id)
    require(record.topic == expected_topic, f"the proposal's 'topic' is not {expected_topic}")
    return proposal


def parse_action(document: Any, proposal: Proposal, charter: Charter) -> Action | None:
    """Parse the action of `proposal`. Return None if it is private and not disclosed."""
    if document is None and proposal.is_private:
        return None
    salt_shape = _SALT_SHAPE if proposal.is_private else None
    action_shape = {"kind": "vera/action", "salt": salt_shape, "value": object}
    require_shape(document, "the action", action_shape)
    require(
        measure_depth(document) <= MAX_ACTION_DEPTH,
        f"the action is nested more than {MAX_ACTION_DEPTH} levels deep",
    )
    require(
        compute_digest(document) == proposal.action_digest,
        f"the action's digest is not the proposal's 'action', {proposal.action_digest}",
    )
    if proposal.is_amendment:
        parse_charter(document["value"], parent=charter)
    return Action(document["salt"], document["value"])
