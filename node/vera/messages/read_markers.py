"""Records which messages have been read, in the `read` and `read_topics` tables.

`read` holds disjoint ranges of `seq` for each sender. Unlike a position, a `seq` survives a repair
of the log, and a message that later fills a gap in a chain is unread.

`read_topics` is an optimization. For a topic and a sender, it holds the `seq` up to which that
topic is entirely read. A consumer of one topic leaves the other topics unread, so without it each
listing would visit every range between them.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from vera.directory.node_directory import NodeDirectory
from vera.log.entries import Sender
from vera.log.index import Index
from vera.wire.envelope import Envelope

# For each key in the JSON array ?1: the seq up to which every message is read, or every message
# of topic ?2 if that seq is higher; and the last seq that is read.
_SELECT_READ_PREFIXES = """
    SELECT value, max(
        coalesce((SELECT last FROM read WHERE sender = value AND first <= 1), 0),
        coalesce((SELECT last FROM read_topics WHERE topic = ?2 AND sender = value), 0)),
        coalesce((SELECT last FROM read WHERE sender = value ORDER BY first DESC LIMIT 1), 0)
    FROM json_each(?1)"""
_SELECT_PREVIOUS_RANGE = """
    SELECT first, last FROM read WHERE sender = ? AND first <= ? ORDER BY first DESC LIMIT 1"""
_SELECT_NEXT_RANGE = """
    SELECT first, last FROM read WHERE sender = ? AND first > ? ORDER BY first LIMIT 1"""


class SeqRange(NamedTuple):
    """An inclusive range of one sender's `seq` values."""

    first: int
    last: int


_RANGE_BEFORE_CHAIN = SeqRange(0, 0)  # A chain starts at seq 1.


