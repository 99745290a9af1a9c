"""The `settled` table: the node's own envelopes that a relay acknowledged or permanently refused.

An acknowledgement has a NULL `refusal`. Its row is deleted once the relay's acknowledged seq
covers it; see `outbox.py`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from vera.directory.state import StateDatabase
from vera.log.entries import Entry
from vera.wire.tombstone import LogItem


class Settlement(NamedTuple):
    refusal: str | None  # None if the relay acknowledged the envelope.


class SettlementTable:
    def __init__(self, state: StateDatabase) -> None:
        self._state = state

    def find_settlement(self, relay_number: int, digest: bytes) -> Settlement | None:
        query = "SELECT refusal FROM settled WHERE relay = ? AND digest = ?"
        rows = self._state.fetch_rows(query, relay_number, digest)
        return Settlement(*rows[0]) if rows else None

    def list_digests(self, relay_number: int, after_seq: int) -> set[bytes]:
        query = "SELECT digest FROM settled WHERE relay = ? AND seq > ?"
        return {digest for (digest,) in self._state.fetch_rows(query, relay_number, after_seq)}

    def list_refusals(self, relay_number: int) -> dict[bytes, str]:
        """Return the reason for each refused digest, in `seq` order."""
        query = """SELECT digest, refusal FROM settled
            WHERE relay = ? AND refusal IS NOT NULL ORDER BY seq"""
        return dict(self._state.fetch_rows(query, relay_number))

    def save_settlements(
        self, relay_number: int, envelopes: Iterable[LogItem], refusal: str | None
    ) -> None:
        rows = [(relay_number, envelope.digest, envelope.seq, refusal) for envelope in envelopes]
        with self._state.begin_transaction() as database:
            database.executemany("REPLACE INTO settled VALUES (?, ?, ?, ?)", rows)

    def restore_acknowledgements(self, relay_number: int, entries: Iterable[Entry]) -> None:
        """Insert an acknowledgement for each of `entries` that has no row."""
        rows = [(relay_number, entry.digest, entry.seq) for entry in entries]
        with self._state.begin_transaction() as database:
            database.executemany("INSERT OR IGNORE INTO settled VALUES (?, ?, ?, NULL)", rows)

    def delete_acknowledgements(self, relay_number: int, last_seq: int) -> None:
        statement = "DELETE FROM settled WHERE relay = ? AND seq <= ? AND refusal IS NULL"
        with self._state.begin_transaction() as database:
            database.execute(statement, (relay_number, last_seq))

    def delete_settlements(self, relay_number: int) -> None:
        with self._state.begin_transaction() as database:
            database.execute("DELETE FROM settled WHERE relay = ?", (relay_number,))
