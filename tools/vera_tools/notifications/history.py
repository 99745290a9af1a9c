"""`notices.sqlite`: the decisions of which each target has accepted a notice."""

from pathlib import Path

from vera import Decision, limits
from vera.directory.state import StateDatabase

_VERSION_1 = """
CREATE TABLE delivered (
    target TEXT NOT NULL, proposal TEXT NOT NULL, expires INTEGER NOT NULL,
    PRIMARY KEY (target, proposal));
CREATE INDEX delivered_by_expiry ON delivered (expires)
"""
MIGRATIONS = (_VERSION_1,)


class NoticeHistory:
    def __init__(self, directory: Path) -> None:
        self._database = StateDatabase(directory, "notices.sqlite", MIGRATIONS)

    def close(self) -> None:
        self._database.close()

    def select_undelivered(self, target_id: str, decisions: list[Decision]) -> list[Decision]:
        query = "SELECT 1 FROM delivered WHERE target = ? AND proposal = ?"
        return [
            decision
            for decision in decisions
            if not self._database.fetch_rows(query, target_id, decision.proposal.digest)
        ]

    def record_delivery(self, target_id: str, decisions: list[Decision], now: int) -> None:
        """Also delete the rows of proposals that have expired, and so cannot wait again."""
        rows = [(target_id, item.proposal.digest, item.proposal.expires) for item in decisions]
        with self._database.begin_transaction() as connection:
            connection.execute("DELETE FROM delivered WHERE expires < ?", (now - limits.DAY_MS,))
            connection.executemany("REPLACE INTO delivered VALUES (?, ?, ?)", rows)
