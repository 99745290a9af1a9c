"""`LeaseWatcher`: keeps a node's log current in the background, so that a check sends nothing."""

import threading
import time
from contextlib import closing, suppress

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import VeraError
from vera.leases.client import LeaseClient
from vera.sync.change_listener import watch_changes
from vera.sync.relay_registry import Relay
from vera.sync.results import SyncReport
from vera.sync.service import SyncService
from vera.system.cancellation import cancellation_event


class LeaseWatcher:
    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, client: LeaseClient
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._client = client
        self._thread: threading.Thread | None = None
        self._thread_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._idle_event = threading.Event()
        self._wait_deadline = 0.0

    def close(self) -> None:
        self._stop_event.set()
        if self._thread:
            self._thread.join(limits.MAX_FIRST_LEASE_SYNC_SECONDS)

    def wait_for_sync(self) -> None:
        """Start to watch, and wait briefly for a pull that is in progress."""
        with self._thread_lock:
            if self._thread is None or not self._thread.is_alive():
                self._mark_busy(limits.MAX_FIRST_LEASE_SYNC_SECONDS)
                self._thread = threading.Thread(target=self._watch_relays, daemon=True)
                self._thread.start()
        # The deadline belongs to the pull, so a relay that hangs does not delay every check.
        self._idle_event.wait(self._wait_deadline - time.monotonic())

    def _watch_relays(self) -> None:
        cancellation_event.set(self._stop_event)
        registry = self._sync_service.relays
        try:
            with closing(
                watch_changes(self._node_directory, registry, self._pull, None)
            ) as reports:
                for _ in reports:
                    self._idle_event.set()
        finally:
            self._idle_event.set()

    def _pull(self, relays: list[Relay]) -> SyncReport:
        if self._idle_event.is_set():
            self._mark_busy(limits.MAX_LEASE_SYNC_SECONDS)
        for relay in relays:
            with suppress(VeraError):  # The last known arbiter and clock then apply.
                self._client.get_recent_arbiter(relay)
        return self._sync_service.sync_relays(relays, push=False)

    def _mark_busy(self, max_wait_seconds: float) -> None:
        self._wait_deadline = time.monotonic() + max_wait_seconds
        self._idle_event.clear()
