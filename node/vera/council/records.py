"""Proposals, their actions and ballots: the draft builders and the strict parsers."""

import os
import re
from collections.abc import Set
from dataclasses import dataclass, field
from hashlib import sha256

import orjson

from vera import limits
from vera.council.charter import AMEND, Charter, parse_charter
from vera.council.tally import VOTES, Ballot, BallotCount
from vera.errors import InputError, Invalid
from vera.text.escaping import quote_untrusted
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, to_safe_integer
from vera.wire.envelope import Draft, Envelope, verify_envelope
from vera.wire.multipart import encode_with_size_limit
from vera.wire.strict_json import validate_json
from vera.wire.validators import (
    build_record_topic,
    has_exact_fields,
    is_digest,
    is_name,
    is_timestamp,
    raise_ill_formed,
)

_NONCE_PATTERN = re.compile(r"[0-9a-f]{32}")

_ACTION_KIND = "vera/action"
_RECORD_FIELDS = {"v", "from", "seq", "prev", "ts", "type", "topic", "body", "refs", "pow", "sig"}
_EXPIRING_RECORD_FIELDS = _RECORD_FIELDS | {"expires"}
_PROPOSAL_FIELDS = {"council", "charter", "rule", "title", "action", "sealed", "nonce"}
_BALLOT_FIELDS = {"proposal", "vote", "counter", "domain", "reason"}
_ACTION_FIELDS = {"kind", "salt", "value"}


@dataclass(slots=True)
class Proposal:
    digest: str
    proposer: str
    ts: int
    expires: int
    line: bytes = field(repr=False)
    council: str
    charter: str
    rule: str
    title: str = field(repr=False)  # untrusted text
    action: str  # the digest of the action
    sealed: str | None  # the digest of the encrypted action, if the action is private
    nonce: str
    round: int = 0  # orders the amendments of one charter

    @property
    def is_amendment(self) -> bool:
        return self.rule == AMEND

    def is_valid_under(self, council_id: str, charter: Charter) -> bool:
        """Return whether this proposal names `charter`, which allows its proposer and rule."""
        return (
            self.council == council_id
            and self.charter == charter.digest
            and charter.can_propose(self.proposer, is_amendment=self.is_amendment)
            and bool(charter.get_rules(self.rule))
        )


def get_proposal_topic(council_id: str, charter_digest: str, rule_name: str) -> str:
    if rule_name == AMEND:
        return build_record_topic("amendment", charter_digest)
    return build_record_topic("proposal", council_id)


def get_ballot_topic(proposal_digest: str) -> str:
    return build_record_topic("ballot", proposal_digest)


def generate_nonce() -> str:
    return os.urandom(16).hex()


def is_nonce(value: Json) -> bool:
    return type(value) is str and _NONCE_PATTERN.fullmatch(value) is not None


def is_reason(value: Json) -> bool:
    """Return whether `value` is a member's reason in a record, or None."""
    return value is None or (type(value) is str and len(value) <= limits.MAX_REASON_CHARS)


def verify_record(fields: Json) -> Envelope:
    """Parse an envelope that is embedded in a file, and verify its signature."""
    try:
        return verify_envelope(orjson.dumps(fields))
    except orjson.JSONEncodeError:
        raise_ill_formed("a record")


def parse_record_body(
    envelope: Envelope,
    fields: Json,
    body_fields: set[str],
    description: str,
    *,
    expiring: bool = False,
    optional: Set[str] = frozenset(),
) -> Json:
    """Check the form that all signed records share, and return the body.

    The body must have exactly `body_fields`, and may also have those in `optional`.
    `description` names the record in the error.
    """
    is_valid = (
        fields.keys() == (_EXPIRING_RECORD_FIELDS if expiring else _RECORD_FIELDS)
        and (not expiring or is_timestamp(fields["expires"]))
        and envelope.type == "announce"
        and not fields["refs"]
        and fields["prev"] == envelope.prev
        and type(fields["body"]) is dict
        and fields["body"].keys() - optional == body_fields
    )
    if not is_valid:
        raise_ill_formed(description)
    return fields["body"]


def parse_proposal(envelope: Envelope, fields: Json) -> Proposal:
    body = parse_record_body(
        envelope, fields, _PROPOSAL_FIELDS, "the proposal", expiring=True, optional={"round"}
    )
    rule_name = body["rule"]
    title = body["title"]
    sealed_digest = body["sealed"]
    is_valid = (
        is_digest(body["council"])
        and is_digest(body["charter"])
        and is_digest(body["action"])
        and is_name(rule_name)
        and type(title) is str
        and 0 < len(title) <= limits.MAX_TITLE_CHARS
        and (sealed_digest is None or (is_digest(sealed_digest) and rule_name != AMEND))
        and is_nonce(body["nonce"])
        and envelope.topic == get_proposal_topic(body["council"], body["charter"], rule_name)
    )
    if not is_valid:
        raise_ill_formed("the proposal")
    round_number = 0
    if "round" in body:
        round_number = to_safe_integer(body["round"]) or 0
        if rule_name != AMEND or round_number < 1:
            raise_ill_formed("the proposal's round")
    return Proposal(
        digest=envelope.digest.hex(),
        proposer=envelope.sender,
        ts=envelope.ts,
        expires=int(fields["expires"]),
        line=envelope.line,
        council=body["council"],
        charter=body["charter"],
        rule=rule_name,
        title=title,
        action=body["action"],
        sealed=sealed_digest,
        nonce=body["nonce"],
        round=round_number,
    )


