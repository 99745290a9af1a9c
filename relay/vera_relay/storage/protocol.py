"""The interfaces through which the routes and the sequencer use a log, embedded or replicated."""

from collections.abc import Awaitable, Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from vera.directory.trust_cache import RecordSource
from vera.leases.table import LeaseSource
from vera.log.entries import Sender
from vera.log.erasure_plan import Overwrite
from vera.log.store import Store
from vera.transparency.checkpoint import Checkpoint
from vera.transparency.merkle import HashReader
from vera.wire.envelope import Envelope
from vera.wire.tombstone import LogItem, Tombstone

type ErasureSteps = Iterable[Overwrite | Tombstone]
# Deletes what a relay stores of a message outside the log.
type StepPurger = Callable[[Overwrite | Tombstone], Awaitable[None]]


class AppendResult(NamedTuple):
    reason: str | None  # None if the envelope was appended.
    detail: str | None = None
    conflicting_envelope: LogItem | None = None  # For a fork, the line already in the log.
    position: int | None = None


class RelayLog(Protocol):
    """Orders and stores envelopes. All methods must be called on the event loop's thread."""

    @property
    def local(self) -> LocalLog:
        """The log on this process's disk, which serves every read."""

    async def append_envelopes(
        self, envelopes: Sequence[Envelope], may_fork: Container[Envelope]
    ) -> dict[LogItem, AppendResult]:
        """Return once the new envelopes are on disk. Calls must not overlap.

        An envelope that forks its chain is rejected, unless it is in `may_fork` and is only the
        second envelope with its sender and `seq`.
        """

    async def perform_erasures(self, steps: ErasureSteps, purge_step: StepPurger) -> None:
        """Perform `steps`, which may read `local.store`. It must not overlap with an append."""

    async def refresh_view(self) -> None:
        """Return once `local` has every line that any process has acknowledged."""

    async def follow_changes(self, on_growth: Callable[[], None]) -> None:
        """Copy other processes' lines into `local` and call `on_growth`, until cancelled."""

    def set_refresh_callback(self, callback: Callable[[], Awaitable[None]]) -> None:
        """Make `refresh_view` wait for `callback`, if other processes write to this log."""


class LocalLog(RecordSource, LeaseSource, Protocol):
    """A line is visible here only once it is on disk.

    A position is a zero-based line number, an offset counts bytes, and a range excludes its end.
    """

    directory: Path

    @property
    def store(self) -> Store:
        """It may be used only within the steps of `RelayLog.perform_erasures`."""

    @property
    def overwrite_count(self) -> int:
        """The number of lines that this process has erased."""

    def has_open_erasures(self, *, include_deferred: bool) -> bool: ...

    def read_positioned_records(self, topics: Sequence[str]) -> list[tuple[int, Envelope]]: ...

    @property
    def size(self) -> int:
        """The number of lines."""

    @property
    def length_bytes(self) -> int: ...

    @property
    def root(self) -> bytes:
        """The Merkle root of all lines."""

    def get_offset(self, position: int) -> int: ...

    def get_message_id(self, position: int) -> str: ...

    def find_position(self, message_id: str) -> int | None: ...

    def find_page_end(self, start: int, max_lines: int, max_bytes: int) -> int:
        """Return the end position of the longest page from `start` within both limits."""

    def find_last_page_start(self, max_lines: int, max_bytes: int) -> int:
        """Return the start position of the longest final page within both limits."""

    def read_bytes(self, start_offset: int, end_offset: int) -> bytes: ...

    def read_lines(self, start: int, end: int) -> bytes: ...

    def read_chain(self, key: str, first_seq: int, max_lines: int, max_bytes: int) -> bytes:
        """Return the lines that `key` signed, in order of seq."""

    def get_chain_tip(self, key: str) -> tuple[int, str | None]:
        """Return the seq and link of the last envelope of `key`, or (0, None)."""

    def list_senders(self, limit: int) -> list[Sender]: ...

    def open_tree(self) -> AbstractContextManager[HashReader]: ...

    def mark_tree_corrupt(self) -> None:
        """Make the next call of `ensure_consistent` rebuild the Merkle tree."""

    def ensure_consistent(self) -> None:
        """Rebuild a failed index or tree. Raises `StoreError` if the log file was modified."""

    def commit_index(self) -> None: ...

    def save_checkpoint(self, checkpoint: Checkpoint) -> None: ...
