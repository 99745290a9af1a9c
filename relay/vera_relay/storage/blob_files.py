"""The `BlobStore` of an embedded relay: one file for each blob, and a table of them in memory."""

import asyncio
import os
import re
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from vera import limits
from vera.directory.blobs import DIRECTORY_NAME
from vera.system import files
from vera.wire import keys
from vera.wire.quota import Quota, Usage
from vera_relay.storage.blobs import StoredBlob

# The sender's key is in hexadecimal, because some file systems ignore case.
_FILE_NAME_PATTERN = re.compile(r"([0-9a-f]{32})-([0-9a-f]{64})-([0-9a-f]{64})")
_SPOOL_PREFIX = "upload-"


class FileBlobStore:
    """The caller must hold the lock of the log in `relay_directory`."""

    def __init__(self, relay_directory: Path) -> None:
        self.directory = relay_directory / DIRECTORY_NAME
        self._blobs_by_message: dict[str, dict[str, StoredBlob]] = {}
        self._bytes_by_sender: Counter[str] = Counter()
        self._total_bytes = 0
        for path in self.directory.glob("*"):
            if path.name.startswith(_SPOOL_PREFIX):
                path.unlink()
            elif match := _FILE_NAME_PATTERN.fullmatch(path.name):
                status = path.stat()
                sender = keys.encode_base64url(bytes.fromhex(match[3]))
                stored_at = int(status.st_mtime * 1000)
                self._add_blob(StoredBlob(match[1], match[2], sender, status.st_size, stored_at))

    @contextmanager
    def open_spool(self) -> Iterator[IO[bytes]]:
        files.make_directory(self.directory)
        # On exit, it deletes the file unless `save_blob` has renamed it.
        with tempfile.NamedTemporaryFile(
            prefix=_SPOOL_PREFIX, dir=self.directory, delete_on_close=False
        ) as spool:
            yield spool

    async def save_blob(self, blob: StoredBlob, spool: IO[bytes], quota: Quota | None) -> None:
        spool.flush()
        await asyncio.to_thread(files.sync_file, spool.fileno())
        spool.close()
        # Nothing below suspends, so concurrent uploads cannot exceed the quota together.
        if await self.has_blob(blob.message_id, blob.digest):
            return
        if quota is not None:
            quota.check_capacity(await self.get_usage(blob.sender), blob.size)
        os.replace(spool.name, self._get_path(blob))
        self._add_blob(blob)
        files.sync_directory(self.directory)

    async def has_blob(self, message_id: str, digest: str) -> bool:
        return digest in self._blobs_by_message.get(message_id, ())

    def find_file(self, message_id: str, digest: str) -> Path | None:
        blob = self._blobs_by_message.get(message_id, {}).get(digest)
        return self._get_path(blob) if blob else None

    async def read_blob(self, message_id: str, digest: str) -> AsyncGenerator[bytes]:
        if path := self.find_file(message_id, digest):
            with open(path, "rb", buffering=0) as file:
                while chunk := await asyncio.to_thread(file.read, limits.BLOB_CHUNK_BYTES):
                    yield chunk

    async def get_usage(self, sender: str) -> Usage:
        return Usage(self._bytes_by_sender[sender], self._total_bytes)

    async def list_blobs(self) -> list[StoredBlob]:
        return [blob for blobs in self._blobs_by_message.values() for blob in blobs.values()]

    async def delete_blobs(self, message_id: str) -> None:
        blobs = self._blobs_by_message.get(message_id)
        if blobs is None:
            return
        for blob in list(blobs.values()):
            with suppress(FileNotFoundError):
                self._get_path(blob).unlink()
            del blobs[blob.digest]
            self._bytes_by_sender[blob.sender] -= blob.charged_bytes
            self._total_bytes -= blob.charged_bytes
        del self._blobs_by_message[message_id]
        files.sync_directory(self.directory)

    def _add_blob(self, blob: StoredBlob) -> None:
        self._blobs_by_message.setdefault(blob.message_id, {})[blob.digest] = blob
        self._bytes_by_sender[blob.sender] += blob.charged_bytes
        self._total_bytes += blob.charged_bytes

    def _get_path(self, blob: StoredBlob) -> Path:
        sender = keys.decode_base64url(blob.sender).hex()
        return self.directory / f"{blob.message_id}-{blob.digest}-{sender}"
