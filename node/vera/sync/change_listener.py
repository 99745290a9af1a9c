"""Waits for changes at relays and in the node's own files.

One thread long-polls each relay. It stores nothing: it only notifies the caller's thread, which
then runs an ordinary, verified sync.
"""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import VeraError
from vera.sync.client.api import RelayApi
from vera.sync.client.connection import Connection
from vera.sync.relay_registry import Relay, RelayRegistry
from vera.sync.results import RelayResult, SyncReport
from vera.system import files
from vera.system.backoff import Backoff
from vera.system.cancellation import cancellation_event

# The polling interval for a cancellation, or for a change by another process.
_LOCAL_POLL_SECONDS = 0.1
_MIN_RETRY_DELAY_SECONDS = 0.1
_MAX_RETRY_DELAY_SECONDS = 2

type _SyncFunction = Callable[[list[Relay]], SyncReport]


class ChangeListener:
    """Runs one listening thread for each of `relays` until it is closed."""

    def __init__(self, node_directory: NodeDirectory, relays: list[Relay]) -> None:
        self._node_directory = node_directory
        self._condition = threading.Condition()
        self._notified_numbers: set[int] = set()
        self._is_caller_waiting = False
        self._close_event = threading.Event()
        self._connections: dict[int, Connection] = {}
        for relay in relays:
            threading.Thread(target=self._listen_to_relay, args=(relay,), daemon=True).start()

    def close(self) -> None:
        self._close_event.set()
        for connection in list(self._connections.values()):
            connection.transport.abort()
        with self._condition:
            self._condition.notify_all()

    def wait_for_notifications(self, timeout_seconds: float) -> set[int]:
        """Return the numbers of the relays that may have new lines; none after a timeout."""
        with self._condition:
            self._is_caller_waiting = True
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._notified_numbers, timeout_seconds)
            self._is_caller_waiting = False
            notified_numbers = self._notified_numbers
            self._notified_numbers = set()
        return notified_numbers

    def _notify_waiter(self, relay: Relay) -> None:
        """Block until the caller waits again, so that the next poll does not delay its sync."""

        def may_poll_again() -> bool:
            is_handled = self._is_caller_waiting and relay.number not in self._notified_numbers
            return is_handled or self._close_event.is_set()

        with self._condition:
            self._notified_numbers.add(relay.number)
            self._condition.notify_all()
            self._condition.wait_for(may_poll_again)

    def _listen_to_relay(self, relay: Relay) -> None:
        identity = self._node_directory.identity
        backoff = Backoff(_MIN_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS)
        while not self._close_event.is_set():
            try:
                with Connection(relay.url, identity, relay.token) as connection:
                    self._connections[relay.number] = connection
                    for _ in self._poll_relay(connection, relay):
                        self._notify_waiter(relay)
                        backoff.reset_delay()
            except VeraError:
                self._notify_waiter(relay)  # The sync that follows reports the error.
                self._close_event.wait(backoff.get_next_delay())

    def _poll_relay(self, connection: Connection, relay: Relay) -> Iterator[None]:
        """Yield whenever `relay` should be synced, until the listener is closed."""
        if not relay.native:
            while not self._close_event.wait(limits.DEFAULT_LEGACY_POLL_SECONDS):
                yield
            return
        api = RelayApi(connection)
        previous_size = None
        while not self._close_event.is_set():
            started_at = time.monotonic()
            size = api.wait_for_size_change(previous_size)
            yield  # Also when the size is unchanged, to keep `last_sync` current.
            if size == previous_size:
                # A relay that is shutting down responds immediately, so limit the request rate.
                self._close_event.wait(started_at + _MIN_RETRY_DELAY_SECONDS - time.monotonic())
            previous_size = size


