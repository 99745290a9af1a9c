"""The `relays` table: each joined relay's pinned key, checkpoints and sync progress."""

import json
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

from vera.directory.known_relays import add_former_relay_key
from vera.directory.state import StateDatabase
from vera.errors import InputError, Refused
from vera.log.index import PrefixSource
from vera.remedies import Remedy
from vera.sync.evidence import EvidenceStore
from vera.sync.settlements import SettlementTable
from vera.system.clock import get_time_ms
from vera.transparency.checkpoint import Checkpoint
from vera.wire.canonical import Json
from vera.wire.discovery import Discovery

type _TextColumn = Literal["checkpoint", "witnessed", "lag"]

# The columns are in the order of the fields of `Relay`.
_SELECT_RELAYS = """
    SELECT number, url, key, native, token, joined_at, out_of_reach, last_sync, last_error
    FROM relays ORDER BY number"""

# One sync reads the stored checkpoint several times.
_parse_stored_checkpoint = lru_cache(maxsize=8)(Checkpoint.parse_unverified)


@dataclass(frozen=True)
class Relay:
    number: int
    url: str
    key: str | None  # None if the relay's discovery document is unsigned.
    native: bool  # Whether it serves `/log` with signed checkpoints, unlike a legacy relay.
    token: str | None = field(repr=False)
    joined_at: int
    out_of_reach: str | None  # Describes the history that the relay does not serve.
    last_sync: int | None
    last_error: str | None

    def to_json(self) -> dict[str, Json]:
        return {
            "url": self.url,
            "key": self.key,
            "out_of_reach": self.out_of_reach,
            "last_sync": self.last_sync,
            "last_error": self.last_error,
        }