def parse_ballot(envelope: Envelope, fields: Json) -> tuple[str, Ballot]:
    """Return the digest of the proposal that the ballot is on, and the ballot."""
    body = parse_record_body(envelope, fields, _BALLOT_FIELDS, "a ballot")
    proposal_digest = body["proposal"]
    reason = body["reason"]
    counter = to_safe_integer(body["counter"])
    if not (
        is_digest(proposal_digest)
        and body["vote"] in VOTES
        and counter is not None
        and is_name(body["domain"])
        and is_reason(reason)
        and envelope.topic == get_ballot_topic(proposal_digest)
    ):
        raise_ill_formed("a ballot")
    ballot = Ballot(
        envelope.sender,
        body["vote"],
        counter,
        body["domain"],
        envelope.ts,
        reason,
        envelope.line,
        envelope.digest.hex(),
        envelope.seq,
    )
    return proposal_digest, ballot


def parse_action_value(action: Json, proposal: Proposal) -> Json:
    """Return the value of `action`. Raise `Invalid` unless `proposal` names its digest."""
    if not has_exact_fields(action, _ACTION_FIELDS) or action["kind"] != _ACTION_KIND:
        raise_ill_formed("the action")
    has_valid_salt = keys.is_key(action["salt"]) if proposal.sealed else action["salt"] is None
    if not has_valid_salt:
        raise_ill_formed("the action's salt")
    if sha256(_encode_action(action)).hexdigest() != proposal.action:
        raise Invalid("other_action", f"the action's digest is not the proposed {proposal.action}")
    return action["value"]


def parse_successor(action: Json, proposal: Proposal, parent: Charter) -> Charter:
    """Return the charter with which the amendment `proposal` replaces `parent`."""
    charter = parse_charter(parse_action_value(action, proposal))
    if not charter.is_successor_of(parent):
        raise Invalid(
            "other_parent", f"the new charter is not a successor of the charter {parent.digest}"
        )
    return charter


def build_action(value: object, *, private: bool) -> dict[str, Json]:
    """Wrap `value` as an action. A private one is salted, so that its digest reveals nothing."""
    salt = keys.encode_base64url(os.urandom(32)) if private else None
    action = {"kind": _ACTION_KIND, "salt": salt, "value": validate_json(value, "the action")}
    try:
        _encode_action(action)
    except Invalid:
        max_depth = limits.MAX_ACTION_NESTING_DEPTH - 1
        raise InputError(f"the action is nested over {max_depth} deep") from None
    encode_with_size_limit(action["value"], "the action")
    return action


def build_proposal_draft(
    council_id: str,
    charter: Charter,
    rule_name: str,
    title: str,
    action_digest: str,
    sealed_digest: str | None,
    expires: int,
    round_number: int = 0,
) -> Draft:
    if not title.strip():
        raise InputError(
            f"the title is blank; it must have 1 to {limits.MAX_TITLE_CHARS} characters"
        )
    if len(title) > limits.MAX_TITLE_CHARS:
        raise InputError(
            f"the title has {len(title):,} characters, and the limit is {limits.MAX_TITLE_CHARS}"
        )
    body: dict[str, Json] = {
        "council": council_id,
        "charter": charter.digest,
        "rule": rule_name,
        "title": title,
        "action": action_digest,
        "sealed": sealed_digest,
        "nonce": generate_nonce(),
    }
    if round_number:
        body["round"] = round_number
    topic = get_proposal_topic(council_id, charter.digest, rule_name)
    return Draft("announce", topic, body, expires=expires)


def check_vote(vote: str, reason: str | None) -> None:
    if vote not in VOTES:
        raise InputError(f"the vote {quote_untrusted(str(vote))} is not one of {', '.join(VOTES)}")
    check_reason(reason)


def check_reason(reason: str | None) -> None:
    if reason is not None and len(reason) > limits.MAX_REASON_CHARS:
        raise InputError(
            f"the reason has {len(reason):,} characters, and the limit is {limits.MAX_REASON_CHARS}"
        )


def build_ballot_draft(
    proposal_digest: str, vote: str, counter: int, domain: str, reason: str | None = None
) -> Draft:
    check_vote(vote, reason)
    body = {
        "proposal": proposal_digest,
        "vote": vote,
        "counter": counter,
        "domain": domain,
        "reason": reason,
    }
    return Draft("announce", get_ballot_topic(proposal_digest), body)


def describe_counted_ballots(count: BallotCount) -> dict[str, Json]:
    """Return the `ballots` field of a mint or a receipt; omit it above `MAX_COUNTED_BALLOTS`."""
    digests = sorted(ballot.digest for ballot in count.decisive_ballots)
    return {"ballots": digests} if len(digests) <= limits.MAX_COUNTED_BALLOTS else {}


def has_valid_ballot_digests(body: dict[str, Json]) -> bool:
    digests = body.get("ballots", [])
    return type(digests) is list and all(map(is_digest, digests))


def _encode_action(action: Json) -> bytes:
    # The remaining levels of nesting are reserved for the files that contain an action.
    reserved_depth = limits.MAX_NESTING_DEPTH - limits.MAX_ACTION_NESTING_DEPTH
    return encode_canonical(action, depth=reserved_depth + 1)
