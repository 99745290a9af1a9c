"""Copies blobs from the relays that this one mirrors: as their messages arrive, and on demand."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import IO

from vera import limits
from vera.directory.identity import Identity
from vera.errors import Refused, StoreError, VeraError
from vera.log.ingest import parse_lines
from vera.sync.client.blobs import BlobApi, write_verified_content
from vera.sync.client.connection import Connection
from vera.wire.attachment import LINE_MARKER, Blob, list_blobs
from vera.wire.envelope import Envelope
from vera_relay.access import AccessControl
from vera_relay.blob_service import BlobService
from vera_relay.errors import RequestError
from vera_relay.settings import AccessMode, RelaySettings
from vera_relay.storage.protocol import LocalLog

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 300
_MAX_RETRIED_MESSAGES = 10_000
_MAX_CONCURRENT_COPIES = 2

logger = logging.getLogger("vera.relay")


class BlobMirror:
    def __init__(
        self, settings: RelaySettings, log: LocalLog, access: AccessControl, blobs: BlobService
    ) -> None:
        self._settings = settings
        self._log = log
        self._access = access
        self._blobs = blobs
        self._copy_tasks: dict[tuple[str, str], asyncio.Task[bool]] = {}
        self._copy_slots = asyncio.Semaphore(_MAX_CONCURRENT_COPIES)

    async def follow_log(self) -> None:
        """Copy the missing blobs of every logged message, until cancelled.

        It keeps no state on disk: each start searches the log from the beginning.
        """
        position = 0
        pending_ids: deque[str] = deque()
        failed_ids: deque[str] = deque(maxlen=_MAX_RETRIED_MESSAGES)
        retried_at = time.monotonic()
        while True:
            try:
                if time.monotonic() - retried_at > _RETRY_SECONDS:
                    retried_at = time.monotonic()
                    pending_ids += failed_ids
                    failed_ids.clear()
                end = self._log.find_page_end(position, limits.MAX_BATCH_LINES, limits.MIB)
                pending_ids += _list_marked_ids(self._log.read_lines(position, end))
                position = end
                while pending_ids:
                    if not await self._copy_message_blobs(pending_ids[0]):
                        failed_ids.append(pending_ids[0])
                    pending_ids.popleft()
                await asyncio.sleep(0 if position < self._log.size else _POLL_SECONDS)
            except StoreError, OSError:
                await asyncio.sleep(_POLL_SECONDS)

    async def copy_blob(self, envelope: Envelope, blob: Blob, via: Sequence[str] = ()) -> bool:
        """Return whether `blob` is now stored. Cancelling the call does not stop the copy.

        `via` has the keys of the relays that wait for this one, which ends a cycle of mirrors.
        """
        if not self._settings.mirrors or self._access.relay_key in via:
            return False
        task_key = (envelope.id, blob.digest)
        if task_key not in self._copy_tasks:
            task = asyncio.create_task(self._copy_from_sources(envelope, blob, via))
            task.add_done_callback(lambda _: self._copy_tasks.pop(task_key))
            self._copy_tasks[task_key] = task
        return await asyncio.shield(self._copy_tasks[task_key])

    def cancel_copies(self) -> None:
        for task in self._copy_tasks.values():
            task.cancel()

    async def _copy_message_blobs(self, message_id: str) -> bool:
        envelope = self._blobs.find_message(message_id)
        if not isinstance(envelope, Envelope):
            return True
        return all([await self.copy_blob(envelope, blob) for blob in list_blobs(envelope)])

    async def _copy_from_sources(self, envelope: Envelope, blob: Blob, via: Sequence[str]) -> bool:
        path = [*via, self._access.relay_key]
        async with self._copy_slots:
            for url in self._settings.mirrors:
                try:
                    if await self._blobs.is_blob_needed(envelope, blob):
                        with self._blobs.store.open_spool() as spool:
                            await self._download_blob(url, envelope.id, blob, spool, path)
                            await self._blobs.save_blob(envelope, blob, spool)
                except (VeraError, RequestError, OSError) as error:
                    logger.warning("not mirroring an attachment of %s: %s", envelope.id, error)
                else:
                    return True
        return False

    async def _download_blob(
        self, url: str, message_id: str, blob: Blob, spool: IO[bytes], via: Sequence[str]
    ) -> None:
        connection = Connection(url, Identity(self._settings.directory))

        def download() -> None:
            with connection:
                if connection.has_private_relay() and self._access.mode is not AccessMode.PRIVATE:
                    raise Refused(f"{url} is private and this relay is not")
                write_content = partial(write_verified_content, spool, blob, None)
                BlobApi(connection).download_blob(message_id, blob, write_content, via)

        try:
            await asyncio.to_thread(download)
        finally:
            connection.transport.abort()


def _list_marked_ids(page: bytes) -> list[str]:
    if LINE_MARKER not in page:
        return []
    items = parse_lines([line for line in page.split(b"\n") if LINE_MARKER in line])
    return [item.id for item in items if isinstance(item, Envelope)]
