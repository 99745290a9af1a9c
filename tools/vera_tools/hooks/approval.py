"""`Approval`: takes one call that needs approval through the gate, and replies to its client."""

import time
from contextlib import suppress
from dataclasses import replace

from vera import AwaitingAssent, Denied, Node, VeraError
from vera.activity.recorder import CallRecord
from vera.capability.enforcer import EnforcementResult
from vera.capability.reasons import DenialReason
from vera.capability.records import HOOK_UPSTREAM
from vera.gate.service import Gate
from vera.policy.config import GateConfig
from vera.policy.evaluation import evaluate_call
from vera.policy.model import Allow, ToolCall
from vera.wire.canonical import Json
from vera_tools.hooks.binding import CallBinding
from vera_tools.hooks.call_records import CallRecords
from vera_tools.hooks.configuration import DecidedCall, load_configuration
from vera_tools.hooks.protocol import ClientConnection
from vera_tools.hooks.replies import (
    build_denial,
    build_permission,
    explain_gate_denial,
    explain_setup_error,
)

# The maximum number of proposals for one call. Each change to a bound file requires a new one.
_MAX_ATTEMPTS = 3
# Only an admin can correct these, by changing the charter or the policy.
_SETUP_ERROR_KINDS = ("not_a_member", "unknown_rule", "unknown_council", "untrusted_council")


def open_call_gate(node: Node, decided: DecidedCall) -> Gate:
    """Return a gate for this call only, because its context is not among its arguments."""
    return node.open_gate(decided.config, HOOK_UPSTREAM, lambda *_: decided.policy_calls[0])


def publish_denial(node: Node, decided: DecidedCall) -> None:
    """Try to publish the receipt of a call that the policy has denied."""
    with suppress(VeraError), open_call_gate(node, decided) as gate:
        gate.authorize_call(decided.call.tool, decided.call.arguments)


class Approval:
    def __init__(
        self, node: Node, records: CallRecords, decided: DecidedCall, connection: ClientConnection
    ) -> None:
        self._node = node
        self._records = records
        self._decided = decided
        self._connection = connection
        self._binding = CallBinding(
            decided.call, decided.policy_calls, node.identity.signer, self._is_secret
        )
        self._bound_arguments: dict[str, Json] = {}
        self._changes: list[str] = []

    def answer_call(self, deadline: float, record: CallRecord) -> None:
        """Wait for the council until `deadline`, a value of `time.monotonic()`, and reply."""
        event, call = self._decided.event, self._decided.call
        with open_call_gate(self._node, self._decided) as gate:
            try:
                started = self._start_call(gate, deadline)
            except Denied as denial:
                record.save_denial(denial)
                self._report_denial(denial)
                return
            except VeraError as error:
                if error.kind not in _SETUP_ERROR_KINDS:
                    raise
                record.save_denial(error)
                reason = explain_setup_error(error, self._decided.decision)
                self._connection.send_reply(build_denial(event.client, reason))
                return
            record.save_receipt(started.receipt)
            is_delivered = False
            try:
                self._records.remove_pending(started.request.capability)
                self._records.save_receipt(event, call, started.receipt or "")
                self._connection.send_reply(build_permission(event.client))
                is_delivered = self._connection.wait_for_acknowledgement()
            finally:
                if not is_delivered:
                    gate.release_call(started, DenialReason.CANCELLED)
                    self._records.pop_receipt(event, call)

    def _start_call(self, gate: Gate, deadline: float) -> EnforcementResult:
        def bind_arguments() -> dict[str, Json]:
            self._bound_arguments = self._binding.compute_bound_arguments()
            pending_calls = gate.list_pending_arguments()
            self._changes = self._binding.list_changes(pending_calls, self._bound_arguments)
            return self._bound_arguments

        remaining_attempts = _MAX_ATTEMPTS
        while True:
            self._bound_arguments = {}
            gate.policy.config = self._load_config(deadline)
            request = gate.authorize_call(
                self._decided.call.tool,
                self._binding.arguments,
                get_binding=bind_arguments,
                # This call receives the decision, so the agent must not also be woken for it.
                on_wait=lambda pending: self._records.remove_pending(pending.proposal or ""),
            )
            gate.policy.config = self._load_config(deadline)  # It may have changed during the vote.
            try:
                return gate.start_call(request, self._check_precondition)
            except Denied as denial:
                remaining_attempts -= 1
                if denial.kind != DenialReason.COMMAND_CHANGED or remaining_attempts == 0:
                    raise

    def _load_config(self, deadline: float) -> GateConfig:
        settings, config = load_configuration(self._node.directory)
        return replace(
            config,
            wait_seconds=max(0, deadline - time.monotonic()),
            callers={self._node.key: settings.name, **config.callers},
        )

    def _check_precondition(self) -> DenialReason | None:
        bound_arguments = self._bound_arguments
        if bound_arguments and self._binding.compute_bound_arguments() != bound_arguments:
            return DenialReason.COMMAND_CHANGED
        return DenialReason.CANCELLED if self._connection.cancelled.is_set() else None

    def _is_secret(self, path: str) -> bool:
        """A proposal must not show a file that the agent needs approval to read."""
        call = ToolCall("read", {"path": path}, self._decided.policy_calls[0].context)
        return not isinstance(evaluate_call(self._decided.config.policy, call), Allow)

    def _report_denial(self, denial: Denied) -> None:
        if self._connection.cancelled.is_set():
            return  # If the daemon is stopping, the thin client repeats the request.
        event = self._decided.event
        if denial.proposal and isinstance(denial, AwaitingAssent):
            self._records.add_pending(event.session_id, denial.proposal)
        elif denial.proposal:
            self._records.remove_pending(denial.proposal)
        reason = explain_gate_denial(denial, self._decided.decision, self._changes)
        self._connection.send_reply(build_denial(event.client, reason))
