"""The `replaced` table: the node's own envelopes that a recovery has withdrawn from the outbox.

A row is `abandoned` if its envelope is on the local branch of a fork. Its `replacement` column
holds the newly signed line until the log contains that line.
"""

from collections.abc import Collection, Iterable

from vera.directory.state import StateDatabase
from vera.wire.envelope import Envelope, parse_envelope


class ReplacementTable:
    def __init__(self, state: StateDatabase) -> None:
        self._state = state

    def add_replacements(
        self,
        pairs: Iterable[tuple[Envelope, Envelope | None]],
        abandoned_digests: Collection[bytes],
    ) -> None:
        """Store each of `pairs`: an original envelope and its replacement, if it has one."""
        rows = []
        for original, replacement in pairs:
            replacement_line = replacement.line if replacement else None
            rows.append((original.digest, original.digest in abandoned_digests, replacement_line))
        with self._state.begin_transaction() as database:
            database.executemany("REPLACE INTO replaced VALUES (?, ?, ?)", rows)

    def list_replaced_digests(self) -> set[bytes]:
        return {digest for (digest,) in self._state.fetch_rows("SELECT digest FROM replaced")}

    def list_abandoned_digests(self) -> set[bytes]:
        rows = self._state.fetch_rows("SELECT digest FROM replaced WHERE abandoned")
        return {digest for (digest,) in rows}

    def list_pending_envelopes(self) -> list[Envelope]:
        """Return, in `seq` order, the replacements that may not be in the log yet."""
        query = "SELECT replacement FROM replaced WHERE replacement IS NOT NULL"
        envelopes = [parse_envelope(line) for (line,) in self._state.fetch_rows(query)]
        return sorted(envelopes, key=lambda envelope: envelope.seq)

    def clear_pending_envelopes(self) -> None:
        with self._state.begin_transaction() as database:
            database.execute("UPDATE replaced SET replacement = NULL")
