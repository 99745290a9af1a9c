"""`ActivityRecorder`: writes each call to the spool, and publishes the spool from a thread."""

import atexit
import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
lazy import logging

from vera import limits
from vera.activity.entries import Entry
from vera.activity.spool import Spool
from vera.errors import AwaitingAssent, VeraError
from vera.system.backoff import Backoff
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json
lazy from vera.activity.arguments import redact_arguments, redact_text
lazy from vera.policy.config import GateConfig
lazy from vera.policy.model import Allow, PolicyDecision

_ID_BYTES = 8


class ActivityRecorder:
    """Recording needs no key and no relay, and raises no error."""

    def __init__(self, node_directory: Path, publish_spool: Callable[[], object]) -> None:
        self._spool = Spool(node_directory)
        self._publish_spool = publish_spool
        self._is_spool_full = False
        self._lost_counts: Counter[str] = Counter()  # The failed writes, by council.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._has_work = False
        self._closing = threading.Event()

    def record_call(
        self,
        config: GateConfig,
        tool: str,
        arguments: Mapping[str, Json],
        decision: PolicyDecision,
        cwd: str | None = None,
    ) -> CallRecord:
        """Record a call with the policy's `decision`, before its mode is applied."""
        record = CallRecord(self, config)
        record.save_call(tool, arguments, decision, cwd=cwd)
        return record

    def append_entry(self, council_id: str, entry: Entry) -> None:
        if self._is_spool_full and entry.get("arguments"):
            entry |= {"arguments": {}, "truncated": True}
        with self._lock:
            try:
                self._append_lost_counts()
                spool_bytes = self._spool.append_entry(council_id, entry)
                self._is_spool_full = spool_bytes > limits.MAX_ACTIVITY_SPOOL_BYTES
            except OSError as error:
                # A full disk must not change the decision. Readers learn of the loss later.
                if not self._lost_counts:
                    logging.getLogger("vera").warning("cannot record calls: %s", error)
                self._lost_counts[council_id] += 1
            self._has_work = True
            # After a fork, the child has the parent's object without its thread.
            if self._thread is None or not self._thread.is_alive():
                self._start_thread()

    def close(self) -> None:
        """Publish now. What is not published within the timeout stays in the spool."""
        atexit.unregister(self.close)
        self._closing.set()
        if thread := self._thread:
            thread.join(limits.MAX_ACTIVITY_EXIT_SECONDS)
            if thread.is_alive():
                _log_delay(f"no response within {limits.MAX_ACTIVITY_EXIT_SECONDS} s")

    def _append_lost_counts(self) -> None:
        for council_id, lost_count in list(self._lost_counts.items()):
            entry = {"id": os.urandom(_ID_BYTES).hex(), "ts": get_time_ms(), "lost": lost_count}
            self._spool.append_entry(council_id, entry)
            del self._lost_counts[council_id]

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run_thread, name="vera-activity", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # The interpreter is exiting, or has too many threads.
            self._thread = None
        atexit.unregister(self.close)
        atexit.register(self.close)

    def _run_thread(self) -> None:
        """The delay grows while calls continue, so that a busy agent signs few batches."""
        backoff = Backoff(limits.MIN_ACTIVITY_DELAY_SECONDS, limits.MAX_ACTIVITY_DELAY_SECONDS)
        has_warned = False
        while True:
            is_closing = self._closing.wait(backoff.get_next_delay())
            with self._lock:
                if not self._has_work:
                    self._thread = None
                    return
                self._has_work = False
            try:
                self._publish_spool()
                has_warned = False
            except (VeraError, OSError, sqlite3.Error) as error:
                if not has_warned:
                    _log_delay(str(error))
                has_warned = True
                if is_closing:
                    return
                self._has_work = True


class CallRecord:
    """One call. Call `save_call` first, and then the methods for what becomes of it."""

    def __init__(self, recorder: ActivityRecorder, config: GateConfig) -> None:
        self._recorder = recorder
        self._config = config
        self._identity: Entry = {"id": os.urandom(_ID_BYTES).hex(), "ts": get_time_ms()}
        self._is_started = False

    def save_call(
        self,
        tool: str,
        arguments: Mapping[str, Json],
        decision: PolicyDecision,
        caller: str | None = None,
        cwd: str | None = None,
    ) -> None:
        redacted_arguments, is_truncated = redact_arguments(arguments)
        is_stopped = not isinstance(decision, Allow)
        optional_fields = {
            "truncated": is_truncated,
            "cwd": cwd and redact_text(cwd, limits.MAX_REASON_CHARS),
            "caller": caller,
            "observed": is_stopped and self._config.policy.is_observing,
            "rule": decision.policy_rule,
            "reason": is_stopped and redact_text(decision.reason, limits.MAX_REASON_CHARS),
        }
        self._save_fields(
            tool=redact_text(tool, limits.MAX_TOOL_NAME_CHARS),
            arguments=redacted_arguments,
            policy=decision.name,
            **{name: value for name, value in optional_fields.items() if value},
        )

    def save_receipt(self, receipt: str | None) -> None:
        """Link the call to its `started` receipt, which leads to its approvers and its outcome."""
        self._is_started = True
        if receipt:
            self._save_fields(receipt=receipt)

    def save_denial(self, error: BaseException) -> None:
        """Record that `error` kept the call from starting."""
        if self._is_started:
            return
        fields = {}
        if proposal := getattr(error, "proposal", None):
            fields["proposal"] = proposal
        if not isinstance(error, AwaitingAssent):
            fields["denial"] = str(error.kind) if isinstance(error, VeraError) else "error"
        self._save_fields(**fields)

    def save_outcome(self, outcome: str | None) -> None:
        """Record the outcome of a call that needed no approval. None means that it is unknown."""
        if outcome is not None:
            self._save_fields(outcome=str(outcome))

    @contextmanager
    def track_denial(self) -> Iterator[None]:
        """Call `save_denial` if the block raises. A cancelled call stays pending."""
        try:
            yield
        except Exception as error:
            self.save_denial(error)
            raise

    @contextmanager
    def track_failure(self) -> Iterator[None]:
        """Record the outcome `failed` if the block raises."""
        try:
            yield
        except Exception:
            self.save_outcome("failed")
            raise

    def _save_fields(self, **fields: Json) -> None:
        self._recorder.append_entry(self._config.council, self._identity | fields)


def _log_delay(cause: str) -> None:
    logging.getLogger("vera").warning("the record of calls is not published yet: %s", cause)
