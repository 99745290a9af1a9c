"""Ballots that a passkey signs and any node carries. See `spec/passkeys.md`."""

from dataclasses import asdict, dataclass

from vera.council import passkeys, records
from vera.council.charter import Charter, is_seat
from vera.council.passkeys import Assertion
from vera.council.tally import VOTES, Ballot
from vera.errors import Invalid
from vera.wire.canonical import Json, to_safe_integer
from vera.wire.envelope import Draft, Envelope
from vera.wire.validators import (
    build_record_topic,
    compute_digest,
    has_exact_fields,
    is_digest,
    is_timestamp,
    raise_ill_formed,
)

KIND = "vera/passkey-ballot"

_STATEMENT_FIELDS = {"kind", "council", "proposal", "seat", "vote", "counter", "reason", "ts"}


@dataclass(frozen=True, slots=True)
class BallotStatement:
    """What a passkey signs. It has every value that affects a count."""

    council: str
    proposal: str
    seat: str  # the member's key, or the `id` of a member who has none
    vote: str
    counter: int
    reason: str | None
    ts: int

    @property
    def digest(self) -> str:
        return compute_digest(self.to_json())

    @property
    def challenge(self) -> bytes:
        return bytes.fromhex(self.digest)

    def to_json(self) -> dict[str, Json]:
        return {"kind": KIND, **asdict(self)}


@dataclass(frozen=True, slots=True)
class PasskeyBallot:
    """A well-formed record whose assertion has not been verified."""

    statement: BallotStatement
    assertion: Assertion
    line: bytes = b""


def get_passkey_ballot_topic(proposal_digest: str) -> str:
    return build_record_topic("passkey-ballot", proposal_digest)


def has_passkey_ballot_topic(envelope: Envelope) -> bool:
    return (envelope.topic or "").startswith(get_passkey_ballot_topic(""))


def parse_statement(fields: Json) -> BallotStatement:
    if not has_exact_fields(fields, _STATEMENT_FIELDS):
        raise_ill_formed("a passkey ballot")
    counter = to_safe_integer(fields["counter"])
    reason = fields["reason"]
    if not (
        fields["kind"] == KIND
        and is_digest(fields["council"])
        and is_digest(fields["proposal"])
        and is_seat(fields["seat"])
        and fields["vote"] in VOTES
        and counter is not None
        and records.is_reason(reason)
        and is_timestamp(fields["ts"])
    ):
        raise_ill_formed("a passkey ballot")
    return BallotStatement(
        council=fields["council"],
        proposal=fields["proposal"],
        seat=fields["seat"],
        vote=fields["vote"],
        counter=counter,
        reason=reason,
        ts=int(fields["ts"]),
    )


def parse_passkey_ballot(envelope: Envelope, fields: Json) -> PasskeyBallot:
    body = records.parse_record_body(envelope, fields, {"ballot", "assertion"}, "a passkey ballot")
    statement = parse_statement(body["ballot"])
    if envelope.topic != get_passkey_ballot_topic(statement.proposal):
        raise_ill_formed("a passkey ballot")
    return PasskeyBallot(statement, passkeys.parse_assertion(body["assertion"]), envelope.line)


def verify_passkey_ballot(
    record: PasskeyBallot, charter: Charter, proposal: records.Proposal
) -> Ballot:
    """Return the ballot to count on `proposal`, or raise `Invalid`."""
    statement = record.statement
    if (statement.council, statement.proposal) != (proposal.council, proposal.digest):
        raise Invalid("bad_assertion", f"the ballot is not on the proposal {proposal.digest}")
    passkey = charter.get_passkey(statement.seat, record.assertion.credential)
    if passkey is None:
        raise Invalid("bad_assertion", "the charter does not list that passkey for that member")
    digest = statement.digest
    passkeys.verify_assertion(passkey, record.assertion, bytes.fromhex(digest))
    # `seq` stays 0, because the carrier's chain does not order the voter's ballots.
    return Ballot(
        voter=statement.seat,
        vote=statement.vote,
        counter=statement.counter,
        domain=charter.electorate[statement.seat],
        ts=statement.ts,
        untrusted_reason=statement.reason,
        line=record.line,
        digest=digest,
        credential=passkey.id,
    )


def build_passkey_ballot_draft(record: PasskeyBallot) -> Draft:
    body = {"ballot": record.statement.to_json(), "assertion": record.assertion.to_json()}
    return Draft("announce", get_passkey_ballot_topic(record.statement.proposal), body)
