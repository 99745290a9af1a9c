"""Serves the gate over streamable HTTP. Each request carries the token of a configured caller."""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
lazy from mcp.shared.inbound import (
    InboundLadderRejection,
    classify_inbound_request,
    find_duplicated_routing_header,
)

from vera import limits
from vera.capability.caller_token import verify_caller_token
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json
from vera.wire.url import is_loopback
from vera_tools.gate import metrics
from vera_tools.gate.http_sessions import HttpSession, MessageQueue, SessionTable
from vera_tools.gate.jsonrpc import (
    HEADER_MISMATCH,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_CLIENT_CAPABILITY,
    PARSE_ERROR,
    UNSUPPORTED_VERSION,
    RpcError,
    decode_payload,
    encode_payload,
    get_object,
    is_request_id,
)
from vera_tools.gate.listener import Listener
from vera_tools.gate.mcp_proxy import McpProxy
from vera_tools.gate.revisions import HANDSHAKE_VERSIONS, VERSION_KEY
from vera_tools.gate.session import Channel, Ending

_EVENT_STREAM = "text/event-stream"
_SESSION_HEADER = "Mcp-Session-Id"
_MAX_TOKEN_CHARS = 200
_KEEPALIVE_SECONDS = 15
_SHUTDOWN_TIMEOUT_SECONDS = 1
_FORWARDING_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP", "Via")
# The HTTP status that the stateless revision requires for each of these error codes.
_STATELESS_ERROR_STATUSES = {
    METHOD_NOT_FOUND: HTTPStatus.NOT_FOUND,
    HEADER_MISMATCH: HTTPStatus.BAD_REQUEST,
    MISSING_CLIENT_CAPABILITY: HTTPStatus.BAD_REQUEST,
    UNSUPPORTED_VERSION: HTTPStatus.BAD_REQUEST,
}


