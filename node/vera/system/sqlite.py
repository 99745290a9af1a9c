"""Opens SQLite databases: durable ones with migrations, and caches that can be rebuilt."""

import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from vera import limits
from vera.errors import StoreError
from vera.system import files

_CACHE_WAL_PAGES = 25_000  # 100 MB
_BUSY_RETRY_DELAY_SECONDS = 0.005


def open_connection(path: Path, *, durable: bool) -> sqlite3.Connection:
    """Open a connection with explicit transactions, which one thread at a time may use.

    If `durable`, each commit is synced to disk.
    """
    if not path.exists():
        # SQLite would create the file readable by other users.
        os.close(files.open_owner_only(str(path), os.O_RDONLY))
    connection = sqlite3.connect(
        path, timeout=limits.MAX_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
    )
    # In WAL mode, NORMAL may lose the last commits in a power failure, but never corrupts the file.
    synchronous = "FULL" if durable else "NORMAL"
    try:
        _enable_write_ahead_log(connection)
        connection.execute(f"PRAGMA synchronous = {synchronous}")
        connection.execute(f"PRAGMA fullfsync = {int(durable)}")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def open_versioned(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """Open a durable database, and apply the `migrations` that it lacks.

    `migrations[n]` is the SQL script that takes the schema from version n to n + 1. A released
    script is never edited: a schema change is a new script at the end.
    """
    connection = open_connection(path, durable=True)
    try:
        if read_schema_version(connection) != len(migrations):
            _apply_migrations(connection, path, migrations)
    except BaseException:
        connection.close()  # also rolls back an incomplete migration
        raise
    return connection


def check_schema_version(database_name: str, version: int, latest_version: int) -> None:
    """Raise `StoreError` unless `version` is from 0 to `latest_version`."""
    if not 0 <= version <= latest_version:
        raise StoreError(
            f"{database_name} has schema version {version}, "
            f"and this release reads versions up to {latest_version}",
            "upgrade vera",
            kind="unknown_format",
        )


def _apply_migrations(
    connection: sqlite3.Connection, path: Path, migrations: Sequence[str]
) -> None:
    # Under legacy transaction control, executescript commits the open transaction first.
    previous_autocommit = connection.autocommit
    connection.autocommit = True
    version = None
    while version != len(migrations):
        connection.execute("BEGIN IMMEDIATE")
        # Read under the write lock, because another process may have applied the migration.
        version = read_schema_version(connection)
        check_schema_version(str(path), version, len(migrations))
        if version < len(migrations):
            connection.executescript(migrations[version])
            version += 1
            connection.execute(f"PRAGMA user_version = {version}")
        connection.execute("COMMIT")
    connection.autocommit = previous_autocommit


def open_cache(path: Path, schema: str, version: int) -> sqlite3.Connection:
    """Open a database that can be rebuilt, and apply `schema` if the file is new.

    A file of another `version` raises `sqlite3.DatabaseError`, as a corrupt file does, so that
    the caller rebuilds it.
    """
    connection = open_connection(path, durable=False)
    try:
        # Checkpoint rarely: in a large index, each batch rewrites thousands of the same pages.
        connection.execute(f"PRAGMA wal_autocheckpoint = {_CACHE_WAL_PAGES}")
        stored_version = read_schema_version(connection)
        if stored_version == 0:
            _create_schema(connection, schema, version)
        elif stored_version != version:
            message = f"{path.name} has schema version {stored_version}, expected {version}"
            raise sqlite3.DatabaseError(message)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def truncate_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Move all changes into the database file, and empty the log, which has old versions of pages.

    Raises `sqlite3.OperationalError` if another connection keeps reading until the timeout.
    """
    is_blocked, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_blocked:
        raise sqlite3.OperationalError("another connection is reading the write-ahead log")


def delete_database(path: Path) -> None:
    for suffix in ("-wal", "-shm", ""):
        path.with_name(path.name + suffix).unlink(missing_ok=True)


def read_schema_version(connection: sqlite3.Connection) -> int:
    [version] = connection.execute("PRAGMA user_version").fetchone()
    return int(version)


def _create_schema(connection: sqlite3.Connection, schema: str, version: int) -> None:
    """Apply a schema of `IF NOT EXISTS` statements, which processes may run concurrently."""
    connection.executescript(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT")


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    # If two processes enable WAL on a new file concurrently, SQLite ignores the busy timeout.
    deadline = time.monotonic() + limits.MAX_LOCK_WAIT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(_BUSY_RETRY_DELAY_SECONDS)
