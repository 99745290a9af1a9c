"""The checks that a node makes before it signs a ballot."""

from typing import NoReturn

from vera import limits
from vera.council import rounds
from vera.council.charter import Charter
from vera.council.decision import Decision
from vera.council.tally import YES, Reason
from vera.errors import Refused
from vera.remedies import Remedy
from vera.text.escaping import quote_untrusted
from vera.wire.keys import Signer

_MAX_NAMES_IN_MESSAGE = 10


def refuse_ballot(kind: str, explanation: str) -> NoReturn:
    raise Refused(f"no ballot was signed: {explanation}", kind=str(kind))


def find_recovered_seat(charter: Charter, recovery_signer: Signer) -> str:
    seat = charter.find_recovered_seat(recovery_signer.key)
    if seat is None:
        raise Refused("the charter records this recovery key for no member", kind="not_a_member")
    return seat


def check_voter(decision: Decision, key: str, *, is_revoked: bool) -> None:
    """Raise `Refused` if no ballot from `key` would count."""
    if key not in decision.charter.electorate:
        refuse_ballot("not_a_member", "this key is not in the proposal's electorate")
    if decision.end_reason:
        refuse_ballot(decision.end_reason, decision.explain_reason(decision.end_reason))
    if is_revoked:
        refuse_ballot("revoked", "this key is revoked or retired")
    if key in decision.count.void_ballots:
        refuse_ballot("void", "two of this key's ballots conflict, which voids it on this proposal")


def check_signing_method(decision: Decision, seat: str, *, uses_passkey: bool) -> None:
    """Raise `Refused` unless `seat` uses a passkey exactly if the charter lists one for it."""
    seat_passkeys = decision.charter.passkeys.get(seat, ())
    if uses_passkey and not seat_passkeys:
        refuse_ballot("no_passkey", "the proposal's charter lists no passkey for this member")
    if seat_passkeys and not uses_passkey:
        origins = " or ".join(sorted({passkey.origin for passkey in seat_passkeys}))
        raise Refused(
            "no ballot was signed: this member votes with a passkey, and its key cannot vote",
            Remedy.VOTE_WITH_PASSKEY.with_values(origins=origins),
            kind="passkey_required",
        )


def check_deadline(decision: Decision, vote: str, now: int) -> None:
    deadline = decision.proposal.expires
    if vote != YES:
        # Refusals of an expired amendment let its yes voters vote for a conflicting amendment.
        if decision.proposal.is_amendment:
            return
        # A refusal must still reach nodes whose clocks are behind.
        deadline += limits.MAX_LATE_REFUSAL_MS
    if now > deadline:
        refuse_ballot(Reason.PROPOSAL_EXPIRED, decision.explain_reason(Reason.PROPOSAL_EXPIRED))


def check_amendment_ballot(
    amendment: Decision,
    amendments: list[Decision],
    seat: str,
    vote: str,
    recovery_key: str | None = None,
) -> None:
    """Raise `Refused` if `vote` would violate the rules in `rounds`, given `amendments`.

    The signer is `recovery_key`, or else the key or a passkey of `seat`.
    """
    if recovery_key:
        has_voted = any(ballot.signer == recovery_key for ballot in amendment.count.ballots)
    else:
        has_voted = seat in amendment.count.effective_ballots
    if has_voted:
        refuse_ballot(
            "irrevocable", "this key has voted on this amendment, and that is irrevocable"
        )
    if vote != YES:
        return
    if amendment.proposal.round >= rounds.get_next_round(amendments):
        refuse_ballot(
            "round_too_high",
            f"its round is {amendment.proposal.round}, but only {len(amendments)} "
            "amendments of this charter are stored here; sync, or propose it again",
        )
    if recovery_key:
        has_promised = seat in rounds.find_promised_members(amendment, amendments)
        if has_promised and amendment.proposal.proposer != recovery_key:
            refuse_ballot(
                "rival_amendment",
                "this seat's key has refused it; propose it again with the recovery key",
            )
        blocking_amendment = rounds.find_blocking_recovery_vote(recovery_key, amendment, amendments)
    else:
        blocking_amendment = rounds.find_blocking_amendment(seat, amendment, amendments)
    if blocking_amendment is not None:
        refuse_ballot(
            "rival_amendment", _format_blocking_reason(blocking_amendment, amendment, amendments)
        )
    overriding_amendment = rounds.find_overriding_amendment(seat, amendment, amendments)
    if overriding_amendment is not None:
        refuse_ballot(
            "rival_amendment",
            "a yes on it may be a thief's, because that member's recovery key has voted yes on "
            f"the amendment {overriding_amendment.proposal.digest[:16]}; vote on that one first",
        )


def _format_blocking_reason(
    blocking_amendment: Decision, amendment: Decision, amendments: list[Decision]
) -> str:
    blocking_id = blocking_amendment.proposal.digest[:16]
    if rounds.is_later_conflict(blocking_amendment, amendment):
        return (
            f"this key voted yes on the later amendment {blocking_id}; "
            "to vote for this charter instead, propose it again"
        )
    promised_members = rounds.find_promised_members(blocking_amendment, amendments)
    undecided_names = [
        quote_untrusted(name)
        for key, name in blocking_amendment.charter.names.items()
        if key not in promised_members and blocking_amendment.count.get_vote(key) != YES
    ]
    return (
        f"this key voted yes on the amendment {blocking_id}, which can still pass; vote again "
        "after enough of these members have voted no on it or yes on this one: "
        + ", ".join(undecided_names[:_MAX_NAMES_IN_MESSAGE])
    )
