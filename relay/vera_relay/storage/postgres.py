"""The queries on `vera_relay` and `vera_log`, which relay processes share. See `spec/store.md`.

A row of `vera_log` holds the lines of one round, keyed by the position of its first line. A process
can insert only the row that follows the last one it has read, so the log has no gaps and a crashed
process leaves no lock.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from vera import limits
from vera.errors import StoreError
from vera.system.clock import get_time_ms
from vera.transparency.merkle import EMPTY_ROOT
from vera_relay.settings import AccessMode
from vera_relay.storage import postgres_schema
from vera_relay.storage.postgres_connection import (
    DATABASE_ERRORS,
    build_unavailable_error,
    create_pool,
    is_behind_pooler,
    open_connection,
)
from vera_relay.storage.postgres_url import ConnectionOptions, parse_connection_url
from vera_relay.storage.trust_entries import ROOTS_KIND, TrustEntries, select_kind

_NOTIFY_CHANNEL = "vera_log"
_SELECT_LAST_ROUND = "SELECT first, size, root FROM vera_log ORDER BY first DESC LIMIT 1"
# A promotion or a point-in-time recovery starts a new timeline. On a standby, this is an error.
_TIMELINE = "left(pg_walfile_name(pg_current_wal_lsn()), 8)"
_IS_SYNCHRONOUS = """(current_setting('synchronous_standby_names') != ''
    AND current_setting('synchronous_commit') != 'local')"""
# A version that is based on the clock is not used again after a failover has lost it.
_NEXT_ACCESS_VERSION = "greatest(access_version + 1, (extract(epoch FROM now()) * 1000)::bigint)"


class Round(NamedTuple):
    """A row of `vera_log`, in column order. A round without lines closes a log that was moved."""

    first_position: int
    log_size: int  # This and `log_root` describe the log including `lines`.
    start_offset: int
    log_root: bytes
    lines: bytes


class LogHead(NamedTuple):
    size: int
    root: bytes
    is_closed: bool
    fenced_timeline: str | None = None  # The server's timeline, until the relay is resumed on it.


class AccessState(NamedTuple):
    version: int
    mode: AccessMode
    trust: TrustEntries


class RelayIdentity(NamedTuple):
    seed: bytes
    roots: list[str]


class Database:
    """Each method raises `StoreError` with kind `database_unavailable` if its query fails."""

    def __init__(self, options: ConnectionOptions, pool: Any) -> None:
        self._options = options
        self._pool = pool
        # `fetch_head` updates these three.
        self.access_state = AccessState(-1, AccessMode.PRIVATE, {})
        self.is_synchronous = False  # Whether commits waited for a standby, before any fence.
        self.clock_offset_ms = 0  # The server's clock minus this process's.
        # Without this lock, a slow response could replace a newer state with an older one.
        self._access_state_lock = asyncio.Lock()

    @property
    def access_mode(self) -> AccessMode:
        return self.access_state.mode

    async def fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        async with self._acquire_connection() as connection:
            return list(await connection.fetch(query, *parameters))

    async def execute_statement(self, statement: str, *parameters: object) -> int:
        async with self._acquire_connection() as connection:
            command_tag = await connection.execute(statement, *parameters)
        row_count = command_tag.split()[-1]  # The tag is, for example, "INSERT 0 1".
        return int(row_count)

    async def execute_maintenance(self, statement: str, timeout_seconds: float) -> None:
        async with self._acquire_connection() as connection:
            await connection.execute(statement, timeout=timeout_seconds)

    @asynccontextmanager
    async def lock_table(
        self, table: str, lock_mode: str, timeout_seconds: int
    ) -> AsyncIterator[Database]:
        """Like `begin_transaction`, with `table` locked in `lock_mode`."""
        async with self.begin_transaction() as transaction:
            await transaction.fetch_rows(f"SET LOCAL lock_timeout = '{timeout_seconds}s'")
            await transaction.fetch_rows(f"LOCK TABLE {table} IN {lock_mode} MODE")
            yield transaction

    @asynccontextmanager
    async def create_relay(
        self, seed: bytes, roots: Sequence[str]
    ) -> AsyncIterator[Database | None]:
        """Create the relay's tables in a transaction that commits when the context exits.

        Yields a `Database` that runs in this transaction, or None if a relay already exists.
        """
        async with (
            self._acquire_connection() as connection,
            connection.transaction(isolation="read_committed"),
        ):
            if await postgres_schema.create_schema(connection, seed, roots):
                yield Database(self._options, _SingleConnectionPool(connection))
            else:
                yield None

    @asynccontextmanager
    async def begin_transaction(self) -> AsyncIterator[Database]:
        """Yield a `Database` whose queries run in one transaction, which commits on exit."""
        async with (
            self._acquire_connection() as connection,
            connection.transaction(isolation="read_committed"),
        ):
            yield Database(self._options, _SingleConnectionPool(connection))

    async def apply_migrations(self) -> None:
        """Migrate an existing relay's schema to the latest version."""
        async with self._acquire_connection() as connection:
            await postgres_schema.apply_migrations(connection)

    async def fetch_identity(self) -> RelayIdentity:
        [(seed, trust)] = await self.fetch_rows("SELECT seed, trust FROM vera_relay")
        return RelayIdentity(seed, sorted(select_kind(json.loads(trust), ROOTS_KIND)))

    async def update_trust(self, transform: Callable[[TrustEntries], TrustEntries]) -> bool:
        """Replace the entries with the result of `transform`. Return False if fenced."""
        query = f"SELECT trust FROM vera_relay WHERE timeline = {_TIMELINE} FOR UPDATE"
        statement = f"UPDATE vera_relay SET trust = $1, access_version = {_NEXT_ACCESS_VERSION}"
        async with self.begin_transaction() as transaction:
            rows = await transaction.fetch_rows(query)
            if not rows:
                return False
            entries = json.loads(rows[0]["trust"])
            if (new_entries := transform(entries)) != entries:
                await transaction.execute_statement(statement, json.dumps(new_entries))
        return True

    async def set_access_mode(self, mode: AccessMode) -> None:
        statement = f"""UPDATE vera_relay SET access_mode = $1,
            access_version = {_NEXT_ACCESS_VERSION} WHERE access_mode != $1"""
        await self.execute_statement(statement, mode.value)
        await self.fetch_head()

    async def restore_access_state(self, state: AccessState) -> None:
        """Store `state` unless the database has a newer one."""
        statement = """UPDATE vera_relay SET access_version = $1, access_mode = $2, trust = $3
            WHERE access_version < $1"""
        trust = json.dumps(state.trust)
        await self.execute_statement(statement, state.version, state.mode.value, trust)

    async def resume_timeline(self, timeline: str) -> None:
        """Lift the fence, unless the server has left `timeline` too."""
        statement = f"""UPDATE vera_relay SET timeline = $1, is_synchronous = {_IS_SYNCHRONOUS},
            access_version = {_NEXT_ACCESS_VERSION} WHERE $1 = {_TIMELINE} AND timeline != $1"""
        await self.execute_statement(statement, timeline)

    async def wait_for_standby(self) -> None:
        """Return once the synchronous standby has every row that this process has read.

        A commit becomes visible without the standby if its wait is cancelled, as by a timeout, or
        if the server restarts. A later commit that does wait covers it.
        """
        if self.is_synchronous:
            await self.fetch_rows("SELECT pg_logical_emit_message(true, 'vera', ''::text)")

    async def fetch_head(self) -> LogHead:
        """Return the head of the log, and update `access_state` from the same snapshot.

        Thus no line is served under an access mode that was replaced before the line was written.
        """
        query = f"""SELECT format, access_mode, access_version, first, size, root, is_synchronous,
                CASE WHEN access_version != $1 THEN trust END AS trust,
                floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint AS now,
                nullif({_TIMELINE}, timeline) AS fenced_timeline,
                is_synchronous != {_IS_SYNCHRONOUS} AS has_replication_changed
            FROM vera_relay LEFT JOIN ({_SELECT_LAST_ROUND}) AS last ON true"""
        async with self._access_state_lock:
            sent_at = get_time_ms()
            rows = await self.fetch_rows(query, self.access_state.version)
            if not rows:
                raise StoreError("the table vera_relay is empty", "restore the database")
            [row] = rows
            postgres_schema.check_version(row["format"])
            # The offset moves only as far as this response requires, so latency adds no jitter.
            offset_ms = max(self.clock_offset_ms, row["now"] - get_time_ms())
            self.clock_offset_ms = min(offset_ms, row["now"] - sent_at)
            if row["trust"] is not None or row["access_mode"] != self.access_mode:
                trust = json.loads(row["trust"]) if row["trust"] else self.access_state.trust
                mode = AccessMode(row["access_mode"])
                self.access_state = AccessState(row["access_version"], mode, trust)
            self.is_synchronous = row["is_synchronous"]
            if row["has_replication_changed"] and row["fenced_timeline"] is None:
                await self.execute_statement(
                    f"""UPDATE vera_relay SET is_synchronous = {_IS_SYNCHRONOUS}
                    WHERE timeline = {_TIMELINE}"""
                )
                self.is_synchronous = not self.is_synchronous
        if row["size"] is None:
            return LogHead(0, EMPTY_ROOT, False, row["fenced_timeline"])
        is_closed = row["first"] == row["size"]
        return LogHead(row["size"], row["root"], is_closed, row["fenced_timeline"])

    async def has_round(self, size: int, root: bytes) -> bool:
        """Return whether one of the log's rounds ends at `size` and `root`."""
        query = """SELECT 1 FROM vera_log WHERE size = $1 AND root = $2
            AND first = (SELECT max(first) FROM vera_log WHERE first < $1)"""
        return bool(await self.fetch_rows(query, size, root))

    async def fetch_rounds(self, position: int, offset: int) -> list[Round]:
        """Return about `MAX_BATCH_BYTES` of rounds, from the line at `position` and `offset`."""
        query = """SELECT * FROM (SELECT * FROM vera_log
            WHERE first >= (SELECT max(first) FROM vera_log WHERE first <= $1)
            ORDER BY first LIMIT 2000) AS page
            WHERE start < $2 AND size > first ORDER BY first"""
        rows = await self.fetch_rows(query, position, offset + limits.MAX_BATCH_BYTES)
        return [Round(*row) for row in rows]

    async def insert_round(
        self,
        new_round: Round,
        previous_root: bytes,
        *,
        min_access_version: int = 0,
        ignore_fence: bool = False,
    ) -> bool:
        """Insert `new_round` durably.

        Returns False if the log's root is not `previous_root`, or the database is fenced or older
        than `min_access_version`.
        """
        query = f"""WITH added AS (
            INSERT INTO vera_log SELECT $1, $2, $3, $4, $5
            WHERE coalesce((SELECT root = $6 FROM ({_SELECT_LAST_ROUND}) AS last), $1::bigint = 0)
                AND (SELECT access_version >= $7 AND ($8 OR timeline = {_TIMELINE}) FROM vera_relay)
            ON CONFLICT DO NOTHING RETURNING size)
            SELECT pg_notify('{_NOTIFY_CHANNEL}', size::text) FROM added"""
        parameters = (*new_round, previous_root, min_access_version, ignore_fence)
        return bool(await self.fetch_rows(query, *parameters))

    @asynccontextmanager
    async def listen_for_appends(self, on_size: Callable[[int], None]) -> AsyncIterator[Any]:
        """Yield a dedicated connection that calls `on_size` with the size after each round.

        Behind a pooler this yields None, because a client there may have no session of its own.
        """

        def handle_notification(connection: object, pid: int, channel: str, payload: str) -> None:
            on_size(int(payload) if payload.isdecimal() else 0)

        try:
            connection = await open_connection(self._options)
            try:
                if await is_behind_pooler(connection):
                    connection.terminate()
                    yield None
                else:
                    await connection.add_listener(_NOTIFY_CHANNEL, handle_notification)
                    yield connection
            finally:
                connection.terminate()
        except DATABASE_ERRORS as error:
            raise build_unavailable_error(self._options, error) from None

    @asynccontextmanager
    async def _acquire_connection(self) -> AsyncIterator[Any]:
        try:
            async with self._pool.acquire(timeout=limits.MAX_DATABASE_WAIT_SECONDS) as connection:
                yield connection
        except DATABASE_ERRORS as error:
            raise build_unavailable_error(self._options, error) from None


class _SingleConnectionPool:
    """Adapts one connection, which is in a transaction, to the interface of an asyncpg pool."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @asynccontextmanager
    async def acquire(self, timeout: float) -> AsyncIterator[Any]:
        yield self._connection


@asynccontextmanager
async def connect_to_database(url: str) -> AsyncIterator[Database]:
    options = parse_connection_url(url)
    pool = await create_pool(options)
    try:
        yield Database(options, pool)
    finally:
        pool.terminate()
