"""`TimedApprovalService`, which is `node.timed_approvals`: approves calls like a pending one."""

import math
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from vera import limits
from vera.capability import sealed_limits
from vera.capability.approval_request import ApprovalRequest, parse_approval_request
from vera.council.decision import Decision, DecisionState
from vera.council.tally import YES, Ballot
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused, VeraError
from vera.gate.capabilities import CapabilityService, CapabilityStatus
from vera.gate.capability_history import CapabilityHistory
from vera.governance.service import CouncilService
from vera.remedies import Remedy
from vera.sync.credential_check import check_public_value
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system import files
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera.wire.canonical import Json


@dataclass(frozen=True)
class ApprovalScope:
    """What a time-limited approval covers. `tool` and `limits` are a peer's text."""

    call: str  # The digest of the proposal from which the limits are derived.
    council: str
    rule: str
    gate: str
    holder: str
    tool: str
    limits: Mapping[str, Json]  # For each argument, `{"equals": VALUE}` or `{"any": true}`.
    variable_names: list[str]  # The arguments that `vary` accepts.
    uses: int
    expires: int
    sentences: list[str]  # The scope in words. A peer's text in them is quoted and escaped.

    @property
    def varying_names(self) -> list[str]:
        return _list_varying_names(self.limits)

    def format_request(self, duration_ms: int) -> str:
        """Return the reason with which a yes on the call asks its gate to propose this scope."""
        indexes = tuple(map(sorted(self.limits).index, self.varying_names))
        return ApprovalRequest(duration_ms, indexes).format_reason()

    def to_json(self) -> dict[str, Json]:
        return {
            "call": self.call,
            "gate": self.gate,
            "holder": self.holder,
            "uses": self.uses,
            "expires": self.expires,
            "covers": self.sentences,
        }


@dataclass(frozen=True)
class TimedApproval:
    id: str  # The digest of its proposal, which is also the id of its capability.
    scope: ApprovalScope
    decision: Decision  # The latest count.
    state: str  # `open`, `active`, `refused`, `revoked`, `spent`, `expired` or `ended`.
    remaining_uses: int

    @property
    def is_live(self) -> bool:
        return self.state in ("open", "active")

    def to_json(self) -> dict[str, Json]:
        fields = {"capability": self.id, "state": self.state, "uses_left": self.remaining_uses}
        return fields | self.scope.to_json()