class RelayRegistry:
    def __init__(self, state: StateDatabase, store: PrefixSource) -> None:
        self._state = state
        self._store = store

    @cached_property
    def evidence(self) -> EvidenceStore:
        return EvidenceStore(self._state.path.parent / "evidence")

    def list_relays(self) -> list[Relay]:
        return [Relay(*row) for row in self._state.fetch_rows(_SELECT_RELAYS)]

    def find_by_url(self, url: str) -> Relay | None:
        return next((relay for relay in self.list_relays() if relay.url == url), None)

    def find_by_key(self, key: str | None) -> Relay | None:
        if not key:
            return None
        return next((relay for relay in self.list_relays() if relay.key == key), None)

    def check_pinned_key(self, relay: Relay, discovery: Discovery) -> None:
        """Save evidence and raise `Misconduct` if `discovery` is not signed by the pinned key."""
        if relay.key is None or discovery.key == relay.key:
            return
        current_key_text = f"the key {discovery.key}" if discovery.key else "no signature"
        message = f"was joined with the key {relay.key}, and now shows {current_key_text}"
        evidence = {"pinned": relay.key, "found": discovery.key}
        raise self.evidence.record_alarm("key_changed", relay.url, message, evidence)

    def check_joinable(self, url: str, discovery: Discovery, *, also: bool) -> Relay | None:
        """Return the relay if it is already joined, at `url` or at another address.

        Raises `Refused` if it would be an additional relay and `also` is false.
        """
        existing_relay = self.find_by_url(url) or self.find_by_key(discovery.key)
        if existing_relay:
            self.check_pinned_key(existing_relay, discovery)
            return existing_relay
        joined_relays = self.list_relays()
        if joined_relays and not also:
            raise Refused(
                f"this directory has joined {joined_relays[0].url}, not {url}",
                Remedy.JOIN_SECOND_RELAY,
                kind="already_joined",
            )
        return None

    def add_relay(self, url: str, discovery: Discovery, token: str | None, *, also: bool) -> Relay:
        """Add the relay and pin its key. If it is already joined, update its URL and token."""
        with self._state.begin_transaction() as database:
            existing_relay = self.check_joinable(url, discovery, also=also)
            if existing_relay:
                if not token:
                    # A stored token is for one address, and is never sent to a new one.
                    token = existing_relay.token if existing_relay.url == url else None
                database.execute(
                    "UPDATE relays SET url = ?, token = ? WHERE number = ?",
                    (url, token, existing_relay.number),
                )
            else:
                database.execute(
                    """INSERT INTO relays (url, key, native, token, joined_at)
                    VALUES (?, ?, ?, ?, ?)""",
                    (url, discovery.key, _is_native(discovery), token, get_time_ms()),
                )
            return next(relay for relay in self.list_relays() if relay.url == url)

    def remove_relay(self, url: str) -> None:
        with self._state.begin_transaction() as database:
            relay = self.find_by_url(url)
            if relay is None:
                raise InputError(f"this directory has not joined {url}", Remedy.LIST_RELAYS)
            add_former_relay_key(self._state, relay.key)
            database.execute("DELETE FROM relays WHERE number = ?", (relay.number,))
            SettlementTable(self._state).delete_settlements(relay.number)

    def reset_relay(self, relay: Relay, discovery: Discovery) -> Relay:
        """Pin the key of `discovery`, and clear the checkpoints, cursor and acknowledgements."""
        with self._state.begin_transaction() as database:
            add_former_relay_key(self._state, relay.key)
            database.execute(
                """UPDATE relays SET key = ?, native = ?, checkpoint = NULL, witnessed = NULL,
                lag = NULL, cursor = NULL, floor = 0 WHERE number = ?""",
                (discovery.key, _is_native(discovery), relay.number),
            )
            SettlementTable(self._state).delete_settlements(relay.number)
            return self.find_by_url(relay.url) or relay

    def get_checkpoint(self, relay: Relay) -> Checkpoint | None:
        """Return the largest checkpoint of `relay` that this node has verified."""
        note = self._read_column(relay, "checkpoint")
        return _parse_stored_checkpoint(note) if note else None

    def advance_checkpoint(
        self, relay: Relay, expected: Checkpoint | None, replacement: Checkpoint
    ) -> bool:
        """Compare and swap: store `replacement`, or return False if `expected` is not stored."""
        with self._state.begin_transaction():
            if self.get_checkpoint(relay) != expected:
                return False
            self._write_column(relay, "checkpoint", str(replacement))
            return True

    def get_witnessed_checkpoints(self, relay: Relay) -> list[Checkpoint]:
        notes = json.loads(self._read_column(relay, "witnessed") or "[]")
        return [Checkpoint.parse_unverified(note) for note in notes]

    def save_witnessed_checkpoints(self, relay: Relay, checkpoints: list[Checkpoint]) -> None:
        encoded_notes = json.dumps([str(checkpoint) for checkpoint in checkpoints])
        if encoded_notes != self._read_column(relay, "witnessed"):
            self._write_column(relay, "witnessed", encoded_notes)

    def track_witness_lag(self, relay: Relay, witnessed_size: int, now: int) -> int | None:
        """Return when this node first saw lines beyond `witnessed_size`, or None if it has not.

        The `lag` column stores `[log size, timestamp]` from that first observation.
        """
        checkpoint = self.get_checkpoint(relay)
        stored_lag = self._read_column(relay, "lag")
        if stored_lag:
            lagging_size, lagging_since = json.loads(stored_lag)
            if lagging_size > witnessed_size:
                return int(lagging_since)
        if checkpoint and checkpoint.size > witnessed_size:
            self._write_column(relay, "lag", json.dumps([checkpoint.size, now]))
            return now
        if stored_lag:
            self._write_column(relay, "lag", None)
        return None

    def get_cursor(self, relay: Relay) -> str | None:
        """Return where the next pull starts, or None to pull from the beginning.

        A saved cursor is ignored if the local log has lost lines since it was saved.
        """
        query = "SELECT cursor, cursor_basis FROM relays WHERE number = ? AND cursor IS NOT NULL"
        rows = self._state.fetch_rows(query, relay.number)
        if not rows:
            return None
        cursor, encoded_extent = rows[0]
        content_id, line_count, end_offset = json.loads(encoded_extent)
        return str(cursor) if self._store.has_prefix(content_id, line_count, end_offset) else None

    def save_cursor(self, relay: Relay, cursor: str | None, out_of_reach: str | None) -> None:
        extent = self._store.extent
        encoded_extent = json.dumps([extent.content_id, extent.line_count, extent.end_offset])
        with self._state.begin_transaction() as database:
            database.execute(
                """UPDATE relays SET cursor = ?, cursor_basis = ?,
                out_of_reach = coalesce(?, out_of_reach) WHERE number = ?""",
                (cursor, encoded_extent, out_of_reach, relay.number),
            )

    def save_sync_status(self, relay: Relay, synced_at: int | None, error: str | None) -> None:
        """Set `last_error`, and also `last_sync` unless `synced_at` is None."""
        with self._state.begin_transaction() as database:
            database.execute(
                """UPDATE relays SET last_sync = coalesce(?, last_sync), last_error = ?
                WHERE number = ?""",
                (synced_at, error, relay.number),
            )

    def get_acknowledged_seq(self, relay: Relay) -> int:
        """Return the seq up to which all of the node's own envelopes are settled at `relay`."""
        rows = self._state.fetch_rows("SELECT floor FROM relays WHERE number = ?", relay.number)
        return int(rows[0][0]) if rows else 0

    def list_acknowledged_seqs(self, min_seq: int) -> list[tuple[int, int]]:
        """Return the number and acknowledged seq of each relay that has reached `min_seq`."""
        return self._state.fetch_rows("SELECT number, floor FROM relays WHERE floor >= ?", min_seq)

    def save_acknowledged_seq(self, relay_number: int, seq: int) -> bool:
        """Store `seq`. Returns False if the relay is no longer joined."""
        statement = "UPDATE relays SET floor = ? WHERE number = ?"
        with self._state.begin_transaction() as database:
            return database.execute(statement, (seq, relay_number)).rowcount > 0

    def _read_column(self, relay: Relay, column: _TextColumn) -> str | None:
        rows = self._state.fetch_rows(f"SELECT {column} FROM relays WHERE number = ?", relay.number)
        return rows[0][0] if rows else None

    def _write_column(self, relay: Relay, column: _TextColumn, value: str | None) -> None:
        statement = f"UPDATE relays SET {column} = ? WHERE number = ?"
        with self._state.begin_transaction() as database:
            database.execute(statement, (value, relay.number))


def _is_native(discovery: Discovery) -> bool:
    return discovery.key is not None and discovery.has_endpoint("log")