class ReadMarkers:
    def __init__(self, node_directory: NodeDirectory) -> None:
        self._state = node_directory.state
        self._store = node_directory.store

    def is_read(self, sender_key: str, seq: int) -> bool:
        return seq <= self._find_previous_range(sender_key, seq).last

    def list_unread_ranges(
        self, senders: Iterable[Sender], topic: str | None = None
    ) -> Iterator[tuple[Sender, Iterator[SeqRange]]]:
        """Yield each of `senders` that may have unread messages, with its unread ranges.

        With a `topic`, ranges that are known to contain no message of that topic are omitted.
        """
        senders = list(senders)
        encoded_keys = json.dumps([sender.key for sender in senders])
        rows = self._state.fetch_rows(_SELECT_READ_PREFIXES, encoded_keys, topic)
        seqs_by_key = {key: seqs for key, *seqs in rows}
        for sender in senders:
            read_until_seq, last_read_seq = seqs_by_key[sender.key]
            if read_until_seq >= sender.last_message_seq:
                continue
            if last_read_seq <= read_until_seq:  # The usual case needs no further query.
                yield sender, iter([SeqRange(read_until_seq + 1, sender.last_message_seq)])
            else:
                yield sender, self._list_sender_unread_ranges(sender, read_until_seq + 1)

    def mark_read(self, envelopes: Collection[Envelope]) -> int:
        """Mark `envelopes` as read, and return how many were unread."""
        unread_count = 0
        last_seqs: dict[tuple[str, str], int] = {}  # By sender and topic.
        with self._store.lock_for_writing(), self._state.begin_transaction():
            for envelope in sorted(envelopes, key=lambda envelope: envelope.seq):
                if not self.is_read(envelope.sender, envelope.seq):
                    self._add_read_range(envelope.sender, envelope.seq, envelope.seq)
                    unread_count += 1
                if envelope.topic is not None:
                    last_seqs[envelope.sender, envelope.topic] = envelope.seq
            for (sender_key, topic), seq in last_seqs.items():
                self._store.query_index(partial(self._advance_topic_marker, sender_key, topic, seq))
        return unread_count

    def mark_all_read(self, senders: Iterable[Sender]) -> int:
        """Mark every stored message of `senders` as read, and return how many were unread."""

        def mark_stored_runs(index: Index) -> int:
            unread_count = 0
            for sender, seq_ranges in self.list_unread_ranges(senders):
                for seq_range in list(seq_ranges):  # A copy, because the loop changes the table.
                    runs = index.messages.list_seq_runs(sender, seq_range.first, seq_range.last)
                    for first_seq, last_seq, message_count in runs:
                        self._add_read_range(sender.key, first_seq, last_seq)
                        unread_count += message_count
            return unread_count

        with self._store.lock_for_writing(), self._state.begin_transaction():
            return self._store.query_index(mark_stored_runs)

    def _list_sender_unread_ranges(self, sender: Sender, first_seq: int) -> Iterator[SeqRange]:
        """Yield the gaps between the read ranges of `sender`, from `first_seq` on."""
        next_seq = max(first_seq, self._find_previous_range(sender.key, first_seq).last + 1)
        last_seq = sender.last_message_seq
        while next_seq <= last_seq:
            read_range = self._find_next_range(sender.key, next_seq)
            if read_range is None:
                yield SeqRange(next_seq, last_seq)
                return
            yield SeqRange(next_seq, read_range.first - 1)
            next_seq = read_range.last + 1

    def delete_topic_markers(self, topic: str | None) -> bool:
        """Forget `topic`, which loses no read marker. Returns whether any topic may be stored."""
        if topic is None:
            return False
        with self._state.begin_transaction() as database:
            database.execute("DELETE FROM read_topics WHERE topic = ?", (topic,))
        return True

    def _advance_topic_marker(
        self, sender_key: str, topic: str, max_seq: int, index: Index
    ) -> None:
        """Advance the marker towards `max_seq`.

        It stops before an unread message of `topic`, and before a gap in the chain, which such a
        message may still fill.
        """
        query = "SELECT last FROM read_topics WHERE topic = ? AND sender = ?"
        rows = self._state.fetch_rows(query, topic, sender_key)
        next_seq = rows[0][0] + 1 if rows else 1
        sender = index.get_sender(sender_key)
        if sender is None or not any(index.messages.list_seq_runs(sender, next_seq, next_seq)):
            return
        for unread_range in self._list_sender_unread_ranges(sender, next_seq):
            if unread_range.first > max_seq:
                break
            unread_entries = index.messages.list_seq_range(
                sender, unread_range.first, min(unread_range.last, max_seq), topic, 1
            )
            if unread_entries:
                max_seq = unread_entries[0].seq - 1
                break
        first_run = next(iter(index.messages.list_seq_runs(sender, next_seq, max_seq)), None)
        if first_run is None:
            return
        _, last_contiguous_seq, _ = first_run
        with self._state.begin_transaction() as database:
            row = (topic, sender_key, last_contiguous_seq)
            database.execute("REPLACE INTO read_topics VALUES (?, ?, ?)", row)

    def _add_read_range(self, sender_key: str, first_seq: int, last_seq: int) -> None:
        """Insert the range, merged with each neighbor if no message can lie between the two."""

        def can_merge(lower_seq: int, upper_seq: int) -> bool:
            return self._store.query_index(
                lambda index: index.messages.has_no_message_between(
                    index.get_sender(sender_key), lower_seq, upper_seq
                )
            )

        previous_range = self._find_previous_range(sender_key, first_seq)
        if can_merge(previous_range.last, first_seq):
            first_seq = previous_range.first
            last_seq = max(last_seq, previous_range.last)
        next_range = self._find_next_range(sender_key, last_seq)
        if next_range is not None and can_merge(last_seq, next_range.first):
            last_seq = next_range.last
        row = (sender_key, first_seq, last_seq)
        with self._state.begin_transaction() as database:
            database.execute("DELETE FROM read WHERE sender = ? AND first BETWEEN ? AND ?", row)
            database.execute("INSERT INTO read VALUES (?, ?, ?)", row)

    def _find_previous_range(self, sender_key: str, seq: int) -> SeqRange:
        """Return the last read range that starts at or before `seq`."""
        rows = self._state.fetch_rows(_SELECT_PREVIOUS_RANGE, sender_key, seq)
        return SeqRange(*rows[0]) if rows else _RANGE_BEFORE_CHAIN

    def _find_next_range(self, sender_key: str, seq: int) -> SeqRange | None:
        """Return the first read range that starts after `seq`."""
        rows = self._state.fetch_rows(_SELECT_NEXT_RANGE, sender_key, seq)
        return SeqRange(*rows[0]) if rows else None
