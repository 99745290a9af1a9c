"""The interface of a relay's blob store, and its quota. See `spec/attachments.md`.

A blob belongs to one message. Two messages that name the same content have a copy each, so erasing
one never affects the other, and an upload does not reveal what other senders have stored.
"""

from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from vera import limits
from vera.wire.quota import Quota, Usage


class StoredBlob(NamedTuple):
    message_id: str
    digest: str
    sender: str
    size: int
    stored_at: int

    @property
    def charged_bytes(self) -> int:
        return max(self.size, limits.MIN_CHARGED_BLOB_BYTES)


class BlobStore(Protocol):
    """All methods must be called on the event loop's thread."""

    def open_spool(self) -> AbstractContextManager[IO[bytes]]:
        """Return a temporary file for an upload. Neither an error nor a crash leaves it behind."""

    async def save_blob(self, blob: StoredBlob, spool: IO[bytes], quota: Quota | None) -> None:
        """Store the verified content of `spool` atomically and durably, unless `blob` is stored.

        Raises `Refused` if that would exceed `quota`.
        """

    async def has_blob(self, message_id: str, digest: str) -> bool: ...

    def find_file(self, message_id: str, digest: str) -> Path | None:
        """Return the blob's file, if the store has one."""

    def read_blob(self, message_id: str, digest: str) -> AsyncGenerator[bytes]:
        """Yield the content in chunks. It may end early if the blob is deleted meanwhile."""

    async def get_usage(self, sender: str) -> Usage: ...

    async def list_blobs(self) -> list[StoredBlob]:
        """Return every blob. The total quota bounds their number."""

    async def delete_blobs(self, message_id: str) -> None:
        """Durably delete the blobs of `message_id`, if there are any."""


async def copy_blobs(source: BlobStore, target: BlobStore) -> None:
    """Copy the blobs that `target` lacks, regardless of any quota."""
    for blob in await source.list_blobs():
        if not await target.has_blob(blob.message_id, blob.digest):
            with target.open_spool() as spool:
                async for chunk in source.read_blob(blob.message_id, blob.digest):
                    spool.write(chunk)
                await target.save_blob(blob, spool, None)
