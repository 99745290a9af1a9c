"""`Gate`: obtains a council's approval for one exact call, and consumes that approval once."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Self

from vera.capability.arguments import normalize_arguments
from vera.capability.caller_token import sign_caller_token, verify_caller_token
from vera.capability.enforcer import EnforcementResult, Enforcer, Precondition, ReceiptEvent
from vera.capability.model import ALLOWED, CallRequest
from vera.capability.reasons import DenialReason
from vera.capability.receipts import NO_CAPABILITY
from vera.directory.node_directory import NodeDirectory
from vera.errors import Denied, InputError, Unreachable, VeraError
from vera.gate.call_policy import CallBuilder, GatePolicy
from vera.gate.call_proposals import CallProposals
from vera.gate.capabilities import CapabilityService
from vera.gate.denials import CallDenials
from vera.gate.enforcer_store import LogEnforcerStore
from vera.gate.outcomes import OutcomeRecorder
from vera.gate.required_rules import check_charter, list_acceptable_rules, list_rule_names
from vera.gate.standing import StandingCapabilities
from vera.gate.suspensions import SuspensionService
from vera.gate.timed_approvals import TimedApprovalService
from vera.gate.vote_wait import VoteWaiter, WaitCallback
from vera.governance.service import CouncilService
from vera.policy.config import GateConfig
from vera.policy.evaluation import list_approval_requirements
from vera.policy.model import Allow, RequireApproval, explain_decision
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.text.formatting import MAX_TIMESTAMP_MS
from vera.wire.canonical import Json
from vera.wire.strict_json import validate_json
from vera.wire.validators import compute_digest


class Gate:
    """A call passes through `authorize_call`, `start_call` and `finish_call`, in that order."""

    def __init__(
        self,
        node_directory: NodeDirectory,
        sync_service: SyncService,
        councils: CouncilService,
        capabilities: CapabilityService,
        suspensions: SuspensionService,
        config: GateConfig,
        upstream: Mapping[str, Json],
        build_call: CallBuilder,
    ) -> None:
        """`upstream` identifies what is guarded. An approval for another upstream is not valid."""
        self.policy = GatePolicy(config, build_call, councils)
        self.upstream = validate_json(dict(upstream), "the upstream")
        bundle = compute_digest(self.upstream)
        self.store = LogEnforcerStore(
            node_directory, sync_service, capabilities, suspensions, self.policy, bundle
        )
        self.enforcer = Enforcer(self.store)
        self._node_directory = node_directory
        self._initial_policy = config.policy
        self._proposals = CallProposals(
            node_directory, sync_service, councils, capabilities, self.store, self.upstream
        )
        self._standing = StandingCapabilities(
            node_directory, sync_service, councils, capabilities, self.policy, self.store
        )
        self._denials = CallDenials(councils, suspensions, self.policy, self.store)
        timed_approvals = TimedApprovalService(node_directory, sync_service, councils, capabilities)
        self._waiter = VoteWaiter(
            sync_service,
            councils,
            capabilities,
            timed_approvals,
            self.store,
            self._proposals,
            self._standing,
            self._denials,
        )
        self._outcomes = OutcomeRecorder(node_directory, sync_service, self.store)
        self._councils = councils
        self._capabilities = capabilities
        self._own_token = sign_caller_token(
            node_directory.signer, node_directory.key, MAX_TIMESTAMP_MS
        )
        if config.council not in councils.list_trusted_ids():
            councils.trust(config.council)

    @property
    def config(self) -> GateConfig:
        return self.policy.config

    def close(self) -> None:
        self.store.pending.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_setup(self) -> None:
        """Raise `InputError` if the charter lacks a configured rule or the gate's key."""
        self.store.refresh_view()
        charter = self._councils.find_council(self.config.council).charter
        requirements = list_approval_requirements(self.config.policy)
        check_charter(charter, requirements, self._node_directory.key)

    def guard_call(
        self, tool: str, arguments: Mapping[str, Json], token: str | None = None
    ) -> RunningCall:
        """Authorize and start a call. Execute it in a `with` block, whose exit finishes it."""
        request = self.authorize_call(tool, arguments, token)
        return RunningCall(self, self.start_call(request))

    def authorize_call(
        self,
        tool: str,
        arguments: Mapping[str, Json],
        token: str | None = None,
        get_binding: Callable[[], Mapping[str, Json]] = dict,
        *,
        on_wait: WaitCallback | None = None,
        on_proposal: Callable[[str], None] | None = None,
    ) -> CallRequest:
        """Find a capability for the call, or propose it and wait for votes. Consumes no use.

        The result's `arguments` are the ones that the voters see, and the ones to execute.
        `get_binding` returns extra arguments, which are added only to a single-call proposal.
        Raises `AwaitingAssent` if the vote is open after `wait_seconds`, or else `Denied`.
        If the published proposal is open, `on_wait` receives that error before the wait begins.
        `on_proposal` receives the proposal's id before any voter can see it.

        A cancelled wait leaves the proposal pending, because a client that times out cancels too,
        and its retry must find the votes that were cast. See `withdraw_call`.
        """
        config = self.config  # Another thread may reload it.
        arguments = normalize_arguments(dict(arguments))
        request = CallRequest(NO_CAPABILITY, tool, arguments, token or self._own_token)
        deadline = time.monotonic() + config.wait_seconds
        try:
            # This comes first, because even a denial's receipt could fork a restored gate's chain.
            self.store.refresh_view()
            requirement = self._get_approval_requirement(request)
            self._check_caller(request)
            self._denials.check_suspension(request)
            if standing_request := self._standing.find_capability(request, is_bound=False):
                return standing_request
            council_rule = self._select_council_rule(request, requirement)
            request = replace(request, arguments={**arguments, **get_binding()})
            approved_request = self._standing.find_capability(request, is_bound=True)
            # The wait below uses or withdraws a pending proposal, so that it permits no later run.
            if approved_request and not self._proposals.is_pending(config, request, council_rule):
                return approved_request
            proposal_digest = self._proposals.find_or_create_proposal(
                config, request, arguments, council_rule, requirement
            )
            if proposal_digest is None:
                detail = (
                    f"the caller has reached max_pending, {config.max_pending}. Each proposal that "
                    "has not run counts until it expires, even if it was refused"
                )
                raise self._denials.deny_call(request, DenialReason.TOO_MANY_PENDING, detail)
            if on_proposal is not None:
                on_proposal(proposal_digest)
            request = replace(request, capability=proposal_digest)
            request = self._waiter.wait_for_approval(request, requirement, deadline, on_wait)
        except Denied, InputError:
            raise
        except VeraError as error:
            is_stale = error.kind in (DenialReason.STALE_VIEW, Unreachable.kind)
            reason = DenialReason.STALE_VIEW if is_stale else DenialReason.ENFORCER_ERROR
            raise self._denials.deny_call(request, reason, error.message, error.hint) from None
        return request

    def start_call(
        self, request: CallRequest, precondition: Precondition | None = None
    ) -> EnforcementResult:
        """Sync, recount the votes and consume one use, or raise `Denied`.

        Execute the call immediately afterwards, and then call `finish_call`.
        """
        result = self.enforcer.start_call(request, precondition)
        if not result.is_allowed:
            raise self._denials.publish_denial(result)
        return result

    def finish_call(self, started: EnforcementResult | str, outcome: str) -> bool:
        """Record `outcome`, which is `succeeded` or `failed`, for a call that was executed.

        `started` is the result of `start_call` or, in any process of this gate, its `receipt`.
        Returns False, and signs nothing, if the call has an outcome or the log cannot be written.
        """
        if outcome not in (ReceiptEvent.SUCCEEDED, ReceiptEvent.FAILED):
            raise InputError(
                f"`outcome` must be succeeded or failed, not {quote_untrusted(outcome)}"
            )
        return self._record_outcome(started, ReceiptEvent(outcome), ALLOWED)

    def release_call(self, started: EnforcementResult | str, reason: DenialReason) -> bool:
        """Like `finish_call`, for a call that was not executed. Its use is available again."""
        return self._record_outcome(started, ReceiptEvent.NOT_RUN, reason)

    def withdraw_call(self, proposal: str) -> bool:
        """Take the pending call with the full id `proposal` out of the voters' queues.

        Use it when the caller has abandoned the call, not when it has timed out. Returns False if
        the call is not pending at this gate, has started, or was refused.
        """
        return self._proposals.withdraw_proposal(proposal)

    def list_pending_arguments(self) -> list[dict[str, Json]]:
        """Return the arguments of this key's unstarted calls to the upstream, newest first."""
        pending_arguments = []
        for proposal_digest in self.store.pending.list_proposals(self._node_directory.key):
            history = self._capabilities.get_history(proposal_digest)
            if history and history.root.bundle == self.store.bundle and history.is_unused():
                pending_arguments.append(history.action["value"]["arguments"])
        return pending_arguments

    def mint_capabilities(self) -> None:
        """Mint each standing capability for this gate whose decision is approved and fresh."""
        self._standing.mint_approved()

    def _record_outcome(
        self, started: EnforcementResult | str, outcome: ReceiptEvent, reason: str
    ) -> bool:
        digest = started if isinstance(started, str) else started.receipt or ""
        try:
            receipt = self._outcomes.find_started_receipt(digest)
            return self._outcomes.record_outcome(receipt, outcome, reason)
        except (VeraError, OSError) as error:
            if isinstance(error, InputError) and isinstance(started, str):
                raise
            return False  # The outcome stays unknown, and the caller still gets the tool's result.

    def _get_approval_requirement(self, request: CallRequest) -> RequireApproval:
        """Raise `Denied` unless the policy requires approval.

        Adapters run the calls that the policy allows without calling this method.
        """
        decision = self.policy.evaluate_call(request.tool, request.arguments)
        if isinstance(decision, RequireApproval):
            return decision
        # The receipt omits the tool name: the caller chose it, and every member reads receipts.
        request = replace(request, tool="")
        if isinstance(decision, Allow) and self.config.policy is not self._initial_policy:
            # Only the adapter runs an allowed call, so that it passes through one decision point.
            detail = "the policy was reloaded, and now allows this call"
            hint = "make the same call again"
            raise self._denials.deny_call(request, DenialReason.POLICY_CHANGED, detail, hint)
        if isinstance(decision, Allow):
            raise self._denials.deny_call(
                request, DenialReason.TOOL_NOT_LISTED, "it needs no approval"
            )
        if decision.policy_rule is not None:
            raise self._denials.deny_call(
                request, DenialReason.POLICY_DENIED, explain_decision(decision)
            )
        detail = decision.reason or "the gate's configuration has no rule for this tool"
        raise self._denials.deny_call(request, DenialReason.TOOL_NOT_LISTED, detail)

    def _check_caller(self, request: CallRequest) -> None:
        caller = verify_caller_token(request.token, self._node_directory.key, get_time_ms())
        if caller is None:
            raise self._denials.deny_call(request, DenialReason.HOLDER_NOT_PROVEN)
        if self._node_directory.get_policy().is_revoked(caller):
            raise self._denials.deny_call(
                request, DenialReason.REVOKED, "the caller's key is revoked"
            )

    def _select_council_rule(self, request: CallRequest, requirement: RequireApproval) -> str:
        """Return the rule to propose under, or raise `Denied` if no one rule is sufficient."""
        charter = self._councils.find_council(self.config.council).charter
        check_charter(charter, [requirement], self._node_directory.key)
        if rule_names := list_acceptable_rules(charter, requirement, self._node_directory.key):
            return rule_names[0]
        required_names = ", ".join(map(quote_untrusted, list_rule_names(requirement)))
        raise self._denials.deny_call(
            request,
            DenialReason.CONFLICTING_RULES,
            f"its parts need the council rules {required_names}, and none implies the others",
            "run the commands separately, one in each call",
        )


class RunningCall:
    """A started call, as a context manager that records its outcome.

    The outcome is `succeeded` if the block completes, and `failed` if it raises an `Exception`.
    After any other exit, such as `KeyboardInterrupt`, it stays unknown.
    """

    def __init__(self, gate: Gate, started: EnforcementResult) -> None:
        self.arguments = started.request.arguments  # The approved form, which is to be executed.
        self._gate = gate
        self._started = started
        self._is_deferred = False

    def defer_outcome(self) -> EnforcementResult:
        """Record nothing on exit. Returns the value to pass to `Gate.finish_call` later."""
        self._is_deferred = True
        return self._started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._is_deferred:
            return
        if error is None:
            self._gate.finish_call(self._started, ReceiptEvent.SUCCEEDED)
        elif isinstance(error, Exception):
            self._gate.finish_call(self._started, ReceiptEvent.FAILED)
