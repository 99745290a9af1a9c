"""The rules that let a member vote yes on more than one amendment of a charter.

Amendments of one charter are ordered by round, and two conflict if they propose different
charters. A yes is also a promise never to sign a yes on an earlier conflicting amendment, as in
single-decree Paxos. See `spec/council.md`, Rounds.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence, Set

from vera.council.decision import Decision
from vera.council.tally import YES, Ballot, BallotCount


def is_later_conflict(candidate: Decision, amendment: Decision) -> bool:
    """Return whether `candidate` is in a later round than `amendment` and conflicts with it."""
    if candidate.proposal.action == amendment.proposal.action:
        return False
    return _get_order(candidate) > _get_order(amendment)


def find_promised_members(amendment: Decision, amendments: Sequence[Decision]) -> frozenset[str]:
    """Return the members who have no yes on `amendment`, and have promised never to sign one."""
    promised = {ballot.voter for ballot in _list_promises(amendment, amendments)}
    promised |= amendment.promised_members
    return frozenset(key for key in promised if amendment.count.get_vote(key) != YES)


def find_blocking_amendment(
    member: str, amendment: Decision, amendments: Sequence[Decision]
) -> Decision | None:
    """Return an amendment on which a yes from `member` forbids its yes on `amendment`."""
    for other in amendments:
        if other.count.get_vote(member) == YES and _forbids_yes(other, amendment, amendments):
            return other
    return None


def find_blocking_recovery_vote(
    recovery_key: str, amendment: Decision, amendments: Sequence[Decision]
) -> Decision | None:
    """Like `find_blocking_amendment`, ignoring each yes that `recovery_key` did not sign."""
    own_amendments = [other for other in amendments if recovery_key in _find_yes_signers(other)]
    return next(
        (other for other in own_amendments if _forbids_yes(other, amendment, amendments)), None
    )


def find_overriding_amendment(
    member: str, amendment: Decision, amendments: Sequence[Decision]
) -> Decision | None:
    """Return an unblocked conflict on which another member's recovery key contradicts its yes."""
    signers = _find_yes_signers(amendment)
    for other in amendments:
        if other.proposal.action == amendment.proposal.action:
            continue
        is_contradicted = any(
            ballot.recovery_key
            and ballot.recovery_key not in signers
            and ballot.voter != member
            and amendment.count.get_vote(ballot.voter) == YES
            for ballot in _find_yes_signers(other).values()
        )
        if is_contradicted and not _is_blocked(other, amendments):
            return other
    return None


def get_next_round(amendments: Sequence[Decision]) -> int:
    """Return a round above that of every amendment on which a member may vote yes.

    Members vote yes only if the round is less than `len(amendments)`, so a new amendment can
    always use a higher round.
    """
    return len(amendments)


def resolve_conflict(
    amendments: Sequence[Decision],
    ordered_keys: Container[str],
    absent_seats: Set[str] = frozenset(),
) -> list[Decision]:
    """Return the amendments that pass without each yes that provably violates these rules.

    `ordered_keys` are those whose chain is fully stored and has no fork. For any other key, `seq`
    does not prove which ballot came first. Members count `absent_seats` as having promised.
    """
    passed_amendments = [amendment for amendment in amendments if amendment.approved]

    def passes_recount(amendment: Decision) -> bool:
        # No honest key signs a yes after a promise, or after its yes on an unblockable conflict.
        commitments = _list_promises(amendment, amendments)
        excluded_seats = {seat for seat in absent_seats if amendment.count.get_vote(seat) != YES}
        for other in passed_amendments:
            if is_later_conflict(amendment, other) and _is_unblockable(
                other, amendments, ordered_keys, excluded_seats
            ):
                commitments.extend(ballot for ballot in other.count.ballots if ballot.vote == YES)
        first_seqs = _find_first_seqs(commitments)
        return _passes_with(
            amendment,
            lambda ballot: (
                ballot.signer not in ordered_keys
                or ballot.seq <= first_seqs.get(ballot.signer, ballot.seq)
            ),
        )

    return list(filter(passes_recount, passed_amendments))


def _is_unblockable(
    amendment: Decision,
    amendments: Sequence[Decision],
    ordered_keys: Container[str],
    excluded_seats: Container[str],
) -> bool:
    """Return whether it passes on the yes ballots that precede every promise of their member."""
    promises = _list_promises(amendment, amendments)
    first_seqs = _find_first_seqs(promises)
    promising_keys = defaultdict(set)
    for promise in promises:
        promising_keys[promise.voter].add(promise.signer)

    def precedes_promises(ballot: Ballot) -> bool:
        if ballot.voter in excluded_seats:
            return False
        if ballot.credential is not None:
            return not promising_keys[ballot.voter]
        return (
            ballot.signer in ordered_keys
            and promising_keys[ballot.voter] <= {ballot.signer}
            and ballot.seq <= first_seqs.get(ballot.signer, ballot.seq)
        )

    return _passes_with(amendment, precedes_promises)


def _find_first_seqs(ballots: list[Ballot]) -> dict[str, int]:
    """Return the lowest `seq` of each signer."""
    newest_first = sorted(ballots, key=lambda ballot: -ballot.seq)
    return {ballot.signer: ballot.seq for ballot in newest_first}


def _passes_with(amendment: Decision, is_counted: Callable[[Ballot], bool]) -> bool:
    count = amendment.count
    ballots = filter(is_counted, count.ballots)
    recount = BallotCount(count.electorate, count.rules, ballots, count.proposer, irrevocable=True)
    return recount.tally.approved


def _forbids_yes(approved: Decision, amendment: Decision, amendments: Sequence[Decision]) -> bool:
    """Return whether a yes on `approved` forbids its signer a yes on `amendment`."""
    if is_later_conflict(approved, amendment):
        return True
    return is_later_conflict(amendment, approved) and not _is_blocked(approved, amendments)


def _is_blocked(amendment: Decision, amendments: Sequence[Decision]) -> bool:
    return not amendment.count.can_pass(find_promised_members(amendment, amendments))


def _find_yes_signers(amendment: Decision) -> dict[str, Ballot]:
    return {ballot.signer: ballot for ballot in amendment.count.ballots if ballot.vote == YES}


def _list_promises(amendment: Decision, amendments: Sequence[Decision]) -> list[Ballot]:
    """List the ballots after which an honest member signs no yes on `amendment`."""
    promises = [ballot for ballot in amendment.count.ballots if ballot.vote != YES]
    for other in amendments:
        if is_later_conflict(other, amendment):
            promises.extend(ballot for ballot in other.count.ballots if ballot.vote == YES)
    return promises


def _get_order(amendment: Decision) -> tuple[int, str]:
    return amendment.proposal.round, amendment.proposal.digest