class _WatchedRelays:
    """The latest sync result of each joined relay, while other processes change the registry."""

    def __init__(
        self,
        node_directory: NodeDirectory,
        registry: RelayRegistry | None,
        sync_relays: _SyncFunction,
    ) -> None:
        self._node_directory = node_directory
        self._registry = registry
        self._sync_relays = sync_relays
        self._relays: list[Relay] = []
        self._results: dict[int, RelayResult] = {}
        self._last_sync_times: dict[int, int | None] = {}
        self._listener: ChangeListener | None = None
        self._retry_at = time.monotonic() + _MAX_RETRY_DELAY_SECONDS

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def get_report(self) -> SyncReport:
        return SyncReport([self._results[relay.number] for relay in self._relays])

    def wait_for_notifications(self, timeout_seconds: float) -> set[int]:
        if self._listener is None:
            self._listener = ChangeListener(self._node_directory, self._relays)
        return self._listener.wait_for_notifications(timeout_seconds)

    def sync_due_relays(self, notified_numbers: set[int]) -> bool:
        """Reload the registry and sync the due relays. Return whether the report changed."""
        if self._registry is None:
            return False
        previous_settings = {get_connection_settings(relay) for relay in self._relays}
        self._relays = self._registry.list_relays()
        current_settings = {get_connection_settings(relay) for relay in self._relays}
        has_new_settings = current_settings != previous_settings
        if has_new_settings:
            self.close()  # The next wait starts a listener with the new settings.

        is_retry_due = time.monotonic() >= self._retry_at
        if is_retry_due:
            self._retry_at = time.monotonic() + _MAX_RETRY_DELAY_SECONDS
        due_relays = []
        for relay in self._relays:
            if get_connection_settings(relay) not in previous_settings:
                is_due = True
            elif self._has_alarm(relay):
                is_due = is_retry_due and self._is_alarm_reset(relay)
            else:
                has_error = bool(self._results[relay.number].error or relay.last_error)
                is_due = relay.number in notified_numbers or (is_retry_due and has_error)
            if is_due:
                due_relays.append(relay)
        if not due_relays:
            return has_new_settings
        self._refresh_results(due_relays)
        return True

    def _refresh_results(self, relays: list[Relay]) -> None:
        report = self._sync_relays(relays)
        for relay, result in zip(relays, report.relay_results, strict=True):
            self._results[relay.number] = result
            last_sync = result.relay.last_sync if result.pulled else relay.last_sync
            self._last_sync_times[relay.number] = last_sync

    def _has_alarm(self, relay: Relay) -> bool:
        error = self._results[relay.number].error
        return error is not None and error.is_alarm

    def _is_alarm_reset(self, relay: Relay) -> bool:
        """Return whether another process has synced `relay` since it failed a check here.

        `last_sync` is compared too, because an `accept` may have run during the failed sync, which
        then overwrote the `last_error` that `accept` had cleared.
        """
        return relay.last_error is None or relay.last_sync != self._last_sync_times[relay.number]


def watch_changes(
    node_directory: NodeDirectory,
    registry: RelayRegistry | None,
    sync_relays: _SyncFunction,
    timeout_seconds: float | None,
) -> Generator[SyncReport]:
    """Yield the report of a sync, then another whenever something may have changed.

    A `timeout_seconds` of None means no timeout. If `registry` is None, no relay is contacted and
    only local changes are reported.
    """
    deadline = math.inf if timeout_seconds is None else time.monotonic() + timeout_seconds
    with closing(_WatchedRelays(node_directory, registry, sync_relays)) as relays:
        relays.sync_due_relays(set())
        reported_fingerprints = _compute_fingerprints(node_directory)
        yield relays.get_report()
        while True:
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0 or _is_cancelled():
                return
            poll_seconds = min(remaining_seconds, _LOCAL_POLL_SECONDS)
            notified_numbers = relays.wait_for_notifications(poll_seconds)
            has_new_report = relays.sync_due_relays(notified_numbers)
            fingerprints = _compute_fingerprints(node_directory)
            if has_new_report or fingerprints != reported_fingerprints:
                reported_fingerprints = fingerprints
                yield relays.get_report()


def get_connection_settings(relay: Relay) -> tuple[object, ...]:
    """Return the fields of `relay` whose change makes an open connection to it obsolete."""
    return relay.number, relay.url, relay.key, relay.native, relay.token


def _is_cancelled() -> bool:
    # Read on every check: each `next()` of a generator may run in a different context.
    stop_event = cancellation_event.get()
    return stop_event is not None and stop_event.is_set()


def _compute_fingerprints(node_directory: NodeDirectory) -> list[str]:
    """Fingerprint the local files that determine which messages are visible."""
    paths = (
        node_directory.store.journal.path,
        node_directory.trust_files.allowlist.path,
        node_directory.trust_files.anchors.path,
    )
    return [files.compute_fingerprint(path) for path in paths]
