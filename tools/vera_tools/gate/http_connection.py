"""A connection to a remote server over streamable HTTP."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self, override
from urllib.parse import urlsplit

import aiohttp
lazy from mcp.shared.inbound import encode_header_value

from vera import VeraError, limits
from vera.sync.client.proxy import find_proxy
from vera.system.backoff import Backoff
from vera_tools.gate.connection import Connection, MessageHandler
from vera_tools.gate.jsonrpc import (
    LineSplitter,
    Message,
    NoResponseError,
    NotSentError,
    RpcError,
    build_notification,
    decode_payload,
    encode_payload,
    get_object,
)
from vera_tools.gate.remote_server import RemoteServer
from vera_tools.gate.revisions import STATELESS_VERSION, VERSION_KEY

_EVENT_STREAM = "text/event-stream"
_CONNECT_TIMEOUT_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 1
_LATE_RESPONSE_SECONDS = 3  # How long pending requests may take once the session has ended.
_MAX_STREAM_RETRY_SECONDS = 30
_MAX_RESUMPTIONS_WITHOUT_EVENT = 5
_CONNECT_ERRORS = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)


@dataclass
class _StreamPosition:
    """Where and when to resume an event stream."""

    event_id: str = ""
    retry_seconds: float = 1


class HttpConnection(Connection):
    def __init__(self, server: RemoteServer, proxy: str | None, on_message: MessageHandler) -> None:
        super().__init__(on_message)
        self._server = server
        self._session_id: str | None = None
        self._has_session_ended = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._request_tasks: dict[int, asyncio.Task[None]] = {}
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_TIMEOUT_SECONDS),
            proxy=proxy,
        )

    @classmethod
    async def start(cls, server: RemoteServer, on_message: MessageHandler) -> Self:
        try:
            proxy = find_proxy(urlsplit(server.url))
        except VeraError as error:
            raise NotSentError(error.message) from None
        return cls(server, proxy.geturl() if proxy else None, on_message)

    @override
    def send_message(self, message: Message) -> None:
        if not self.closed.is_set():
            self._start_task(self._post_message(message))

    @override
    async def finish_handshake(self) -> None:
        await self._post_message(build_notification("notifications/initialized"))
        self._start_task(self._read_standalone_stream())

    @override
    def _start_request(self, request: Message, headers: Mapping[str, str]) -> None:
        task = self._start_task(self._post_request(request, headers))
        self._request_tasks[request["id"]] = task
        task.add_done_callback(lambda _: self._request_tasks.pop(request["id"]))

    @override
    def _cancel_request(self, request_id: int, reason: str) -> None:
        if task := self._request_tasks.get(request_id):
            task.cancel()
        # In the stateless revision, closing the stream is the cancellation.
        if self.version != STATELESS_VERSION:
            super()._cancel_request(request_id, reason)

    @override
    async def close(self) -> None:
        try:
            if self._has_session_ended and self._request_tasks:
                # A request's own response shows that it had no effect, and can be sent again.
                await asyncio.wait(self._request_tasks.values(), timeout=_LATE_RESPONSE_SECONDS)
            self.mark_closed("the gate closed the connection")
            for task in self._tasks:
                task.cancel()
            if self._session_id and not self._has_session_ended:
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                        (await self._send_http_request("DELETE", {})).release()
        finally:
            await self._client.close()

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _send_http_request(
        self, http_method: str, extra_headers: Mapping[str, str], message: Message | None = None
    ) -> aiohttp.ClientResponse:
        headers = {
            **self._server.public_headers,
            **self._server.secret_headers,
            "accept": f"application/json, {_EVENT_STREAM}" if message else _EVENT_STREAM,
            **extra_headers,
        }
        if self.version:
            headers["mcp-protocol-version"] = self.version
        if self._session_id:
            headers["mcp-session-id"] = self._session_id
        if message:
            headers["content-type"] = "application/json"
            headers |= _build_routing_headers(message)
        body = encode_payload(message) if message else None
        # A redirect would take the credentials and the call to a URL that nobody approved.
        return await self._client.request(
            http_method, self._server.url, headers=headers, data=body, allow_redirects=False
        )

    async def _post_message(self, message: Message) -> None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(limits.MAX_RESPONSE_SECONDS):
                (await self._send_http_request("POST", {}, message)).release()

    async def _post_request(self, request: Message, headers: Mapping[str, str]) -> None:
        request_id = request["id"]
        failure: RpcError = NoResponseError("the response has no JSON-RPC result")
        try:
            try:
                response = await self._send_http_request("POST", headers, request)
            except _CONNECT_ERRORS as error:
                raise NotSentError(_describe_connect_error(error)) from None
            async with response:
                self.is_reachable = True
                if request["method"] == "initialize":
                    self._session_id = response.headers.get("mcp-session-id")
                await self._read_response(response, request_id)
        except RpcError as error:
            failure = error
            self.is_reachable = False
        except aiohttp.ClientError as error:
            # The exception's text can include the request's headers.
            failure = NoResponseError(f"the connection failed ({type(error).__name__})")
        finally:
            self._fail_request(request_id, failure)

    async def _read_response(self, response: aiohttp.ClientResponse, request_id: int) -> None:
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            await self._read_failure(response, request_id)
        elif response.content_type == _EVENT_STREAM:
            position = _StreamPosition()
            await self._read_events(response, position, request_id)
            await self._resume_stream(position, request_id)
        else:
            self._receive_payload(await self._read_body(response), request_id)

    async def _read_failure(self, response: aiohttp.ClientResponse, request_id: int) -> None:
        status = response.status
        cause = f"it responded with HTTP {status}"
        if status < HTTPStatus.BAD_REQUEST:
            raise NotSentError(f"{cause}, and the gate follows no redirect; use the final URL")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise NotSentError(f"{cause}; check the gate's credentials")
        body = await self._read_body(response)
        if self._session_id and _rejects_session(status, body) and await self._probe_session_end():
            self._has_session_ended = True
            self._reject_new_requests("it has ended the session")
            raise NotSentError(self.close_cause)
        with suppress(RpcError):
            error = get_object(decode_payload(body), "error")
            if "code" in error and status < HTTPStatus.INTERNAL_SERVER_ERROR:
                self._receive_response({"id": request_id, "error": error})
                return
        if status < HTTPStatus.INTERNAL_SERVER_ERROR:
            raise NotSentError(cause)
        raise NoResponseError(cause)

    async def _probe_session_end(self) -> bool:
        """Return whether a ping is rejected too. A tool's own error must not cause a retry."""
        if self._has_session_ended:
            return True
        ping = {"jsonrpc": "2.0", "id": "session-probe", "method": "ping"}
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                async with await self._send_http_request("POST", {}, ping) as response:
                    return not response.ok and _rejects_session(
                        response.status, await self._read_body(response)
                    )
        return False

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > limits.MAX_UPSTREAM_MESSAGE_BYTES:
                raise _build_size_error()
        return self._server.redact_secrets(bytes(body))

    async def _read_events(
        self, response: aiohttp.ClientResponse, position: _StreamPosition, request_id: int | None
    ) -> None:
        """Handle server-sent events until the stream ends or `request_id` has its response."""
        lines = LineSplitter(limits.MAX_UPSTREAM_MESSAGE_BYTES)
        data = bytearray()
        with suppress(aiohttp.ClientError):
            async for chunk in response.content.iter_any():
                for line in lines.split_chunk(chunk):
                    if line is None or len(data) > limits.MAX_UPSTREAM_MESSAGE_BYTES:
                        raise _build_size_error()
                    line = line.removesuffix(b"\r")
                    name, _, value = line.partition(b":")
                    if not line:
                        self._receive_payload(self._server.redact_secrets(bytes(data)), request_id)
                        data.clear()
                    elif name == b"data":
                        data += value + b"\n"
                    elif name == b"id" and value.isascii() and value.decode().isprintable():
                        position.event_id = value.decode().strip()
                    elif name == b"retry" and value.strip().isdigit():
                        position.retry_seconds = min(float(value) / 1000, _MAX_STREAM_RETRY_SECONDS)
                if request_id is not None and not self._is_pending(request_id):
                    # A stream that has ended leaves its TCP connection reusable.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(response.content.wait_eof(), _CLOSE_TIMEOUT_SECONDS)
                    return

    async def _resume_stream(self, position: _StreamPosition, request_id: int) -> None:
        """A server may close a stream before the response, and send the rest on a new one."""
        failure_count = 0
        while self._is_pending(request_id):
            if not position.event_id or failure_count == _MAX_RESUMPTIONS_WITHOUT_EVENT:
                raise NoResponseError("the event stream ended before the response")
            await asyncio.sleep(position.retry_seconds)
            previous_event_id = position.event_id
            await self._open_stream(position, request_id)
            failure_count = failure_count + 1 if position.event_id == previous_event_id else 0

    async def _read_standalone_stream(self) -> None:
        """Receive the messages that belong to no request, if the server offers that stream."""
        position = _StreamPosition()
        backoff = Backoff(0.1, _MAX_STREAM_RETRY_SECONDS)
        was_open = False
        while True:
            status = await self._open_stream(position, None)
            if status == HTTPStatus.OK:
                was_open = True
                backoff.reset_delay()
            elif was_open and status in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                # The reply to this request shows whether the session has ended.
                with suppress(RpcError):
                    await self.send_request("ping", {})
                position.event_id = ""
            elif not was_open and status and status < HTTPStatus.INTERNAL_SERVER_ERROR:
                return
            await asyncio.sleep(max(position.retry_seconds, backoff.get_next_delay()))

    async def _open_stream(self, position: _StreamPosition, request_id: int | None) -> int | None:
        """Read one GET stream to its end. Returns its status, or None if it failed."""
        headers = {"last-event-id": position.event_id} if position.event_id else {}
        try:
            async with await self._send_http_request("GET", headers) as response:
                if response.status != HTTPStatus.OK:
                    return response.status
                if response.content_type != _EVENT_STREAM:
                    return HTTPStatus.METHOD_NOT_ALLOWED
                await self._read_events(response, position, request_id)
                return response.status
        except aiohttp.ClientError, RpcError:
            return None


def _rejects_session(status: int, body: bytes) -> bool:
    """The specification requires 404 for an unknown session, and many servers send 400."""
    if status == HTTPStatus.BAD_REQUEST:
        return b"session" in body.lower()
    return status == HTTPStatus.NOT_FOUND


def _build_routing_headers(message: Message) -> dict[str, str]:
    """Return the headers that repeat parts of a stateless request."""
    params = get_object(message, "params")
    version = get_object(params, "_meta").get(VERSION_KEY)
    if version is None:
        return {}
    headers = {"mcp-protocol-version": version, "mcp-method": message["method"]}
    if name := params.get("name") or params.get("uri") or params.get("taskId"):
        headers["mcp-name"] = encode_header_value(name)
    return headers


def _describe_connect_error(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the HTTP proxy responded with HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not valid: {error.certificate_error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {error.strerror or type(error.os_error).__name__}"
    return f"cannot connect within {_CONNECT_TIMEOUT_SECONDS} s"


def _build_size_error() -> NoResponseError:
    return NoResponseError(f"a message exceeds {limits.MAX_UPSTREAM_MESSAGE_BYTES:,} bytes")
