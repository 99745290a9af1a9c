"""`index.sqlite`: the location of each envelope in the log. It is a cache, and stores no body."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from vera.log import erasure_index, message_index
from vera.log.entries import (
    IN_ANY_SEGMENT,
    KEY_IN_LIST,
    MESSAGE_ROLE,
    OTHER_RECIPIENTS_ROLE,
    RECORD_ROLE,
    RETRACTION_ROLE,
    SEGMENT,
    SEGMENT_SIZE,
    TOMBSTONE_ROLE,
    Entry,
    Sender,
    hash_topic,
    select_entries,
)
from vera.log.record_index import RecordIndex
from vera.system import sqlite
from vera.transparency.merkle import EMPTY_ROOT
from vera.trust.erasure import ERASURE_TOPIC, parse_erasure
from vera.wire.canonical import to_safe_integer
from vera.wire.envelope import Envelope
from vera.wire.tombstone import LogItem, Tombstone

FORMAT_VERSION = 3
_MAX_CACHED_SENDERS = 20_000
_PAGE_CACHE_KIB = 24_000
_MAX_LISTED_FORKS = 16
# One more than the length of an id, so that a longer target is bounded but matches no id.
_MAX_TARGET_CHARS = 33
# Digests are random, so their index is the most expensive to update. A six-byte prefix keeps it
# small and almost unique.
_DIGEST_PREFIX = "substr(digest, 1, 6)"
_DIGEST_PREFIX_HEX_CHARS = 12

# The column names are a stored format. `one` is the key of a single-row table, `basis` is a
# `Journal.content_id`, `place` is a position, and `rival` is the digest of a conflicting envelope.
# `envelopes.topic` is the topic of a record, or `hash_topic` of the topic of a message.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS extent (one INTEGER PRIMARY KEY, basis, lines, end, unreadable);
INSERT OR IGNORE INTO extent VALUES (1, '{EMPTY_ROOT.hex()}', 0, 0, 0);
CREATE TABLE IF NOT EXISTS senders (
    number INTEGER PRIMARY KEY, key TEXT UNIQUE, envelopes, messages,
    last_seq, last_link, last_position, last_ts, last_message_seq);
CREATE TABLE IF NOT EXISTS envelopes (
    position INTEGER PRIMARY KEY, offset, length, digest BLOB, sender, seq, topic, role);
CREATE TABLE IF NOT EXISTS segments (number INTEGER PRIMARY KEY);
CREATE INDEX IF NOT EXISTS by_chain ON envelopes (sender, seq);
CREATE INDEX IF NOT EXISTS by_id ON envelopes ({SEGMENT}, {_DIGEST_PREFIX});
CREATE INDEX IF NOT EXISTS records ON envelopes (topic) WHERE role = {RECORD_ROLE};
CREATE TABLE IF NOT EXISTS expiring (
    topic TEXT, expires, place, PRIMARY KEY (topic, expires, place)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS replies (parent TEXT, place, PRIMARY KEY (parent, place)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS forks (sender, seq, digest, rival, PRIMARY KEY (sender, seq));
CREATE TABLE IF NOT EXISTS retractions (target TEXT, sender, digest, position);
CREATE INDEX IF NOT EXISTS by_target ON retractions (target, sender, digest)
"""

# (position, offset, length, envelope). A plain tuple is the fastest to create.
type LocatedEnvelope = tuple[int, int, int, LogItem]


class Extent(NamedTuple):
    """The indexed prefix of the log. Several files store the fields in this order."""

    content_id: str  # the `Journal.content_id` of the prefix
    line_count: int
    end_offset: int  # the length of the prefix in bytes
    unreadable_count: int  # the count of lines that are not an authentic envelope

    @property
    def prefix(self) -> tuple[str, int, int]:
        """The arguments of `has_prefix`."""
        return self.content_id, self.line_count, self.end_offset


EMPTY_EXTENT = Extent(EMPTY_ROOT.hex(), 0, 0, 0)


class PrefixSource(Protocol):
    """A log that can report whether it still starts with the content of an earlier `Extent`."""

    @property
    def extent(self) -> Extent: ...
    def has_prefix(self, content_id: str, line_count: int, end_offset: int, /) -> bool: ...


