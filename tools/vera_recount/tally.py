"""Counting ballots (spec/council.md, "Counting")."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum
from fractions import Fraction
from typing import NamedTuple

from vera_recount.ballot import Ballot, Vote
from vera_recount.charter import Charter, Rule
from vera_recount.proposal import Proposal

MAX_CLOCK_SKEW_MS = 300_000

# Of a member's ballots on an amendment, the one with the lowest rank counts.
_AMENDMENT_VOTE_RANKS = {Vote.YES: 0, Vote.NO: 1, Vote.ABSTAIN: 2}


class TallyReason(StrEnum):
    INSUFFICIENT_REQUIRED_DOMAINS = "insufficient_required_domains"
    QUORUM_FAILED = "quorum_failed"
    DOMAIN_ASSENT_FAILED = "domain_assent_failed"
    THRESHOLD_FAILED = "threshold_failed"
    APPROVED = "approved"


class StalenessReason(StrEnum):
    PROPOSAL_EXPIRED = "proposal_expired"
    TOO_OLD = "too_old"
    FUTURE_DATE = "future_date"


class TallyResult(NamedTuple):
    reason: TallyReason
    approval_count: int

    @property
    def is_approved(self) -> bool:
        return self.reason is TallyReason.APPROVED


class Tally:
    """The count of `ballots` on `proposal`.

    `result` is the outcome. `is_final` is true for a denial that the remaining members cannot
    turn into an approval.
    """

    def __init__(self, charter: Charter, proposal: Proposal, ballots: Iterable[Ballot]) -> None:
        self.charter = charter
        self.proposal = proposal
        seats = charter.seats_by_recovery_key if proposal.is_amendment else {}
        self._proposer_seat = seats.get(proposal.proposer, proposal.proposer)
        ballots = [replace(item, voter=seats.get(item.voter, item.voter)) for item in ballots]
        member_ballots = [
            ballot
            for ballot in ballots
            if ballot.proposal_digest == proposal.digest and ballot.voter in charter.member_domains
        ]
        self._member_ballots = member_ballots
        void_voters = set() if proposal.is_amendment else _find_void_voters(member_ballots)
        effective_ballots = self._select_effective_ballots(member_ballots, void_voters)

        yes_ballots = [ballot for ballot in effective_ballots if ballot.vote is Vote.YES]
        yes_ballots.sort(key=lambda ballot: ballot.timestamp)
        self._yes_timestamps = [ballot.timestamp for ballot in yes_ballots]
        self._yes_voters = [ballot.voter for ballot in yes_ballots]
        self._approval_by_range: dict[tuple[int, int], bool] = {}
        self.result = self._apply_rules(set(self._yes_voters))

        no_voters = {ballot.voter for ballot in effective_ballots if ballot.vote is Vote.NO}
        possible_yes_voters = charter.member_domains.keys() - void_voters - no_voters
        self.is_final = not self._apply_rules(possible_yes_voters).is_approved

    @property
    def electorate_size(self) -> int:
        return len(self.charter.member_domains)

    def recount_with_proposer(self, proposer: str) -> TallyResult:
        """Return the result that the ballots would give if `proposer` had signed the proposal."""
        proposal = replace(self.proposal, proposer=proposer)
        return Tally(self.charter, proposal, self._member_ballots).result

    def get_staleness_reason(self, time_ms: int, max_age_ms: int) -> StalenessReason | None:
        """Return why an approval is not fresh at `time_ms`, or None if it is fresh."""
        if time_ms > self.proposal.expires_at:
            return StalenessReason.PROPOSAL_EXPIRED
        start_index = bisect_left(self._yes_timestamps, time_ms - max_age_ms)
        if not self._is_approved_by_range(start_index, len(self._yes_voters)):
            return StalenessReason.TOO_OLD
        end_index = bisect_right(self._yes_timestamps, time_ms + MAX_CLOCK_SKEW_MS)
        if not self._is_approved_by_range(start_index, end_index):
            return StalenessReason.FUTURE_DATE
        return None

    def _is_approved_by_range(self, start_index: int, end_index: int) -> bool:
        # A trail checks freshness once for each run, and most runs select the same ballots.
        index_range = (start_index, end_index)
        if index_range not in self._approval_by_range:
            yes_voters = set(self._yes_voters[start_index:end_index])
            self._approval_by_range[index_range] = self._apply_rules(yes_voters).is_approved
        return self._approval_by_range[index_range]

    def _select_effective_ballots(
        self, member_ballots: list[Ballot], void_voters: set[str]
    ) -> list[Ballot]:
        """Return the one ballot that counts for each member: the specification's "standing" one."""
        ballots_by_voter: dict[str, Ballot] = {}
        for ballot in sorted(member_ballots, key=self._rank_ballot):
            has_correct_domain = ballot.domain == self.charter.member_domains[ballot.voter]
            if has_correct_domain and ballot.voter not in void_voters:
                ballots_by_voter.setdefault(ballot.voter, ballot)
        return list(ballots_by_voter.values())

    def _rank_ballot(self, ballot: Ballot) -> tuple[int, int]:
        """Return a sort key that is lowest for the ballot that takes precedence."""
        if self.proposal.is_amendment:
            return _AMENDMENT_VOTE_RANKS[ballot.vote], ballot.timestamp
        return -ballot.counter, ballot.timestamp

    def _apply_rules(self, yes_voters: set[str]) -> TallyResult:
        rules = self.charter.rules
        if self.proposal.rule_name in rules:
            return self._apply_rule(rules[self.proposal.rule_name], yes_voters)
        # The charter has no rule for amendments, so an amendment must pass under every rule.
        results = [self._apply_rule(rules[name], yes_voters) for name in sorted(rules)]
        for result in results:
            if not result.is_approved:
                return result
        return results[0]

    def _apply_rule(self, rule: Rule, yes_voters: set[str]) -> TallyResult:
        member_domains = self.charter.member_domains
        approvers = yes_voters if rule.proposer_votes else yes_voters - {self._proposer_seat}
        if rule.require_domain_assent and len(rule.required_domains) < 2:
            reason = TallyReason.INSUFFICIENT_REQUIRED_DOMAINS
        elif not set(rule.required_domains) <= set(member_domains.values()):
            reason = TallyReason.QUORUM_FAILED
        elif _has_missing_domain(rule, Counter(member_domains[key] for key in approvers)):
            reason = TallyReason.DOMAIN_ASSENT_FAILED
        elif len(approvers) < _compute_required_approvals(rule, self.electorate_size):
            reason = TallyReason.THRESHOLD_FAILED
        else:
            reason = TallyReason.APPROVED
        return TallyResult(reason, len(approvers))


def _find_void_voters(ballots: list[Ballot]) -> set[str]:
    """Return the voters with two ballots that share a counter but differ in vote or domain."""
    first_ballots: dict[tuple[str, int], Ballot] = {}
    void_voters = set()
    for ballot in ballots:
        first_ballot = first_ballots.setdefault((ballot.voter, ballot.counter), ballot)
        if ballot.vote != first_ballot.vote or ballot.domain != first_ballot.domain:
            void_voters.add(ballot.voter)
    return void_voters


def _has_missing_domain(rule: Rule, approval_counts: Counter[str]) -> bool:
    """Return whether any domain has fewer approvers than its minimum under `rule`."""
    minimums = dict(rule.approvals_per_domain)
    if rule.require_domain_assent:
        for domain in rule.required_domains:
            minimums.setdefault(domain, 1)
    return any(approval_counts[domain] < minimum for domain, minimum in minimums.items())


def _compute_required_approvals(rule: Rule, electorate_size: int) -> int:
    if rule.approvals is not None:
        return rule.approvals
    assert rule.threshold is not None
    if rule.threshold == "bft":
        return 2 * electorate_size // 3 + 1
    return max(1, math.ceil(Fraction(rule.threshold) * electorate_size))
