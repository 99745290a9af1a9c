"""`CallDenials`: publishes the receipt of a denied call, and builds the error for its caller."""

from contextlib import suppress
from dataclasses import replace

from vera.capability.enforcer import EnforcementResult, Enforcer
from vera.capability.model import CallRequest
from vera.capability.reasons import DenialReason
from vera.capability.receipts import NO_CAPABILITY
from vera.council.tally import Reason
from vera.errors import Denied, VeraError
from vera.gate.call_policy import GatePolicy
from vera.gate.enforcer_store import LogEnforcerStore
from vera.gate.explanations import attach_refusals, attach_suspensions
from vera.gate.suspensions import SuspensionService
from vera.governance.service import CouncilService

# The denials that the voters' reasons can explain.
_VOTE_DENIAL_REASONS = (
    DenialReason.PROPOSAL_REFUSED,
    DenialReason.PROPOSAL_EXPIRED,
    Reason.THRESHOLD_FAILED,
    Reason.DOMAIN_ASSENT_FAILED,
)


class CallDenials:
    def __init__(
        self,
        councils: CouncilService,
        suspensions: SuspensionService,
        policy: GatePolicy,
        store: LogEnforcerStore,
    ) -> None:
        self._councils = councils
        self._suspensions = suspensions
        self._policy = policy
        self._store = store
        self._enforcer = Enforcer(store)

    def is_suspended(self) -> bool:
        return bool(self._suspensions.list_suspensions(self._policy.config.council))

    def check_suspension(self, request: CallRequest) -> None:
        if self.is_suspended():
            raise self.deny_call(request, DenialReason.COUNCIL_SUSPENDED)

    def deny_call(
        self, request: CallRequest, reason: str, detail: str | None = None, hint: str | None = None
    ) -> Denied:
        """Sign and publish a denial's receipt, and return the exception to raise."""
        chain = () if request.capability == NO_CAPABILITY else (request.capability,)
        denial = self._enforcer.deny_call(request, reason, chain)
        return self.publish_denial(replace(denial, detail=detail), hint)

    def publish_denial(self, denial: EnforcementResult, hint: str | None = None) -> Denied:
        """Try to publish the receipt of `denial`, and return the exception to raise."""
        if denial.receipt and denial.reason != DenialReason.STALE_VIEW:
            with suppress(VeraError):
                self._store.publish_record(denial.receipt)
        message = f"denied, {denial.reason}"
        is_suspended = denial.reason == DenialReason.COUNCIL_SUSPENDED
        if is_suspended:
            message += ": a member has suspended all guarded calls of this council"
            hint = "make the call again after that member or the council has resumed them"
        if denial.detail:
            message += f": {denial.detail}"
        proposal_digest = denial.chain[-1] if denial.chain else None
        error = Denied(message, hint, kind=str(denial.reason), proposal=proposal_digest)
        if is_suspended:
            attach_suspensions(
                error, self._suspensions.list_suspensions(self._policy.config.council)
            )
        if proposal_digest and denial.reason in _VOTE_DENIAL_REASONS:
            with suppress(VeraError):
                attach_refusals(error, self._councils.get_decision(proposal_digest).latest)
        return error
