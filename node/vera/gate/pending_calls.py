"""`gate.sqlite`: a gate's pending and recent proposals, and its standing capabilities' data."""

from pathlib import Path

from vera import limits
from vera.directory.state import StateDatabase
from vera.wire.canonical import Json, encode_canonical, parse_json

_VERSION_1 = """
CREATE TABLE IF NOT EXISTS pending (
    call TEXT PRIMARY KEY, caller TEXT NOT NULL, proposal TEXT NOT NULL UNIQUE,
    expires INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS arguments (digest TEXT PRIMARY KEY, salted BLOB NOT NULL)
"""
_VERSION_2 = """
CREATE TABLE recent_calls (proposal TEXT PRIMARY KEY, call TEXT NOT NULL, expires INTEGER NOT NULL);
CREATE INDEX recent_calls_by_call ON recent_calls (call);
CREATE INDEX recent_calls_by_expiry ON recent_calls (expires);
CREATE INDEX pending_by_caller ON pending (caller, expires);
CREATE INDEX pending_by_expiry ON pending (expires);
CREATE TABLE standing_indexes (scope TEXT PRIMARY KEY, snapshot BLOB NOT NULL)
"""
MIGRATIONS = (_VERSION_1, _VERSION_2)
_MAX_RECENT_PROPOSALS = 8


class PendingCalls:
    def __init__(self, directory: Path) -> None:
        self._database = StateDatabase(directory, "gate.sqlite", MIGRATIONS)

    def close(self) -> None:
        self._database.close()

    def find_proposal(self, call_digest: str) -> str | None:
        query = "SELECT proposal FROM pending WHERE call = ?"
        rows = self._database.fetch_rows(query, call_digest)
        return rows[0][0] if rows else None

    def has_proposal(self, proposal_digest: str) -> bool:
        query = "SELECT 1 FROM pending WHERE proposal = ?"
        return bool(self._database.fetch_rows(query, proposal_digest))

    def list_proposals(self, caller: str) -> list[str]:
        """Return the digests of the pending proposals of `caller`, newest first."""
        query = "SELECT proposal FROM pending WHERE caller = ? ORDER BY rowid DESC"
        return [digest for (digest,) in self._database.fetch_rows(query, caller)]

    def count_calls(self, caller: str, now: int) -> int:
        """Count the pending calls of `caller` that have not expired at the time `now`."""
        query = "SELECT count(*) FROM pending WHERE caller = ? AND expires >= ?"
        [(call_count,)] = self._database.fetch_rows(query, caller, now)
        return int(call_count)

    def add_call(
        self,
        call_digest: str,
        unbound_call_digest: str,
        caller: str,
        proposal_digest: str,
        expires: int,
        now: int,
    ) -> None:
        """Add or replace a pending call, and delete the calls that expired long before `now`."""
        oldest_expiry = now - limits.MAX_EXPIRED_CALL_AGE_MS
        row = (call_digest, caller, proposal_digest, expires)
        with self._database.begin_transaction() as connection:
            connection.execute("DELETE FROM pending WHERE expires < ?", (oldest_expiry,))
            connection.execute("REPLACE INTO pending VALUES (?, ?, ?, ?)", row)
            connection.execute(
                "DELETE FROM recent_calls WHERE expires < ?",
                (now - limits.MAX_PREVIOUS_RUN_AGE_MS,),
            )
            recent_row = (proposal_digest, unbound_call_digest, expires)
            connection.execute("REPLACE INTO recent_calls VALUES (?, ?, ?)", recent_row)

    def list_recent_proposals(self, unbound_call_digest: str) -> list[str]:
        """Return the digests of the latest proposals of a call, pending or not, newest first."""
        query = "SELECT proposal FROM recent_calls WHERE call = ? ORDER BY rowid DESC LIMIT ?"
        rows = self._database.fetch_rows(query, unbound_call_digest, _MAX_RECENT_PROPOSALS)
        return [digest for (digest,) in rows]

    def save_standing_index(self, scope: str, snapshot: Json) -> None:
        with self._database.begin_transaction() as connection:
            row = (scope, encode_canonical(snapshot))
            connection.execute("REPLACE INTO standing_indexes VALUES (?, ?)", row)

    def load_standing_index(self, scope: str) -> Json:
        query = "SELECT snapshot FROM standing_indexes WHERE scope = ?"
        rows = self._database.fetch_rows(query, scope)
        return parse_json(rows[0][0]) if rows else None

    def remove_call(self, proposal_digest: str) -> None:
        with self._database.begin_transaction() as connection:
            connection.execute("DELETE FROM pending WHERE proposal = ?", (proposal_digest,))

    def save_arguments(self, digest: str, salted_arguments: Json) -> None:
        with self._database.begin_transaction() as connection:
            row = (digest, encode_canonical(salted_arguments))
            connection.execute("INSERT OR IGNORE INTO arguments VALUES (?, ?)", row)

    def load_arguments(self, digest: str) -> Json:
        """Return the salted arguments with this digest, or None."""
        if not self._database.path.exists():
            return None  # A query would create the database on a node that is not a gate.
        rows = self._database.fetch_rows("SELECT salted FROM arguments WHERE digest = ?", digest)
        return parse_json(rows[0][0]) if rows else None
