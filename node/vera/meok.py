"""MEOK attestations. Their votes are unsigned, so they prove only the issuer's claim."""

import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256

from vera import limits
from vera.council.tally import BFT, VOTES, Ballot, BallotCount, Rule
from vera.errors import InputError, Invalid
from vera.text.escaping import escape_untrusted
from vera.text.formatting import format_timestamp
from vera.wire import keys
from vera.wire.canonical import Json

VOTERS = ("m2_cowork_claude", "m3_jeeves_strategic", "m4_keystone_engineer", "orion_substrate")

_UNSIGNED_FIELDS = ("public_key", "signature", "kid")
_STRING_FIELDS = (
    "proposal_id",
    "title",
    "issuer",
    "attestation_id",
    "decided_at",
    *_UNSIGNED_FIELDS,
)
_VOTE_FIELDS = ("voter", "vote", "ts")


@dataclass(frozen=True)
class MeokVerification:
    reason: str
    detail: str
    valid: bool = False  # MEOK's definition: correctly signed, passed and not expired.
    proposal_id: str = ""
    bft_passed: bool = False
    voter_count: int = 0
    expired: bool = False
    signed_by: str = ""

    def __bool__(self) -> bool:
        return self.valid

    def to_json(self) -> dict[str, Json]:
        return {
            "reason": self.reason,
            "detail": self.detail,
            "valid": self.valid,
            "proposal_id": self.proposal_id,
            "bft_passed": self.bft_passed,
            "voter_count": self.voter_count,
            "expired": self.expired,
            "signed_by": self.signed_by,
            "approved": self.bft_passed,
            "assurance": "issuer_only",
        }


@dataclass(frozen=True)
class _Attestation:
    """A well-formed attestation whose signature has not been verified."""

    public_key: bytes
    signature: bytes
    ballot_count: BallotCount
    claimed_passed: Json
    claimed_approvals: Json
    decided_at_ms: int


def is_meok(document: Json) -> bool:
    return isinstance(document, dict) and "bft_passed" in document


def parse_issuer_key(text: str) -> str:
    """Return a key in base64url. `text` is in base64url or in MEOK's hexadecimal."""
    text = text.strip()
    if re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return keys.encode_base64url(bytes.fromhex(text))
    if not keys.is_key(text):
        raise InputError("an issuer's key must be 64 hex digits, or a node's full key")
    return text


def parse_votes(response: Json) -> list[dict[str, str]]:
    """Return the votes of `VOTERS` in the `response` of an SOV3 server.

    A malformed vote raises `Invalid`. It is not skipped, because it could be a rejection.
    """
    entries = _find_vote_list(response)
    if entries is None or not all(isinstance(entry, dict) for entry in entries):
        raise Invalid("bad_reply", "the response has no list of votes")
    votes = []
    for entry in entries:
        if entry.get("voter") not in VOTERS:
            continue
        vote = {name: entry.get(name) for name in _VOTE_FIELDS}
        if not isinstance(vote["ts"], str) or str(vote["vote"]).lower() not in VOTES:
            raise Invalid("bad_reply", f"a vote of {vote['voter']} has an invalid `ts` or `vote`")
        votes.append(vote)
    return votes


def count_votes(votes: Sequence[dict[str, str]]) -> BallotCount:
    """Count the latest vote of each voter.

    If a voter has a vote with an unparsable `ts`, all of its votes count as simultaneous. They are
    then void if they differ.
    """
    timestamps_ms = [_parse_timestamp_ms(vote["ts"]) for vote in votes]
    undated_voters = set()
    for vote, timestamp_ms in zip(votes, timestamps_ms, strict=True):
        if timestamp_ms is None:
            undated_voters.add(vote["voter"])
    ballots = []
    for vote, timestamp_ms in zip(votes, timestamps_ms, strict=True):
        # The timestamp serves as the ballot's counter. MEOK votes have no domain.
        counter = 0
        if timestamp_ms is not None and vote["voter"] not in undated_voters:
            counter = timestamp_ms
        ballots.append(Ballot(vote["voter"], vote["vote"].lower(), counter, "", 0))
    domains_by_voter = dict.fromkeys(VOTERS, "")
    return BallotCount(domains_by_voter, [Rule(BFT)], ballots)


