"""`Notifier`: sends each target one notice of each waiting decision, and retries failures."""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress

from vera import AsyncNode, VeraError, limits
from vera.system import files
from vera.system.backoff import Backoff
from vera.system.clock import get_time_ms
from vera_tools.notifications import notice
from vera_tools.notifications.delivery import deliver_notice
from vera_tools.notifications.history import NoticeHistory
from vera_tools.notifications.settings import Target, TargetKind, parse_url_target, read_settings

_SETTINGS_POLL_SECONDS = 1
_RECOVERABLE_ERRORS = (VeraError, OSError, sqlite3.DatabaseError)

logger = logging.getLogger("vera.notifications")


class Notifier:
    """Sends to `command` and `url`, if given, and to the node's stored targets."""

    def __init__(self, command: Sequence[str] = (), url: str | None = None) -> None:
        self.targets = [parse_url_target(url)] if url else []
        if command:
            self.targets.append(Target(TargetKind.COMMAND, tuple(command)))

    @asynccontextmanager
    async def run_in_background(
        self, node: AsyncNode, console_url: str | None = None
    ) -> AsyncIterator[None]:
        """Send notices until the block exits. A stored URL takes precedence over `console_url`."""
        with closing(NoticeHistory(node.directory)) as history:
            dispatcher = _Dispatcher(node, history, console_url)
            task = asyncio.create_task(dispatcher.follow_settings(self.targets))
            try:
                yield
            finally:
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task


class _Dispatcher:
    """Each target has its own task, so that one that fails or hangs delays no other."""

    def __init__(self, node: AsyncNode, history: NoticeHistory, default_url: str | None) -> None:
        self._node = node
        self._history = history
        self._default_url = default_url
        self._stored_url: str | None = None
        self._change_events: dict[Target, asyncio.Event] = {}

    async def follow_settings(self, fixed_targets: Sequence[Target]) -> None:
        tasks: dict[Target, asyncio.Task[None]] = {}
        stored_targets: list[Target] = []
        last_error = None
        is_watching = False
        async with asyncio.TaskGroup() as group:
            while True:
                try:
                    settings = read_settings(self._node.directory)
                    stored_targets, self._stored_url = settings.targets, settings.console_url
                    last_error = None
                except (VeraError, OSError) as error:
                    if str(error) != last_error:
                        logger.warning("the notice targets are unchanged: %s", error)
                    last_error = str(error)
                targets = {*fixed_targets, *stored_targets}
                for target in tasks.keys() - targets:
                    tasks.pop(target).cancel()
                    del self._change_events[target]
                for target in targets - tasks.keys():
                    changed = self._change_events[target] = asyncio.Event()
                    tasks[target] = group.create_task(self._serve_target(target, changed))
                if targets and not is_watching:
                    group.create_task(self._watch_log())
                    is_watching = True
                await asyncio.sleep(_SETTINGS_POLL_SECONDS)

    async def _watch_log(self) -> None:
        while True:
            try:
                reports = self._node.blocking.watch_changes()
                last_error = None
                while report := await self._node.run(next, reports, None):
                    if report.pull_error and not last_error:
                        logger.warning("notices may be late: %s", report.pull_error.message)
                    last_error = report.pull_error
                    for changed in self._change_events.values():
                        changed.set()
            except _RECOVERABLE_ERRORS as error:
                logger.warning("cannot watch for decisions: %s", error)
            await asyncio.sleep(limits.MIN_NOTICE_RETRY_SECONDS)

    async def _serve_target(self, target: Target, changed: asyncio.Event) -> None:
        backoff = Backoff(limits.MIN_NOTICE_RETRY_SECONDS, limits.MAX_NOTICE_RETRY_SECONDS)
        while True:
            changed.clear()
            try:
                await self._send_new_notices(target)
            except _RECOVERABLE_ERRORS as error:
                # Another process is sending, and this one takes over if that fails or exits.
                if isinstance(error, VeraError) and error.kind == "locked":
                    await asyncio.sleep(limits.MIN_NOTICE_RETRY_SECONDS)
                    continue
                delay_seconds = backoff.get_next_delay()
                logger.warning(
                    "%s failed: %s; next try in %g s", target.label, error, delay_seconds
                )
                await asyncio.sleep(delay_seconds)
            else:
                backoff.reset_delay()
                await changed.wait()

    async def _send_new_notices(self, target: Target) -> None:
        node = self._node
        waiting = await node.run(notice.list_notifiable_decisions, node.blocking)
        if not waiting:
            return
        with files.acquire_file_lock(node.directory / f"notices-{target.id}.lock", 0):
            new_decisions = await node.run(self._history.select_undelivered, target.id, waiting)
            if not new_decisions:
                return
            console_url = self._stored_url or self._default_url
            await deliver_notice(
                node,
                target,
                notice.build_notice(len(waiting), new_decisions, console_url, node.key),
            )
            # Without an `await`, a shutdown cannot come between the delivery and its record.
            self._history.record_delivery(target.id, new_decisions, get_time_ms())
