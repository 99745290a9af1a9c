"""The table `vera_applications`: admission applications, which a relay stores for a day."""

import sqlite3
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol

import orjson

from vera import limits
from vera.system import sqlite
from vera.wire.canonical import Json, encode_canonical

# `postgres_schema` creates the same table, and the queries below run on both databases.
_VERSION_1 = """
CREATE TABLE IF NOT EXISTS vera_applications (
    request TEXT PRIMARY KEY, at BIGINT NOT NULL, closes_at BIGINT, steps BLOB NOT NULL)
"""
MIGRATIONS = (_VERSION_1,)


class Step(StrEnum):
    REQUEST = "request"
    CHALLENGE = "challenge"
    BIND = "bind"
    ANSWERS = "answers"
    INTERVIEW = "interview"
    VERDICT = "verdict"


# The fields that were posted for a step, with the relay's timestamp in `at`. They are served as is.
type StepFields = dict[str, Json]
# An application, keyed by the values of `Step`.
type Steps = dict[str, StepFields]


class SqlExecutor(Protocol):
    """Runs SQL whose parameters are written `$1`, `$2` and so on."""

    async def fetch_rows(self, query: str, *parameters: object) -> list[Any]: ...

    async def execute_statement(self, statement: str, *parameters: object) -> int:
        """Return the number of changed rows, once the change is on disk."""


class SqliteExecutor:
    """The `SqlExecutor` of an embedded relay. It creates its file on first use."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "admission.sqlite"
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    async def fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        return self._execute_sql(query, parameters).fetchall()

    async def execute_statement(self, statement: str, *parameters: object) -> int:
        return self._execute_sql(statement, parameters).rowcount

    def _execute_sql(self, sql: str, parameters: tuple[object, ...]) -> sqlite3.Cursor:
        if self._connection is None:
            self._connection = sqlite.open_versioned(self._path, MIGRATIONS)
        return self._connection.execute(sql.replace("$", "?"), parameters)


class ApplicationStore:
    def __init__(self, executor: SqlExecutor) -> None:
        self._executor = executor

    async def load_steps(self, request_id: str, now: int) -> Steps:
        """Return the application `request_id`, which is empty if it is unknown or expired."""
        query = "SELECT steps FROM vera_applications WHERE request = $1 AND at > $2"
        cutoff = now - limits.MAX_APPLICATION_AGE_MS
        rows = await self._executor.fetch_rows(query, request_id, cutoff)
        return orjson.loads(rows[0][0]) if rows else {}

    async def list_applications(self, now: int) -> list[Steps]:
        """Return the unexpired applications, oldest first."""
        query = "SELECT steps FROM vera_applications WHERE at > $1 ORDER BY at"
        rows = await self._executor.fetch_rows(query, now - limits.MAX_APPLICATION_AGE_MS)
        return [orjson.loads(steps) for (steps,) in rows]

    async def ensure_capacity(self, now: int) -> bool:
        """Return whether a new application can be stored, after deleting expired or closed ones."""
        await self._executor.execute_statement(
            "DELETE FROM vera_applications WHERE at <= $1", now - limits.MAX_APPLICATION_AGE_MS
        )
        [(stored_count, closed_count)] = await self._executor.fetch_rows(
            "SELECT count(*), count(CASE WHEN closes_at <= $1 THEN 1 END) FROM vera_applications",
            now,
        )
        if stored_count - closed_count >= limits.MAX_WAITING_APPLICATIONS:
            return False
        if stored_count >= limits.MAX_STORED_APPLICATIONS:
            delete_oldest_closed = """DELETE FROM vera_applications WHERE request = (
                SELECT request FROM vera_applications WHERE closes_at <= $1 ORDER BY at LIMIT 1)"""
            await self._executor.execute_statement(delete_oldest_closed, now)
        return True

    async def save_steps(self, steps: Steps, expected_steps: Steps) -> bool:
        """Store `steps`. Return False if the stored application differs from `expected_steps`."""
        statement = """INSERT INTO vera_applications VALUES ($1, $2, $3, $4) ON CONFLICT (request)
            DO UPDATE SET closes_at = $3, steps = $4 WHERE vera_applications.steps = $5"""
        row_count = await self._executor.execute_statement(
            statement,
            steps[Step.REQUEST]["requestId"],
            steps[Step.REQUEST]["at"],
            _get_closing_time(steps),
            encode_canonical(steps),
            encode_canonical(expected_steps),
        )
        return row_count > 0

    async def copy_to(self, target: ApplicationStore, now: int) -> None:
        for steps in await self.list_applications(now):
            existing_steps = await target.load_steps(steps[Step.REQUEST]["requestId"], now)
            await target.save_steps(steps, existing_steps)


def get_challenge_deadline(steps: Steps) -> int:
    """Return the last time, in milliseconds, at which the challenge may be answered."""
    fields = steps[Step.CHALLENGE]
    return int(fields["at"] + fields["challenge"]["windowMs"])


def _get_closing_time(steps: Steps) -> int | None:
    """Return when the application stops counting as waiting, or None if it awaits an operator."""
    if Step.VERDICT in steps:
        return int(steps[Step.VERDICT]["at"])
    is_complete = Step.ANSWERS in steps and Step.BIND in steps
    if Step.CHALLENGE in steps and not is_complete:
        return get_challenge_deadline(steps)
    return None
