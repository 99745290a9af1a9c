"""The `examinations` table: each challenge that this node has issued, its labels and its result."""

from collections.abc import Sequence
from dataclasses import dataclass

from vera import limits
from vera.directory.state import StateDatabase
from vera.wire.canonical import Json, encode_canonical

_RETENTION_MS = 2 * limits.MAX_APPLICATION_AGE_MS


@dataclass(frozen=True)
class Examination:
    applicant_key: str
    challenge_json: bytes
    expected_labels: list[str]
    correct_count: int | None  # None until the answers are scored.
    decision: str | None


class ExaminationTable:
    def __init__(self, state: StateDatabase) -> None:
        self._state = state

    def find_examination(self, request_id: str, applicant_key: str) -> Examination | None:
        query = """SELECT challenge, expected, correct, decision FROM examinations
            WHERE request = ? AND applicant = ?"""
        rows = self._state.fetch_rows(query, request_id, applicant_key)
        if not rows:
            return None
        challenge_json, labels, correct_count, decision = rows[0]
        return Examination(applicant_key, challenge_json, labels.split(), correct_count, decision)

    def add_examination(
        self,
        request_id: str,
        applicant_key: str,
        challenge: Json,
        expected_labels: Sequence[str],
        issued_at_ms: int,
    ) -> None:
        """Store a challenge unless `request_id` has one, and delete the expired examinations.

        A request therefore has one challenge, even if the relay reports it as unchallenged again.
        """
        challenge_json = encode_canonical(challenge)
        labels = " ".join(expected_labels)
        with self._state.begin_transaction() as database:
            database.execute(
                "DELETE FROM examinations WHERE issued_at < ?", (issued_at_ms - _RETENTION_MS,)
            )
            database.execute(
                "INSERT OR IGNORE INTO examinations VALUES (?, ?, ?, ?, ?, NULL, NULL)",
                (request_id, applicant_key, issued_at_ms, challenge_json, labels),
            )

    def save_decision(self, request_id: str, decision: str, correct_count: int | None) -> None:
        """Store `decision`. A `correct_count` of None keeps the stored score."""
        with self._state.begin_transaction() as database:
            database.execute(
                "UPDATE examinations SET decision = ?, correct = ifnull(?, correct) "
                "WHERE request = ?",
                (decision, correct_count, request_id),
            )

    def delete_examination(self, request_id: str) -> None:
        with self._state.begin_transaction() as database:
            database.execute("DELETE FROM examinations WHERE request = ?", (request_id,))
