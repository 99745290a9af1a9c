"""Inbox queries on `index.sqlite`. A relay runs none, so its index omits this `SCHEMA`."""

import sqlite3
from collections.abc import Iterator

from vera.log.entries import (
    ENTRY_COLUMNS,
    IN_ANY_SEGMENT,
    MESSAGE_ROLE,
    SEGMENT,
    Entry,
    Sender,
    hash_topic,
    select_entries,
)

# Appended to the schema in `index.py`.
SCHEMA = f""";
CREATE INDEX IF NOT EXISTS by_arrival ON envelopes (sender) WHERE role = {MESSAGE_ROLE};
CREATE INDEX IF NOT EXISTS by_activity ON senders (last_position);
CREATE INDEX IF NOT EXISTS by_topic ON envelopes (sender, {SEGMENT}, topic)
    WHERE role = {MESSAGE_ROLE} AND topic IS NOT NULL
"""
_SEQ_RANGE_CLAUSES = "INDEXED BY by_chain WHERE sender = ? AND seq BETWEEN ? AND ?"
_SELECT_MESSAGES = f"""SELECT key, {ENTRY_COLUMNS} FROM envelopes JOIN senders ON number = sender
    WHERE role = {MESSAGE_ROLE}"""

type SenderKeyAndEntry = tuple[str, Entry]


class MessageIndex:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def list_newest(self, sender: Sender, topic: str | None, max_position: int) -> Iterator[Entry]:
        """Return the messages of `sender` in descending order, from `max_position` inclusive."""
        condition = f"WHERE role = {MESSAGE_ROLE} AND sender = ? AND position <= ?"
        if topic is None:
            clauses = f"INDEXED BY by_arrival {condition} ORDER BY position DESC"
            return select_entries(self._connection, clauses, sender.number, max_position)
        clauses = f"""INDEXED BY by_topic {condition} AND {IN_ANY_SEGMENT} AND topic = ?
            ORDER BY {SEGMENT} DESC, position DESC"""
        topic_hash = hash_topic(topic)
        return select_entries(self._connection, clauses, sender.number, max_position, topic_hash)

    def list_seq_range(
        self, sender: Sender, first_seq: int, last_seq: int, topic: str | None, limit: int
    ) -> list[Entry]:
        """Return the messages in the inclusive range by `seq`, with one envelope for a fork."""
        clauses = f"""{_SEQ_RANGE_CLAUSES} AND role = {MESSAGE_ROLE} AND (?4 IS NULL OR topic = ?4)
            GROUP BY seq ORDER BY seq LIMIT ?5"""
        entries = select_entries(
            self._connection, clauses, sender.number, first_seq, last_seq, hash_topic(topic), limit
        )
        return list(entries)

    def count_seq_range(
        self, sender: Sender, first_seq: int, last_seq: int, limit: int
    ) -> tuple[int, int, list[str]]:
        """Count what `list_seq_range` would return for all topics.

        Returns the count, the last `seq`, and the ids that a retraction names, authorized or not.
        """
        query = f"""SELECT count(*), coalesce(max(seq), 0),
                group_concat((SELECT target FROM retractions WHERE target = id), ' ')
            FROM (SELECT seq, lower(hex(substr(digest, 1, 16))) AS id FROM envelopes
                {_SEQ_RANGE_CLAUSES} AND role = {MESSAGE_ROLE} GROUP BY seq ORDER BY seq LIMIT ?)"""
        cursor = self._connection.execute(query, (sender.number, first_seq, last_seq, limit))
        message_count, max_seq, retracted_ids = cursor.fetchone()
        return message_count, max_seq, (retracted_ids or "").split()

    def list_seq_runs(
        self, sender: Sender, first_seq: int, last_seq: int
    ) -> Iterator[tuple[int, int, int]]:
        """Yield the stored part of the inclusive range as runs of consecutive `seq` values.

        Each run is its first `seq`, its last `seq` and its message count. Runs may be adjacent.
        """
        query = f"""SELECT min(seq), max(seq), count(DISTINCT seq), sum(role = {MESSAGE_ROLE})
            FROM envelopes {_SEQ_RANGE_CLAUSES}"""
        cursor = self._connection.execute(query, (sender.number, first_seq, last_seq))
        min_seq, max_seq, seq_count, message_count = cursor.fetchone()
        if seq_count == 0:
            return
        if seq_count == max_seq - min_seq + 1:
            yield min_seq, max_seq, message_count
            return
        middle_seq = (min_seq + max_seq) // 2
        yield from self.list_seq_runs(sender, min_seq, middle_seq)
        yield from self.list_seq_runs(sender, middle_seq + 1, max_seq)

    def has_no_message_between(
        self, sender: Sender | None, after_seq: int, before_seq: int
    ) -> bool:
        """Return whether every `seq` in the exclusive range is stored, and none is a message."""
        if sender is None:
            return False
        first_seq = after_seq + 1
        last_seq = before_seq - 1
        if first_seq > last_seq:
            return True
        if self.list_seq_range(sender, first_seq, last_seq, topic=None, limit=1):
            return False
        runs = list(self.list_seq_runs(sender, first_seq, last_seq))
        return runs == [(first_seq, last_seq, 0)]

    def get_message(self, position: int) -> SenderKeyAndEntry | None:
        return next(self._select_messages("AND position = ?", position), None)

    def list_position_range(self, start: int, end: int) -> list[SenderKeyAndEntry]:
        """Return the messages from position `start` inclusive to `end` exclusive."""
        clauses = "AND position >= ? AND position < ? ORDER BY position"
        return list(self._select_messages(clauses, start, end))

    def list_replies(self, message_id: str) -> Iterator[SenderKeyAndEntry]:
        clauses = "AND position IN (SELECT place FROM replies WHERE parent = ?) ORDER BY position"
        return self._select_messages(clauses, message_id)

    def _select_messages(self, clauses: str, *parameters: object) -> Iterator[SenderKeyAndEntry]:
        rows = self._connection.execute(f"{_SELECT_MESSAGES} {clauses}", parameters)
        return (
            (sender_key, Entry._make((position, offset, length, digest, seq)))
            for sender_key, position, offset, length, digest, seq in rows
        )
