"""`DecisionReader`: counts and summarizes the proposals in the log, with their gates' records."""

from dataclasses import replace
from heapq import merge
from itertools import islice

from vera.capability import records as capability_records
from vera.capability.receipts import get_receipt_topic
from vera.council.charter import parse_charter
from vera.council.decision import Decision, DecisionState
from vera.council.tally import Reason
from vera.directory.lookup import parse_id_prefix
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, VeraError
from vera.governance.councils import CouncilRegistry
from vera.governance.executions import ExecutionHistory, find_root_revokers
from vera.governance.rendering import frame_proposal
from vera.governance.usability import add_succession_notes
from vera.remedies import Remedy
from vera.summary.actions import summarize_action
from vera.summary.model import ActionSummary
from vera.sync.results import SyncReport
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json
from vera.wire.validators import is_digest


class DecisionReader:
    def __init__(self, node_directory: NodeDirectory, councils: CouncilRegistry) -> None:
        self._node_directory = node_directory
        self._councils = councils
        self._repository = councils.repository

    def list_decisions(
        self, council: str | None = None, *, past: bool = False, limit: int | None = None
    ) -> list[Decision]:
        """Return the unexpired proposals, or with `past` all of them, newest first."""
        councils = (
            [self._councils.find_council(council)] if council else self._councils.list_councils()
        )
        unexpired_at = None if past else get_time_ms()
        listings = [self._repository.list_decisions(item, unexpired_at) for item in councils]
        newest_first = merge(*listings, key=lambda decision: -decision.proposal.ts)
        return [self._apply_gate_records(decision) for decision in islice(newest_first, limit)]

    def is_open(self, latest: Decision, now: int) -> bool:
        """Return whether `latest` is undecided, and no gate has run or withdrawn it."""
        # The first check avoids reading the receipts of decisions that cannot be open.
        if latest.get_state(now) is not DecisionState.OPEN:
            return False
        return self._apply_gate_records(latest) is latest

    def get_decision(self, proposal_id: str, sync_report: SyncReport | None = None) -> Decision:
        """Count a proposal from the log. If a gate has run it, return the count at that time.

        If the proposal is missing and `sync_report` has an error, that error is raised.
        """
        prefix = parse_id_prefix(proposal_id, "a proposal's")
        proposals = self._repository.find_proposals(prefix)
        trusted_ids = self._councils.list_trusted_ids()
        trusted_proposals = [item for item in proposals if item.council in trusted_ids]
        matches = []
        # With no trusted match, `get_trusted_council` raises and names the untrusted council.
        for proposal in trusted_proposals or proposals:
            council = self._councils.get_trusted_council(proposal.council)
            decision = self._repository.get_decision(council, proposal)
            if decision is not None:
                matches.append(decision)
        if len(matches) > 1:
            raise InputError(f"several proposals start with {prefix}", "give more of the id")
        if matches:
            return self._apply_gate_records(matches[0])
        if sync_report is not None and sync_report.error:
            raise sync_report.error
        raise InputError(
            f"no proposal here has the id {prefix}",
            Remedy.LIST_PROPOSALS,
            kind="unknown_proposal",
        )

    def read_action(self, decision: Decision) -> Json:
        """Return the action with its salt, or None. A private one needs an unlocked key."""
        participants = (*decision.charter.recipients, decision.proposal.proposer)
        reader = self._node_directory.identity.get_reader(participants)
        return self._repository.read_action(decision, reader)

    def is_action_readable(self, decision: Decision) -> bool:
        """A time-limited approval is readable only together with its call, which has its limits."""
        action = self.read_action(decision)
        if action and capability_records.has_sealed_limits(action["value"]):
            action = self._read_call_action(action["value"]["call"])
        return action is not None

    def summarize_decision(self, decision: Decision, *, mask: bool = True) -> ActionSummary:
        """Return who asks and what will happen. `mask` hides the recognized credentials."""
        action = self.read_action(decision)
        source_call = None
        if action and capability_records.has_sealed_limits(action["value"]):
            source_call = self._read_call_action(action["value"]["call"])
        summary = summarize_action(
            decision.proposal, decision.charter, action, mask=mask, source_call=source_call
        )
        if action and decision.proposal.is_amendment and not decision.end_reason:
            policy = self._node_directory.get_policy()
            add_succession_notes(summary, decision.charter, parse_charter(action["value"]), policy)
        return summary

    def frame_decision(self, decision: Decision, *, mask: bool = False) -> str:
        """Return the summary of the action and the voters' reasons, framed as untrusted data."""
        summary = self.summarize_decision(decision, mask=mask)
        return frame_proposal(decision, summary, self._node_directory.lookup.get_name)

    def _read_call_action(self, digest: Json) -> Json:
        """Return the action of the proposal `digest` if it is a readable call, or else None."""
        if not is_digest(digest):
            return None
        try:
            decision = self.get_decision(digest)
        except VeraError:
            return None
        action = self.read_action(decision)
        is_call = decision.proposal.sealed and action is not None
        if is_call and capability_records.parse_capability(decision.proposal, action["value"]):
            return action
        return None

    def _apply_gate_records(self, latest: Decision) -> Decision:
        """Return the decision as executed, as withdrawn, or else `latest`."""
        decision = self._apply_execution(latest)
        if decision.executed_at is not None or decision.end_reason:
            return decision
        # A refusal takes precedence, so that a caller cannot erase one by withdrawing.
        if decision.count.can_pass() and self._is_withdrawn(decision):
            return replace(decision, end_reason=Reason.WITHDRAWN)
        return decision

    def _is_withdrawn(self, decision: Decision) -> bool:
        """Return whether an authorized key has revoked the capability that `decision` grants."""
        proposal = decision.proposal
        revokers = find_root_revokers(self._node_directory.store, proposal.digest)
        if not revokers:
            return False
        action = self.read_action(decision)
        if action is None:
            # A locked node cannot read a call, but knows that a call's gate is its proposer.
            return bool(proposal.sealed) and proposal.proposer in revokers
        capability = capability_records.parse_capability(proposal, action["value"])
        if capability is None:
            return False
        authorized_keys = (capability.audience, capability.holder, *decision.charter.electorate)
        return not revokers.isdisjoint(authorized_keys)

    def _apply_execution(self, latest: Decision) -> Decision:
        """Return the decision as it was executed, or `latest` if no gate has run it."""
        store = self._node_directory.store
        proposal = latest.proposal
        if proposal.is_amendment:
            return latest
        topic = get_receipt_topic(proposal.digest)
        # Under the wildcard, only a public action identifies the gate's key.
        if proposal.sealed or not latest.charter.has_wildcard:
            senders = [proposal.proposer, *latest.charter.listed_keys]
            if next(store.read_newest_records([topic], senders), None) is None:
                return latest
        gate_key = self._find_gate_key(latest)
        if gate_key is None:
            return latest
        history = ExecutionHistory(store, proposal, gate_key)
        executed = history.recount_at_execution(self._repository, latest)
        return latest if executed.executed_at is None else executed

    def _find_gate_key(self, decision: Decision) -> str | None:
        """Return the only key whose receipts can show that `decision` was executed."""
        proposal = decision.proposal
        action = self.read_action(decision)
        if action is None:
            return proposal.proposer if proposal.sealed else None
        # An ordinary proposal has no gate, so its proposer cannot finalize its count by receipt.
        capability = capability_records.parse_capability(proposal, action["value"])
        return capability.audience if capability else None
