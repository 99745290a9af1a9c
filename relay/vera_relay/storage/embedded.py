"""A log in a directory that one process locks. `protocol.py` documents the public methods."""

import asyncio
import sqlite3
import time
from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from vera.errors import StoreError
from vera.log.entries import Entry, Sender
from vera.log.erasure_index import ErasureState
from vera.log.erasure_plan import Overwrite
from vera.log.head import open_stored_hashes, read_last_checkpoint, read_recorded_frontier
from vera.log.index import Extent, Index, discard_index
from vera.log.staging import Outcome, Stage
from vera.log.store import Store, is_corruption
from vera.log.tombstones import erase_from_copies
from vera.system import files
from vera.transparency.checkpoint import Checkpoint
from vera.transparency.merkle import HashReader
from vera.wire.envelope import Envelope
from vera.wire.tombstone import LogItem, Tombstone, parse_tombstone
from vera_relay.storage.protocol import AppendResult, ErasureSteps, StepPurger

# The index is a cache. After a crash, its uncommitted rows are rebuilt from the log.
_MAX_UNCOMMITTED_LINES = 10_000
# While the average fsync time is below this, fsync runs on the event loop. Running it in a thread
# costs 40 microseconds of CPU, plus two thread wake-ups before the acknowledgement.
_MAX_INLINE_SYNC_SECONDS = 0.002
_SYNC_AVERAGE_WEIGHT = 1 / 8


class StagedBatch(NamedTuple):
    """Envelopes that have been compared with the log, but not yet written."""

    envelopes: Sequence[LogItem]
    outcomes: list[Outcome]
    stage: Stage

    @property
    def new_lines(self) -> list[bytes]:
        return [envelope.line for envelope in self.stage.accepted_envelopes]


