"""`HookService`: answers each kind of event for one node directory."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path

from vera import Node, StoreError, VeraError, limits
from vera.policy.model import SHELL_TOOL, Allow, Deny
from vera.system.files import compute_fingerprint
from vera_tools.hooks.activity import HookActivity
from vera_tools.hooks.adapters import adapt_call
from vera_tools.hooks.call_records import CallRecords
from vera_tools.hooks.command import WAKE_EXIT_CODE, Client, HookEvent
from vera_tools.hooks.configuration import decide_hook_call, load_configuration
from vera_tools.hooks.events import (
    ToolEvent,
    detect_sender,
    get_session_id,
    parse_fields,
    parse_tool_event,
    read_outcome,
)
from vera_tools.hooks.leases import LeaseCheck
from vera_tools.hooks.mail import MailWatcher
from vera_tools.hooks.protocol import (
    ClientConnection,
    ObsoleteDaemon,
    Reply,
    Request,
    select_network_variables,
)
from vera_tools.hooks.replies import (
    build_context,
    build_denial,
    build_permission,
    explain_lease_denial,
    explain_policy_denial,
)
lazy from vera.capability.records import HOOK_UPSTREAM
lazy from vera_tools.hooks.approval import Approval, publish_denial
lazy from vera_tools.hooks.duplicates import has_own_hook


class HookService:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._records = CallRecords(directory)
        self._mail = MailWatcher(self._records)
        self._node: Node | None = None
        self._key_fingerprints: list[str] = []
        self._network_variables = select_network_variables(os.environ)
        self._node_lock = threading.Lock()
        self._leases = LeaseCheck(self._open_node)
        self._activity = HookActivity(directory, self._open_node)

    def close(self) -> None:
        self._leases.close()
        self._activity.close()

    def handle_request(self, request: Request, connection: ClientConnection) -> None:
        """Reply to `request`. If this raises, the caller must send a denial."""
        hook_event = HookEvent(request.event)
        if hook_event is HookEvent.MAIL:
            self._report_mail(request, connection)
        elif hook_event is HookEvent.WAKE:
            self._wake_agent(request, connection)
        else:
            event = parse_tool_event(request)
            if event.stage is HookEvent.PRE_TOOL:
                self._check_call(request, event, connection)
            else:
                self._record_outcome(event)
                connection.send_reply(Reply())

    def _check_call(self, request: Request, event: ToolEvent, connection: ClientConnection) -> None:
        try:
            call = adapt_call(event)
            if event.call_id is None:
                # The next post-tool event belongs to this call, not to an earlier one without any.
                self._records.pop_receipt(event, call)
                self._activity.pop_record(event, call)
            decided = decide_hook_call(self._directory, request, event, call)
        except VeraError as error:
            self._activity.record_error(event, error)
            raise
        if isinstance(decided.decision, Deny):
            self._activity.record_call(decided)
            reason = explain_policy_denial(decided.decision)
            connection.send_reply(build_denial(event.client, reason))
            publish_denial(self._open_node(), decided)
        elif has_own_hook(decided):  # That hook decides and records the call.
            connection.send_reply(build_permission(event.client))
        elif conflict := self._leases.explain_conflict(decided):
            denial = Deny(None, conflict)
            self._activity.record_call(replace(decided, decision=denial, policy_decision=denial))
            connection.send_reply(build_denial(event.client, explain_lease_denial(conflict)))
        elif isinstance(decided.decision, Allow):
            self._activity.record_call(decided)
            connection.send_reply(build_permission(event.client))
        else:
            node = self._get_node(request)
            wait_seconds = decided.settings.wait_seconds
            connection.announce_wait(wait_seconds)
            record = self._activity.record_call(decided)
            with record.track_denial():
                approval = Approval(node, self._records, decided, connection)
                approval.answer_call(request.start_time + wait_seconds, record)

    def _record_outcome(self, event: ToolEvent) -> None:
        call = adapt_call(event)
        receipt = self._records.pop_receipt(event, call)
        record = self._activity.pop_record(event, call)
        if receipt is None and record is None:
            return
        outcome = read_outcome(event, is_shell=call.is_builtin and call.tool == SHELL_TOOL)
        if record is not None:
            record.save_outcome(outcome)
        if receipt is None or outcome is None:
            return
        try:
            _, config = load_configuration(self._directory)
            with self._open_node().open_gate(config, HOOK_UPSTREAM) as gate:
                gate.finish_call(receipt, outcome)
        except ObsoleteDaemon:
            self._records.save_receipt(event, call, receipt)  # The next daemon records it.
            raise

    def _report_mail(self, request: Request, connection: ClientConnection) -> None:
        client, session_id = request.client, None
        if client == Client.CLAUDE_CODE and request.payload:
            fields = parse_fields(request.payload)
            client, session_id = detect_sender(Client.CLAUDE_CODE, fields), get_session_id(fields)
        line = self._mail.report_counts(self._get_node(request), session_id)
        connection.send_reply(build_context(client, line))

    def _wake_agent(self, request: Request, connection: ClientConnection) -> None:
        fields = parse_fields(request.payload)
        # Another client would run this hook in the foreground. Copilot's event has a `timestamp`.
        if "cursor_version" in fields or "timestamp" in fields:
            connection.send_reply(Reply())
            return
        node, session_id = self._open_node(), get_session_id(fields)
        connection.announce_wait(limits.MAX_WAKE_WAIT_SECONDS)
        deadline = request.start_time + limits.MAX_WAKE_WAIT_SECONDS
        cancelled = connection.cancelled
        if text := self._mail.wait_for_updates(node, session_id, deadline, cancelled):
            connection.send_reply(Reply(WAKE_EXIT_CODE, stderr=f"{text}\n"))
        elif time.monotonic() >= deadline or not self._mail.is_latest_wait(session_id, cancelled):
            connection.send_reply(Reply())

    def _get_node(self, request: Request) -> Node:
        """Raises `ObsoleteDaemon` if only the request's proxy settings might reach the relay."""
        node = self._open_node()
        is_same_network = select_network_variables(request.variables) == self._network_variables
        if not is_same_network and node.sync_if_joined(push=False).pull_error:
            raise ObsoleteDaemon
        return node

    def _open_node(self) -> Node:
        """Raises `ObsoleteDaemon` if a key has changed since the node was opened."""
        with self._node_lock:
            key_names = ("identity.json", "read-key.json")
            fingerprints = [compute_fingerprint(self._directory / name) for name in key_names]
            if not fingerprints[0]:  # `Node` would create a key.
                raise StoreError(f"{self._directory} has no identity.json")
            if self._node is None:
                self._node, self._key_fingerprints = Node(self._directory), fingerprints
            elif fingerprints != self._key_fingerprints:
                raise ObsoleteDaemon
            return self._node
