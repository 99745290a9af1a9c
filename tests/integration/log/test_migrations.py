"""Schema migrations, with real processes that crash or race."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import asyncpg
import pytest

from support.polling import wait_until
from support.release_fixtures import restore_database
from vera import VeraError
from vera.directory import state
from vera.gate import pending_calls
from vera.system import sqlite
from vera_relay.storage import applications, postgres_schema
from vera_relay.witness import server as witness
from vera_tools.local_relay import LocalRelay

CREATE_STEP = "CREATE TABLE steps (version INTEGER); INSERT INTO steps VALUES (1)"
SECOND_STEP = "INSERT INTO steps VALUES (2)"
THIRD_STEP = "ALTER TABLE steps ADD COLUMN note TEXT; INSERT INTO steps VALUES (3, NULL)"
# The small cache spills uncommitted pages into the write-ahead log before the infinite query.
ENDLESS_STEP = f"""{THIRD_STEP};
    PRAGMA cache_size = 1;
    CREATE TABLE filler AS SELECT zeroblob(4000000);
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n FROM numbers)
    SELECT count(*) FROM numbers"""

SQLITE_OPENER = """
import sys
from pathlib import Path
from vera.system import sqlite
print(flush=True)
sys.stdin.read()
sqlite.open_versioned(Path(sys.argv[1]), sys.argv[2:]).close()
"""
POSTGRES_OPENER = """
import asyncio, sys
from vera_relay.storage import postgres, postgres_schema
postgres_schema.MIGRATIONS += tuple(sys.argv[2:])
async def migrate():
    async with postgres.connect_to_database(sys.argv[1]) as database:
        await database.apply_migrations()
print(flush=True)
sys.stdin.read()
asyncio.run(migrate())
"""


@pytest.fixture
def start_openers(cleanup):
    """Start `process_count` processes, which block until all have finished their imports."""

    def start_processes(process_count, program, *arguments):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        processes = []
        for _ in range(process_count):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        return processes

    return start_processes


def read_sqlite_state(path):
    """Return the schema version, and the rows of `steps`."""
    with closing(sqlite3.connect(path)) as connection:
        rows = connection.execute("SELECT * FROM steps").fetchall()
        return sqlite.read_schema_version(connection), rows


def query_postgres(url, query):
    async def fetch_rows():
        connection = await asyncpg.connect(url)
        try:
            return [tuple(row) for row in await connection.fetch(query)]
        finally:
            await connection.close()

    return asyncio.run(fetch_rows())


def test_sqlite_applies_only_missing_steps(tmp_path):
    path = tmp_path / "test.sqlite"
    sqlite.open_versioned(path, [CREATE_STEP]).close()
    sqlite.open_versioned(path, [CREATE_STEP, SECOND_STEP, THIRD_STEP]).close()
    assert read_sqlite_state(path) == (3, [(1, None), (2, None), (3, None)])


def test_sqlite_rolls_back_failed_step(tmp_path):
    path = tmp_path / "test.sqlite"
    with pytest.raises(sqlite3.OperationalError):
        sqlite.open_versioned(path, [CREATE_STEP, f"{SECOND_STEP}; SELECT missing_column"])
    assert read_sqlite_state(path) == (1, [(1,)])


def test_sqlite_connection_commits_after_migration(tmp_path):
    path = tmp_path / "test.sqlite"
    with closing(sqlite.open_versioned(path, [CREATE_STEP])) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            connection.execute(SECOND_STEP)
    assert read_sqlite_state(path) == (1, [(1,), (2,)])


@pytest.mark.parametrize("module", [state, pending_calls, applications, witness])
def test_sqlite_refuses_newer_version(tmp_path, module):
    path = tmp_path / "test.sqlite"
    sqlite.open_versioned(path, [*module.MIGRATIONS, CREATE_STEP]).close()
    content = path.read_bytes()
    with pytest.raises(VeraError, match=f"version {len(module.MIGRATIONS) + 1}") as raised:
        sqlite.open_versioned(path, module.MIGRATIONS)
    assert raised.value.kind == "unknown_format"
    assert path.read_bytes() == content


def test_sqlite_survives_kill_during_step(tmp_path, start_openers):
    path = tmp_path / "test.sqlite"
    wal_path = tmp_path / "test.sqlite-wal"
    [process] = start_openers(1, SQLITE_OPENER, path, CREATE_STEP, SECOND_STEP, ENDLESS_STEP)
    wait_until(lambda: wal_path.exists() and wal_path.stat().st_size > 1_000_000)
    process.kill()
    process.wait()
    assert read_sqlite_state(path) == (2, [(1,), (2,)])
    sqlite.open_versioned(path, [CREATE_STEP, SECOND_STEP, THIRD_STEP]).close()
    assert read_sqlite_state(path) == (3, [(1, None), (2, None), (3, None)])


def test_sqlite_concurrent_openers_apply_each_step_once(tmp_path, start_openers):
    path = tmp_path / "test.sqlite"
    steps = [f"INSERT INTO steps VALUES ({version})" for version in range(2, 41)]
    processes = start_openers(4, SQLITE_OPENER, path, CREATE_STEP, *steps)
    assert [process.wait() for process in processes] == [0] * 4
    assert read_sqlite_state(path) == (40, [(version,) for version in range(1, 41)])


@pytest.mark.slow
def test_postgres_survives_kill_during_step(postgres, start_openers):
    url = restore_database(postgres)
    blocked_step = f"{SECOND_STEP}; SELECT pg_advisory_xact_lock(1)"

    async def kill_while_blocked():
        lock_holder = await asyncpg.connect(url)
        await lock_holder.execute("SELECT pg_advisory_lock(1)")
        [process] = start_openers(1, POSTGRES_OPENER, url, CREATE_STEP, blocked_step)
        while not await lock_holder.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"):
            assert process.poll() is None
        process.kill()
        process.wait()
        await lock_holder.close()

    asyncio.run(kill_while_blocked())
    version = len(postgres_schema.MIGRATIONS) + 1
    query = "SELECT format, version FROM vera_relay, steps ORDER BY version"
    assert query_postgres(url, query) == [(version, 1)]
    [process] = start_openers(1, POSTGRES_OPENER, url, CREATE_STEP, blocked_step)
    assert process.wait() == 0
    assert query_postgres(url, query) == [(version + 1, 1), (version + 1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_postgres_concurrent_openers_apply_each_step_once(postgres, start_openers, isolation):
    url = restore_database(postgres)
    database_name = url.rpartition("/")[2]
    setting = f"default_transaction_isolation = '{isolation}'"
    postgres.execute_sql(url, f"ALTER DATABASE {database_name} SET {setting}")
    steps = [f"INSERT INTO steps VALUES ({version})" for version in range(2, 41)]
    processes = start_openers(3, POSTGRES_OPENER, url, CREATE_STEP, *steps)
    assert [process.wait() for process in processes] == [0] * 3
    rows = query_postgres(url, "SELECT version FROM steps ORDER BY version")
    assert rows == [(version,) for version in range(1, 41)]


@pytest.mark.slow
def test_postgres_refuses_newer_version(postgres, tmp_path):
    url = restore_database(postgres)
    postgres.execute_sql(url, "UPDATE vera_relay SET format = 99")
    with pytest.raises(VeraError, match="schema version 99") as raised:
        LocalRelay(tmp_path / "server", "--database", url)
    assert raised.value.kind == "unknown_format"
