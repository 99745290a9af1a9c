"""`HookActivity`: records a hook's calls, and matches each post-tool event to its call."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vera import Node, VeraError
from vera.activity.recorder import ActivityRecorder, CallRecord
from vera.policy.model import Allow, Deny
from vera_tools.hooks.adapters import HookCall
from vera_tools.hooks.call_records import compute_call_digest
from vera_tools.hooks.configuration import DecidedCall, load_configuration
from vera_tools.hooks.events import ToolEvent
from vera_tools.hooks.protocol import ObsoleteDaemon

_MAX_RUNNING_CALLS = 1_000


class HookActivity:
    def __init__(self, directory: Path, open_node: Callable[[], Node]) -> None:
        self._directory = directory
        self._open_node = open_node
        self._recorder = ActivityRecorder(directory, self._publish_spool)
        # Only in memory: after a restart, the outcome of an allowed call stays unknown.
        self._running_calls: dict[str, CallRecord] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self._recorder.close()

    def record_call(self, decided: DecidedCall) -> CallRecord:
        call = decided.call
        record = self._recorder.record_call(
            decided.config, call.tool, call.arguments, decided.policy_decision, call.cwd
        )
        if isinstance(decided.decision, Allow):
            with self._lock:
                self._running_calls[compute_call_digest(decided.event, call)] = record
                if len(self._running_calls) > _MAX_RUNNING_CALLS:
                    del self._running_calls[next(iter(self._running_calls))]
        return record

    def record_error(self, event: ToolEvent, error: VeraError) -> None:
        """Record a call that was blocked because it could not be decided."""
        arguments = event.tool_input
        if not isinstance(arguments, dict):
            arguments = {"input": arguments}
        with suppress(VeraError):  # Without a policy, there is no council to record it for.
            _, config = load_configuration(self._directory)
            decision = Deny(None, error.message)
            record = self._recorder.record_call(config, event.tool, arguments, decision, event.cwd)
            record.save_denial(error)

    def pop_record(self, event: ToolEvent, call: HookCall) -> CallRecord | None:
        """Remove and return the record of `call`, if the policy let it run without approval."""
        with self._lock:
            return self._running_calls.pop(compute_call_digest(event, call), None)

    def _publish_spool(self) -> None:
        with suppress(ObsoleteDaemon):  # The next daemon publishes the spool.
            self._open_node().activity.publish_spool()