class Index:
    def __init__(
        self, directory: Path, owner_key: str | None, retired_owner_keys: Collection[str] = ()
    ) -> None:
        """`owner_key` is the key whose inbox the index serves. It is None for a relay."""
        self.path = directory / "index.sqlite"
        self._owner_key = owner_key
        self._reader_keys = {owner_key, *retired_owner_keys}
        self._cached_senders: dict[str, Sender] = {}
        self._dirty_senders: dict[str, Sender] = {}
        schema = _SCHEMA + erasure_index.SCHEMA
        if owner_key:
            schema += message_index.SCHEMA
        self._connection = sqlite.open_cache(self.path, schema, FORMAT_VERSION)
        self.messages = message_index.MessageIndex(self._connection)
        self.records = RecordIndex(self._connection)
        self.erasures = erasure_index.ErasureIndex(self._connection)
        try:
            self._connection.execute(f"PRAGMA cache_size = -{_PAGE_CACHE_KIB}")
            self.extent = self.reload_extent()
        except sqlite3.Error:
            self._connection.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def reload_extent(self) -> Extent:
        """Discard uncommitted changes and cached rows, because another process may have written."""
        self._connection.rollback()
        self._cached_senders.clear()
        self._dirty_senders.clear()
        cursor = self._connection.execute("SELECT basis, lines, end, unreadable FROM extent")
        self.extent = Extent(*cursor.fetchone())
        return self.extent

    # Writing. A change is visible to this connection immediately, and to others after `commit`.

    def clear_tables(self) -> None:
        self._begin_transaction()
        tables = ("senders", "envelopes", "segments", "expiring", "replies", "forks", "retractions")
        for table in tables + erasure_index.TABLES:
            self._connection.execute(f"DELETE FROM {table}")
        self.extent = EMPTY_EXTENT

    def add_envelopes(self, envelopes: Iterable[LocatedEnvelope]) -> None:
        # This loop runs for every stored envelope, so its steps are not separate functions.
        self._begin_transaction()
        connection = self._connection
        dirty_senders = self._dirty_senders
        rows = []
        for position, offset, length, envelope in envelopes:
            sender = dirty_senders.get(envelope.sender) or self._mark_sender_dirty(envelope.sender)
            seq = envelope.seq
            topic: str | int | None = None
            if isinstance(envelope, Tombstone):
                role = TOMBSTONE_ROLE
                self.erasures.add_tombstone(envelope.target)
            elif envelope.is_record:
                role = RECORD_ROLE
                topic = envelope.topic
                if topic == ERASURE_TOPIC and (erasure := parse_erasure(envelope, position)):
                    self.erasures.add_record(position, erasure.target)
                if b'"expires":' in envelope.line:  # avoids parsing the fields of other records
                    expires_at = to_safe_integer(envelope.fields.get("expires")) or 0
                    expiring_row = (envelope.topic, expires_at, position)
                    connection.execute("INSERT INTO expiring VALUES (?, ?, ?)", expiring_row)
            elif envelope.type == "revoke" and (target_id := envelope.retracted_id):
                role = RETRACTION_ROLE
                target_id = target_id[:_MAX_TARGET_CHARS]
                retraction_row = (target_id, sender.number, envelope.digest, position)
                connection.execute("INSERT INTO retractions VALUES (?, ?, ?, ?)", retraction_row)
            elif envelope.to and self._reader_keys.isdisjoint((envelope.sender, *envelope.to)):
                role = OTHER_RECIPIENTS_ROLE
            else:
                role = MESSAGE_ROLE
                topic = hash_topic(envelope.topic)
                sender.message_count += 1
                if seq > sender.last_message_seq:
                    sender.last_message_seq = seq
                if envelope.parent and self._owner_key:
                    reply_row = (envelope.parent, position)
                    connection.execute("INSERT INTO replies VALUES (?, ?)", reply_row)

            sender.envelope_count += 1
            if position > sender.last_position:
                sender.last_position = position
            if seq > sender.last_seq:
                sender.last_seq = seq
                sender.last_link = envelope.link
                if isinstance(envelope, Envelope):
                    sender.last_ts = envelope.ts
            # sqlite3 binds a `bytearray` directly, but looks up an adapter for each `bytes` value.
            digest = bytearray(envelope.digest)
            row = (position, offset, length, digest, sender.number, seq, topic, role)
            rows.append(row)
        connection.executemany("INSERT INTO envelopes VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        segment_numbers = {row[0] // SEGMENT_SIZE for row in rows}
        connection.executemany("INSERT OR IGNORE INTO segments VALUES (?)", zip(segment_numbers))
        if len(self._cached_senders) > _MAX_CACHED_SENDERS:
            self._flush_senders()
            self._cached_senders.clear()

    def mark_erased(self, position: int, envelope: Envelope) -> None:
        """Index the line at `position`, which was `envelope`, as a tombstone."""
        self._begin_transaction()
        connection = self._connection
        query = "SELECT role FROM envelopes WHERE position = ?"
        if connection.execute(query, (position,)).fetchone() == (MESSAGE_ROLE,):
            self._mark_sender_dirty(envelope.sender).message_count -= 1
        statement = f"UPDATE envelopes SET role = {TOMBSTONE_ROLE}, topic = NULL WHERE position = ?"
        connection.execute(statement, (position,))
        if target_id := envelope.retracted_id:
            statement = "DELETE FROM retractions WHERE target = ? AND position = ?"
            connection.execute(statement, (target_id[:_MAX_TARGET_CHARS], position))

    def set_erasure_state(self, position: int, state: erasure_index.ErasureState) -> None:
        self._begin_transaction()
        self.erasures.set_state(position, state)

    def add_fork(self, envelope: LogItem, conflicting_envelope: LogItem) -> None:
        fork_seq = max(envelope.seq, conflicting_envelope.seq)
        row = (envelope.sender, fork_seq, envelope.digest, conflicting_envelope.digest)
        self._connection.execute("INSERT OR IGNORE INTO forks VALUES (?, ?, ?, ?)", row)

    def commit(self) -> None:
        self._begin_transaction()
        self._flush_senders()
        self._connection.execute("REPLACE INTO extent VALUES (1, ?, ?, ?, ?)", self.extent)
        self._connection.commit()

    def _begin_transaction(self) -> None:
        if not self._connection.in_transaction:
            self._connection.execute("BEGIN IMMEDIATE")

    def _mark_sender_dirty(self, key: str) -> Sender:
        """Return the sender `key`, inserting it if it is new. `_flush_senders` will write it."""
        sender = self.get_sender(key)
        if sender is None:
            cursor = self._connection.execute("INSERT INTO senders (key) VALUES (?)", (key,))
            sender = Sender(cursor.lastrowid or 0, key)
            self._cached_senders[key] = sender
        self._dirty_senders[key] = sender
        return sender

    def _flush_senders(self) -> None:
        if not self._dirty_senders:
            return
        statement = """UPDATE senders SET envelopes = ?, messages = ?, last_seq = ?, last_link = ?,
            last_position = ?, last_ts = ?, last_message_seq = ? WHERE number = ?"""
        rows = [
            (
                sender.envelope_count,
                sender.message_count,
                sender.last_seq,
                sender.last_link,
                sender.last_position,
                sender.last_ts,
                sender.last_message_seq,
                sender.number,
            )
            for sender in self._dirty_senders.values()
        ]
        self._connection.executemany(statement, rows)
        self._dirty_senders.clear()

    # Senders.

    def get_sender(self, key: str) -> Sender | None:
        if key not in self._cached_senders:
            row = self._connection.execute("SELECT * FROM senders WHERE key = ?", (key,)).fetchone()
            if row is None:
                return None
            self._cached_senders[key] = Sender(*row)
        return self._cached_senders[key]

    def list_senders(self, *, newest_first: bool = False) -> Iterator[Sender]:
        self._flush_senders()
        order = "last_position DESC" if newest_first else "number"
        rows = self._connection.execute(f"SELECT * FROM senders ORDER BY {order}")
        return (Sender(*row) for row in rows)

    def estimate_sender_count(self) -> int:
        """Return an upper bound on the number of senders, in constant time."""
        self._flush_senders()
        [highest_number] = self._connection.execute("SELECT max(number) FROM senders").fetchone()
        return int(highest_number or 0) + 1

    def select_senders(self, keys: Iterable[str]) -> Iterator[Sender]:
        """Return the senders in `keys`, starting with the one whose envelope arrived last."""
        query = f"SELECT * FROM senders WHERE {KEY_IN_LIST} ORDER BY last_position DESC"
        rows = self._connection.execute(query, (json.dumps(list(keys)),))
        return (Sender(*row) for row in rows)

    def count_messages_from_others(self, excluded_keys: Iterable[str]) -> int:
        query = f"""SELECT (SELECT total(messages) FROM senders) - total(messages)
            FROM senders WHERE {KEY_IN_LIST}"""
        cursor = self._connection.execute(query, (json.dumps(list(excluded_keys)),))
        [message_count] = cursor.fetchone()
        return int(message_count)

    def find_keys_by_prefix(self, prefix: str, limit: int) -> list[str]:
        query = "SELECT key FROM senders WHERE key BETWEEN ?1 AND ?1 || '~' LIMIT ?2"
        return [key for (key,) in self._connection.execute(query, (prefix, limit))]

    def count_totals(self) -> tuple[int, int]:
        """Return the sender count and the envelope count."""
        self._flush_senders()
        cursor = self._connection.execute("SELECT count(*), sum(envelopes) FROM senders")
        sender_count, envelope_count = cursor.fetchone()
        return sender_count, envelope_count or 0

    # Envelopes.

    def get_entry(self, position: int) -> Entry | None:
        return next(select_entries(self._connection, "WHERE position = ?", position), None)

    def list_entries_from(self, position: int) -> Iterator[Entry]:
        return select_entries(self._connection, "WHERE position >= ? ORDER BY position", position)

    def find_by_id(self, prefix: str, *, erased: bool = False) -> Iterator[Entry]:
        """Return the envelopes, or else the tombstones, whose hex digest starts with `prefix`.

        They are kept apart, because a false record can give a placeholder any digest.
        """
        indexed_prefix = prefix[:_DIGEST_PREFIX_HEX_CHARS]
        lower_bound = bytes.fromhex(indexed_prefix.ljust(_DIGEST_PREFIX_HEX_CHARS, "0"))
        upper_bound = bytes.fromhex(indexed_prefix.ljust(_DIGEST_PREFIX_HEX_CHARS, "f"))
        clauses = f"""INDEXED BY by_id WHERE {IN_ANY_SEGMENT} AND {_DIGEST_PREFIX} BETWEEN ? AND ?
            AND (role = {TOMBSTONE_ROLE}) = ?"""
        candidates = select_entries(self._connection, clauses, lower_bound, upper_bound, erased)
        return (entry for entry in candidates if entry.digest.hex().startswith(prefix))

    def has_digest(self, digest: bytes) -> bool:
        """Return whether the log has an envelope with `digest`. A tombstone does not count."""
        query = f"""SELECT 1 FROM envelopes INDEXED BY by_id WHERE {IN_ANY_SEGMENT}
            AND {_DIGEST_PREFIX} = substr(?1, 1, 6) AND digest = ?1 AND role != {TOMBSTONE_ROLE}
            LIMIT 1"""
        return self._connection.execute(query, (digest,)).fetchone() is not None

    def has_item_digest(self, item: LogItem) -> bool:
        """Return `has_digest(item.digest)`, with one seek for a duplicate outside a fork."""
        if sender := self.get_sender(item.sender):
            query = "SELECT digest, role FROM envelopes WHERE sender = ? AND seq = ? LIMIT 1"
            for digest, role in self._connection.execute(query, (sender.number, item.seq)):
                if digest == item.digest and role != TOMBSTONE_ROLE:
                    return True
        return self.has_digest(item.digest)

    def count_tombstones(self) -> int:
        """This scans the table."""
        query = f"SELECT count(*) FROM envelopes WHERE role = {TOMBSTONE_ROLE}"
        return int(self._connection.execute(query).fetchone()[0])

    def list_chain(
        self, key: str, first_seq: int, *, newest_first: bool = False
    ) -> Iterator[Entry]:
        """Return the entries of the sender `key` whose `seq` is at least `first_seq`."""
        sender = self.get_sender(key)
        if sender is None:
            return iter(())
        order = "seq DESC, position DESC" if newest_first else "seq, position"
        clauses = f"WHERE sender = ? AND seq >= ? ORDER BY {order}"
        return select_entries(self._connection, clauses, sender.number, first_seq)

    def count_chain(self, key: str, first_seq: int) -> int:
        sender = self.get_sender(key)
        if sender is None:
            return 0
        if first_seq <= 1:
            return sender.envelope_count
        query = "SELECT count(*) FROM envelopes WHERE sender = ? AND seq >= ?"
        [envelope_count] = self._connection.execute(query, (sender.number, first_seq)).fetchone()
        return int(envelope_count)

    def find_by_seq(self, sender: Sender, seq: int, limit: int) -> Iterator[Entry]:
        clauses = "WHERE sender = ? AND seq = ? LIMIT ?"
        return select_entries(self._connection, clauses, sender.number, seq, limit)

    # Retractions and forks.

    def list_retractions(self, target_id: str) -> Sequence[tuple[str, bytes, int]]:
        """Return the key, digest and position of each sender's lowest-digest retraction."""
        query = """SELECT key, min(digest), position FROM retractions
            JOIN senders ON number = sender WHERE target = ? GROUP BY sender"""
        return self._connection.execute(query, (target_id,)).fetchall()

    def list_fork_digests(self, key: str) -> list[tuple[bytes, bytes]]:
        """Return the digests of two conflicting envelopes for each of the first forks of `key`."""
        query = "SELECT rival, digest FROM forks WHERE sender = ? ORDER BY seq LIMIT ?"
        return self._connection.execute(query, (key, _MAX_LISTED_FORKS)).fetchall()

    def list_first_forks(self) -> dict[str, int]:
        """Return the `seq` of the first fork of each sender that has one."""
        return dict(self._connection.execute("SELECT sender, min(seq) FROM forks GROUP BY sender"))

    def find_first_fork(self, key: str) -> int | None:
        query = "SELECT min(seq) FROM forks WHERE sender = ?"
        seq: int | None = self._connection.execute(query, (key,)).fetchone()[0]
        return seq


def discard_index(directory: Path) -> None:
    sqlite.delete_database(directory / "index.sqlite")
