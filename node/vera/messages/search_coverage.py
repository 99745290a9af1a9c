"""The tables of `search.sqlite` that say which lines of which log are indexed."""

import sqlite3

from vera.log.index import EMPTY_EXTENT, Extent, PrefixSource

SCHEMA = f"""
CREATE TABLE IF NOT EXISTS covered (start INTEGER PRIMARY KEY, end);
CREATE TABLE IF NOT EXISTS source (one INTEGER PRIMARY KEY, owner, basis, lines, end);
INSERT OR IGNORE INTO source VALUES (1, NULL, '{EMPTY_EXTENT.content_id}', 0, 0)
"""


class SearchCoverage:
    """Disjoint ranges of positions, none adjacent to another. A range excludes its end."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def is_valid(self, log: PrefixSource, owner_key: str) -> bool:
        """Return False if the log was rewritten, or private words were hashed with another key."""
        query = "SELECT owner, basis, lines, end FROM source"
        stored_key, content_id, line_count, end_offset = self._database.execute(query).fetchone()
        if line_count == 0:
            return True
        return stored_key == owner_key and log.has_prefix(content_id, line_count, end_offset)

    def find_range(self, end: int) -> tuple[int, int]:
        """Return the last range that starts before `end`, or an empty range at 0."""
        query = "SELECT start, end FROM covered WHERE start < ? ORDER BY start DESC LIMIT 1"
        row: tuple[int, int] | None = self._database.execute(query, (end,)).fetchone()
        return row or (0, 0)

    def has_position(self, position: int) -> bool:
        _, range_end = self.find_range(position + 1)
        return position < range_end

    def add_range(self, start: int, end: int, extent: Extent, owner_key: str) -> None:
        """Add a range that overlaps none, and that lies within `extent`."""
        statement = "DELETE FROM covered WHERE end = ? OR start = ? RETURNING start, end"
        for other_start, other_end in self._database.execute(statement, (start, end)).fetchall():
            start, end = min(start, other_start), max(end, other_end)
        self._database.execute("INSERT INTO covered VALUES (?, ?)", (start, end))
        source = (owner_key, extent.content_id, extent.line_count, extent.end_offset)
        self._database.execute("REPLACE INTO source VALUES (1, ?, ?, ?, ?)", source)

    def count_uncovered(self, end: int) -> int:
        query = "SELECT total(min(end, ?1) - start) FROM covered WHERE start < ?1"
        [covered_count] = self._database.execute(query, (end,)).fetchone()
        return end - int(covered_count)

    def clear_ranges(self) -> None:
        self._database.execute("DELETE FROM covered")
        self._database.execute("UPDATE source SET lines = 0")
