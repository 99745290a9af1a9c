"""Tells an agent what waits for it, and wakes an idle one. No peer's text is included."""

import threading
import time
from contextlib import closing

from vera import Node, VeraError, limits
from vera.status import WaitingCounts
from vera.system.clock import get_time_ms
lazy from vera.council.decision import DecisionState
lazy from vera_tools.hooks.call_records import CallRecords


def format_counts(counts: WaitingCounts, sync_error: VeraError | None) -> str | None:
    parts = [counts.summary] if counts.summary else []
    if sync_error:
        parts.append(f"could not sync ({sync_error.kind})")
    return f"vera: {'; '.join(parts)}" if parts else None


class MailWatcher:
    def __init__(self, records: CallRecords) -> None:
        self._records = records
        self._lock = threading.Lock()
        self._waits: dict[str, threading.Event] = {}

    def report_counts(self, node: Node, session_id: str | None) -> str | None:
        """Sync, and return a line of counts. What it counts does not wake `session_id` later."""
        sync_error = node.sync_if_joined().pull_error
        counts = node.count_waiting()
        if session_id is not None and any(counts):
            self._records.save_reported_ids(session_id, _list_waiting_ids(node))
        return format_counts(counts, sync_error)

    def wait_for_updates(
        self, node: Node, session_id: str, deadline: float, cancelled: threading.Event
    ) -> str | None:
        """Return what to wake the session with, or None at `deadline` or after a newer wait."""
        with self._lock:
            if earlier_wait := self._waits.get(session_id):
                earlier_wait.set()
            self._waits[session_id] = cancelled
        # `cancelled` is this thread's cancellation event, so setting it ends the iteration.
        timer = threading.Timer(deadline - time.monotonic(), cancelled.set)
        timer.start()
        try:
            with closing(node.watch_changes()) as reports:
                for _ in reports:
                    if cancelled.is_set():
                        continue
                    if lines := self._collect_updates(node, session_id):
                        return "\n".join(lines)
        finally:
            timer.cancel()
        return None

    def is_latest_wait(self, session_id: str, cancelled: threading.Event) -> bool:
        return self._waits.get(session_id) is cancelled

    def _collect_updates(self, node: Node, session_id: str) -> list[str]:
        lines = []
        for proposal in self._records.list_pending(session_id):
            if not node.councils.repository.find_proposals(proposal):
                continue  # A chain recovery abandoned it.
            state = node.councils.get_decision(proposal).get_state(get_time_ms())
            if state is DecisionState.OPEN and node.timed_approvals.is_call_covered(proposal):
                state = DecisionState.APPROVED
            if state is DecisionState.OPEN:
                continue
            self._records.remove_pending(proposal)
            line = f"vera: proposal {proposal} is {state}."
            if state is DecisionState.APPROVED:
                line += " Make the same call again to run it."
            elif state is DecisionState.REFUSED:
                line += " The call cannot run. Repeating it returns the voters' reasons."
            lines.append(line)
        waiting_ids = _list_waiting_ids(node)
        if waiting_ids - self._records.read_reported_ids(session_id):
            self._records.save_reported_ids(session_id, waiting_ids)
            if counts_line := format_counts(node.count_waiting(), None):
                lines.append(counts_line)
        return lines


def _list_waiting_ids(node: Node) -> set[str]:
    counts = node.count_waiting()
    waiting_ids: set[str] = set()
    if counts.unread:
        inbox = node.inbox(limits.MAX_COUNTED_UNREAD_MESSAGES, unread=True, offline=True)
        waiting_ids.update(message.id for message in inbox.messages)
    if counts.votes:
        waiting_ids.update(node.councils.list_waiting_ids())
    return waiting_ids
