"""Keeps the node in sync while the console runs, and reports changes to pages."""

import asyncio
import sqlite3
import time
from contextlib import suppress
from dataclasses import replace
from math import inf

from vera import AsyncNode, VeraError, limits
from vera.sync.relay_registry import Relay
from vera.sync.results import RelayResult
from vera.system.clock import get_time_ms

# A burst is synced at once, so that a card follows its call. Continuous traffic is throttled.
_MAX_SYNC_BURST = 10
_MIN_SYNC_INTERVAL_SECONDS = 0.2
_RETRY_DELAY_SECONDS = 2
# A responsive relay is synced at least after every long poll.
_MAX_SYNC_AGE_MS = (limits.MAX_LONG_POLL_SECONDS + 10) * 1000
# The delay between two indexing steps lets page requests take the log's lock.


class Monitor:
    def __init__(self, node: AsyncNode) -> None:
        self.revision = 0  # Incremented whenever a page may have changed.
        self.waiting_digests: list[str] = []  # The proposals that wait for this key's vote.
        self.local_error: str | None = None  # A sync failure that is not specific to a relay.
        self._relay_results: list[RelayResult] = []  # From this process's latest sync.
        self._is_stopped = False
        self._next_sync_time = -inf
        self._node = node
        self._revision_changed = asyncio.Event()

    async def wait_for_change(self, revision: int, timeout_seconds: float) -> None:
        """Return when the current revision is not `revision`, or after `timeout_seconds`."""
        if revision != self.revision or self._is_stopped:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._revision_changed.wait()

    def increment_revision(self) -> None:
        self.revision += 1
        self._revision_changed.set()
        self._revision_changed = asyncio.Event()

    async def stop_monitoring(self) -> None:
        """End current and future long polls."""
        self._is_stopped = True
        self.increment_revision()

    def has_alarm(self) -> bool:
        return any(result.error and result.error.is_alarm for result in self._relay_results)

    def is_in_sync(self, relay: Relay) -> bool:
        """Return whether this process's latest sync with `relay` succeeded and is recent."""
        result = self._find_relay_result(relay)
        if self.local_error or relay.last_error or result is None or result.error:
            return False
        return get_time_ms() - (result.relay.last_sync or 0) <= _MAX_SYNC_AGE_MS

    def add_sync_error(self, relay: Relay) -> Relay:
        """Return `relay` with this process's sync error. Another process may clear `last_error`."""
        result = self._find_relay_result(relay)
        if result is None or result.error is None:
            return relay
        return replace(relay, last_error=result.error.message)

    async def follow_relays(self) -> None:
        """Sync whenever a relay or the directory changes. Runs until it is cancelled."""
        node = self._node.blocking
        while True:
            try:
                reports = node.watch_changes()
                while report := await self._node.run(next, reports, None):
                    self._relay_results = report.relay_results
                    decisions = await self._node.run(node.councils.list_waiting_decisions)
                    self._record_sync([decision.proposal.digest for decision in decisions])
                    await self._throttle_syncs()
            except (VeraError, OSError, sqlite3.DatabaseError) as error:
                self.local_error = str(error)
                self.increment_revision()
                await asyncio.sleep(_RETRY_DELAY_SECONDS)

    async def _throttle_syncs(self) -> None:
        now = time.monotonic()
        earliest_time = now - _MAX_SYNC_BURST * _MIN_SYNC_INTERVAL_SECONDS
        self._next_sync_time = max(self._next_sync_time, earliest_time) + _MIN_SYNC_INTERVAL_SECONDS
        await asyncio.sleep(max(self._next_sync_time - now, 0))

    def _find_relay_result(self, relay: Relay) -> RelayResult | None:
        for result in self._relay_results:
            if result.relay.number == relay.number and result.relay.url == relay.url:
                return result
        return None

    def _record_sync(self, waiting_digests: list[str]) -> None:
        self.waiting_digests = waiting_digests
        self.local_error = None
        self.increment_revision()
