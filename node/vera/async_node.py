"""`AsyncNode`: a `Node` for asyncio. Each call runs on a thread, and cancelling ends its wait."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property, partial, wraps
from os import PathLike
from typing import Any, Concatenate, Self

from vera.directory.identity import PassphraseProvider, decline_passphrase
from vera.errors import VeraError
from vera.messages.attachments import OpenAttachment
from vera.messages.message import Message
from vera.messages.service import log_outage
from vera.node import Node
from vera.system.cancellation import cancellation_event
from vera.wire.attachment import Attachment
lazy from vera.leases.async_service import AsyncLeaseService

# How long `close` waits for cancelled calls, which may be blocked on an unresponsive relay.
_CANCELLED_CALL_TIMEOUT_SECONDS = 0.5


def _start_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Run `function` on a thread that, unlike an executor's, does not delay the process's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="vera", daemon=True).start()
    return future


def _make_async[**P, T](
    method: Callable[Concatenate[Node, P], T],
) -> Callable[Concatenate[AsyncNode, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call_on_thread(self: AsyncNode, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.run(method, self.blocking, *args, **kwargs)

    return call_on_thread


class AsyncAttachments:
    """The methods of `Node.attachments`, as coroutines."""

    def __init__(self, node: AsyncNode) -> None:
        self._run = node.run
        self._service = node.blocking.attachments

    async def save_file(
        self, digest: str, path: str | PathLike[str], *, message_id: str | None = None
    ) -> Attachment:
        return await self._run(self._service.save_file, digest, path, message_id=message_id)

    async def open_file(self, digest: str, *, message_id: str | None = None) -> OpenAttachment:
        return await self._run(self._service.open_file, digest, message_id=message_id)

    async def read_bytes(self, digest: str, *, message_id: str | None = None) -> bytes:
        return await self._run(self._service.read_bytes, digest, message_id=message_id)


class AsyncNode:
    def __init__(
        self,
        directory: str | PathLike[str] | None = None,
        *,
        passphrase: PassphraseProvider = decline_passphrase,
    ) -> None:
        self.blocking = Node(directory, passphrase=passphrase)
        self.key = self.blocking.key
        self.directory = self.blocking.directory
        self.attachments = AsyncAttachments(self)
        self._running_calls: dict[Future[Any], threading.Event] = {}  # each with its stop event
        self._is_closed = False

    @cached_property
    def leases(self) -> AsyncLeaseService:
        return AsyncLeaseService(self.blocking.leases, self.run)

    async def close(self) -> None:
        """End all waits, and close the node once its running calls have returned.

        A cancelled call that is still blocked after a short timeout continues in the background.
        """
        self._is_closed = True
        running_calls = self._running_calls.copy()
        awaited_calls = [
            call for call, stop_event in running_calls.items() if not stop_event.is_set()
        ]
        for stop_event in running_calls.values():
            stop_event.set()

        def close_node() -> None:
            wait(running_calls)
            self.blocking.close()

        close_future = _start_daemon_thread(close_node)
        await asyncio.wrap_future(_start_daemon_thread(partial(wait, awaited_calls)))
        is_blocked = any(not call.done() for call in running_calls)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCELLED_CALL_TIMEOUT_SECONDS if is_blocked else None):
                await asyncio.wrap_future(close_future)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def run[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a blocking `function`. Cancelling ends its waits; its other steps still finish."""
        return await self._run_cancellable(threading.Event(), partial(function, *args, **kwargs))

    async def follow(
        self,
        *,
        topic: str | None = None,
        backlog: bool = True,
        on_error: Callable[[VeraError | None], None] = log_outage,
    ) -> AsyncGenerator[Message]:
        messages = await self.run(
            self.blocking.follow, topic=topic, backlog=backlog, on_error=on_error
        )
        stop_event = threading.Event()
        while message := await self._run_cancellable(stop_event, partial(next, messages, None)):
            yield message

    async def _run_cancellable[T](
        self, stop_event: threading.Event, function: Callable[[], T]
    ) -> T:
        if self._is_closed:
            raise RuntimeError(f"the AsyncNode for {self.directory} is closed")
        context = copy_context()
        context.run(cancellation_event.set, stop_event)
        # A call may block for minutes, so each has its own thread instead of a shared pool.
        call = _start_daemon_thread(partial(context.run, function))
        self._running_calls[call] = stop_event
        call.add_done_callback(self._running_calls.pop)
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            stop_event.set()
            raise

    join = _make_async(Node.join)
    sync = _make_async(Node.sync)
    allow = _make_async(Node.allow)
    post = _make_async(Node.post)
    ask = _make_async(Node.ask)
    retract = _make_async(Node.retract)
    erase = _make_async(Node.erase)
    set_profile = _make_async(Node.set_profile)
    inbox = _make_async(Node.inbox)
    ack = _make_async(Node.ack)
    thread = _make_async(Node.thread)
    search = _make_async(Node.search)
    peers = _make_async(Node.peers)
    status = _make_async(Node.status)
    verify = _make_async(Node.verify)
    propose = _make_async(Node.propose)
    proposals = _make_async(Node.proposals)
    vote = _make_async(Node.vote)
    tally = _make_async(Node.tally)
    attest = _make_async(Node.attest)
