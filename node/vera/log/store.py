"""The envelope store: a journal and its index, kept consistent across threads and processes."""

import heapq
import sqlite3
import threading
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from vera import limits
from vera.errors import Invalid
from vera.log.entries import Entry
from vera.log.erasure_index import ErasureState
from vera.log.index import EMPTY_EXTENT, Extent, Index, discard_index
from vera.log.indexing import IndexCatchUp, index_staged_envelopes
from vera.log.journal import Journal
from vera.log.line_reader import ProgressCallback, ignore_progress
from vera.log.staging import Outcome, Stage, find_tombstone
from vera.system import files
from vera.trust.erasure import Erasure, parse_erasure
from vera.wire.envelope import Envelope, parse_envelope
from vera.wire.tombstone import LogItem, Target, Tombstone, parse_tombstone


class Store:
    """Any number of threads and processes may share `directory`. Files open on first use."""

    def __init__(
        self, directory: Path, owner_key: str | None, retired_owner_keys: Collection[str] = ()
    ) -> None:
        """`owner_key` is the key whose inbox the index serves. It is None for a relay."""
        self.directory = directory
        self.journal = Journal(directory)
        self.progress: ProgressCallback = ignore_progress  # called while the index is rebuilt
        # Returns the digests of the owner's envelopes that a fork recovery abandoned. No other
        # node has those envelopes, so the records among them have no effect.
        self.get_abandoned_digests: Callable[[], Container[bytes]] = frozenset
        # Raises if another process has replaced the owner's key, so that this one must not write.
        self.check_owner: Callable[[], None] = lambda: None
        self._owner_key = owner_key
        self._retired_owner_keys = retired_owner_keys
        self._index: Index | None = None
        self._thread_lock = threading.RLock()
        self._has_file_lock = False
        self._is_in_query = False
        self._last_append_extents = (EMPTY_EXTENT, EMPTY_EXTENT)  # before and after it

    def close(self) -> None:
        with self._thread_lock:
            if self._index is not None:
                self._index.close()
                self._index = None

    # Locking.

    def lock_for_reading(self) -> AbstractContextManager[object]:
        """Exclude the other threads of this process for the duration of several queries."""
        return self._thread_lock

    @contextmanager
    def lock_for_writing(
        self, timeout_seconds: float = limits.MAX_LOCK_WAIT_SECONDS
    ) -> Iterator[None]:
        """Exclude every other writer of the directory. The lock is reentrant.

        Raises `StoreError` with kind `locked` if the lock is not free after `timeout_seconds`.
        """
        with self._thread_lock:
            if self._has_file_lock:
                yield
                return
            with files.acquire_file_lock(self.directory / "lock", timeout_seconds):
                self.check_owner()
                self._has_file_lock = True
                try:
                    yield
                finally:
                    self._has_file_lock = False

    # Writing.

    def append_envelopes(self, envelopes: Iterable[LogItem]) -> list[Outcome]:
        """Append authenticated `envelopes` durably, and return the outcome of each.

        Duplicates are skipped. Every branch of a fork is stored.
        """
        candidates = list(envelopes)

        def stage_candidates(index: Index) -> tuple[Stage, list[Outcome]]:
            stage = Stage(index, self.read_item)
            return stage, [stage.stage_envelope(envelope) for envelope in candidates]

        with self.lock_for_writing():
            stage, outcomes = self.query_index(stage_candidates)
            if stage.accepted_envelopes:
                self.journal.append_lines([envelope.line for envelope in stage.accepted_envelopes])
                try:
                    previous_extent = self._open_index().extent
                    index = self.index_appended_envelopes(stage)
                    index.commit()
                    self._last_append_extents = (previous_extent, index.extent)
                except sqlite3.DatabaseError:
                    # The lines are on disk, so the index catches up when it is next opened.
                    self.close()
            return outcomes

    def clear_index(self) -> None:
        """Make the next query index the whole log again."""
        with self.lock_for_writing():
            index = self._open_index()
            index.clear_tables()
            index.commit()
            self.close()

    def index_appended_envelopes(self, stage: Stage) -> Index:
        """Index `stage` after the journal has appended it. The caller commits the index."""
        index = self._open_index()
        index_staged_envelopes(index, self.journal, stage)
        return index

    def erase_line(self, entry: Entry, envelope: Envelope, tombstone: Tombstone) -> None:
        """Replace `envelope` with `tombstone`, unless another process has changed the line."""
        with self.lock_for_writing():
            index = self.query_index(lambda index: index)
            if self.read_envelope(entry) is None:
                return
            try:
                with self.journal.overwrite_line(entry.position, entry.offset, tombstone.line):
                    index.mark_erased(entry.position, envelope)
                    index.commit()
            except BaseException:
                self.close()  # The next query finds the changed file, and rebuilds the index.
                raise

    def set_erasure_state(self, position: int, state: ErasureState) -> None:
        def update_index(index: Index) -> None:
            index.set_erasure_state(position, state)
            index.commit()

        with self.lock_for_writing():
            self.query_index(update_index)

    # Reading.

    def query_index[T](self, query: Callable[[Index], T]) -> T:
        """Call `query` with an index that covers the entire log.

        If the index is corrupt, it is rebuilt and `query` is called again.
        """
        with self._thread_lock:
            if self._is_in_query and self._index is not None:
                return query(self._index)
            try:
                index = self._refresh_index()
                self._is_in_query = True
                return query(index)
            except sqlite3.DatabaseError as error:
                if not is_corruption(error):
                    raise
                with self.lock_for_writing():
                    self.close()
                    discard_index(self.directory)
                    return query(self._refresh_index())
            finally:
                self._is_in_query = False

    @property
    def thread_lock(self) -> threading.RLock:
        return self._thread_lock

    @property
    def extent(self) -> Extent:
        return self.query_index(lambda index: index.extent)

    def has_prefix(self, content_id: str, line_count: int, end_offset: int) -> bool:
        """Return whether the log still starts with the content of an earlier `Extent`."""
        prefix = (content_id, line_count, end_offset)

        def check_prefix(index: Index) -> bool:
            # Most callers are up to date or one append behind, which needs no read of the tree.
            before_append, after_append = self._last_append_extents
            if prefix == before_append.prefix and index.extent == after_append:
                return True
            return prefix == index.extent.prefix or self.journal.has_prefix(*prefix)

        return self.query_index(check_prefix)

    def is_damaged(self) -> bool:
        if self.extent.unreadable_count > 0 or self.journal.head.damaged_at is not None:
            return True
        return self.query_index(lambda index: index.erasures.has_orphans())

    def find_tombstone(self, target: Target) -> Tombstone | None:
        return self.query_index(lambda index: find_tombstone(index, self.read_item, target))

    def read_erasures(self, target: Target) -> list[Erasure]:
        """Return the records that name `target`, whether or not they are authorized."""
        entries = self.query_index(lambda index: index.erasures.list_records(target))
        records = ((self.read_envelope(entry), entry.position) for entry in entries)
        return list(filter(None, (parse_erasure(item, at) for item, at in records if item)))

    def has_open_erasures(self, *, include_deferred: bool) -> bool:
        last_state = ErasureState.AWAITING_LINE if include_deferred else ErasureState.NEW
        return self.query_index(lambda index: index.erasures.has_open_records(last_state))

    def find_position(self, digest: str) -> int | None:
        entry = self.query_index(lambda index: next(index.find_by_id(digest), None))
        return entry.position if entry else None

    def has_linear_chain(self, key: str) -> bool:
        """Return whether the stored envelopes of `key` have no gap and no fork."""
        sender = self.query_index(lambda index: index.get_sender(key))
        if sender is None or sender.envelope_count != sender.last_seq:
            return False
        return self.query_index(lambda index: index.find_first_fork(key)) is None

    def read_envelope(self, entry: Entry) -> Envelope | None:
        """Return the envelope of `entry`, or None if its line has changed since it was indexed."""
        try:
            envelope = parse_envelope(self.journal.read_bytes(entry.offset, entry.length))
        except Invalid:
            return None
        return envelope if envelope.digest == entry.digest else None

    def read_item(self, entry: Entry) -> LogItem | None:
        """Like `read_envelope`, but return the tombstone of an erased line."""
        if envelope := self.read_envelope(entry):
            return envelope
        tombstone = parse_tombstone(self.journal.read_bytes(entry.offset, entry.length))
        return tombstone if tombstone and tombstone.digest == entry.digest else None

    def read_envelopes(self, entries: Iterable[Entry]) -> Iterator[Envelope]:
        """Yield the envelopes of `entries`, except those whose line has changed."""
        return filter(None, map(self.read_envelope, entries))

    def read_records(self, entries: Iterable[Entry]) -> Iterator[Envelope]:
        """Like `read_envelopes`, but skip the records that a fork recovery abandoned."""
        for envelope in self.read_envelopes(entries):
            is_from_owner = envelope.sender == self._owner_key
            if is_from_owner and envelope.digest in self.get_abandoned_digests():
                continue
            yield envelope

    def read_at_position(self, position: int) -> Envelope | None:
        entry = self.query_index(lambda index: index.get_entry(position))
        return self.read_envelope(entry) if entry else None

    def read_topic_records(
        self,
        topics: Sequence[str],
        start: int,
        senders: Collection[str] | None = None,
        before: int | None = None,
    ) -> Iterator[Envelope]:
        """Yield the records of `topics` from position `start` inclusive to `before` exclusive."""
        entries = self.query_index(lambda index: index.records.list_records(topics, start, senders))
        if before is not None:
            entries = [entry for entry in entries if entry.position < before]
        return self.read_records(entries)

    def read_positioned_records(self, topics: Sequence[str]) -> list[tuple[int, Envelope]]:
        """Return the position and the envelope of every record of `topics`, in log order."""
        entries = self.query_index(lambda index: index.records.list_records(topics, 0))
        return [(entry.position, item) for entry in entries for item in self.read_records([entry])]

    def read_newest_records(
        self, topics: Iterable[str], senders: Collection[str], unexpired_at: int | None = None
    ) -> Iterator[Envelope]:
        """Yield the records of `topics` in descending order of position, reading them on demand."""
        iterators = [self._list_newest_entries(topic, senders, unexpired_at) for topic in topics]
        return self.read_records(heapq.merge(*iterators, reverse=True))

    def _list_newest_entries(
        self, topic: str, senders: Collection[str], unexpired_at: int | None
    ) -> Iterator[Entry]:
        end_position = self.extent.line_count

        def fetch_page(index: Index) -> list[Entry]:
            return index.records.list_newest_records(topic, senders, unexpired_at, end_position)

        while page := self.query_index(fetch_page):
            yield from page
            end_position = page[-1].position

    # Keeping the index current.

    def is_using_index(self, index: Index) -> bool:
        return self._index is index

    def _open_index(self) -> Index:
        if self._index is None:
            self._index = Index(self.directory, self._owner_key, self._retired_owner_keys)
        return self._index

    def _refresh_index(self) -> Index:
        """Return an index that covers the entire log. The caller holds the thread lock."""
        index = self._index
        if index is not None and self.journal.is_unchanged() and self._is_current(index.extent):
            return index
        if self.journal.load_head():
            # Another process may have appended the new lines and already indexed them.
            index = self._open_index()
            if self._is_current(index.reload_extent()):
                return index
        with self.lock_for_writing():
            self.journal.reconcile_head()
            return self._catch_up_index()

    def _is_current(self, extent: Extent) -> bool:
        return (
            self.journal.scanned_tombstone_count is None
            and extent.content_id == self.journal.content_id
            and extent.end_offset == self.journal.head.end
        )

    def _catch_up_index(self) -> Index:
        index = self._open_index()
        extent = index.reload_extent()
        if not self.journal.has_prefix(*extent.prefix):
            index.clear_tables()
        try:
            IndexCatchUp(index, self.journal, self.read_item).index_remaining_lines(self.progress)
            tombstone_count = self.journal.scanned_tombstone_count
            if tombstone_count is not None and tombstone_count != index.count_tombstones():
                index.clear_tables()
                index.commit()
                index.reload_extent()  # discards the cached senders
                IndexCatchUp(index, self.journal, self.read_item).index_remaining_lines(
                    self.progress
                )
            self.journal.scanned_tombstone_count = None
        except BaseException:
            self.close()  # rolls back the incomplete transaction
            raise
        return index


def is_corruption(error: sqlite3.DatabaseError) -> bool:
    """Return whether a rebuild can fix `error`. It cannot fix a full disk or a busy database."""
    extended_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
    primary_code = extended_code & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
