"""The `BlobStore` in PostgreSQL: the queries on `vera_blobs` and `vera_blob_chunks`."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import IO

from vera import limits
from vera.wire.quota import Quota, Usage
from vera_relay.storage.blobs import StoredBlob
from vera_relay.storage.postgres import Database
from vera_relay.storage.postgres_erasure import add_rewrite_request


class DatabaseBlobStore:
    def __init__(self, database: Database, relay_directory: Path) -> None:
        self._database = database
        self._spool_directory = relay_directory
        # One writer and one reader at a time leave pooled connections free for the log.
        self._write_lock = asyncio.Lock()
        self._read_lock = asyncio.Lock()

    def open_spool(self) -> AbstractContextManager[IO[bytes]]:
        """With a spool, a slow client holds no connection and no transaction."""
        return tempfile.TemporaryFile(dir=self._spool_directory)

    async def save_blob(self, blob: StoredBlob, spool: IO[bytes], quota: Quota | None) -> None:
        insert_blob = "INSERT INTO vera_blobs VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING"
        insert_chunk = "INSERT INTO vera_blob_chunks VALUES ($1, $2, $3, $4)"
        async with self._write_lock, self._database.begin_transaction() as transaction:
            if not await transaction.execute_statement(insert_blob, *blob):
                return
            spool.seek(0)
            for number, chunk in enumerate(iter(lambda: spool.read(limits.BLOB_CHUNK_BYTES), b"")):
                await transaction.execute_statement(
                    insert_chunk, blob.message_id, blob.digest, number, chunk
                )
            if quota is not None:
                # The lock is held until the commit, so each process sees the others' uploads.
                await transaction.fetch_rows("SELECT pg_advisory_xact_lock(hashtext('vera_blobs'))")
                usage = await _fetch_usage(transaction, blob.sender)
                previous_usage = Usage(*(used - blob.charged_bytes for used in usage))
                quota.check_capacity(previous_usage, blob.size)

    async def has_blob(self, message_id: str, digest: str) -> bool:
        query = "SELECT 1 FROM vera_blobs WHERE message = $1 AND digest = $2"
        return bool(await self._database.fetch_rows(query, message_id, digest))

    def find_file(self, message_id: str, digest: str) -> None:
        return None

    async def read_blob(self, message_id: str, digest: str) -> AsyncGenerator[bytes]:
        query = """SELECT content FROM vera_blob_chunks
            WHERE message = $1 AND digest = $2 AND number = $3"""
        for number in count():
            async with self._read_lock:
                rows = await self._database.fetch_rows(query, message_id, digest, number)
            if not rows:
                return
            yield rows[0]["content"]

    async def get_usage(self, sender: str) -> Usage:
        async with self._read_lock:
            return await _fetch_usage(self._database, sender)

    async def list_blobs(self) -> list[StoredBlob]:
        query = "SELECT message, digest, sender, size, stored_at FROM vera_blobs"
        return [StoredBlob(*row) for row in await self._database.fetch_rows(query)]

    async def delete_blobs(self, message_id: str) -> None:
        delete = "DELETE FROM vera_blobs WHERE message = $1"
        statement = add_rewrite_request(delete, "vera_blob_chunks")
        await self._database.execute_statement(statement, message_id)


async def _fetch_usage(database: Database, sender: str) -> Usage:
    query = """SELECT coalesce(sum(charged) FILTER (WHERE sender = $1), 0),
        coalesce(sum(charged), 0)
        FROM (SELECT sender, greatest(size, $2) AS charged FROM vera_blobs) AS blobs"""
    [row] = await database.fetch_rows(query, sender, limits.MIN_CHARGED_BLOB_BYTES)
    return Usage(*map(int, row))
