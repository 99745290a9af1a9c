"""`state.sqlite`: the durable state of a node that cannot be derived from its log.

The SQL of each migration is a stored format. To change the schema, append a migration.
"""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vera.errors import StoreError
from vera.system import sqlite

_MIGRATION_1 = """
CREATE TABLE IF NOT EXISTS names (key TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE COLLATE NOCASE);
CREATE TABLE IF NOT EXISTS relays (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    url TEXT NOT NULL UNIQUE,
    key TEXT,
    native INTEGER NOT NULL,
    token TEXT,
    joined_at INTEGER NOT NULL,
    checkpoint TEXT,
    witnessed TEXT,
    lag TEXT,
    cursor TEXT,
    cursor_basis TEXT,
    floor INTEGER NOT NULL DEFAULT 0,
    out_of_reach TEXT,
    last_sync INTEGER,
    last_error TEXT);
CREATE TABLE IF NOT EXISTS settled (
    relay INTEGER, digest BLOB, seq INTEGER NOT NULL, refusal TEXT, PRIMARY KEY (relay, digest));
CREATE TABLE IF NOT EXISTS skipped (relay INTEGER, sender TEXT, PRIMARY KEY (relay, sender));
CREATE TABLE IF NOT EXISTS tip (one INTEGER PRIMARY KEY, seq INTEGER NOT NULL, link TEXT);
CREATE TABLE IF NOT EXISTS replaced (
    digest BLOB PRIMARY KEY, abandoned INTEGER NOT NULL, replacement BLOB);
CREATE TABLE IF NOT EXISTS read (
    sender TEXT, first INTEGER, last INTEGER NOT NULL, PRIMARY KEY (sender, first)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS read_topics (
    topic TEXT, sender TEXT, last INTEGER NOT NULL, PRIMARY KEY (topic, sender)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS intents (
    key TEXT PRIMARY KEY, content BLOB NOT NULL, digest BLOB NOT NULL, at INTEGER NOT NULL);
CREATE INDEX IF NOT EXISTS intents_by_age ON intents (at);
CREATE TABLE IF NOT EXISTS applications (
    url TEXT PRIMARY KEY, request TEXT NOT NULL, stage TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS examinations (
    request TEXT PRIMARY KEY,
    applicant TEXT NOT NULL,
    issued_at INTEGER NOT NULL,
    challenge BLOB NOT NULL,
    expected TEXT NOT NULL,
    correct INTEGER,
    decision TEXT)
"""
_MIGRATION_2 = "CREATE TABLE former_relays (key TEXT PRIMARY KEY) WITHOUT ROWID"
MIGRATIONS = (_MIGRATION_1, _MIGRATION_2)


class StateDatabase:
    """A thread-safe connection that opens and migrates the database on first use."""

    def __init__(
        self, directory: Path, name: str = "state.sqlite", migrations: Sequence[str] = MIGRATIONS
    ) -> None:
        self.path = directory / name
        self._migrations = migrations
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        with self._lock_connection() as connection:
            return connection.execute(query, parameters).fetchall()

    def purge_deleted_rows(self) -> None:
        """Remove what deleted rows have left in free pages and in the write-ahead log."""
        with self._lock_connection() as connection:
            connection.execute("VACUUM")
            sqlite.truncate_write_ahead_log(connection)

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Commit to disk when the block ends. A nested call joins the outer transaction."""
        with self._lock_connection() as connection:
            if connection.in_transaction:
                yield connection
                return
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                yield connection

    @contextmanager
    def _lock_connection(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection for exclusive use, and convert SQLite errors to `StoreError`."""
        with self._lock:
            try:
                if self._connection is None:
                    self._connection = sqlite.open_versioned(self.path, self._migrations)
                yield self._connection
            except sqlite3.DatabaseError as error:
                raise StoreError(
                    f"{self.path} cannot be used: {error}",
                    "check the disk and its permissions; if the file is damaged, restore it",
                ) from None
