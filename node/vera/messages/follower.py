"""Delivers each new message once, including those whose sender is allowed only later."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, filterfalse

from vera.directory.node_directory import NodeDirectory
from vera.errors import StoreError
from vera.log.entries import Entry, Sender
from vera.messages.message import Message
from vera.messages.query import MessageQuery

_BATCH_LINES = 500


class Follower:
    def __init__(
        self, node_directory: NodeDirectory, topic: str | None, *, include_backlog: bool
    ) -> None:
        """With `include_backlog`, unread messages that are already stored are delivered too."""
        self._node_directory = node_directory
        self._store = node_directory.store
        self._topic = topic
        self._scanned_extent = self._store.extent
        self._start_position = 0 if include_backlog else self._scanned_extent.line_count
        self._followed_keys: frozenset[str] = frozenset()
        # By removed key: the log position at which delivery resumes if it is allowed again.
        self._resume_positions: dict[str, int] = {}

    def read_new_messages(self) -> Iterator[Message]:
        """Yield the unread, unexpired messages of allowed keys that no earlier call has yielded."""
        previous = self._scanned_extent
        scanned_count = previous.line_count
        if scanned_count and not self._store.has_prefix(*previous.prefix):
            raise StoreError("the log was rewritten while it was followed", "follow it again")
        query = MessageQuery(self._node_directory)
        self._scanned_extent = self._store.extent

        allowed_keys = frozenset(filterfalse(query.is_own, query.list_visible_keys()))
        for removed_key in self._followed_keys - allowed_keys:
            self._resume_positions[removed_key] = scanned_count
        added_keys = allowed_keys - self._followed_keys
        self._followed_keys = allowed_keys

        backlog_entries = self._list_backlog_entries(query, added_keys, scanned_count)
        new_entries = self._list_new_entries(scanned_count, self._scanned_extent.line_count)
        for entry in chain(backlog_entries, new_entries):
            if message := self._read_deliverable_message(entry):
                yield message

    def _read_deliverable_message(self, entry: Entry) -> Message | None:
        # The policy and time may have changed while the caller handled the previous message.
        query = MessageQuery(self._node_directory)
        stored = next(query.read_messages([entry]), None)
        if stored is None:
            return None
        if self._topic is not None and stored.envelope.topic != self._topic:
            return None
        message = query.build_message(stored)
        if message.expired or message.held or not message.unread:
            return None
        return message

    def _list_backlog_entries(
        self, query: MessageQuery, keys: frozenset[str], end: int
    ) -> Iterator[Entry]:
        """Yield the undelivered, unread entries of `keys` before position `end`."""
        if not keys or self._start_position >= end:
            return
        senders_by_start: defaultdict[int, list[Sender]] = defaultdict(list)
        for sender in self._store.query_index(lambda index: list(index.select_senders(keys))):
            start = self._resume_positions.get(sender.key, self._start_position)
            senders_by_start[start].append(sender)
        for start, senders in senders_by_start.items():
            for entry in query.list_unread(senders, self._topic):
                if start <= entry.position < end:
                    yield entry

    def _list_new_entries(self, start: int, end: int) -> Iterator[Entry]:
        for batch_start in range(start, end, _BATCH_LINES):
            batch_end = min(batch_start + _BATCH_LINES, end)
            for sender_key, entry in self._read_batch(batch_start, batch_end):
                if sender_key in self._followed_keys:
                    yield entry

    def _read_batch(self, start: int, end: int) -> list[tuple[str, Entry]]:
        return self._store.query_index(lambda index: index.messages.list_position_range(start, end))
