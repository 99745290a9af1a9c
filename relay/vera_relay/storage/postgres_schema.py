"""The PostgreSQL schema and its migrations. See `spec/store.md`, Migrations."""

from collections.abc import Sequence
from typing import Any

from vera import limits
from vera.errors import Refused
from vera.system.sqlite import check_schema_version

_VERSION_1 = """
CREATE TABLE vera_relay (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    format integer NOT NULL, seed bytea NOT NULL, roots text[] NOT NULL);
CREATE TABLE vera_log (
    first bigint PRIMARY KEY, size bigint NOT NULL, start bigint NOT NULL,
    root bytea NOT NULL, lines bytea NOT NULL);
ALTER TABLE vera_log ALTER lines SET STORAGE EXTERNAL;
CREATE TABLE IF NOT EXISTS vera_applications (
    request TEXT PRIMARY KEY, at BIGINT NOT NULL, closes_at BIGINT, steps bytea NOT NULL)
"""
_VERSION_2 = """
ALTER TABLE vera_relay ADD COLUMN access_mode text NOT NULL DEFAULT 'private'
    CHECK (access_mode IN ('private', 'public', 'open'))
"""
_VERSION_3 = """
CREATE TABLE vera_blobs (
    message text, digest text, sender text NOT NULL, size bigint NOT NULL,
    stored_at bigint NOT NULL, PRIMARY KEY (message, digest));
CREATE TABLE vera_blob_chunks (
    message text, digest text, number integer, content bytea NOT NULL,
    PRIMARY KEY (message, digest, number),
    FOREIGN KEY (message, digest) REFERENCES vera_blobs ON DELETE CASCADE);
ALTER TABLE vera_blob_chunks ALTER content SET STORAGE EXTERNAL
"""
# The planner's statistics held samples of `lines`. Setting a column's type discards them.
_VERSION_4 = """
ALTER TABLE vera_relay ADD COLUMN erased bigint NOT NULL DEFAULT 0,
    ADD COLUMN vacuumed bigint NOT NULL DEFAULT 0;
ALTER TABLE vera_log ALTER lines TYPE bytea;
ALTER TABLE vera_log ALTER lines SET STORAGE EXTERNAL, ALTER lines SET STATISTICS 0;
ALTER TABLE vera_blob_chunks ALTER content SET STATISTICS 0
"""
_VERSION_5 = """
ALTER TABLE vera_relay ADD COLUMN trust jsonb NOT NULL DEFAULT '{}',
    ADD COLUMN access_version bigint NOT NULL DEFAULT 0,
    ADD COLUMN timeline text NOT NULL DEFAULT '',
    ADD COLUMN is_synchronous boolean NOT NULL DEFAULT false;
UPDATE vera_relay SET timeline = left(pg_walfile_name(pg_current_wal_lsn()), 8),
    trust = coalesce((SELECT jsonb_object_agg('roots ' || root, 'present')
        FROM unnest(roots) AS root), '{}');
ALTER TABLE vera_relay DROP COLUMN roots;
CREATE UNLOGGED TABLE vera_rate_buckets (
    limiter text, client bytea, full_at double precision NOT NULL, PRIMARY KEY (limiter, client))
"""
# Earlier versions could count a table as vacuumed while its files still had erased content.
_VERSION_6 = """
CREATE TABLE vera_rewrites (
    name text PRIMARY KEY, requested_at timestamptz NOT NULL DEFAULT now());
INSERT INTO vera_rewrites (name)
    SELECT unnest(ARRAY['vera_log', 'vera_blob_chunks']) FROM vera_relay WHERE erased > 0;
ALTER TABLE vera_relay DROP COLUMN erased, DROP COLUMN vacuumed
"""

# `MIGRATIONS[n]` upgrades the schema from version n to n + 1. Never edit a released migration.
MIGRATIONS: tuple[str, ...] = (
    _VERSION_1,
    _VERSION_2,
    _VERSION_3,
    _VERSION_4,
    _VERSION_5,
    _VERSION_6,
)


async def create_schema(connection: Any, seed: bytes, roots: Sequence[str]) -> bool:
    """Create the latest schema in the caller's transaction. Return False if it exists."""
    if await _lock_and_read_version(connection) > 0:
        return False
    await connection.execute(MIGRATIONS[0])
    insert = "INSERT INTO vera_relay (format, seed, roots) VALUES (1, $1, $2)"
    await connection.execute(insert, seed, roots)
    for version in range(1, len(MIGRATIONS)):
        await _apply_migration(connection, version)
    return True


async def apply_migrations(connection: Any) -> None:
    """Apply each migration that an existing schema lacks, in a transaction of its own."""
    while True:
        # A stricter default isolation level would read the version from a snapshot taken before
        # the lock was granted.
        async with connection.transaction(isolation="read_committed"):
            version = await _lock_and_read_version(connection)
            if version == 0:
                raise Refused("that database has no relay", "check the database name in the URL")
            if version == len(MIGRATIONS):
                return
            await _apply_migration(connection, version)


def check_version(version: int) -> None:
    check_schema_version("the database", version, len(MIGRATIONS))


async def _lock_and_read_version(connection: Any) -> int:
    lock_statement = "SELECT pg_advisory_xact_lock(hashtext('vera_log'))"
    await connection.execute(lock_statement, timeout=limits.MAX_LOCK_WAIT_SECONDS)
    if not await connection.fetchval("SELECT to_regclass('vera_relay')"):
        return 0
    version: int = await connection.fetchval("SELECT format FROM vera_relay")
    check_version(version)
    return version


async def _apply_migration(connection: Any, from_version: int) -> None:
    await connection.execute(MIGRATIONS[from_version], timeout=limits.MAX_LOCK_WAIT_SECONDS)
    await connection.execute("UPDATE vera_relay SET format = $1", from_version + 1)
