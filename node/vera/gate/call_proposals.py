"""`CallProposals`: creates, finds and withdraws a gate's proposals of single calls."""

from collections.abc import Mapping
from contextlib import suppress

from vera import limits
from vera.capability import records as capability_records
from vera.capability.call_notes import CallNotes, PolicyNote, PreviousRun
from vera.capability.model import CallRequest
from vera.capability.receipts import salt_arguments
from vera.council.decision import DecisionState
from vera.directory.node_directory import NodeDirectory
from vera.errors import VeraError
from vera.gate.capabilities import CapabilityService
from vera.gate.enforcer_store import LogEnforcerStore
from vera.gate.trail import list_runs
from vera.governance.executions import find_root_revokers
from vera.governance.service import CouncilService
from vera.policy.config import GateConfig
from vera.policy.model import RequireApproval
from vera.summary.actions import build_call_title
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_invisible
from vera.wire import keys
from vera.wire.canonical import Json
from vera.wire.validators import compute_digest


class CallProposals:
    def __init__(
        self,
        node_directory: NodeDirectory,
        sync_service: SyncService,
        councils: CouncilService,
        capabilities: CapabilityService,
        store: LogEnforcerStore,
        upstream: Json,
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils
        self._capabilities = capabilities
        self._store = store
        self._pending = store.pending
        self._upstream = upstream

    def find_or_create_proposal(
        self,
        config: GateConfig,
        request: CallRequest,
        unbound_arguments: Mapping[str, Json],
        council_rule: str,
        requirement: RequireApproval,
    ) -> str | None:
        """Return the digest of the pending proposal for this exact call, or of a new one.

        Returns None if a new one would exceed `config.max_pending`. `unbound_arguments` lack the
        binding. They identify a previous run, which may itself have changed the bound files.
        """
        caller = request.caller or ""
        action = self._build_action(request)
        call_digest = self._compute_salted_digest([config.council, council_rule, action])
        with self._store.acquire_lock():
            existing_digest = self._pending.find_proposal(call_digest)
            if existing_digest:
                if self._is_reusable(existing_digest, caller):
                    return existing_digest
                self._pending.remove_call(existing_digest)
            now = get_time_ms()
            if self._pending.count_calls(caller, now) >= config.max_pending:
                return None

            unbound_digest = self._compute_salted_digest(action | {"arguments": unbound_arguments})
            notes = CallNotes(
                _build_policy_note(config, requirement),
                self._find_previous_run(unbound_digest, now),
            )
            caller_name = config.callers.get(caller, keys.abbreviate_key(caller))
            lifetime_ms = int(config.proposal_seconds * 1000)
            posted = self._councils.propose_action(
                config.council,
                council_rule,
                build_call_title(caller_name, self._upstream, request.tool),
                action | notes.to_json(),
                private=True,
                lifetime_ms=lifetime_ms,
                push=False,
            )
            self._pending.add_call(
                call_digest, unbound_digest, caller, posted.digest, now + lifetime_ms, now
            )
        return posted.digest

    def is_pending(self, config: GateConfig, request: CallRequest, council_rule: str) -> bool:
        """Return whether this exact call has a pending proposal that it would reuse."""
        action = self._build_action(request)
        call_digest = self._compute_salted_digest([config.council, council_rule, action])
        digest = self._pending.find_proposal(call_digest)
        return digest is not None and self._is_reusable(digest, request.caller or "")

    def withdraw_proposal(self, proposal_digest: str) -> bool:
        """Revoke an open or approved call that has not started. Return whether it was revoked."""
        if not self._pending.has_proposal(proposal_digest):
            return False
        with suppress(VeraError):  # Without a relay, the revocation waits in the outbox.
            self._store.refresh_view()
        with self._store.acquire_lock():
            history = self._capabilities.get_history(proposal_digest)
            if history is None or history.root.bundle != self._store.bundle:
                return False
            if not history.is_unused():
                return False
            state = self._councils.get_decision(proposal_digest).get_state(get_time_ms())
            if state not in (DecisionState.OPEN, DecisionState.APPROVED):
                return False
            draft = capability_records.build_revocation_draft(proposal_digest, proposal_digest)
            self._sync_service.publish_drafts([draft], push=False)
            self._pending.remove_call(proposal_digest)
        self._sync_service.sync_relays(pull=False)
        return True

    def _build_action(self, request: CallRequest) -> Json:
        gate = self._node_directory.key
        return capability_records.build_call_action(
            gate, self._upstream, request.caller or "", request.tool, request.arguments
        )

    def _is_reusable(self, proposal_digest: str, caller: str) -> bool:
        """Return whether a repeated call gets the state of this pending proposal."""
        if not self._councils.repository.find_proposals(proposal_digest):
            return False  # A chain recovery abandoned it, so no voter will receive it.
        # A used proposal stays pending until its call ends, or indefinitely after a crash.
        history = self._capabilities.get_history(proposal_digest)
        if history is None or not history.is_unused():
            return False
        revokers = find_root_revokers(self._node_directory.store, proposal_digest)
        own_keys = {caller, self._node_directory.key}
        if revokers.isdisjoint(own_keys):
            return True
        # The caller's withdrawal undoes neither a refusal nor another member's revocation.
        is_vetoed = not history.members.isdisjoint(revokers - own_keys)
        return is_vetoed or not self._capabilities.get_latest_decision(history).count.can_pass()

    def _find_previous_run(self, unbound_digest: str, now: int) -> PreviousRun | None:
        for proposal_digest in self._pending.list_recent_proposals(unbound_digest):
            history = self._capabilities.get_history(proposal_digest)
            for run in list_runs(list(history.read_receipts())) if history else []:
                if now - run.started.ts <= limits.MAX_PREVIOUS_RUN_AGE_MS:
                    return PreviousRun(proposal_digest, run.started.ts, run.outcome.value)
        return None

    def _compute_salted_digest(self, value: Json) -> str:
        return compute_digest(salt_arguments(value, self._node_directory.signer))


def _build_policy_note(config: GateConfig, requirement: RequireApproval) -> PolicyNote | None:
    if requirement.policy_rule in config.tools:
        return None  # For an entry of `[tools]`, the note would only repeat the tool's name.
    reason = escape_invisible(requirement.reason)[: limits.MAX_REASON_CHARS]
    return PolicyNote(requirement.policy_rule, reason)
