"""Selects the stored messages that are visible, in time that does not grow with the log."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

from vera import limits
from vera.directory.accepted_history import AcceptedHistory
from vera.directory.active_posters import select_active_posters
from vera.directory.node_directory import NodeDirectory
from vera.log.entries import Entry, Sender
from vera.log.index import Index
from vera.messages.message import Message, MessageStatus, Withdrawal, build_message
from vera.messages.read_markers import ReadMarkers, SeqRange
from vera.system.clock import get_time_ms
from vera.trust import retraction
from vera.trust.levels import Level
from vera.wire.envelope import Envelope

_MAX_LISTED_HELD_SENDERS = 10
# One sender's unread entries are read in growing batches, since most callers need only a few.
_INITIAL_BATCH_SIZE = 2
_BATCH_GROWTH_FACTOR = 4
_MAX_BATCH_SIZE = 512


class StoredMessage(NamedTuple):
    """A message that has been read from the log, but not yet decrypted or framed."""

    entry: Entry
    envelope: Envelope
    status: MessageStatus


@dataclass(frozen=True)
class Selection:
    limit: int = 20
    topic: str | None = None
    held: bool = False  # List the held messages instead of those from allowed keys.
    withdrawn: bool = False  # Include retracted messages.
    unread: bool = False  # List the oldest unread messages instead of the newest messages.
    cursor: int | None = None
    own: bool = False  # Include the node's own messages.
    sender: str | None = None


@dataclass(frozen=True)
class Listing:
    messages: list[Message]  # In order of arrival.
    cursor: int | None  # Continues the listing, if more messages match.
    held: int  # The number of messages from keys that are not allowed.
    held_senders: dict[str, int]  # The message counts of the most recent of those keys.

    @property
    def more(self) -> bool:
        return self.cursor is not None


class MessageQuery:
    """Reads a node's messages with the access policy and the time fixed at construction."""

    def __init__(self, node_directory: NodeDirectory) -> None:
        self.store = node_directory.store
        self.policy = node_directory.get_policy()
        self._node_directory = node_directory
        self._history = AcceptedHistory(self.store, self.policy)
        self._get_name = node_directory.lookup.create_name_cache(self.policy)
        self._read_markers = ReadMarkers(node_directory)
        self._now = get_time_ms()

    def list_messages(self, selection: Selection) -> Listing:
        def select_messages(index: Index) -> list[StoredMessage]:
            entries = self._select_entries(index, selection)
            stored_messages = self.read_messages(
                entries, include_withdrawn=selection.withdrawn, include_disowned=selection.held
            )
            if selection.held:
                stored_messages = filter(_is_held, stored_messages)
            return list(islice(stored_messages, selection.limit + 1))

        messages, cursor = self.build_page(self.store.query_index(select_messages), selection.limit)
        if not selection.unread:
            messages.reverse()
        return self.build_listing(messages, cursor)

    def build_listing(self, messages: list[Message], cursor: int | None) -> Listing:
        def count_by_held_sender(index: Index) -> dict[str, int]:
            senders = islice(self.list_held_senders(index), _MAX_LISTED_HELD_SENDERS)
            return {sender.key: sender.message_count for sender in senders}

        held_count = self.count_held()
        held_senders = self.store.query_index(count_by_held_sender) if held_count else {}
        return Listing(messages, cursor, held_count, held_senders)

    def build_page(
        self, stored_messages: Sequence[StoredMessage], limit: int
    ) -> tuple[list[Message], int | None]:
        """Return the first `limit` messages, and the position of the next one as a cursor."""
        cursor = None
        if len(stored_messages) > limit:
            cursor = stored_messages[limit].entry.position
        return [self.build_message(stored) for stored in stored_messages[:limit]], cursor

    def build_message(self, stored: StoredMessage) -> Message:
        identity = self._node_directory.identity
        signer = identity.get_reader((stored.envelope.sender, *(stored.envelope.to or ())))
        position = stored.entry.position
        return build_message(stored.envelope, position, stored.status, self._now, signer)

    def read_messages(
        self,
        entries: Iterable[Entry],
        *,
        include_withdrawn: bool = False,
        include_disowned: bool = False,
    ) -> Iterator[StoredMessage]:
        """Read `entries` from the log, skipping each line that has been altered.

        A message is disowned if it is outside the accepted history of a key that is visible.
        """
        for entry in entries:
            if envelope := self.store.read_envelope(entry):
                status = self._get_status(envelope)
                if status.is_disowned and self.is_visible(envelope.sender) and not include_disowned:
                    continue
                if include_withdrawn or not status.withdrawal:
                    yield StoredMessage(entry, envelope, status)

    def read_first_message(self, entries: Iterable[Entry]) -> Message | None:
        """Return the first of `entries` that is neither altered nor retracted."""
        stored = next(self.read_messages(entries), None)
        return self.build_message(stored) if stored else None

    def find_message_entry(self, position: int) -> tuple[str, Entry] | None:
        """Return the sender's key and the entry, if the line at `position` is a message."""
        return self.store.query_index(lambda index: index.messages.get_message(position))

    def is_visible(self, sender_key: str) -> bool:
        if sender_key in self.policy.successions.tips:
            sender_key = self.policy.get_current_key(sender_key)
        return sender_key == self._node_directory.key or self.policy.can_post(sender_key)

    def is_own(self, sender_key: str) -> bool:
        own_key = self._node_directory.key
        return own_key in (sender_key, self.policy.get_current_key(sender_key))

    def is_same_party(self, key: str, other_key: str) -> bool:
        return self.policy.get_current_key(key) == self.policy.get_current_key(other_key)

    def list_visible_keys(self) -> set[str]:
        retired_keys = filter(self.is_visible, self.policy.successions.tips)
        return {
            self._node_directory.key,
            *select_active_posters(self.store, self.policy),
            *retired_keys,
        }

    def list_unread(self, senders: Iterable[Sender], topic: str | None) -> Iterator[Entry]:
        """Yield unread entries in order of arrival, but those of one sender in `seq` order.

        The iterator takes no lock between entries.
        """
        iterators = [
            self._list_sender_entries(sender, seq_ranges, topic)
            for sender, seq_ranges in self._read_markers.list_unread_ranges(senders, topic)
        ]
        return heapq.merge(*iterators)

    def count_unread(self) -> int:
        """Count unread, unretracted messages, up to `limits.MAX_COUNTED_UNREAD_MESSAGES`."""

        def count_messages(index: Index) -> int:
            max_count = limits.MAX_COUNTED_UNREAD_MESSAGES
            count = 0
            senders = self.list_allowed_senders(index)
            for sender, seq_ranges in self._read_markers.list_unread_ranges(senders):
                for seq_range in seq_ranges:
                    count += self._count_unretracted(index, sender, seq_range, max_count - count)
                    if count == max_count:
                        return count
            return count

        return self.store.query_index(count_messages)

    def count_held(self) -> int:
        visible_keys = self.list_visible_keys()
        return self.store.query_index(lambda index: index.count_messages_from_others(visible_keys))

    def list_allowed_senders(self, index: Index, *, include_own: bool = False) -> Iterator[Sender]:
        """Yield the allowed senders that have messages, the most recently active first."""
        for sender in index.select_senders(self.list_visible_keys()):
            if not sender.message_count or (self.is_own(sender.key) and not include_own):
                continue
            tip = self.policy.successions.tips.get(sender.key)
            if tip and tip.seq < sender.last_message_seq:
                yield replace(sender, last_message_seq=tip.seq)
            else:
                yield sender

    def list_held_senders(self, index: Index) -> Iterator[Sender]:
        """Yield the senders that have held messages, the most recently active first."""
        for sender in index.list_senders(newest_first=True):
            if sender.message_count and not self.is_visible(sender.key):
                yield sender

    def _select_entries(self, index: Index, selection: Selection) -> Iterator[Entry]:
        senders: Iterator[Sender]
        if selection.held:
            # A retired key is visible, and may also have disowned messages.
            senders = (
                sender
                for sender in index.list_senders(newest_first=True)
                if not self.is_visible(sender.key) or self.policy.is_retired(sender.key)
            )
        else:
            senders = self.list_allowed_senders(index, include_own=selection.own)
        if selection.sender:
            senders = (
                sender for sender in senders if self.is_same_party(sender.key, selection.sender)
            )
        if selection.unread:
            return self._list_unread_from_cursor(list(senders), selection.topic, selection.cursor)
        last_position = index.extent.line_count if selection.cursor is None else selection.cursor
        return _merge_newest_first(index, senders, selection.topic, last_position)

    def _list_unread_from_cursor(
        self, senders: list[Sender], topic: str | None, cursor: int | None
    ) -> Iterator[Entry]:
        if cursor is not None and self._is_unread_position(cursor):
            entries = self.list_unread(senders, topic)
            for entry in entries:
                if entry.position == cursor:
                    return chain([entry], entries)
        # If the cursor's message is no longer listed, repeat messages rather than skip any.
        return self.list_unread(senders, topic)

    def _is_unread_position(self, position: int) -> bool:
        row = self.find_message_entry(position)
        if row is None:
            return False
        sender_key, entry = row
        return not self._read_markers.is_read(sender_key, entry.seq)

    def _list_sender_entries(
        self, sender: Sender, seq_ranges: Iterator[SeqRange], topic: str | None
    ) -> Iterator[Entry]:
        def has_topic(index: Index) -> bool:
            return any(index.messages.list_newest(sender, topic, index.extent.line_count))

        def read_batch(first_seq: int, last_seq: int, size: int) -> list[Entry]:
            return self.store.query_index(
                lambda index: index.messages.list_seq_range(
                    sender, first_seq, last_seq, topic, size
                )
            )

        if topic is not None and not self.store.query_index(has_topic):
            return
        batch_size = _INITIAL_BATCH_SIZE
        for next_seq, last_seq in seq_ranges:
            while next_seq <= last_seq:
                entries = read_batch(next_seq, last_seq, batch_size)
                if not entries:
                    break
                yield from entries
                next_seq = entries[-1].seq + 1
                batch_size = min(_BATCH_GROWTH_FACTOR * batch_size, _MAX_BATCH_SIZE)

    def _count_unretracted(
        self, index: Index, sender: Sender, seq_range: SeqRange, max_count: int
    ) -> int:
        next_seq = seq_range.first
        count = 0
        while count < max_count and next_seq <= seq_range.last:
            batch_count, max_seq, retracted_ids = index.messages.count_seq_range(
                sender, next_seq, seq_range.last, max_count - count
            )
            if batch_count == 0:
                break
            count += batch_count
            for message_id in retracted_ids:
                if self._find_retraction(index, sender.key, message_id):
                    count -= 1
            next_seq = max_seq + 1
        return count

    def _get_status(self, envelope: Envelope) -> MessageStatus:
        sender_key = envelope.sender
        author_key = self._history.get_author(envelope)
        is_own = self._node_directory.key in (sender_key, author_key)

        def find_fork_and_retraction(index: Index) -> tuple[bool, tuple[str, int] | None]:
            has_forked = bool(index.find_first_fork(sender_key))
            return has_forked, self._find_retraction(index, sender_key, envelope.id)

        has_forked, effective_retraction = self.store.query_index(find_fork_and_retraction)
        withdrawal = None
        withdrawal_reason = None
        if effective_retraction:
            role, position = effective_retraction
            if retraction_envelope := self.store.read_at_position(position):
                withdrawal = Withdrawal(
                    retraction_envelope.id,
                    retraction_envelope.sender,
                    str(role),
                    retraction_envelope.ts,
                )
                withdrawal_reason = retraction_envelope.fields["body"].get("reason")
        min_level = Level.POSTER if is_own else Level.OBSERVER
        return MessageStatus(
            sender_name=self._get_name(sender_key),
            sender_level=max(self.policy.get_level(author_key or sender_key), min_level),
            is_sender_revoked=self.policy.is_revoked(author_key or sender_key),
            is_disowned=author_key is None,
            has_sender_forked=has_forked,
            is_unread=not is_own and not self._read_markers.is_read(sender_key, envelope.seq),
            withdrawal=withdrawal,
            untrusted_withdrawal_reason=withdrawal_reason,
        )

    def _find_retraction(
        self, index: Index, sender_key: str, message_id: str
    ) -> tuple[str, int] | None:
        """Return the signer's role and the log position of the retraction that is in effect."""
        retractions = []
        for signer_key, digest, position in index.list_retractions(message_id):
            retractor_key: str | None = signer_key
            if self.policy.is_retired(signer_key):
                envelope = self.store.read_at_position(position)
                retractor_key = self._history.get_author(envelope) if envelope else None
            if retractor_key:
                retractions.append((retractor_key, digest, position))
        author_key = self.policy.get_current_key(sender_key)
        return retraction.select_effective_retraction(
            author_key, retractions, self.policy.get_level
        )


def _is_held(stored: StoredMessage) -> bool:
    return stored.status.sender_level < Level.POSTER


def _merge_newest_first(
    index: Index, senders: Iterator[Sender], topic: str | None, last_position: int
) -> Iterator[Entry]:
    """Merge the messages of `senders` in descending position, from `last_position`.

    `senders` is ordered by its newest position, so a sender's query starts only when its newest
    message could be the next result.
    """
    heap: list[tuple[int, Entry, Iterator[Entry]]] = []

    def push_next_entry(entries: Iterator[Entry]) -> None:
        if entry := next(entries, None):
            heapq.heappush_max(heap, (entry.position, entry, entries))

    next_sender = next(senders, None)
    while heap or next_sender:
        newest_position = heap[0][0] if heap else -1
        if next_sender and next_sender.last_position > newest_position:
            push_next_entry(index.messages.list_newest(next_sender, topic, last_position))
            next_sender = next(senders, None)
        else:
            _, entry, entries = heapq.heappop_max(heap)
            yield entry
            push_next_entry(entries)