def seal_votes(
    proposal_id: str, votes: list[dict[str, str]], signer: keys.Signer, now_ms: int
) -> dict[str, Json]:
    """Count `votes`, and return a MEOK attestation of the result that `signer` has signed."""
    tally = count_votes(votes).tally
    signed_fields = {
        "proposal_id": proposal_id,
        "title": "",
        "issuer": "vera",
        "attestation_id": str(uuid.uuid4()),
        "bft_passed": tally.approved,
        "voter_count": tally.approvals,
        "votes": votes,
        "decided_at": format_timestamp(now_ms),
    }
    public_key = keys.decode_base64url(signer.key)
    return signed_fields | {
        "public_key": public_key.hex(),
        "signature": signer.sign(_encode_signed_fields(signed_fields)).hex(),
        "kid": _compute_key_id(public_key),
    }


def verify_meok(
    document: Json,
    issuer_keys: Sequence[str],
    now_ms: int,
    max_age_ms: int = limits.MAX_BALLOT_AGE_MS,
) -> MeokVerification:
    """Verify that one of `issuer_keys` signed `document`. Failures are reported in the result."""
    try:
        attestation = _verify_attestation(document, issuer_keys)
    except Invalid as error:
        return MeokVerification(error.kind, error.message)
    decision_time = format_timestamp(attestation.decided_at_ms)
    if attestation.decided_at_ms > now_ms + limits.MAX_CLOCK_SKEW_MS:
        return MeokVerification("future_date", f"`decided_at` is {decision_time}, in the future")
    tally = attestation.ballot_count.tally
    is_expired = attestation.decided_at_ms < now_ms - max_age_ms
    return MeokVerification(
        reason="too_old" if tally.approved and is_expired else tally.reason,
        detail=f"its issuer says that {tally.approvals} of {len(VOTERS)} approved at "
        f"{decision_time}; the votes themselves are unsigned",
        valid=tally.approved and not is_expired,
        proposal_id=escape_untrusted(document["proposal_id"][: limits.MAX_QUOTED_CHARS]),
        bft_passed=tally.approved,
        voter_count=tally.approvals,
        expired=is_expired,
        signed_by=document["kid"],
    )


def _verify_attestation(document: Json, issuer_keys: Sequence[str]) -> _Attestation:
    try:
        attestation = _parse_attestation(document)
    except ValueError, TypeError, LookupError, Invalid:
        raise Invalid("malformed", "the document is not a MEOK attestation") from None
    key = keys.encode_base64url(attestation.public_key)
    if key not in issuer_keys:
        raise Invalid("unknown_sealer", "`public_key` is not the key of a trusted issuer")
    has_valid_key_id = document["kid"] == _compute_key_id(attestation.public_key)
    if not has_valid_key_id or not keys.is_signed(
        key, _encode_signed_fields(document), attestation.signature
    ):
        raise Invalid("bad_seal", "the attestation was modified after it was signed")
    tally = attestation.ballot_count.tally
    if (
        attestation.claimed_passed != tally.approved
        or attestation.claimed_approvals != tally.approvals
    ):
        raise Invalid("result_mismatch", "`bft_passed` or `voter_count` does not match `votes`")
    return attestation


def _parse_attestation(document: Json) -> _Attestation:
    for name in _STRING_FIELDS:
        if not isinstance(document[name], str):
            raise TypeError(f"`{name}` is not a string")
    decided_at_ms = _parse_timestamp_ms(document["decided_at"])
    if decided_at_ms is None:
        raise ValueError("`decided_at` is not an ISO 8601 time")
    return _Attestation(
        public_key=bytes.fromhex(document["public_key"]),
        signature=bytes.fromhex(document["signature"]),
        ballot_count=count_votes(parse_votes(list(document["votes"]))),
        claimed_passed=document["bft_passed"],
        claimed_approvals=document["voter_count"],
        decided_at_ms=decided_at_ms,
    )


def _find_vote_list(response: Json) -> list[Json] | None:
    """Find the votes, which are `response` itself or are nested in `votes`, `data` or `result`."""
    candidates = [response]
    if isinstance(response, dict):
        candidates = [response.get(name) for name in ("votes", "data", "result")]
    for candidate in candidates:
        votes = candidate.get("votes") if isinstance(candidate, dict) else candidate
        if isinstance(votes, list):
            return votes
    return None


def _encode_signed_fields(document: dict[str, Json]) -> bytes:
    fields = {name: value for name, value in document.items() if name not in _UNSIGNED_FIELDS}
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


def _compute_key_id(public_key: bytes) -> str:
    return f"meok-bft-{sha256(public_key).hexdigest()[:16]}"


def _parse_timestamp_ms(text: str) -> int | None:
    try:
        date_time = datetime.fromisoformat(text)
        # A time without a zone is UTC, so that the result does not depend on the verifier's zone.
        if date_time.tzinfo is None:
            date_time = date_time.replace(tzinfo=UTC)
        return int(date_time.timestamp() * 1000)
    except ValueError, OverflowError:
        return None
