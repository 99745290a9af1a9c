"""`VoteWaiter`: waits for the votes on a proposed call, and turns the count into its result."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from vera.capability.call_notes import CallNotes, parse_call_notes
from vera.capability.model import CallRequest
from vera.capability.reasons import DenialReason
from vera.council.decision import Decision, DecisionState
from vera.council.tally import Reason
from vera.errors import AwaitingAssent
from vera.gate.call_proposals import CallProposals
from vera.gate.capabilities import CapabilityService
from vera.gate.denials import CallDenials
from vera.gate.enforcer_store import LogEnforcerStore
from vera.gate.explanations import build_pending_error
from vera.gate.standing import StandingCapabilities
from vera.gate.timed_approvals import TimedApprovalService
from vera.governance.service import CouncilService
from vera.policy.model import RequireApproval
from vera.sync.results import SyncReport
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms

# Extends the wait for votes past the proposal's expiry, so that the final state is `expired`.
_EXPIRY_MARGIN_SECONDS = 0.01

type WaitCallback = Callable[[AwaitingAssent], None]


@dataclass(frozen=True)
class VoteWaiter:
    _sync_service: SyncService
    _councils: CouncilService
    _capabilities: CapabilityService
    _timed_approvals: TimedApprovalService
    _store: LogEnforcerStore
    _proposals: CallProposals
    _standing: StandingCapabilities
    _denials: CallDenials

    def wait_for_approval(
        self,
        request: CallRequest,
        requirement: RequireApproval,
        deadline: float,
        on_wait: WaitCallback | None,
    ) -> CallRequest:
        """Publish the proposal of `request`, and raise unless the call is approved by `deadline`.

        The result presents that proposal, or a time-limited approval that has passed meanwhile.
        """
        proposal_digest = request.capability
        self._store.publish_record(proposal_digest)
        decision = self._councils.get_decision(proposal_digest)
        if on_wait is not None and decision.get_state(get_time_ms()) is DecisionState.OPEN:
            on_wait(self._build_pending_error(decision, requirement, get_time_ms()))
        decision = self._wait_for_decision(request, decision, max(0, deadline - time.monotonic()))
        self._denials.check_suspension(request)  # The proposal stays pending, with its votes.
        now = get_time_ms()
        state = decision.get_state(now)
        if state is DecisionState.APPROVED:
            return request
        if approved_request := self._standing.find_capability(request, is_bound=True):
            self._proposals.withdraw_proposal(proposal_digest)
            return approved_request
        if state is DecisionState.OPEN:
            raise self._build_pending_error(decision, requirement, now)
        is_withdrawn = decision.end_reason is Reason.WITHDRAWN
        # A refused or revoked proposal stays pending until it expires, so a retry finds it.
        if (state is DecisionState.ENDED and not is_withdrawn) or now > decision.proposal.expires:
            self._store.pending.remove_call(proposal_digest)
        reason: str = decision.reason
        if is_withdrawn:
            reason = DenialReason.REVOKED
        elif state is DecisionState.REFUSED:
            reason = DenialReason.PROPOSAL_REFUSED
        elif state is DecisionState.EXPIRED:
            reason = DenialReason.PROPOSAL_EXPIRED
        status = Reason.WITHDRAWN if is_withdrawn else state
        error = self._denials.deny_call(request, reason, f"proposal {proposal_digest} is {status}")
        error.policy_rule = requirement.policy_rule
        error.policy_reason = requirement.reason
        raise error

    def _build_pending_error(
        self, decision: Decision, requirement: RequireApproval, now: int
    ) -> AwaitingAssent:
        history = self._capabilities.get_history(decision.proposal.digest)
        notes = parse_call_notes(history.action["value"]) if history else None
        return build_pending_error(decision, requirement, notes or CallNotes(), now)

    def _wait_for_decision(
        self, request: CallRequest, decision: Decision, timeout_seconds: float
    ) -> Decision:
        """Sync until the call need not wait or the timeout passes, and return the last count."""
        proposal_digest = decision.proposal.digest

        def is_decided(report: SyncReport) -> bool:
            nonlocal decision
            decision = self._councils.get_decision(proposal_digest)
            if self._denials.is_suspended():
                return True
            self._timed_approvals.propose_requested_approvals(decision)
            if decision.get_state(get_time_ms()) is not DecisionState.OPEN:
                return True
            return self._standing.find_capability(request, is_bound=True) is not None

        seconds_to_expiry = (
            decision.proposal.expires - get_time_ms()
        ) / 1000 + _EXPIRY_MARGIN_SECONDS
        self._sync_service.wait_until(is_decided, max(0, min(timeout_seconds, seconds_to_expiry)))
        return decision
