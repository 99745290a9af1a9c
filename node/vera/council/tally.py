"""Counts ballots against a rule. Councils, scenarios and imported votes all use this module."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from vera import limits

YES = "yes"
NO = "no"
ABSTAIN = "abstain"
VOTES = (YES, NO, ABSTAIN)
# `BallotCount.get_vote` returns one of these for a member who has no effective ballot.
VOID = "void"
REVOKED = "revoked"
SILENT = "silent"

BFT = "bft"  # the threshold "more than two thirds"


class Reason(StrEnum):
    """Why a proposal is, or is not, approved. The values appear in signed records."""

    APPROVED = "approved"
    INSUFFICIENT_REQUIRED_DOMAINS = "insufficient_required_domains"
    QUORUM_FAILED = "quorum_failed"
    DOMAIN_ASSENT_FAILED = "domain_assent_failed"
    THRESHOLD_FAILED = "threshold_failed"
    TOO_OLD = "too_old"
    FUTURE_DATE = "future_date"
    PROPOSAL_EXPIRED = "proposal_expired"
    SUPERSEDED = "superseded"
    COUNCIL_FROZEN = "council_frozen"
    WITHDRAWN = "withdrawn"


class Ballot(NamedTuple):
    voter: str
    vote: str
    counter: int  # a voter's ballot with a higher counter replaces one with a lower counter
    domain: str
    ts: int
    untrusted_reason: str | None = None
    line: bytes = b""  # the envelope that carries the ballot
    digest: str = ""  # of that envelope; for a passkey ballot, of its statement
    seq: int = 0
    credential: str | None = None  # the id of the passkey that signed it, if one did
    recovery_key: str | None = None  # the recovery key of `voter`, if that key signed it

    @property
    def signer(self) -> str:
        """The key in whose chain `seq` is a position."""
        return self.recovery_key or self.voter


@dataclass(slots=True)
class Rule:
    threshold: str | int  # `BFT`, a fraction in lowest terms, or a number of approvals
    required_domains: Sequence[str] = ()
    require_domain_assent: bool = False
    approvals_per_domain: Mapping[str, int] = field(default_factory=dict)
    proposer_votes: bool = True

    def get_required_approvals(self, electorate_size: int) -> int:
        if isinstance(self.threshold, int):
            return self.threshold
        if self.threshold == BFT:
            return 2 * electorate_size // 3 + 1
        numerator_text, _, denominator_text = self.threshold.partition("/")
        numerator = int(numerator_text)
        denominator = int(denominator_text or 1)
        rounded_up = (numerator * electorate_size + denominator - 1) // denominator
        return max(1, rounded_up)

    @property
    def domain_minimums(self) -> dict[str, int]:
        """The minimum number of approvals from each domain that has one."""
        minimums = {}
        if self.require_domain_assent:
            minimums = dict.fromkeys(self.required_domains, 1)
        minimums.update(self.approvals_per_domain)
        return minimums


class Tally(NamedTuple):
    reason: Reason
    approvals: int
    needed: int
    missing_domains: list[str]
    rule: Rule

    @property
    def approved(self) -> bool:
        return self.reason is Reason.APPROVED


def apply_rule(
    electorate: Mapping[str, str],
    rule: Rule,
    approvers: Collection[str],
    proposer: str | None = None,
) -> Tally:
    """Decide whether the yes votes of `approvers` satisfy `rule`.

    `electorate` maps each member's key to its domain.
    """
    approving_domains = [
        electorate[key] for key in approvers if rule.proposer_votes or key != proposer
    ]
    required_approvals = rule.get_required_approvals(len(electorate))
    missing_domains = [
        domain
        for domain, minimum in rule.domain_minimums.items()
        if approving_domains.count(domain) < minimum
    ]
    if rule.require_domain_assent and len(rule.required_domains) < 2:
        reason = Reason.INSUFFICIENT_REQUIRED_DOMAINS
    elif not set(electorate.values()).issuperset(rule.required_domains):
        reason = Reason.QUORUM_FAILED
    elif missing_domains:
        reason = Reason.DOMAIN_ASSENT_FAILED
    elif len(approving_domains) < required_approvals:
        reason = Reason.THRESHOLD_FAILED
    else:
        reason = Reason.APPROVED
    return Tally(reason, len(approving_domains), required_approvals, missing_domains, rule)


class BallotCount:
    """The count of the ballots on one proposal, which must satisfy every rule in `rules`."""

    def __init__(
        self,
        electorate: Mapping[str, str],
        rules: Sequence[Rule],
        ballots: Iterable[Ballot],
        proposer: str | None = None,
        *,
        irrevocable: bool = False,
        revoked: Container[str] = (),
    ) -> None:
        """Select one effective ballot for each voter, and apply the rules.

        With `irrevocable`, a yes overrides the voter's other ballots. Otherwise the ballot with the
        highest counter applies. The ballots of `revoked` keys are dropped, but their seats stay in
        the electorate.
        """
        self.electorate = electorate
        self.rules = rules
        self.proposer = proposer
        self._revoked = revoked
        self.ballots = [
            ballot
            for ballot in ballots
            if ballot.voter in electorate and ballot.voter not in revoked
        ]
        self.void_ballots = {} if irrevocable else _find_conflicting_ballots(self.ballots)

        # After sorting, each voter's highest-ranked ballot comes last and overwrites the others.
        self.ballots.sort(key=_rank_by_vote if irrevocable else _rank_by_counter)
        self.effective_ballots = {
            ballot.voter: ballot
            for ballot in self.ballots
            if ballot.domain == electorate[ballot.voter] and ballot.voter not in self.void_ballots
        }
        self._approvals = [
            ballot for ballot in self.effective_ballots.values() if ballot.vote == YES
        ]
        self.tally = self._apply_rules([ballot.voter for ballot in self._approvals])

    @property
    def decisive_ballots(self) -> list[Ballot]:
        """The smallest set of ballots that gives this same count."""
        ballots = list(self.effective_ballots.values())
        for conflicting_pair in self.void_ballots.values():
            ballots.extend(conflicting_pair)
        return ballots

    def get_vote(self, key: str) -> str:
        """Return one of `VOTES`, or `REVOKED`, `VOID` or `SILENT`."""
        if key in self.effective_ballots:
            return self.effective_ballots[key].vote
        if key in self._revoked:
            return REVOKED
        return VOID if key in self.void_ballots else SILENT

    def can_pass(self, excluded: Container[str] = ()) -> bool:
        """Return whether it passes if all but no, void, revoked and `excluded` voters approve."""
        possible_approvers = [
            key
            for key in self.electorate
            if key not in excluded and self.get_vote(key) not in (NO, VOID, REVOKED)
        ]
        return self._apply_rules(possible_approvers).approved

    def get_staleness_reason(self, now: int, max_age_ms: int) -> Reason | None:
        """Return why the approval depends on a ballot that is too old or dated in the future."""
        recent_approvals = [ballot for ballot in self._approvals if ballot.ts >= now - max_age_ms]
        if not self._passes_with_only(recent_approvals):
            return Reason.TOO_OLD
        latest_valid_ts = now + limits.MAX_CLOCK_SKEW_MS
        valid_approvals = [ballot for ballot in recent_approvals if ballot.ts <= latest_valid_ts]
        if not self._passes_with_only(valid_approvals):
            return Reason.FUTURE_DATE
        return None

    def _passes_with_only(self, approvals: Sequence[Ballot]) -> bool:
        """Return whether an approved count stays approved with this subset of its approvals."""
        if len(approvals) == len(self._approvals):
            return True
        return self._apply_rules([ballot.voter for ballot in approvals]).approved

    def _apply_rules(self, approvers: Collection[str]) -> Tally:
        """Return the tally of the first rule that fails, or of the first rule if none fails."""
        tallies = [
            apply_rule(self.electorate, rule, approvers, self.proposer) for rule in self.rules
        ]
        for tally in tallies:
            if not tally.approved:
                return tally
        return tallies[0]


def _find_conflicting_ballots(ballots: Iterable[Ballot]) -> dict[str, tuple[Ballot, Ballot]]:
    """Return, by voter, two ballots that have the same counter and different contents."""
    first_ballots: dict[tuple[str, int], Ballot] = {}
    conflicts = {}
    for ballot in ballots:
        first_ballot = first_ballots.setdefault((ballot.voter, ballot.counter), ballot)
        if first_ballot.vote != ballot.vote or first_ballot.domain != ballot.domain:
            conflicts[ballot.voter] = first_ballot, ballot
    return conflicts


def _rank_by_counter(ballot: Ballot) -> tuple[int, int]:
    return ballot.counter, -ballot.ts


def _rank_by_vote(ballot: Ballot) -> tuple[int, int, str]:
    return -VOTES.index(ballot.vote), -ballot.ts, ballot.digest
