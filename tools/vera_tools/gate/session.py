"""The gate's state for a client (`Session`), and for one of its requests (`Exchange`)."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from vera import limits
from vera.wire.canonical import Json
from vera_tools.gate.jsonrpc import Message, build_notification, is_request_id
from vera_tools.gate.revisions import (
    LOG_LEVEL_KEY,
    VERSION_KEY,
    ClientProfile,
    is_level_enabled,
)

type Sender = Callable[[Message], None]

# The gate reports progress in steps this small, so that the server's values can follow unchanged.
_PROGRESS_STEP = 2**-20


class Channel(NamedTuple):
    """How a message arrived: standard input, or one HTTP request."""

    send: Sender | None  # Sends a message before the response. None if the transport cannot.
    token: str | None  # The caller's token, or None to call as the gate's own key.
    headers: Mapping[str, str] | None = None


class Ending(Enum):
    CANCELLED = auto()
    DISCONNECTED = auto()
    STOPPING = auto()  # The gate or the session is closing. The client still gets a response.


class Session:
    def __init__(self, caller: str, send: Sender | None) -> None:
        """`send` sends a message that belongs to no request, if the transport can."""
        self.caller = caller
        self.client: ClientProfile | None = None  # It is set by `initialize`.
        self.initialized = asyncio.Event()
        self.is_closed = False
        self.log_level: str | None = None
        self.exchanges: dict[Exchange, None] = {}  # The open requests, oldest first.
        self._send = send
        self._held_messages: deque[Message] = deque(maxlen=limits.MAX_GATE_QUEUED_MESSAGES)
        self._request_ids = itertools.count(1)
        self._responses: dict[int, asyncio.Future[Message]] = {}

    def mark_initialized(self) -> None:
        self.initialized.set()
        while self._held_messages:
            self.send_message(self._held_messages.popleft())

    def send_message(self, message: Message, exchange: Exchange | None = None) -> None:
        """Send `message` on the stream of `exchange` if that is open, or else on the session's."""
        if exchange and exchange.is_open and exchange.channel.send:
            exchange.channel.send(message)
        elif self._send and self.initialized.is_set():
            self._send(message)
        elif self._send:
            self._held_messages.append(message)

    def send_log(self, message: Message, exchange: Exchange | None) -> None:
        level = message["params"].get("level")
        if exchange and exchange.is_stateless:
            if exchange.is_open and is_level_enabled(level, exchange.meta.get(LOG_LEVEL_KEY)):
                self.send_message(message, exchange)
        elif is_level_enabled(level, self.log_level or "debug"):
            self.send_message(message, exchange)

    async def send_request(self, method: str, params: Json, exchange: Exchange | None) -> Message:
        """Return the client's response, which is not validated."""
        await self.initialized.wait()
        request_id = next(self._request_ids)
        response: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._responses[request_id] = response
        request = {"jsonrpc": "2.0", "id": request_id, "method": method}
        try:
            self.send_message(request if params is None else request | {"params": params}, exchange)
            return await response
        except asyncio.CancelledError:
            cancellation = build_notification("notifications/cancelled", {"requestId": request_id})
            self.send_message(cancellation, exchange)
            raise
        finally:
            del self._responses[request_id]

    def receive_response(self, message: Message) -> None:
        response = self._responses.get(message["id"]) if is_request_id(message.get("id")) else None
        if response and not response.done():
            response.set_result(message)

    def end_exchanges(self, ending: Ending, channel: Channel | None = None) -> None:
        """End every open request, or only those that arrived on `channel`."""
        for exchange in list(self.exchanges):
            if channel is None or exchange.channel is channel:
                exchange.end(ending)


class Exchange:
    def __init__(
        self,
        session: Session,
        channel: Channel,
        request_id: Json,
        method: str,
        params: Message,
        meta: Message,
    ) -> None:
        self.session = session
        self.channel = channel
        self.request_id = request_id
        self.method = method
        self.params = params
        self.meta = meta
        self.is_stateless = VERSION_KEY in meta
        self.is_open = True  # Whether the client still reads this request's stream.
        self.is_guarded = False
        self.is_forwarded = False
        self.ending: Ending | None = None
        self.cancellation_reason = ""
        self.waiting_text = "the call needs a council's approval"
        self._task = asyncio.current_task()
        self._waiting_task: asyncio.Task[Json] | None = None
        self._last_progress: float | None = None

    def end(self, ending: Ending, reason: str = "") -> None:
        """Cancel the request's task if `ending` requires it. Otherwise the request completes."""
        if self.ending is Ending.CANCELLED:
            return
        self.ending = ending
        self.cancellation_reason = reason
        if ending is not Ending.STOPPING:
            self.is_open = False
        # In a handshake revision, a disconnection does not cancel a request.
        is_cancelled = ending is Ending.CANCELLED or (self.is_stateless and not self.is_open)
        for task in (self._waiting_task, self._task if is_cancelled else None):
            if task and not task.cancelling():
                task.cancel(reason)

    def close(self) -> None:
        """Release what a task that outlives this request does not need."""
        self.is_open = False
        self.channel = Channel(None, None)
        self.params = {"task": self.params["task"]} if "task" in self.params else {}
        self._task = None

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Mark a wait that every `Ending` interrupts."""
        if self.ending:
            raise asyncio.CancelledError
        self._waiting_task = asyncio.current_task()
        try:
            yield
        finally:
            self._waiting_task = None

    def report_waiting(self) -> None:
        """Send the gate's own progress, which resets the timeout of most clients."""
        self._last_progress = (self._last_progress or 0) + _PROGRESS_STEP
        self._send_progress({"progress": self._last_progress, "message": self.waiting_text})

    def forward_progress(self, params: Message) -> None:
        """Send the server's progress, raised if necessary so that the values always increase."""
        if self._last_progress is not None and params["progress"] <= self._last_progress:
            self._last_progress += _PROGRESS_STEP
            params["progress"] = self._last_progress
        self._send_progress(params)

    def _send_progress(self, params: Message) -> None:
        token = self.meta.get("progressToken")
        if token is not None and self.ending in (None, Ending.STOPPING):
            params["progressToken"] = token
            self.session.send_message(build_notification("notifications/progress", params), self)
