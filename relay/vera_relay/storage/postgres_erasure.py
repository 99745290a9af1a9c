"""Erases a line in PostgreSQL, and rewrites the tables whose files still have erased content.

Only `VACUUM FULL` removes a dead row's bytes: plain `VACUUM` leaves them in the page's free space.
A row of `vera_rewrites` names a table that needs it. The row's `xmin` is its version, and is at
least as new as each transaction that has erased from that table.
"""

import asyncio
import logging
import time

from vera import limits
from vera.errors import StoreError
from vera.log.entries import Entry
from vera_relay.storage.postgres import Database

_TABLES = ("vera_log", "vera_blob_chunks")
_SNAPSHOT_POLL_SECONDS = 0.01
# `VACUUM FULL` copies each dead row that a snapshot, a standby or a replication slot may still see.
_SELECT_OLDER_SNAPSHOTS = """SELECT 1 FROM pg_stat_activity
    WHERE coalesce(datname = current_database(), true)
        AND greatest(age(backend_xmin), age(backend_xid)) >= age($1::xid)
    UNION ALL SELECT 1 FROM pg_replication_slots WHERE age(xmin) >= age($1::xid)"""

logger = logging.getLogger("vera.relay")


def add_rewrite_request(statement: str, table: str) -> str:
    """Return `statement`, extended to request a rewrite of `table` if it changes a row."""
    return f"""WITH changed AS ({statement} RETURNING 1)
        INSERT INTO vera_rewrites (name) SELECT '{table}' WHERE EXISTS (SELECT FROM changed)
        ON CONFLICT (name) DO UPDATE SET name = excluded.name"""


async def overwrite_line(database: Database, entry: Entry, tombstone_line: bytes) -> None:
    """Replace the line of `entry`, unless it is already replaced."""
    update = """UPDATE vera_log
        SET lines = overlay(lines PLACING $3 FROM ($2 - start + 1)::integer)
        WHERE first = (SELECT max(first) FROM vera_log WHERE first <= $1)
            AND substring(lines FROM ($2 - start + 1)::integer FOR length($3::bytea)) != $3"""
    statement = add_rewrite_request(update, "vera_log")
    await database.execute_statement(statement, entry.position, entry.offset, tombstone_line)


async def rewrite_periodically(database: Database) -> None:
    while True:
        await asyncio.sleep(limits.TABLE_REWRITE_POLL_SECONDS)
        await rewrite_tables(database, include_large=True)


async def rewrite_tables(database: Database, *, include_large: bool = False) -> None:
    """Perform the requested rewrites that are due. A failed one stays requested."""
    for table in _TABLES:
        try:
            await _rewrite_if_due(database, table, include_large)
        except StoreError as error:
            logger.warning("erased content may remain in %s until a later try: %s", table, error)


async def _rewrite_if_due(database: Database, table: str, include_large: bool) -> None:
    rows = await database.fetch_rows("SELECT xmin FROM vera_rewrites WHERE name = $1", table)
    if not rows:
        return
    [(version,)] = rows
    async with database.lock_table(
        table, "ACCESS SHARE", limits.MAX_REWRITE_WAIT_SECONDS
    ) as transaction:
        query = "SELECT pg_table_size($1::text), pg_relation_filenode($1::text)"
        [(table_bytes, file_number)] = await transaction.fetch_rows(query, table)
    is_large = table_bytes > limits.MAX_IMMEDIATE_REWRITE_BYTES
    if is_large and not include_large:
        return
    await _wait_for_older_snapshots(database, version)
    if is_large:
        # The delay bounds the share of time for which erasures can block the relay. Restarting it
        # also keeps the other processes out, and postpones the next try after a failure.
        claim = """UPDATE vera_rewrites SET requested_at = now() WHERE name = $1 AND xmin = $2
            AND requested_at <= now() - make_interval(secs => $3) RETURNING xmin"""
        delay_seconds = table_bytes / limits.REWRITE_DELAY_BYTES_PER_SECOND
        rows = await database.fetch_rows(claim, table, version, delay_seconds)
        if not rows:
            return
        [(version,)] = rows
        logger.warning("rewriting the %d bytes of %s, which blocks its use", table_bytes, table)
    await _rewrite_table(database, table, table_bytes, file_number)
    # After a concurrent erasure, the row has another version, and stays.
    statement = "DELETE FROM vera_rewrites WHERE name = $1 AND xmin = $2"
    await database.execute_statement(statement, table, version)


async def _wait_for_older_snapshots(database: Database, transaction_id: int) -> None:
    deadline = time.monotonic() + limits.MAX_REWRITE_WAIT_SECONDS
    while await database.fetch_rows(_SELECT_OLDER_SNAPSHOTS, transaction_id):
        if time.monotonic() > deadline:
            raise StoreError("a transaction or a standby that is older than the erasure can see it")
        await asyncio.sleep(_SNAPSHOT_POLL_SECONDS)


async def _rewrite_table(
    database: Database, table: str, table_bytes: int, file_number: int
) -> None:
    # `VACUUM` cannot run in a transaction, and a pooler would pass a session's `lock_timeout` to
    # other clients. This lock only tests that no long reader would make every request queue.
    async with database.lock_table(table, "ACCESS EXCLUSIVE", limits.MAX_REWRITE_WAIT_SECONDS):
        pass
    copy_seconds = table_bytes / limits.MIN_REWRITE_BYTES_PER_SECOND
    timeout_seconds = limits.MAX_DATABASE_WAIT_SECONDS + copy_seconds
    await database.execute_maintenance(f"VACUUM FULL {table}", timeout_seconds)
    query = "SELECT 1 WHERE pg_relation_filenode($1::text) = $2"
    if await database.fetch_rows(query, table, file_number):  # `VACUUM` only warns of this.
        raise StoreError(f"VACUUM FULL skipped {table}, which the relay's role must own")
