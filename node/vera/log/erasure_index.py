"""The erasure records and the tombstones in `index.sqlite`."""

import sqlite3
from collections.abc import Sequence
from enum import IntEnum

from vera import limits
from vera.log.entries import TOMBSTONE_ROLE, Entry, select_entries
from vera.wire.tombstone import Target, build_tombstone


class ErasureState(IntEnum):
    NEW = 0
    UNAUTHORIZED = 1  # A permit may still arrive.
    AWAITING_LINE = 2  # It is authorized, but the log has neither the line nor a gap for it.
    CLOSED = 3  # It is applied, or it is false.


# Appended to the schema in `index.py`. A `target` is encoded as its placeholder. `orphans` lists
# the tombstones that no record names.
SCHEMA = f""";
CREATE TABLE IF NOT EXISTS erasures (position INTEGER PRIMARY KEY, target BLOB, state);
CREATE INDEX IF NOT EXISTS erasures_by_target ON erasures (target);
CREATE INDEX IF NOT EXISTS open_erasures ON erasures (state) WHERE state < {ErasureState.CLOSED};
CREATE TABLE IF NOT EXISTS orphans (target BLOB PRIMARY KEY) WITHOUT ROWID
"""
TABLES = ("erasures", "orphans")
_OPEN_RECORDS = f"erasures INDEXED BY open_erasures WHERE state < {ErasureState.CLOSED}"


class ErasureIndex:
    """The caller of a method that writes has begun a transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_record(self, position: int, target: Target) -> None:
        key = _encode_target(target)
        row = (position, key, int(ErasureState.NEW))
        self._connection.execute("INSERT INTO erasures VALUES (?, ?, ?)", row)
        self._connection.execute("DELETE FROM orphans WHERE target = ?", (key,))

    def add_tombstone(self, target: Target) -> None:
        statement = """INSERT OR IGNORE INTO orphans
            SELECT ?1 WHERE NOT EXISTS (SELECT 1 FROM erasures WHERE target = ?1)"""
        self._connection.execute(statement, (_encode_target(target),))

    def set_state(self, position: int, state: ErasureState) -> None:
        statement = "UPDATE erasures SET state = ? WHERE position = ?"
        self._connection.execute(statement, (int(state), position))

    def has_orphans(self) -> bool:
        return self._connection.execute("SELECT 1 FROM orphans LIMIT 1").fetchone() is not None

    def has_open_records(self, last_state: ErasureState) -> bool:
        query = f"SELECT 1 FROM {_OPEN_RECORDS} AND state <= ? LIMIT 1"
        return self._connection.execute(query, (int(last_state),)).fetchone() is not None

    def list_records(self, target: Target) -> list[Entry]:
        clauses = "WHERE position IN (SELECT position FROM erasures WHERE target = ?)"
        return list(select_entries(self._connection, clauses, _encode_target(target)))

    def list_tombstones(self) -> list[Entry]:
        """This scans the whole index."""
        return list(select_entries(self._connection, "WHERE role = ?", TOMBSTONE_ROLE))

    def list_positions(self, state: ErasureState) -> Sequence[int]:
        """Return the newest records in `state`, which must not be `CLOSED`."""
        limit = -1 if state is ErasureState.NEW else limits.MAX_DEFERRED_ERASURES
        query = f"SELECT position FROM {_OPEN_RECORDS} AND state = ? ORDER BY position DESC LIMIT ?"
        return [position for (position,) in self._connection.execute(query, (int(state), limit))]


def _encode_target(target: Target) -> bytes:
    return build_tombstone(target).line
