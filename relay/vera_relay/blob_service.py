"""Ties a relay's blobs to its log: a blob is served and kept only while its message is there."""

import asyncio
import logging
from enum import Enum, auto
from typing import IO

from vera import limits
from vera.errors import Invalid, Refused, StoreError
from vera.system.clock import get_time_ms
from vera.wire.attachment import Blob, list_blobs
from vera.wire.envelope import Envelope, parse_envelope
from vera.wire.quota import Quota
from vera_relay.errors import RequestError
from vera_relay.storage.blobs import StoredBlob
from vera_relay.storage.factory import RelayStorage

logger = logging.getLogger("vera.relay")


class Absence(Enum):
    NOT_LOGGED = auto()
    ERASED = auto()


class BlobService:
    def __init__(self, storage: RelayStorage, quota: Quota) -> None:
        self.store = storage.blobs
        self.quota = quota
        self._log = storage.log

    def find_message(self, message_id: str) -> Envelope | Absence:
        local_log = self._log.local
        position = local_log.find_position(message_id)
        if position is None:
            return Absence.NOT_LOGGED
        try:
            envelope = parse_envelope(local_log.read_lines(position, position + 1).strip())
        except Invalid:
            return Absence.ERASED
        return envelope if list_blobs(envelope) else Absence.ERASED

    async def is_blob_needed(self, envelope: Envelope, blob: Blob) -> bool:
        """Return False if `blob` is stored. Raise `RequestError` if it would be refused."""
        self._refuse_if_erased(envelope)
        if await self.store.has_blob(envelope.id, blob.digest):
            return False
        try:
            self.quota.check_capacity(await self.store.get_usage(envelope.sender), blob.size)
        except Refused as error:
            raise RequestError(403, error.kind, error.message) from None
        return True

    async def save_blob(self, envelope: Envelope, blob: Blob, spool: IO[bytes]) -> None:
        """Store the verified content of `spool`, or raise `RequestError`."""
        record = StoredBlob(envelope.id, blob.digest, envelope.sender, blob.size, get_time_ms())
        try:
            await self.store.save_blob(record, spool, self.quota)
        except Refused as error:
            raise RequestError(403, error.kind, error.message) from None
        # The message may have been erased during the transfer.
        await self._log.refresh_view()
        if self.find_message(envelope.id) is Absence.ERASED:
            await self.store.delete_blobs(envelope.id)
            self._refuse_if_erased(envelope)

    async def sweep_periodically(self) -> None:
        while True:
            try:
                await self.delete_orphans(get_time_ms())
            except (StoreError, OSError) as error:
                logger.error("cannot delete unused attachments: %s", error)
            await asyncio.sleep(limits.BLOB_SWEEP_SECONDS)

    async def delete_orphans(self, now: int) -> None:
        """Delete the blobs whose message is erased, or has not arrived in time."""
        await self._log.refresh_view()
        for blob in await self.store.list_blobs():
            message = self.find_message(blob.message_id)
            is_old = now - blob.stored_at > limits.MAX_ORPHAN_BLOB_AGE_MS
            if message is Absence.ERASED or (message is Absence.NOT_LOGGED and is_old):
                await self.store.delete_blobs(blob.message_id)
            await asyncio.sleep(0)

    def _refuse_if_erased(self, envelope: Envelope) -> None:
        if self.find_message(envelope.id) is Absence.ERASED:
            raise RequestError(410, "erased", f"message {envelope.id} was erased")