class HttpServer:
    def __init__(self, proxy: McpProxy, listener: Listener, gate_key: str) -> None:
        self.revoked_callers: frozenset[str] = frozenset()
        self._proxy = proxy
        self._listener = listener
        self._gate_key = gate_key
        self._sessions = SessionTable(proxy)
        self._own_origins = _list_own_origins(listener.url)
        app = web.Application(client_max_size=limits.MAX_GATE_REQUEST_BYTES)
        app.router.add_get("/health", self._get_health)
        app.router.add_get("/metrics", self._get_metrics)
        app.router.add_route("*", "/mcp", self._handle_mcp)
        app.router.add_route("*", "/mcp/", self._handle_mcp)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
        )

    async def start(self) -> None:
        await self._runner.setup()
        listener = self._listener
        await web.SockSite(self._runner, listener.socket, ssl_context=listener.tls_context).start()

    async def stop_listening(self) -> None:
        """Free the port for the next process. Open connections still get their responses."""
        for site in list(self._runner.sites):
            await site.stop()

    async def close(self) -> None:
        for session in self._sessions.list_sessions():
            session.end_stream()
        await self._runner.cleanup()

    def close_stale_sessions(self) -> None:
        """Close the sessions that have expired, or whose caller is removed or revoked."""
        self._sessions.close_expired_sessions()
        for session in self._sessions.list_sessions():
            if not self._is_listed(session.caller):
                self._sessions.close_session(session)

    def _is_listed(self, caller: str) -> bool:
        return caller in self._proxy.config.loaded.callers and caller not in self.revoked_callers

    def _authenticate(self, request: web.Request) -> tuple[str, str] | None:
        """Return the caller's key and token, or None."""
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        token = credentials.strip()[:_MAX_TOKEN_CHARS]
        if scheme.lower() != "bearer" or not token.isascii():
            return None
        caller = verify_caller_token(token, self._gate_key, get_time_ms())
        return (caller, token) if caller and self._is_listed(caller) else None

    async def _get_health(self, request: web.Request) -> web.Response:
        is_up = self._proxy.main_backend.upstream.is_healthy and not self._proxy.is_stopping
        status = HTTPStatus.OK if is_up else HTTPStatus.SERVICE_UNAVAILABLE
        return _build_json_response({"ok": is_up}, status)

    async def _get_metrics(self, request: web.Request) -> web.Response:
        is_forwarded = any(name in request.headers for name in _FORWARDING_HEADERS)
        is_local = is_loopback(request.remote or "") and is_loopback(request.url.host or "")
        if (is_forwarded or not is_local) and not self._authenticate(request):
            return _build_unauthorized_response()
        metrics.SERVER_UP.set(self._proxy.main_backend.upstream.is_healthy)
        body = generate_latest(metrics.REGISTRY)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _handle_mcp(self, request: web.Request) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if origin is not None and not self._is_allowed_origin(origin.lower()):
            metrics.REJECTED_REQUESTS.labels("403").inc()
            return _build_error_response(HTTPStatus.FORBIDDEN, "the Origin is not in `origins`")
        identity = self._authenticate(request)
        if identity is None:
            return _build_unauthorized_response()
        if request.method == "POST":
            return await self._handle_post(request, *identity)
        session_id = request.headers.get(_SESSION_HEADER)
        if request.method not in ("GET", "DELETE") or session_id is None:
            return web.Response(status=HTTPStatus.METHOD_NOT_ALLOWED, headers={"Allow": "POST"})
        session = self._sessions.find_session(identity[0], session_id)
        if session is None:
            return _build_error_response(HTTPStatus.NOT_FOUND, "the session is not found")
        if request.method == "GET":
            return await self._serve_standalone_stream(request, session)
        self._sessions.delete_session(session)
        return web.Response()

    def _is_allowed_origin(self, origin: str) -> bool:
        return origin in self._own_origins or origin in self._proxy.config.settings.origins

    async def _handle_post(
        self, request: web.Request, caller: str, token: str
    ) -> web.StreamResponse:
        if request.content_type != "application/json":
            message = "the Content-Type must be application/json"
            return _build_error_response(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        payload = None
        try:
            payload = decode_payload(await request.read())
            is_stateless = _check_version_headers(request, payload)
        except RpcError as error:
            request_id = payload.get("id") if isinstance(payload, dict) else None
            reply = error.build_response(request_id if is_request_id(request_id) else None)
            return _build_json_response(reply, HTTPStatus.BAD_REQUEST)
        # A client can delay the body until its token has expired or its key is removed.
        if self._authenticate(request) is None:
            return _build_unauthorized_response()

        headers = {}
        session: HttpSession | None
        if isinstance(payload, dict) and payload.get("method") == "initialize" and not is_stateless:
            session = self._sessions.create_session(caller)
            headers[_SESSION_HEADER] = session.session_id or ""
        else:
            session_id = None if is_stateless else request.headers.get(_SESSION_HEADER)
            session = self._sessions.find_session(caller, session_id)
        if session is None:
            return _build_error_response(HTTPStatus.NOT_FOUND, "the session is not found")

        queue = MessageQueue()
        can_stream = _EVENT_STREAM in request.headers.get("Accept", "")
        channel = Channel(queue.add_message if can_stream else None, token, request.headers)
        task = self._proxy.start_payload(session, channel, payload)
        task.add_done_callback(lambda _: queue.changed.set())
        try:
            # The response is JSON, unless another message must be sent before it.
            await queue.changed.wait()
            if queue.messages:
                return await self._write_events(request, queue, task, headers)
        finally:
            if not task.done():
                session.end_exchanges(Ending.DISCONNECTED, channel)
        if task.cancelled() or task.result() is None:
            return web.Response(status=HTTPStatus.ACCEPTED)
        reply = task.result()
        return _build_json_response(reply, _select_status(reply, is_stateless), headers)

    async def _serve_standalone_stream(
        self, request: web.Request, session: HttpSession
    ) -> web.StreamResponse:
        session.end_stream()  # A client that reconnects replaces its previous stream.
        stream_end = session.stream_end = asyncio.get_running_loop().create_future()
        stream_end.add_done_callback(lambda _: session.queue.changed.set())
        try:
            return await self._write_events(request, session.queue, stream_end, {})
        finally:
            if session.stream_end is stream_end:
                session.stream_end = None

    async def _write_events(
        self,
        request: web.Request,
        queue: MessageQueue,
        end: asyncio.Future[Any],
        headers: dict[str, str],
    ) -> web.StreamResponse:
        """Write the messages of `queue` until `end` is done, and then the result of `end`."""
        stream_headers = {
            "Content-Type": _EVENT_STREAM,
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",  # nginx would hold the events back.
        }
        response = web.StreamResponse(headers=stream_headers | headers)
        with suppress(ConnectionError):
            await response.prepare(request)
            while True:
                queue.changed.clear()
                while queue.messages:
                    await response.write(_encode_event(queue.messages.popleft()))
                if end.done():
                    break
                try:
                    await asyncio.wait_for(queue.changed.wait(), _KEEPALIVE_SECONDS)
                except TimeoutError:
                    await response.write(b":\n\n")
            if not end.cancelled() and end.result() is not None:
                await response.write(_encode_event(end.result()))
        return response


def _check_version_headers(request: web.Request, payload: Json) -> bool:
    """Return whether `payload` is a stateless request. Raises `RpcError` for invalid headers."""
    version = request.headers.get("Mcp-Protocol-Version")
    has_envelope = VERSION_KEY in get_object(get_object(payload, "params"), "_meta")
    if not has_envelope and (version is None or version in HANDSHAKE_VERSIONS):
        return False
    if not isinstance(payload, dict):
        raise RpcError(INVALID_REQUEST, "only a handshake revision allows a batch")
    if "id" not in payload:
        return True
    if name := find_duplicated_routing_header(request.headers.items()):
        raise RpcError(HEADER_MISMATCH, f"the header {name} appears twice")
    if not isinstance(payload.get("method"), str):
        raise RpcError(INVALID_REQUEST, "the message has an invalid method")
    route = classify_inbound_request(payload, headers=request.headers)
    if isinstance(route, InboundLadderRejection):
        raise RpcError(route.code, route.message, route.data)
    return True


def _select_status(reply: Json, is_stateless: bool) -> int:
    code = get_object(reply, "error").get("code", 0)
    if code in (PARSE_ERROR, INVALID_REQUEST) and reply["id"] is None:
        return HTTPStatus.BAD_REQUEST
    return _STATELESS_ERROR_STATUSES.get(code, HTTPStatus.OK) if is_stateless else HTTPStatus.OK


def _list_own_origins(url: str) -> set[str]:
    parts = urlsplit(url.lower())
    origins = {f"{parts.scheme}://{parts.netloc}"}
    if is_loopback(parts.hostname or ""):
        origins.add(f"{parts.scheme}://localhost:{parts.port}")
    return origins


def _encode_event(message: Json) -> bytes:
    return b"event: message\ndata: " + encode_payload(message) + b"\n\n"


def _build_json_response(
    value: Json, status: int, headers: dict[str, str] | None = None
) -> web.Response:
    body = encode_payload(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def _build_error_response(status: int, message: str) -> web.Response:
    return _build_json_response(RpcError(INVALID_REQUEST, message).build_response(None), status)


def _build_unauthorized_response() -> web.Response:
    metrics.REJECTED_REQUESTS.labels("401").inc()
    body = {"error": "send the bearer token of a listed caller; see `vera gate token`"}
    return _build_json_response(body, HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})
