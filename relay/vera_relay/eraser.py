"""Applies the erasure records in a relay's log to its store, its blobs and its other files."""

import time
from pathlib import Path

from vera.directory.erasure_authority import ErasureAuthority
from vera.log.erasure_plan import ErasurePlanner, Overwrite
from vera.log.tombstones import erase_from_copies
from vera.wire.tombstone import Tombstone
from vera_relay.access import AccessControl
from vera_relay.storage.factory import RelayStorage

# The records that wait for a permit or a line are evaluated again at most this often.
_RETRY_SECONDS = 1


class Eraser:
    def __init__(self, relay_directory: Path, storage: RelayStorage, access: AccessControl) -> None:
        self._relay_directory = relay_directory
        self._log = storage.log
        self._blobs = storage.blobs
        # Members cannot see the relay's allow-list, so they could not verify an admin in it.
        authority = ErasureAuthority(
            access.trust_cache, self._log.local.read_positioned_records, use_allowlist=False
        )
        self._planner = ErasurePlanner(self._log.local.store, authority, is_published=True)
        self._retried_size = -1
        self._retried_at = -float("inf")

    async def apply_erasures(self) -> None:
        """Return once the authorized records are applied. It must not overlap with an append."""
        size = self._log.local.size
        now = time.monotonic()
        is_retry_due = size != self._retried_size and now - self._retried_at >= _RETRY_SECONDS
        if self._log.local.has_open_erasures(include_deferred=is_retry_due):
            steps = self._planner.plan_steps(retry_deferred=is_retry_due)
            await self._log.perform_erasures(steps, self._purge_step)
        if is_retry_due:
            self._retried_size = size
            self._retried_at = now

    async def _purge_step(self, step: Overwrite | Tombstone) -> None:
        if isinstance(step, Overwrite):
            await self._blobs.delete_blobs(step.envelope.id)
            erase_from_copies(self._relay_directory, step.envelope)
        elif not self._log.local.store.query_index(lambda index: any(index.find_by_id(step.id))):
            # A blob is uploaded before its line. A false record can name another message's id.
            await self._blobs.delete_blobs(step.id)