class EmbeddedLog:
    """Implements both `RelayLog` and `LocalLog`."""

    def __init__(self, directory: Path, *, is_replica: bool = False) -> None:
        """A replica that is being copied may have a tombstone whose record it lacks so far."""
        self.directory = directory
        self.overwrite_count = 0
        self._is_replica = is_replica
        self._store = Store(directory, None)
        self._journal = self._store.journal
        self._is_writing = False
        self._is_index_failed = False
        self._is_tree_corrupt = False
        self._needs_reload = False
        self._average_sync_seconds = 0.0
        self._committed_size = 0
        self._last_read_prefix: tuple[str, int, int] | None = None
        with ExitStack() as stack:
            try:
                stack.enter_context(self._store.lock_for_writing(timeout_seconds=0))
            except StoreError:
                raise StoreError(
                    f"a relay is already running in {directory}",
                    "stop it, or use another --dir",
                    kind="locked",
                ) from None
            stack.enter_context(closing(self._store))
            self._index = self._load_verified_index()
            self._resources = stack.pop_all()

    def close(self) -> None:
        with self._resources:
            self.commit_index()

    @property
    def local(self) -> Self:
        return self

    @property
    def store(self) -> Store:
        return self._store

    @property
    def extent(self) -> Extent:
        return self._index.extent

    @property
    def size(self) -> int:
        return self._index.extent.line_count

    @property
    def length_bytes(self) -> int:
        return self._index.extent.end_offset

    @property
    def root(self) -> bytes:
        return bytes.fromhex(self.extent.content_id)

    # Writing

    async def append_envelopes(
        self, envelopes: Sequence[Envelope], may_fork: Container[Envelope]
    ) -> dict[LogItem, AppendResult]:
        return await self.write_batch(self.stage_batch(envelopes, may_fork))

    async def perform_erasures(self, steps: ErasureSteps, purge_step: StepPurger) -> None:
        with self.lend_store():
            for step in steps:
                await purge_step(step)
                if isinstance(step, Overwrite):
                    self.erase_line(step)
                else:
                    await self.write_batch(self.stage_batch([step], ()))

    @contextmanager
    def lend_store(self) -> Iterator[None]:
        """Allow direct use of `store`, which may close or replace the index after an error."""
        self.ensure_consistent()
        try:
            yield
        finally:
            if not self._store.is_using_index(self._index):
                self._is_index_failed = True

    def erase_line(self, step: Overwrite) -> None:
        erase_from_copies(self.directory, step.envelope)
        self.overwrite_count += 1
        self._store.erase_line(*step)

    def set_refresh_callback(self, callback: Callable[[], Awaitable[None]]) -> None:
        """Do nothing, because no other process writes to this log."""

    async def refresh_view(self) -> None:
        """Do nothing, because no other process writes to this log."""

    async def follow_changes(self, on_growth: Callable[[], None]) -> None:
        """Do nothing, because no other process writes to this log."""

    def stage_batch(
        self, envelopes: Sequence[LogItem], may_fork: Container[Envelope]
    ) -> StagedBatch:
        """Classify each envelope as new, a duplicate or a fork, without writing it."""
        self.ensure_consistent()
        stage = Stage(self._index, self._store.read_item)

        def stage_envelopes(_: Index) -> list[Outcome]:
            outcomes = []
            for envelope in envelopes:
                max_fork_sides = 2 if envelope in may_fork else 1
                outcomes.append(stage.stage_envelope(envelope, max_fork_sides))
            return outcomes

        return StagedBatch(envelopes, self._use_index(stage_envelopes), stage)

    async def write_batch(self, batch: StagedBatch) -> dict[LogItem, AppendResult]:
        """Write the new envelopes of `batch`. The log must be unchanged since `stage_batch`."""
        first_position = self.size
        if batch.stage.accepted_envelopes:
            await self._write_stage(batch.stage)
        results = {}
        for position, envelope in enumerate(batch.stage.accepted_envelopes, first_position):
            results[envelope] = AppendResult(None, position=position)
        for envelope, outcome in zip(batch.envelopes, batch.outcomes, strict=True):
            if outcome is Outcome.DUPLICATE:
                stored_position = self.find_position(envelope.digest.hex())
                results[envelope] = AppendResult("duplicate", position=stored_position)
            elif outcome is Outcome.FORK:
                conflict = batch.stage.conflicts[envelope]
                detail = f"it conflicts with {conflict.id}, this sender's seq {conflict.seq}"
                results[envelope] = AppendResult("fork", detail, conflict)
        return results

    async def append_replicated(self, envelopes: Sequence[LogItem]) -> bool:
        """Append envelopes that another process has accepted, including any forks.

        Returns False, and appends nothing, if one of them is a duplicate.
        """
        stage = Stage(self._index, self._store.read_item)
        self._use_index(lambda _: [stage.stage_envelope(envelope) for envelope in envelopes])
        if len(stage.accepted_envelopes) != len(envelopes):
            return False
        await self._write_stage(stage)
        return True

    def compute_root_with(self, lines: Sequence[bytes]) -> bytes:
        """Return the Merkle root that the log would have after appending `lines`."""
        return self._journal.compute_root_with(lines)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        files.replace_file(self.directory / "checkpoint", str(checkpoint).encode())

    def commit_index(self) -> None:
        if self._committed_size != self.size and not self._is_index_failed:
            self._use_index(Index.commit)
            self._committed_size = self.size

    async def _write_stage(self, stage: Stage) -> None:
        lines = [envelope.line for envelope in stage.accepted_envelopes]
        self._is_writing = True
        try:
            if self._average_sync_seconds < _MAX_INLINE_SYNC_SECONDS:
                self._append_to_journal(lines)
            else:
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(None, self._append_to_journal, lines)
        finally:
            self._is_writing = False
        try:
            self._use_index(lambda _: self._store.index_appended_envelopes(stage))
        except BaseException:
            self._is_index_failed = True  # The log has lines that the index lacks.
            raise
        if self.size - self._committed_size >= _MAX_UNCOMMITTED_LINES:
            self.commit_index()

    def _append_to_journal(self, lines: list[bytes]) -> None:
        """Write and fsync `lines`, and update the moving average of the time spent blocked."""
        wall_start = time.perf_counter()
        cpu_start = time.thread_time()
        self._journal.append_lines(lines)
        cpu_seconds = time.thread_time() - cpu_start
        blocked_seconds = time.perf_counter() - wall_start - cpu_seconds
        deviation_seconds = blocked_seconds - self._average_sync_seconds
        self._average_sync_seconds += _SYNC_AVERAGE_WEIGHT * deviation_seconds

    # Reading

    def has_prefix(self, content_id: str, lines: int, end: int) -> bool:
        # The extent that `read_topic_records` last recorded is known to be a prefix. Only an extent
        # that was loaded from disk needs the check.
        if (content_id, lines, end) == self._last_read_prefix:
            return True
        return self._journal.has_prefix(content_id, lines, end)

    def read_topic_records(self, topics: Sequence[str], start: int) -> Iterator[Envelope]:
        extent = self.extent
        self._last_read_prefix = (extent.content_id, extent.line_count, extent.end_offset)
        for entry in self._use_index(lambda index: index.records.list_records(topics, start)):
            envelope = self._store.read_envelope(entry)
            if envelope is None:
                raise StoreError(f"line {entry.position + 1} of the log has been altered")
            yield envelope

    def read_newest_records(
        self, topics: Iterable[str], senders: Collection[str], unexpired_at: int | None = None
    ) -> Iterator[Envelope]:
        def list_entries(index: Index) -> list[Entry]:
            pages = (
                index.records.list_newest_records(t, senders, unexpired_at, self.size)
                for t in topics
            )
            return sorted((entry for page in pages for entry in page), reverse=True)

        return map(self._read_intact_envelope, self._use_index(list_entries))

    def read_at_position(self, position: int) -> Envelope:
        return self._read_intact_envelope(self._get_entry(position))

    def read_positioned_records(self, topics: Sequence[str]) -> list[tuple[int, Envelope]]:
        entries = self._use_index(lambda index: index.records.list_records(topics, 0))
        records = ((entry.position, self._store.read_envelope(entry)) for entry in entries)
        return [(position, envelope) for position, envelope in records if envelope]

    def has_open_erasures(self, *, include_deferred: bool) -> bool:
        last_state = ErasureState.AWAITING_LINE if include_deferred else ErasureState.NEW
        return self._use_index(lambda index: index.erasures.has_open_records(last_state))

    def list_tombstones(self) -> Iterator[tuple[Entry, Tombstone]]:
        for entry in self._use_index(lambda index: index.erasures.list_tombstones()):
            if tombstone := parse_tombstone(self._journal.read_bytes(entry.offset, entry.length)):
                yield entry, tombstone

    def get_offset(self, position: int) -> int:
        if position >= self.size:
            return self.length_bytes
        return self._get_entry(position).offset

    def get_message_id(self, position: int) -> str:
        return self._get_entry(position).id

    def find_position(self, message_id: str) -> int | None:
        def find_entry(index: Index) -> Entry | None:
            entry = next(index.find_by_id(message_id), None)
            return entry or next(index.find_by_id(message_id, erased=True), None)

        entry = self._use_index(find_entry)
        return None if entry is None else entry.position

    def find_page_end(self, start: int, max_lines: int, max_bytes: int) -> int:
        end = min(start + max_lines, self.size)
        max_offset = self.get_offset(start) + max_bytes
        if end <= start or self.length_bytes <= max_offset or self.get_offset(end) <= max_offset:
            return end
        return start + bisect_right(range(start + 1, end), max_offset, key=self.get_offset)

    def find_last_page_start(self, max_lines: int, max_bytes: int) -> int:
        start = max(0, self.size - max_lines)
        min_offset = self.length_bytes - max_bytes
        return start + bisect_left(range(start, self.size), min_offset, key=self.get_offset)

    def read_bytes(self, start_offset: int, end_offset: int) -> bytes:
        if end_offset <= start_offset:
            return b""
        return self._journal.read_bytes(start_offset, end_offset - start_offset)

    def read_lines(self, start: int, end: int) -> bytes:
        return self.read_bytes(self.get_offset(start), self.get_offset(end))

    def read_chain(self, key: str, first_seq: int, max_lines: int, max_bytes: int) -> bytes:
        def list_entries(index: Index) -> list[Entry]:
            return list(islice(index.list_chain(key, first_seq), max_lines))

        lines = []
        total_bytes = 0
        for entry in self._use_index(list_entries):
            line_bytes = entry.length + 1  # This includes the newline.
            total_bytes += line_bytes
            if total_bytes > max_bytes:
                break
            lines.append(self._journal.read_bytes(entry.offset, line_bytes))
        return b"".join(lines)

    def get_chain_tip(self, key: str) -> tuple[int, str | None]:
        sender = self._use_index(lambda index: index.get_sender(key))
        if sender is None:
            return 0, None
        return sender.last_seq, sender.last_link

    def list_senders(self, limit: int) -> list[Sender]:
        return self._use_index(lambda index: list(islice(index.list_senders(), limit)))

    def open_tree(self) -> AbstractContextManager[HashReader]:
        return open_stored_hashes(self.directory)

    def _read_intact_envelope(self, entry: Entry) -> Envelope:
        envelope = self._store.read_envelope(entry)
        if envelope is None:
            raise StoreError(f"line {entry.position + 1} of the log has been altered")
        return envelope

    def _get_entry(self, position: int) -> Entry:
        entry = self._use_index(lambda index: index.get_entry(position))
        if entry is None:
            raise StoreError(f"the index lacks position {position}")
        return entry

    # Failure and recovery

    def mark_tree_corrupt(self) -> None:
        self._is_tree_corrupt = True

    def ensure_consistent(self) -> None:
        if self._is_writing:
            return
        if self._is_tree_corrupt:
            (self.directory / "log.tree").unlink(missing_ok=True)
            self._is_tree_corrupt = False
            self._needs_reload = True
        if self._is_index_failed:
            self._store.close()
        if self._is_index_failed or self._needs_reload or not self._journal.is_unchanged():
            self._needs_reload = True  # It stays set if the reload raises.
            self._reload_index()
            self._needs_reload = False
            self._is_index_failed = False

    def _use_index[T](self, operation: Callable[[Index], T]) -> T:
        """Run `operation`. A database error raises `StoreError` and schedules a rebuild."""
        if self._is_index_failed:
            raise StoreError("the index has failed and will be rebuilt")
        try:
            return operation(self._index)
        except sqlite3.DatabaseError as error:
            self._is_index_failed = True
            if is_corruption(error):
                self._store.close()
                discard_index(self.directory)
            raise StoreError(f"the index failed: {error}") from None

    def _reload_index(self) -> None:
        served_extent = self._index.extent
        try:
            self._index = self._load_verified_index()
        except Exception as error:
            # A reload that fails has dropped the uncommitted rows. A checkpoint for that smaller
            # size would look like a rollback to every node.
            if self._index.extent.line_count < served_extent.line_count:
                self._index.extent = served_extent
                self._is_index_failed = True
            if isinstance(error, sqlite3.DatabaseError):
                self._is_index_failed = True
                raise StoreError(f"the index cannot be rebuilt: {error}") from None
            raise

    def _load_verified_index(self) -> Index:
        # The journal is checked first, so that a running relay keeps its index if the check fails.
        self._journal.reconcile_head()
        if self._matches_saved_checkpoint() and self._journal.head.damaged_at is None:
            # `index` and `totals` come from one query, because a query that detects corruption
            # replaces the index.
            index, totals = self._store.query_index(lambda index: (index, index.count_totals()))
            _, envelope_count = totals
            hides_line = not self._is_replica and index.erasures.has_orphans()
            if envelope_count == index.extent.line_count and not hides_line:
                return index
        raise StoreError(
            f"{self._journal.path} is not the log that this relay wrote and signed for",
            f"`vera verify --dir {self.directory}` shows where. Put the file back from a backup, "
            f"or run `vera repair --dir {self.directory}`, after which each node must run "
            "`vera accept`",
            kind="log_damaged",
        )

    def _matches_saved_checkpoint(self) -> bool:
        checkpoint = read_last_checkpoint(self.directory)
        if checkpoint is None:
            return True
        return read_recorded_frontier(self.directory, checkpoint.size).root == checkpoint.root
