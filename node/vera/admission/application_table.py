"""The `applications` table: this node's application at each relay, and its stage."""

from enum import StrEnum
from typing import NamedTuple

from vera.directory.state import StateDatabase


class Stage(StrEnum):
    """The last step that the relay has acknowledged."""

    NEW = "new"
    REQUESTED = "requested"
    BOUND = "bound"
    ANSWERED = "answered"


class ApplicationRow(NamedTuple):
    request_id: str
    stage: Stage


class ApplicationTable:
    def __init__(self, state: StateDatabase) -> None:
        self._state = state

    def find_application(self, relay_url: str) -> ApplicationRow | None:
        query = "SELECT request, stage FROM applications WHERE url = ?"
        rows = self._state.fetch_rows(query, relay_url)
        if not rows:
            return None
        request_id, stage = rows[0]
        return ApplicationRow(request_id, Stage(stage))

    def save_application(self, relay_url: str, request_id: str, stage: Stage) -> None:
        with self._state.begin_transaction() as database:
            database.execute(
                "REPLACE INTO applications VALUES (?, ?, ?)", (relay_url, request_id, stage.value)
            )