class TimedApprovalService:
    def __init__(
        self,
        node_directory: NodeDirectory,
        sync_service: SyncService,
        councils: CouncilService,
        capabilities: CapabilityService,
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils
        self._capabilities = capabilities

    def describe_scope(
        self,
        call: Decision,
        duration_ms: int = limits.DEFAULT_TIMED_APPROVAL_MS,
        vary: Collection[str] = (),
    ) -> ApprovalScope | None:
        """Return what approving calls like `call` would cover. Signs nothing, and does not sync.

        `vary` names arguments that may have any value. Returns None unless `call` is an open
        proposal of a single call that this node can read.
        """
        _check_duration(duration_ms)
        now = get_time_ms()
        history = self._capabilities.get_history(call.proposal.digest)
        if not history or not history.is_call or call.get_state(now) is not DecisionState.OPEN:
            return None
        return self._derive_scope(history, vary, now + duration_ms, duration_ms)

    def require_scope(
        self,
        call: Decision,
        duration_ms: int = limits.DEFAULT_TIMED_APPROVAL_MS,
        vary: Collection[str] = (),
    ) -> ApprovalScope:
        """Like `describe_scope`, but raise `Refused` instead of returning None."""
        scope = self.describe_scope(call, duration_ms, vary)
        if scope is None:
            message = f"proposal {call.proposal.digest} is not a call that waits for votes"
            raise Refused(message, kind="not_a_pending_call")
        return scope

    def propose_approval(
        self,
        call: str,
        duration_ms: int = limits.DEFAULT_TIMED_APPROVAL_MS,
        vary: Collection[str] = (),
    ) -> TimedApproval:
        """Return the live approval of calls like the proposal `call`, or propose one.

        This casts no vote, so any key that may propose can do it for a voter.
        """
        self._node_directory.identity.load_signer()
        report = self._sync_service.sync_relays(push=False)
        decision = self._councils.get_decision(call, report)
        with self._acquire_lock():
            scope = self.require_scope(decision, duration_ms, vary)
            if existing := self.find_approval(scope):
                return existing
            if not decision.charter.can_propose(self._node_directory.key):
                hint = Remedy.ADD_PROPOSER.with_values(key=self._node_directory.key)
                message = "the charter does not let this key propose a time-limited approval"
                raise Refused(message, hint, kind="not_a_member")
            posted = self._sign_proposal(decision, scope)
        self._sync_service.sync_relays(pull=False)  # After a failure, it stays in the outbox.
        approval = self.get_approval(posted.digest)
        if approval is None:
            raise Refused(f"the charter changed while {posted.digest} was proposed", kind="ended")
        return approval

    def propose_requested_approvals(self, call: Decision) -> None:
        """As the gate of `call`, propose what its yes ballots request. A failure is not raised."""
        if call.get_state(get_time_ms()) not in (DecisionState.OPEN, DecisionState.APPROVED):
            return
        # Oldest first, so that later requests join the proposal that ends first.
        for ballot in sorted(call.count.effective_ballots.values(), key=lambda item: item.ts):
            scope = self.read_requested_scope(call.proposal.digest, ballot)
            if scope is None:
                continue
            # The call itself must not be denied because of a request.
            with suppress(VeraError):
                with self._acquire_lock():
                    # A request whose approval was refused or revoked is not proposed again.
                    if any(
                        approval.is_live or approval.scope.expires == scope.expires
                        for approval in self._list_matching_approvals(scope)
                    ):
                        continue
                    self._sign_proposal(call, scope)
                self._sync_service.sync_relays(pull=False)

    def read_requested_scope(self, call_digest: str, ballot: Ballot) -> ApprovalScope | None:
        """Return the unexpired scope that `ballot`, which is on a call, requests, or None."""
        request = parse_approval_request(ballot.untrusted_reason) if ballot.vote == YES else None
        if request is None:
            return None
        history = self._capabilities.get_history(call_digest)
        if history is None or not history.is_call:
            return None
        now = get_time_ms()
        expires = ballot.ts + request.duration_ms
        names = sorted(history.action["value"]["arguments"])
        try:
            _check_duration(request.duration_ms)
            vary = [names[index] for index in request.varying_indexes]
            scope = self._derive_scope(history, vary, expires)
        except InputError, IndexError:
            return None
        return scope if ballot.ts - limits.MAX_CLOCK_SKEW_MS <= now < expires else None

    def approve_similar_calls(
        self,
        call: str,
        duration_ms: int = limits.DEFAULT_TIMED_APPROVAL_MS,
        vary: Collection[str] = (),
        reason: str | None = None,
    ) -> tuple[TimedApproval, Posted]:
        """Propose or join the approval, and vote yes with this node's key on it and on `call`."""
        check_public_value("the reason", reason)
        self._node_directory.identity.load_signer()
        decision = self._councils.get_decision(call, self._sync_service.sync_relays(push=False))
        self._councils.check_ballot(decision, YES)
        approval = self.propose_approval(decision.proposal.digest, duration_ms, vary)
        # One push carries both ballots, so the gate cannot withdraw the call between them.
        self._councils.cast_vote(decision.proposal.digest, YES, reason, push=False)
        posted = self._councils.cast_vote(approval.id, YES, reason)
        return self.get_approval(approval.id) or approval, posted

    def revoke_approval(self, approval: str) -> Posted:
        """Revoke with this node's key. A passkey revokes by a `no` ballot on `approval`."""
        return self._capabilities.revoke_capability(approval)

    def find_approval(self, scope: ApprovalScope) -> TimedApproval | None:
        """Return the oldest live approval that a voter who chooses `scope` can join."""
        return next((item for item in self._list_matching_approvals(scope) if item.is_live), None)

    def list_approvals(self, council: str | None = None) -> list[TimedApproval]:
        """Return the unexpired approvals that this node can read, newest first."""
        return self._list_approvals(council, None)

    def get_approval(self, proposal_digest: str) -> TimedApproval | None:
        """Return the approval that a proposal is for, or None if it is for something else."""
        history = self._capabilities.get_history(proposal_digest)
        if history is None or history.salted_limits is None:
            return None
        call = self._capabilities.get_history(history.action["value"]["call"])
        status = self._capabilities.get_status(proposal_digest)
        if call is None or status is None:
            return None
        root = history.root
        scope = self._build_scope(
            call, history.salted_limits["value"], int(root.uses), root.expires
        )
        decision = self._capabilities.get_latest_decision(history)
        state = _get_state(status, decision, get_time_ms())
        return TimedApproval(root.id, scope, decision, state, status.remaining_uses)

    def is_call_covered(self, call_digest: str) -> bool:
        """Return whether an active approval was derived from the proposal `call_digest`."""
        return any(item.state == "active" for item in self._list_approvals(None, call_digest))

    def _list_approvals(self, council: str | None, call_digest: str | None) -> list[TimedApproval]:
        approvals = []
        for council_id in [council] if council else self._councils.list_trusted_ids():
            for history in self._capabilities.list_standing_histories(council_id):
                # Counting an approval is the expensive step.
                if call_digest and history.action["value"].get("call") != call_digest:
                    continue
                if approval := self.get_approval(history.root.id):
                    approvals.append(approval)
        return sorted(approvals, key=lambda item: (-item.decision.proposal.ts, item.id))

    def _acquire_lock(self) -> AbstractContextManager[object]:
        return files.acquire_file_lock(self._node_directory.path / "timed-approval.lock")

    def _list_matching_approvals(self, scope: ApprovalScope) -> list[TimedApproval]:
        """Return those with the call and limits of `scope` that do not outlast it, oldest first.

        Another call with the same limits does not match: its paths may have led to other files.
        """
        return [
            approval
            for approval in reversed(self._list_approvals(scope.council, scope.call))
            if approval.scope.uses == scope.uses
            and approval.scope.varying_names == scope.varying_names
            and approval.scope.expires <= scope.expires + limits.MAX_TIMED_APPROVAL_SKEW_MS
        ]

    def _sign_proposal(self, call: Decision, scope: ApprovalScope) -> Posted:
        action = sealed_limits.build_sealed_action(
            scope.call, self._councils.action(call), scope.varying_names, scope.uses, scope.expires
        )
        return self._councils.propose_action(
            scope.council,
            scope.rule,
            f"Approve calls like {scope.call[:16]} until {format_timestamp(scope.expires)}",
            action,
            lifetime_ms=scope.expires - get_time_ms(),
            push=False,
        )

    def _derive_scope(
        self, call: CapabilityHistory, vary: Collection[str], expires: int, duration_ms: int = 0
    ) -> ApprovalScope:
        varying_names = _select_varying_names(call.action["value"], vary)
        argument_limits = sealed_limits.build_salted_limits(call.action, varying_names)["value"]
        uses = limits.MAX_TIMED_APPROVAL_USES
        return self._build_scope(call, argument_limits, uses, expires, duration_ms)

    def _build_scope(
        self,
        call: CapabilityHistory,
        argument_limits: Json,
        uses: int,
        expires: int,
        duration_ms: int = 0,
    ) -> ApprovalScope:
        """An offer states `duration_ms`, because its time starts only when it is accepted."""
        period = f"until {format_timestamp(expires)}"
        if duration_ms:
            period = f"for {format_count(math.ceil(duration_ms / limits.MINUTE_MS), 'minute')}"
        value = call.action["value"]
        holder_name = self._node_directory.lookup.format_key(value["caller"])
        sentences = [
            *_describe_limits(value, argument_limits),
            f"Only {holder_name} may use it, through the same gate, up to "
            f"{format_count(uses, 'time')}, {period}.",
        ]
        return ApprovalScope(
            call=call.root.id,
            council=call.proposal.council,
            rule=call.proposal.rule,
            gate=value["gate"],
            holder=value["caller"],
            tool=value["tool"],
            limits=argument_limits,
            variable_names=sealed_limits.list_variable_arguments(value),
            uses=uses,
            expires=expires,
            sentences=sentences,
        )


def _check_duration(duration_ms: int) -> None:
    if not 0 < duration_ms <= limits.MAX_TIMED_APPROVAL_MS:
        raise InputError(
            f"the duration must be above 0 and at most "
            f"{limits.MAX_TIMED_APPROVAL_MS // 3_600_000} hours, not {duration_ms / 1000:,g} s"
        )


def _list_varying_names(argument_limits: Mapping[str, Json]) -> list[str]:
    return sorted(name for name, entry in argument_limits.items() if "any" in entry)


def _select_varying_names(call: Mapping[str, Json], vary: Collection[str]) -> set[str]:
    variable_names = sealed_limits.list_variable_arguments(call)
    for name in vary:
        if name not in variable_names:
            choices = ", ".join(map(quote_untrusted, variable_names)) or "none"
            raise InputError(
                f"the argument {quote_untrusted(name)} is not in this call, or must stay fixed",
                f"the arguments that can vary: {choices}",
            )
    return set(variable_names if sealed_limits.is_file_change(call) else vary)


def _describe_limits(call: Mapping[str, Json], argument_limits: Json) -> list[str]:
    tool = quote_untrusted(call["tool"])
    if sealed_limits.is_command(call):
        return [
            "It covers this exact command, in the same directory and environment.",
            "The files that it names must be unchanged. Any other command needs a new vote.",
        ]
    varying_names = _list_varying_names(argument_limits)
    if not varying_names:
        return [f"It covers {tool} with exactly these arguments. Any other needs a new vote."]
    if sealed_limits.is_file_change(call):
        target = "these files" if "paths" in call["arguments"] else "this file"
        return [f"It covers {tool} on {target}, with any content. Other files need a new vote."]
    sentence = (
        f"It covers {tool} with any value of {', '.join(map(quote_untrusted, varying_names))}."
    )
    return [sentence, "Every other argument must be exactly as in this call."]


def _get_state(status: CapabilityStatus, decision: Decision, now: int) -> str:
    capability_state = status.get_state(now)
    if capability_state in ("revoked", "expired", "spent"):
        return capability_state
    # A gate mints an approved capability on its next call.
    if capability_state in ("usable", "not_minted"):
        return "active"
    decision_state = decision.get_state(now)
    return "open" if decision_state is DecisionState.APPROVED else decision_state.value
