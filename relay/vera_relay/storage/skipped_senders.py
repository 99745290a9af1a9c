"""The table `skipped`: the senders whose envelopes a mirror has dropped for lack of a permit."""

from collections.abc import Collection

from vera.directory.state import StateDatabase


class SkippedSenders:
    def __init__(self, state: StateDatabase, relay_number: int) -> None:
        self._state = state
        self._relay_number = relay_number

    def list_keys(self) -> list[str]:
        query = "SELECT sender FROM skipped WHERE relay = ?"
        return [key for (key,) in self._state.fetch_rows(query, self._relay_number)]

    def add_keys(self, keys: Collection[str]) -> None:
        if not keys:
            return
        rows = [(self._relay_number, key) for key in keys]
        with self._state.begin_transaction() as database:
            database.executemany("INSERT OR IGNORE INTO skipped VALUES (?, ?)", rows)

    def clear_keys(self) -> None:
        with self._state.begin_transaction() as database:
            database.execute("DELETE FROM skipped WHERE relay = ?", (self._relay_number,))
