"""The log's only writer. It verifies signatures, then appends in rounds that share one fsync."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from dataclasses import dataclass

from vera.errors import StoreError
from vera.wire.envelope import Envelope, build_signature_error
from vera_relay.signature_verifier import SignatureVerifier
from vera_relay.storage.protocol import AppendResult, RelayLog

# Indexing a round blocks the event loop. This limit keeps a round to about 10 ms.
_MAX_ROUND_ENVELOPES = 1_000
# A round has a fixed cost of about five requests. While more submissions are being verified, it
# waits until it has this many submissions or envelopes.
_MIN_ROUND_SUBMISSIONS = 32
_MIN_ROUND_ENVELOPES = 512
# Verification starts at this many submissions, while the event loop reads further requests.
_MAX_VERIFY_SUBMISSIONS = 8
_IDLE_SECONDS = 1
_TIMER_RESOLUTION_SECONDS = 0.001

BAD_SIGNATURE_RESULT = AppendResult("bad_sig", build_signature_error().message)

logger = logging.getLogger("vera.relay")


@dataclass(slots=True)
class _Submission:
    envelopes: list[Envelope]
    may_fork: Collection[Envelope]
    future: asyncio.Future[list[AppendResult]]
    forged_envelopes: Collection[Envelope] = ()


class Sequencer:
    def __init__(
        self,
        log: RelayLog,
        on_idle: Callable[[], None],
        apply_erasures: Callable[[], Awaitable[None]],
    ) -> None:
        self.round_count = 0
        self._log = log
        self._on_idle = on_idle
        self._apply_erasures = apply_erasures
        self._loop = asyncio.get_running_loop()
        self._verifier = SignatureVerifier()
        self._verify_queue: list[_Submission] = []
        self._verify_tasks: set[asyncio.Task[None]] = set()
        self._unverified_count = 0
        self._write_queue: deque[_Submission] = deque()
        self._write_event = asyncio.Event()
        self._readers: set[asyncio.Future[None]] = set()
        self._is_draining = False
        self._is_stopping = False
        self._last_error: str | None = None
        self._clears_error_when_idle = False

    @property
    def reader_count(self) -> int:
        return len(self._readers)

    @property
    def is_writable(self) -> bool:
        return self._last_error is None

    async def submit_envelopes(
        self, envelopes: list[Envelope], may_fork: Collection[Envelope] = ()
    ) -> list[AppendResult]:
        """Return one result per envelope, once the accepted envelopes are on disk.

        An envelope in `may_fork` is accepted even if it creates a fork. Raises `StoreError` if the
        log cannot be written.
        """
        future: asyncio.Future[list[AppendResult]] = self._loop.create_future()
        if not self._verify_queue:
            self._loop.call_soon(self._start_verification)
        self._verify_queue.append(_Submission(envelopes, may_fork, future))
        self._unverified_count += 1
        if len(self._verify_queue) >= _MAX_VERIFY_SUBMISSIONS:
            self._start_verification()
        return await future

    async def wait_for_line(self, position: int, timeout_seconds: float) -> None:
        """Return when the log has a line at `position`, on timeout, or on shutdown."""
        deadline = self._loop.time() + timeout_seconds
        while self._log.local.size <= position and not self._is_draining:
            remaining_seconds = deadline - self._loop.time()
            if remaining_seconds < _TIMER_RESOLUTION_SECONDS:
                return
            reader = self._loop.create_future()
            self._readers.add(reader)
            timer = self._loop.call_later(remaining_seconds, _wake_reader, reader)
            try:
                await reader
            finally:
                timer.cancel()
                self._readers.discard(reader)

    def wake_readers(self) -> None:
        for reader in self._readers:
            _wake_reader(reader)

    def drain_readers(self) -> None:
        """Make every current and future call of `wait_for_line` return."""
        self._is_draining = True
        self.wake_readers()

    def request_stop(self) -> None:
        """Make `run_until_stopped` return once every submission has its result."""
        self._is_stopping = True
        self._write_event.set()

    async def run_until_stopped(self) -> None:
        with closing(self._verifier):
            while not self._is_stopping or self._has_pending_submissions():
                if self._is_round_due():
                    await self._write_round()
                    continue
                await self._wait_for_write_event()
                if not self._has_pending_submissions():
                    await self._run_maintenance()

    def _start_verification(self) -> None:
        if not self._verify_queue:
            return
        batch = self._verify_queue
        self._verify_queue = []
        task = asyncio.Task(self._verify_batch(batch), loop=self._loop, eager_start=True)
        self._verify_tasks.add(task)  # The event loop has only a weak reference to a task.
        task.add_done_callback(self._verify_tasks.discard)

    async def _verify_batch(self, batch: list[_Submission]) -> None:
        envelopes = [envelope for submission in batch for envelope in submission.envelopes]
        try:
            forged_envelopes = await self._verifier.find_bad_signatures(envelopes)
        except Exception as error:
            self._record_error(error, clears_when_idle=True)
            _fail_submissions(batch)
        else:
            for submission in batch:
                submission.forged_envelopes = forged_envelopes
            self._write_queue.extend(batch)
        self._unverified_count -= len(batch)
        self._write_event.set()

    async def _wait_for_write_event(self) -> None:
        self._write_event.clear()
        idle_timer = self._loop.call_later(_IDLE_SECONDS, self._write_event.set)
        await self._write_event.wait()
        idle_timer.cancel()

    def _has_pending_submissions(self) -> bool:
        return bool(self._write_queue or self._unverified_count)

    def _is_round_due(self) -> bool:
        queue = self._write_queue
        if not self._unverified_count or len(queue) >= _MIN_ROUND_SUBMISSIONS:
            return bool(queue)
        return sum(len(submission.envelopes) for submission in queue) >= _MIN_ROUND_ENVELOPES

    def _pop_round(self) -> list[_Submission]:
        """The last submission may exceed `_MAX_ROUND_ENVELOPES`."""
        batch = []
        envelope_count = 0
        while self._write_queue and envelope_count < _MAX_ROUND_ENVELOPES:
            submission = self._write_queue.popleft()
            batch.append(submission)
            envelope_count += len(submission.envelopes)
        return batch

    async def _write_round(self) -> None:
        batch = self._pop_round()
        authentic_envelopes = []
        may_fork: set[Envelope] = set()
        for submission in batch:
            may_fork.update(submission.may_fork)
            for envelope in submission.envelopes:
                if envelope not in submission.forged_envelopes:
                    authentic_envelopes.append(envelope)
        try:
            results = await self._log.append_envelopes(authentic_envelopes, may_fork)
        except Exception as error:  # The relay exits if this task ends.
            # Only a successful write clears an `OSError`: maintenance does not test disk writes.
            self._record_error(error, clears_when_idle=not isinstance(error, OSError))
            _fail_submissions(batch)
            return
        self._last_error = None
        self.round_count += 1
        try:
            await self._apply_erasures()  # The acknowledgement of a record follows its erasure.
        except Exception as error:
            self._record_error(error, clears_when_idle=True)
        self.wake_readers()
        for submission in batch:
            if not submission.future.done():  # It is cancelled if the client has disconnected.
                submission.future.set_result(
                    [results.get(item, BAD_SIGNATURE_RESULT) for item in submission.envelopes]
                )
        await asyncio.sleep(0)

    async def _run_maintenance(self) -> None:
        try:
            self._log.local.ensure_consistent()
            await self._apply_erasures()
            self._log.local.commit_index()
            self._on_idle()
        except Exception as error:
            self._record_error(error, clears_when_idle=True)
            return
        if self._clears_error_when_idle:
            self._last_error = None
            self._clears_error_when_idle = False

    def _record_error(self, error: Exception, *, clears_when_idle: bool) -> None:
        message = str(error) or type(error).__name__
        if self._last_error != message:
            is_storage_error = isinstance(error, OSError | StoreError)
            logger.error("refusing writes: %s", message, exc_info=not is_storage_error)
        self._last_error = message
        self._clears_error_when_idle = clears_when_idle


def _fail_submissions(batch: list[_Submission]) -> None:
    for submission in batch:
        if not submission.future.done():
            submission.future.set_exception(StoreError("the log cannot be written"))


def _wake_reader(reader: asyncio.Future[None]) -> None:
    if not reader.done():
        reader.set_result(None)
