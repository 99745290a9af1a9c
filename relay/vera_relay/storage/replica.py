"""A shared log. PostgreSQL orders and stores the lines, and each process serves a local copy."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import suppress
from pathlib import Path

from vera.errors import StoreError
from vera.log.erasure_plan import Overwrite
from vera.log.ingest import parse_lines
from vera.log.tombstones import erase_from_copies, erase_from_file
from vera.system import files
from vera.wire.envelope import Envelope
from vera.wire.tombstone import LogItem, parse_tombstone
from vera_relay.storage.embedded import EmbeddedLog
from vera_relay.storage.failover import (
    build_fenced_error,
    restore_from_idle_replicas,
    restore_from_replica,
)
from vera_relay.storage.postgres import AccessState, Database, LogHead, Round
from vera_relay.storage.postgres_erasure import overwrite_line, rewrite_tables
from vera_relay.storage.protocol import AppendResult, ErasureSteps, StepPurger
from vera_relay.storage.shared_trust import TrustPublisher, load_access_state, save_access_state

_MAX_APPEND_ATTEMPTS = 50
# Polling detects an append whose notification was lost because the connection dropped.
_POLL_SECONDS = 1
_POLL_SECONDS_WITHOUT_NOTIFICATIONS = 0.05
_RECONNECT_SECONDS = 0.25
_RESTORE_HINT = (
    "if it was restored from a backup, stop every process and delete each relay/replica-* and "
    "relay/published-trust.json; each node must then run `vera accept`"
)

logger = logging.getLogger("vera.relay")


class ReplicaLog:
    """Implements `RelayLog`. A round is committed to the database before `local` is updated."""

    def __init__(
        self,
        relay_directory: Path,
        database: Database,
        relay_key: str,
        *,
        auto_resume: bool = False,
    ) -> None:
        self.local = _open_unlocked_copy(relay_directory)
        self._database = database
        self._relay_key = relay_key
        self._auto_resume = auto_resume
        self._publisher = TrustPublisher(relay_directory, database, relay_key)
        self._saved_state: AccessState | None = None
        self._restored_timeline: str | None = None
        self._write_lock = asyncio.Lock()
        self._refresh_lock = asyncio.Lock()
        self._queued_refresh: asyncio.Task[None] | None = None
        self._on_growth: Callable[[], None] | None = None
        self._refresh_callback: Callable[[], Awaitable[None]] | None = None

    def close(self) -> None:
        self.local.close()

    async def stop_writes(self) -> None:
        """Wait for the active write to finish, and block all later ones."""
        await self._write_lock.acquire()

    async def append_envelopes(
        self, envelopes: Sequence[Envelope], may_fork: Container[Envelope]
    ) -> dict[LogItem, AppendResult]:
        async with self._write_lock:
            return await self._append_items(envelopes, may_fork)

    async def perform_erasures(self, steps: ErasureSteps, purge_step: StepPurger) -> None:
        """Every process performs every step, and the first one changes the database."""
        async with self._write_lock:
            has_performed_step = False
            with self.local.lend_store():
                for step in steps:
                    has_performed_step = True
                    await purge_step(step)
                    if isinstance(step, Overwrite):
                        await overwrite_line(self._database, step.entry, step.tombstone.line)
                        _erase_from_idle_replicas(self.local.directory, step.envelope)
                        self.local.erase_line(step)
                    else:
                        await self._append_items([step], ())
            if has_performed_step:  # A rewrite that cannot run yet delays every request.
                await rewrite_tables(self._database)

    def set_refresh_callback(self, callback: Callable[[], Awaitable[None]]) -> None:
        self._refresh_callback = callback

    async def refresh_view(self) -> None:
        # Concurrent callers share one query, which must start after each of them has called.
        if self._queued_refresh is None:
            self._queued_refresh = asyncio.create_task(self._run_refresh())
            self._queued_refresh.add_done_callback(_mark_exception_retrieved)
        await asyncio.shield(self._queued_refresh)

    async def follow_changes(self, on_growth: Callable[[], None]) -> None:
        self._on_growth = on_growth
        growth_event = asyncio.Event()
        last_error = None

        def handle_new_size(size: int) -> None:
            if size > self.local.size:
                growth_event.set()

        while True:
            try:
                async with self._database.listen_for_appends(handle_new_size) as connection:
                    interval = _POLL_SECONDS if connection else _POLL_SECONDS_WITHOUT_NOTIFICATIONS
                    while connection is None or not connection.is_closed():
                        growth_event.clear()
                        await self.refresh_view()
                        last_error = None
                        with suppress(TimeoutError):
                            await asyncio.wait_for(growth_event.wait(), interval)
            except Exception as error:  # If this task ended, waiting readers would not be woken.
                if last_error != str(error):
                    hint = getattr(error, "hint", None)
                    logger.error("refusing requests: %s%s", error, f"; {hint}" if hint else "")
                last_error = str(error)
                await asyncio.sleep(_RECONNECT_SECONDS)

    async def copy_new_rounds(self) -> LogHead:
        """Extend the local copy to the database's current head, and return that head."""
        self.local.ensure_consistent()
        head = await self._database.fetch_head()
        if head.fenced_timeline:
            head = await self._recover_from_failover(head.fenced_timeline)
        self._save_access_state()
        if self.local.size < head.size:
            await self._database.wait_for_standby()
        while self.local.size < head.size:
            rounds = await self._database.fetch_rounds(self.local.size, self.local.length_bytes)
            # A round after `head` may have been written under a newer access mode.
            rounds = [row for row in rounds if row.first_position < head.size]
            if not await self._append_rounds(rounds):
                break
            if self._on_growth:
                self._on_growth()
        if not self._is_at_head(head):
            raise StoreError(
                f"the database does not have the log of which {self.local.directory} is a copy",
                _RESTORE_HINT,
                kind="log_damaged",
            )
        return head

    async def _append_items(
        self, items: Sequence[LogItem], may_fork: Container[Envelope]
    ) -> dict[LogItem, AppendResult]:
        for _ in range(_MAX_APPEND_ATTEMPTS):
            batch = self.local.stage_batch(items, may_fork)
            lines = batch.new_lines
            if not lines or await self._insert_lines(lines):
                return await self.local.write_batch(batch)
            await self._catch_up()
        raise StoreError(f"another process appended first in {_MAX_APPEND_ATTEMPTS} attempts")

    async def _insert_lines(self, lines: list[bytes]) -> bool:
        """Commit `lines` to the database. Return False if another process appended first."""
        new_round = Round(
            first_position=self.local.size,
            log_size=self.local.size + len(lines),
            start_offset=self.local.length_bytes,
            log_root=self.local.compute_root_with(lines),
            lines=b"\n".join([*lines, b""]),
        )
        version = self._saved_state.version if self._saved_state else 0
        return await self._database.insert_round(
            new_round, previous_root=self.local.root, min_access_version=version
        )

    async def _run_refresh(self) -> None:
        async with self._refresh_lock:
            self._queued_refresh = None
            await self._publisher.publish_changes()
            # A concurrent append can extend the local copy while the query runs.
            local_head = LogHead(self.local.size, self.local.root, is_closed=False)
            if await self._database.fetch_head() != local_head:
                async with self._write_lock:
                    await self._catch_up()
            self._save_access_state()
            if self._refresh_callback:
                await self._refresh_callback()

    async def _catch_up(self) -> None:
        head = await self.copy_new_rounds()
        if head.is_closed:
            raise StoreError("this relay has been moved out of that database", kind="moved")

    async def _recover_from_failover(self, timeline: str) -> LogHead:
        """Restore what the database lacks. Raises `StoreError` while it remains fenced."""
        database = self._database
        if self._restored_timeline != timeline:
            await restore_from_replica(database, self.local, self._relay_key)
            await restore_from_idle_replicas(database, self.local.directory.parent, self._relay_key)
            self._restored_timeline = timeline
        if self._auto_resume and database.is_synchronous:
            await database.resume_timeline(timeline)
        head = await database.fetch_head()
        if head.fenced_timeline:
            raise build_fenced_error(head.size)
        return head

    def _save_access_state(self) -> None:
        state = self._database.access_state
        if state is self._saved_state:
            return
        saved_state = self._saved_state or load_access_state(self.local.directory, self._relay_key)
        if saved_state and state.version < saved_state.version:
            raise StoreError(
                f"the database is older than the one that {self.local.directory} has followed",
                f"if it is a former primary, stop it; {_RESTORE_HINT}",
                kind="log_damaged",
            )
        save_access_state(self.local.directory, self._relay_key, state)
        self._saved_state = state
        self._restored_timeline = None

    def _is_at_head(self, head: LogHead) -> bool:
        return self.local.size == head.size and self.local.root == head.root

    async def _append_rounds(self, rounds: list[Round]) -> bool:
        """Return False, and append nothing, unless `rounds` is a valid extension of the copy."""
        if not rounds:
            return False
        lines = b"".join(row.lines for row in rounds).split(b"\n")[:-1]
        # A crash can leave the copy in the middle of a round.
        copied_line_count = self.local.size - rounds[0].first_position
        lines = lines[copied_line_count:]
        if not lines or self.local.compute_root_with(lines) != rounds[-1].log_root:
            return False
        items = []
        for line, result in zip(lines, parse_lines(lines), strict=True):
            item = result if isinstance(result, Envelope) else parse_tombstone(line)
            if item is None or item.line != line:
                return False
            items.append(item)
        return await self.local.append_replicated(items)


def _erase_from_idle_replicas(own_directory: Path, envelope: Envelope) -> None:
    """Erase `envelope` from each sibling of `own_directory` that no running process has locked."""
    for log_path in own_directory.parent.glob("replica-*/log.jsonl"):
        if log_path.parent != own_directory:
            with suppress(StoreError), files.acquire_file_lock(log_path.with_name("lock"), 0):
                erase_from_copies(log_path.parent, envelope)
                erase_from_file(log_path, envelope)


def _open_unlocked_copy(relay_directory: Path) -> EmbeddedLog:
    """Open the first `replica-N` directory that no other process has locked."""
    replica_number = 1
    while True:
        directory = relay_directory / f"replica-{replica_number}"
        files.make_directory(directory)
        try:
            return EmbeddedLog(directory, is_replica=True)
        except StoreError as error:
            if error.kind != "locked":
                error.hint = f"the database has the log; delete {directory}, which is only a copy"
                raise
        replica_number += 1


def _mark_exception_retrieved(task: asyncio.Task[None]) -> None:
    """Keep asyncio from logging the exception of a task whose callers were all cancelled."""
    if not task.cancelled():
        task.exception()
