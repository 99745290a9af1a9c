"""Verifies signatures in child processes, whose pipes the event loop writes and reads directly.

The threads of `vera.log.signature_pool` would wait for the GIL while the loop handles requests, and
their processes would be idle during that time.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from typing import cast

from vera.log import signature_worker
from vera.wire.envelope import Envelope

_MAX_ENVELOPES_PER_REQUEST = 32
# The requests in a pipe keep its worker busy during a write round, but each copies its envelopes.
_MAX_REQUESTS_PER_WORKER = 8
# While one worker has fewer pending signatures, a second would only compete with the event loop.
_MIN_PENDING_FOR_NEXT_WORKER = 32


class SignatureVerifier:
    """Without a working child process, verification runs on the event loop."""

    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._signature_count = 0
        self._start_lock = asyncio.Lock()
        max_requests = _MAX_REQUESTS_PER_WORKER * signature_worker.WORKER_COUNT
        self._request_semaphore = asyncio.Semaphore(max_requests)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._workers = []

    async def find_bad_signatures(self, envelopes: Sequence[Envelope]) -> set[Envelope]:
        """Return the members of `envelopes` whose signature is invalid."""
        is_busy = any(worker.pending_count for worker in self._workers)
        if not is_busy and not signature_worker.should_use_pool(envelopes):
            return signature_worker.verify_in_thread(envelopes)
        if len(envelopes) <= _MAX_ENVELOPES_PER_REQUEST:
            return await self._verify_request(envelopes)
        requests = batched(envelopes, _MAX_ENVELOPES_PER_REQUEST, strict=False)
        results = await asyncio.gather(*map(self._verify_request, requests))
        return set().union(*results)

    async def _verify_request(self, envelopes: Sequence[Envelope]) -> set[Envelope]:
        async with self._request_semaphore:
            if not self._workers:
                await self._start_workers_if_due(len(envelopes))
            if self._workers:
                worker = self._select_worker()
                try:
                    return await worker.find_bad_signatures(envelopes)
                except EOFError:
                    if worker in self._workers:
                        self.close()
            return signature_worker.verify_in_thread(envelopes)

    def _select_worker(self) -> _Worker:
        for worker in self._workers:
            if worker.pending_count < _MIN_PENDING_FOR_NEXT_WORKER:
                return worker
        return min(self._workers, key=lambda worker: worker.pending_count)

    async def _start_workers_if_due(self, envelope_count: int) -> None:
        async with self._start_lock:
            self._signature_count += envelope_count
            if self._workers or self._signature_count < signature_worker.SIGNATURES_BEFORE_PROCESS:
                return
            self._signature_count = 0
            starts = [_start_worker() for _ in range(signature_worker.WORKER_COUNT)]
            self._workers = [worker for worker in await asyncio.gather(*starts) if worker]


class _Worker(asyncio.SubprocessProtocol):
    """One child process. It answers its requests in order."""

    def __init__(self) -> None:
        self.pending_count = 0  # The bytes that readers wait for, which is one for each signature.
        self._readers: deque[tuple[int, asyncio.Future[bytes]]] = deque()
        self._output = b""
        self._is_closed = False

    def close(self) -> None:
        """Kill the process. Every current and future reader receives no bytes."""
        self._is_closed = True
        self._transport.close()
        while self._readers:
            self._complete_next_read(b"")

    async def find_bad_signatures(self, envelopes: Sequence[Envelope]) -> set[Envelope]:
        """Raises `EOFError` if the process has exited."""
        if not self._stdin.is_closing():
            self._stdin.write(signature_worker.encode_request(envelopes))
        return signature_worker.decode_response(envelopes, await self.read_output(len(envelopes)))

    async def read_output(self, byte_count: int) -> bytes:
        if self._is_closed:
            return b""
        future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._readers.append((byte_count, future))
        self.pending_count += byte_count
        self._distribute_output()
        return await future

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output += data
        self._distribute_output()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.close()

    def _distribute_output(self) -> None:
        while self._readers:
            byte_count, _ = self._readers[0]
            if len(self._output) < byte_count:
                return
            self._complete_next_read(self._output[:byte_count])
            self._output = self._output[byte_count:]

    def _complete_next_read(self, output: bytes) -> None:
        byte_count, future = self._readers.popleft()
        self.pending_count -= byte_count
        if not future.cancelled():
            future.set_result(output)


async def _start_worker() -> _Worker | None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        _, worker = await loop.subprocess_exec(_Worker, *signature_worker.COMMAND, stderr=None)
        ready_line = signature_worker.READY_LINE
        if await worker.read_output(len(ready_line)) == ready_line:
            return worker
        worker.close()
    return None
