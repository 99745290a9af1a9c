"""One connection to a server: matches its responses to the gate's requests."""

import asyncio
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.gate.jsonrpc import (
    Message,
    NoResponseError,
    NotSentError,
    RpcError,
    build_notification,
    decode_payload,
    get_object,
    is_request_id,
)
from vera_tools.gate.revisions import SUBSCRIPTION_KEY
from vera_tools.gate.shapes import find_mismatch

# Receives a request or notification, and the `origin` of the request that it belongs to, if known.
type MessageHandler = Callable[[Message, object], None]

_ERROR_SHAPE = {"code!": int, "message!": str}

logger = logging.getLogger("vera.gate")


class _PendingRequest(NamedTuple):
    response: asyncio.Future[Message]
    origin: object


class Connection(ABC):
    def __init__(self, on_message: MessageHandler) -> None:
        self.version: str | None = None  # It is set when the handshake has a result.
        self.closed = asyncio.Event()
        self.close_cause = ""
        self.is_reachable = True
        self._on_message = on_message
        self._request_ids = itertools.count(1)
        self._pending: dict[int, _PendingRequest] = {}

    @abstractmethod
    def send_message(self, message: Message) -> None:
        """Send a notification or a response, without waiting."""

    @abstractmethod
    def _start_request(self, request: Message, headers: Mapping[str, str]) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def finish_handshake(self) -> None:
        self.send_message(build_notification("notifications/initialized"))

    async def send_request(
        self,
        method: str,
        params: Message,
        origin: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> Message:
        """Return the response. Raises `NotSentError` or `NoResponseError`."""
        if self.closed.is_set():
            raise NotSentError(self.close_cause)
        request_id = next(self._request_ids)
        response: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._pending[request_id] = _PendingRequest(response, origin)
        try:
            request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
            self._start_request(request, headers or {})
            return await response
        except asyncio.CancelledError as cancellation:
            # A server may reject any other message during the handshake.
            if self.version and not self.closed.is_set():
                self._cancel_request(request_id, str(cancellation))
            raise
        finally:
            del self._pending[request_id]

    def _cancel_request(self, request_id: int, reason: str) -> None:
        params = {"requestId": request_id, **({"reason": reason} if reason else {})}
        self.send_message(build_notification("notifications/cancelled", params))

    def mark_closed(self, cause: str) -> None:
        """Accept no more requests, and fail the pending ones."""
        self._reject_new_requests(cause)
        self._fail_pending_requests(self.close_cause)

    def _reject_new_requests(self, cause: str) -> None:
        if not self.closed.is_set():
            self.close_cause = cause
            self.closed.set()

    def _fail_pending_requests(self, cause: str) -> None:
        for request_id in self._pending:
            self._fail_request(request_id, NoResponseError(cause))

    def _is_pending(self, request_id: int) -> bool:
        return request_id in self._pending and not self._pending[request_id].response.done()

    def _fail_request(self, request_id: int, error: RpcError) -> None:
        if self._is_pending(request_id):
            self._pending[request_id].response.set_exception(error)

    def _receive_payload(self, payload: bytes, request_id: int | None = None) -> None:
        """Handle `payload`, which arrived on the stream of `request_id`, if it has one."""
        if not payload or payload.isspace():
            return
        try:
            value = decode_payload(payload)
        except RpcError:
            value = None
        for message in value if isinstance(value, list) else [value]:
            if not isinstance(message, dict):
                excerpt = quote_untrusted(payload[:200].decode(errors="replace"))
                logger.warning("ignored the server's output %s, which is not JSON-RPC", excerpt)
            elif isinstance(message.get("method"), str):
                self._receive_method(message, request_id)
            else:
                self._receive_response(message)

    def _receive_method(self, message: Message, request_id: Json) -> None:
        if request_id is None:
            request_id = get_object(message.get("params"), "_meta").get(SUBSCRIPTION_KEY)
        pending = self._pending.get(request_id) if is_request_id(request_id) else None
        try:
            self._on_message(message, pending.origin if pending else None)
        except Exception:
            logger.exception("ignored the server's %s", quote_untrusted(message["method"]))

    def _receive_response(self, response: Message) -> None:
        request_id = response.get("id")
        if type(request_id) is not int or not self._is_pending(request_id):
            return
        if response.get("error") is None:
            response.pop("error", None)
            is_valid = isinstance(response.get("result"), dict)
        else:
            is_valid = find_mismatch(response["error"], _ERROR_SHAPE) is None
        if is_valid:
            self._pending[request_id].response.set_result(response)
        else:
            self._fail_request(request_id, NoResponseError("the response is malformed"))
