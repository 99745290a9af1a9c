"""Ballots (spec/council.md, "Ballot") and passkey ballots (spec/passkeys.md)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from vera_recount.charter import Charter
from vera_recount.crypto import compute_sha256, encode_canonical
from vera_recount.errors import require
from vera_recount.passkey import ASSERTION_SHAPE, is_valid_assertion
from vera_recount.records import format_topic, verify_record
from vera_recount.shapes import DIGEST, INTEGER, KEY, MEMBER_ID, NAME, TIMESTAMP, ObjectShape


class Vote(StrEnum):
    YES = "yes"
    NO = "no"
    ABSTAIN = "abstain"


@dataclass(frozen=True)
class Ballot:
    voter: str  # the seat; or a recovery key, which `Tally` resolves
    proposal_digest: str
    vote: Vote
    counter: int
    domain: str
    timestamp: int


_VOTE_SHAPE: ObjectShape = {
    "proposal": DIGEST,
    "vote": tuple(vote.value for vote in Vote),
    "counter": INTEGER,
    "reason": (None, re.compile("(?s).{0,500}")),
}
_BODY_SHAPE = _VOTE_SHAPE | {"domain": NAME}
_STATEMENT_SHAPE = _VOTE_SHAPE | {
    "kind": "vera/passkey-ballot",
    "council": DIGEST,
    "seat": (KEY, MEMBER_ID),
    "ts": TIMESTAMP,
}
_PASSKEY_BODY_SHAPE: ObjectShape = {"ballot": _STATEMENT_SHAPE, "assertion": ASSERTION_SHAPE}


def parse_ballots(envelopes: Iterable[Any], council_id: str, charter: Charter) -> list[Ballot]:
    """Return the ballots to count under `charter`. Raise CheckError if an envelope is ill-formed.

    The result omits passkey ballots that do not verify, and ballots that the key of a seat with
    passkeys has signed. `Tally` drops those that name another proposal.
    """
    ballots = []
    for envelope in envelopes:
        if _has_passkey_body(envelope):
            passkey_ballot = _verify_passkey_ballot(envelope, council_id, charter)
            if passkey_ballot is not None:
                ballots.append(passkey_ballot)
        else:
            key_ballot = _parse_key_ballot(envelope)
            if key_ballot.voter not in charter.passkeys:
                ballots.append(key_ballot)
    return ballots


def _has_passkey_body(envelope: Any) -> bool:
    body = envelope.get("body") if isinstance(envelope, dict) else None
    return isinstance(body, dict) and "assertion" in body


def _verify_passkey_ballot(envelope: Any, council_id: str, charter: Charter) -> Ballot | None:
    """Return None if `envelope` is well-formed, but does not verify."""
    record = verify_record(envelope, "a passkey ballot", body_shape=_PASSKEY_BODY_SHAPE)
    statement = record.body["ballot"]
    assertion = record.body["assertion"]
    expected_topic = format_topic("passkey-ballot", statement["proposal"])
    require(record.topic == expected_topic, f"a passkey ballot's 'topic' is not {expected_topic}")

    seat = statement["seat"]
    passkey = charter.passkeys.get(seat, {}).get(assertion["credential"])
    if passkey is None or statement["council"] != council_id:
        return None
    challenge = compute_sha256(encode_canonical(statement))
    if not is_valid_assertion(assertion, passkey, challenge):
        return None
    # The carrier chooses the record's sender and `ts`, so neither is used.
    return Ballot(
        voter=seat,
        proposal_digest=statement["proposal"],
        vote=Vote(statement["vote"]),
        counter=statement["counter"],
        domain=charter.member_domains[seat],
        timestamp=statement["ts"],
    )


def _parse_key_ballot(envelope: Any) -> Ballot:
    record = verify_record(envelope, "a ballot", body_shape=_BODY_SHAPE)
    expected_topic = format_topic("ballot", record.body["proposal"])
    require(record.topic == expected_topic, f"a ballot's 'topic' is not {expected_topic}")
    return Ballot(
        voter=record.sender,
        proposal_digest=record.body["proposal"],
        vote=Vote(record.body["vote"]),
        counter=record.body["counter"],
        domain=record.body["domain"],
        timestamp=record.timestamp,
    )
