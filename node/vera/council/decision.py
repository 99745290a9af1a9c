"""A proposal with its ballot count, and its state at a given time."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import StrEnum

from vera import limits
from vera.council.charter import Charter
from vera.council.records import Proposal
from vera.council.tally import REVOKED, SILENT, VOID, VOTES, YES, Ballot, BallotCount, Reason
from vera.text.escaping import escape_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera.wire.canonical import Json

_EXPLANATIONS: dict[str, str] = {
    Reason.APPROVED: "it is approved",
    Reason.INSUFFICIENT_REQUIRED_DOMAINS: "its rule requires assent from fewer than two domains",
    Reason.QUORUM_FAILED: "a required domain has no member",
    Reason.TOO_OLD: "too few of its approvals are recent",
    Reason.FUTURE_DATE: "approvals that it needs are dated over 5 minutes ahead of this clock",
    Reason.SUPERSEDED: "the charter has been amended since, which ended it",
    Reason.WITHDRAWN: "it was withdrawn, so no gate will run it",
    Reason.COUNCIL_FROZEN: (
        "the council is frozen: conflicting amendments passed, or a passed charter is missing"
    ),
}


class DecisionState(StrEnum):
    OPEN = "open"
    APPROVED = "approved"
    REFUSED = "refused"
    EXPIRED = "expired"
    ENDED = "ended"


@dataclass(slots=True)
class Decision:
    charter: Charter
    proposal: Proposal
    count: BallotCount
    # The remaining fields come from a node's log. An attestation alone does not have them.
    end_reason: Reason | None = None  # `SUPERSEDED`, `COUNCIL_FROZEN` or `WITHDRAWN`
    promised_members: frozenset[str] = frozenset()  # who will never sign a yes on this amendment
    is_proposer_admitted: bool = True  # false for an unlisted key that may not post to this node
    executed_at: int | None = None  # when a gate first ran it; `count` is then the gate's count
    superseding_count: Decision | None = None  # includes ballots and amendments after execution

    @classmethod
    def from_ballots(
        cls,
        charter: Charter,
        proposal: Proposal,
        ballots: Iterable[tuple[str, Ballot]],
        revoked: Container[str] = (),
    ) -> Decision:
        """Count `ballots`, each of which is paired with the digest of its proposal."""
        recovered_seats = {}
        if proposal.is_amendment:
            recovered_seats = {key: seat for seat, key in charter.recovery_keys.items()}
        eligible_ballots = []
        for proposal_digest, ballot in ballots:
            if proposal_digest != proposal.digest:
                continue
            if seat := recovered_seats.get(ballot.signer):
                eligible_ballots.append(ballot._replace(voter=seat, recovery_key=ballot.signer))
            elif ballot.credential or ballot.voter not in charter.passkeys:
                eligible_ballots.append(ballot)
        count = BallotCount(
            charter.electorate,
            charter.get_rules(proposal.rule),
            eligible_ballots,
            recovered_seats.get(proposal.proposer, proposal.proposer),
            irrevocable=proposal.is_amendment,
            revoked=revoked,
        )
        return cls(charter, proposal, count)

    @property
    def latest(self) -> Decision:
        """The count of every stored ballot, whether or not the decision has been executed."""
        return self.superseding_count or self

    @property
    def approved(self) -> bool:
        return self.count.tally.approved and not self.end_reason

    @property
    def reason(self) -> Reason:
        return self.end_reason or self.count.tally.reason

    @property
    def result(self) -> dict[str, Json]:
        """The `result` field of an attestation, which depends on the ballots alone."""
        tally = self.count.tally
        return {
            "approved": tally.approved,
            "reason": tally.reason.value,
            "approvals": tally.approvals,
            "electorate_size": len(self.charter.electorate),
        }

    def get_staleness_reason(
        self, now: int, max_age_ms: int = limits.MAX_BALLOT_AGE_MS
    ) -> Reason | None:
        if now > self.proposal.expires:
            return Reason.PROPOSAL_EXPIRED
        if not self.count.tally.approved:
            return None
        return self.count.get_staleness_reason(now, max_age_ms)

    def get_denial_reason(self, now: int) -> Reason | None:
        """Return why the action must not run at `now`; None if it may, or if it already has."""
        if self.executed_at is not None:
            return None
        return self.get_staleness_reason(now) if self.approved else self.reason

    def get_state(self, now: int) -> DecisionState:
        """Return the state at `now`. An approval whose ballots are too old is open again."""
        if self.executed_at is not None:
            return DecisionState.APPROVED
        if self.end_reason:
            return DecisionState.ENDED
        if self.approved and (self.proposal.is_amendment or not self.get_staleness_reason(now)):
            return DecisionState.APPROVED
        if not self.count.can_pass(self.promised_members) or self._has_failed_by_abstention():
            return DecisionState.REFUSED
        if now > self.proposal.expires:
            return DecisionState.EXPIRED
        return DecisionState.OPEN

    def is_waiting_for(self, key: str, now: int) -> bool:
        """Return whether the proposal is open and `key` has not voted or has an expired yes."""
        if key not in self.charter.electorate or self.get_state(now) is not DecisionState.OPEN:
            return False
        if not self.is_proposer_admitted:
            return False
        if key == self.count.proposer and not any(rule.proposer_votes for rule in self.count.rules):
            return False
        ballot = self.count.effective_ballots.get(key)
        if ballot is None:
            return self.count.get_vote(key) == SILENT and key not in self.promised_members
        is_too_old = ballot.ts < now - limits.MAX_BALLOT_AGE_MS
        return ballot.vote == YES and is_too_old and not self.proposal.is_amendment

    def explain_reason(self, reason: str) -> str:
        tally = self.count.tally
        match reason:
            case Reason.DOMAIN_ASSENT_FAILED:
                votes = self.group_votes_by_domain()
                shortfalls = []
                for domain in tally.missing_domains:
                    approvers = self.list_counted_approvers(votes.get(domain, {}).get(YES, []))
                    missing_count = tally.rule.domain_minimums[domain] - len(approvers)
                    noun = "more approval" if approvers else "approval"
                    name = escape_untrusted(domain)
                    shortfalls.append(f"{format_count(missing_count, noun)} from {name}")
                return f"it needs {' and '.join(shortfalls)}"
            case Reason.THRESHOLD_FAILED:
                approvals = format_count(tally.approvals, "approval")
                return f"it has {approvals}, and needs {tally.needed:,}"
            case Reason.PROPOSAL_EXPIRED:
                return f"it expired at {format_timestamp(self.proposal.expires)}"
        return _EXPLANATIONS[reason]

    def list_counted_approvers(self, yes_voters: list[str]) -> list[str]:
        """Return `yes_voters`, less the proposer if the rule does not count its vote."""
        counts_proposer = self.count.tally.rule.proposer_votes
        return [key for key in yes_voters if counts_proposer or key != self.count.proposer]

    def _has_failed_by_abstention(self) -> bool:
        """Return whether every member whose vote counts has voted, and it has not passed."""
        if self.count.tally.approved or self.proposal.is_amendment:
            return False
        counts_proposer = any(rule.proposer_votes for rule in self.count.rules)
        return all(
            self.count.get_vote(key) != SILENT
            for key in self.charter.electorate
            if counts_proposer or key != self.proposal.proposer
        )

    def group_votes_by_domain(self) -> dict[str, dict[str, list[str]]]:
        """Return the members' keys by domain, and then by the result of `get_vote`."""
        groups: dict[str, dict[str, list[str]]] = {}
        for domain in sorted(set(self.charter.electorate.values())):
            groups[domain] = {vote: [] for vote in (*VOTES, VOID, REVOKED, SILENT)}
        for key, domain in self.charter.electorate.items():
            groups[domain][self.count.get_vote(key)].append(key)
        return groups

    def to_json(self, now: int) -> dict[str, Json]:
        proposal = self.proposal
        state = self.get_state(now)
        electorate_size = len(self.charter.electorate)
        voided_names = [
            escape_untrusted(self.charter.names[key]) for key in self.count.void_ballots
        ]
        return self.result | {
            "proposal": proposal.digest,
            "council": proposal.council,
            "epoch": self.charter.epoch,
            "rule": escape_untrusted(proposal.rule),
            "title": escape_untrusted(proposal.title),
            "proposer": proposal.proposer,
            "private": proposal.sealed is not None,
            "expires": proposal.expires,
            "state": state.value,
            "approved": self.approved,
            "reason": self.reason.value,
            "expired": self.executed_at is None and self.get_staleness_reason(now) is not None,
            "executed_at": self.executed_at,
            "needed": max(
                rule.get_required_approvals(electorate_size) for rule in self.count.rules
            ),
            "missing_domains": list(map(escape_untrusted, self.count.tally.missing_domains)),
            "voided_voters": sorted(voided_names),
            "can_pass": state in (DecisionState.OPEN, DecisionState.APPROVED),
        }
