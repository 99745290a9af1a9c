"""`McpProxy`: validates each message of a client, and passes it to its handler."""

import asyncio
import logging
from collections.abc import Iterable

from vera import AsyncNode, limits
from vera.gate.service import Gate
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.gate.backend import Backend
from vera_tools.gate.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    UNSUPPORTED_VERSION,
    Message,
    NotSentError,
    RpcError,
    build_notification,
    get_object,
    is_request_id,
    require_portable,
)
from vera_tools.gate.live_config import LiveConfig
from vera_tools.gate.methods import Methods
from vera_tools.gate.revisions import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    HANDSHAKE_VERSIONS,
    STATELESS_VERSION,
    VERSION_KEY,
    ClientProfile,
    convert_to_handshake,
    convert_to_stateless,
    filter_client_capabilities,
)
from vera_tools.gate.session import Channel, Ending, Exchange, Session
from vera_tools.gate.shapes import read_params
from vera_tools.gate.tool_calls import ToolCalls, build_failure
from vera_tools.gate.upstream import Connector

_STATELESS_ONLY_METHODS = ("server/discover", "subscriptions/listen", "tasks/update")
_HANDSHAKE_ONLY_METHODS = (
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
    "tasks/list",
    "tasks/result",
)
# Each notification that is forwarded, with the client capabilities that it can belong to.
_CLIENT_NOTIFICATIONS = {
    "notifications/roots/list_changed": {"roots"},
    "notifications/progress": {"roots", "sampling", "elicitation"},
    "notifications/tasks/status": {"sampling", "elicitation"},
}
_STOPPING_TEXT = "not_run: the gate is stopping, or has closed this session"

logger = logging.getLogger("vera.gate")


class McpProxy:
    def __init__(
        self,
        node: AsyncNode,
        gate: Gate,
        config: LiveConfig,
        connect: Connector,
        *,
        has_many_sessions: bool,
        is_remote: bool,
    ) -> None:
        self.config = config
        self.main_backend = Backend(connect, config, is_shared=has_many_sessions)
        self.is_stopping = False
        self._connect = connect
        self._is_remote = is_remote
        self._backends: dict[Session, Backend] = {}
        self._request_tasks: set[asyncio.Task[Json]] = set()
        self._closing_tasks: set[asyncio.Task[None]] = set()
        tool_calls = ToolCalls(node, gate, config)
        self._guarded_tasks = tool_calls.guarded_calls.running_tasks
        self._handlers = Methods(gate, config).handlers | {"tools/call": tool_calls.call_tool}
        config.on_tools_changed = lambda: self.publish_list_changes(["tools"])

    def start_payload(
        self, session: Session, channel: Channel, payload: Json
    ) -> asyncio.Task[Json]:
        """Handle a message or a batch. The task's result is the reply, or None if it has none."""
        if isinstance(payload, list) and payload:
            coroutine = self._handle_batch(session, channel, payload)
        else:
            coroutine = self._handle_message(session, channel, payload)
        # An eager start keeps a client's messages in order, and saves a turn of the event loop.
        task = asyncio.create_task(coroutine, eager_start=True)
        self._request_tasks.add(task)
        task.add_done_callback(self._request_tasks.discard)
        return task

    def close_session(self, session: Session) -> None:
        session.is_closed = True
        session.end_exchanges(Ending.STOPPING)
        backend = self._backends.pop(session, None)
        if backend is None:
            return
        backend.remove_session(session)
        if backend is not self.main_backend:
            task = asyncio.create_task(self._close_backend(backend))
            self._closing_tasks.add(task)
            task.add_done_callback(self._closing_tasks.discard)

    def publish_list_changes(self, list_names: Iterable[str]) -> None:
        for backend in set(self._backends.values()):
            for list_name in list_names:
                backend.subscriptions.publish_list_change(list_name)

    def stop_accepting(self) -> None:
        """Refuse new requests, and end those that wait for votes or for notifications."""
        self.is_stopping = True
        for session in self._backends:
            session.end_exchanges(Ending.STOPPING)

    async def wait_for_requests(self, timeout_seconds: float | None) -> None:
        if self._request_tasks:
            await asyncio.wait(self._request_tasks, timeout=timeout_seconds)

    async def wait_for_approved_calls(self) -> None:
        """Wait until each approved call that has started has its outcome recorded."""
        while self._guarded_tasks:
            await asyncio.wait(self._guarded_tasks)

    async def close(self) -> None:
        """End every server connection. A call that still runs has the outcome `unknown`."""
        self.stop_accepting()
        for closing_task in self._closing_tasks:
            closing_task.cancel()
        backends = {self.main_backend, *self._backends.values()}
        closings = [backend.close() for backend in backends]
        await asyncio.gather(*closings, *self._closing_tasks, return_exceptions=True)
        if tasks := self._request_tasks | self._guarded_tasks:
            _, unfinished_tasks = await asyncio.wait(tasks, timeout=1)
            for task in unfinished_tasks:
                task.cancel()

    async def _close_backend(self, backend: Backend) -> None:
        try:
            while backend.guarded_call_count:
                await asyncio.wait(self._guarded_tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await backend.close()

    async def _handle_batch(self, session: Session, channel: Channel, batch: list[Json]) -> Json:
        if len(batch) > limits.MAX_GATE_OPEN_REQUESTS:
            message = f"a batch can have at most {limits.MAX_GATE_OPEN_REQUESTS:,} messages"
            return RpcError(INVALID_REQUEST, message).build_response(None)
        replies = await asyncio.gather(
            *(self._handle_message(session, channel, item) for item in batch)
        )
        return [reply for reply in replies if reply] or None

    async def _handle_message(self, session: Session, channel: Channel, message: Json) -> Json:
        is_object = isinstance(message, dict)
        request_id = message.get("id") if is_object and is_request_id(message.get("id")) else None
        try:
            if not is_object or message.get("jsonrpc") != "2.0":
                raise RpcError(INVALID_REQUEST, "the message is not a JSON-RPC 2.0 object")
            method = message.get("method")
            if method is None and ("result" in message or "error" in message):
                session.receive_response(message)
            elif not isinstance(method, str) or ("id" in message and request_id is None):
                raise RpcError(INVALID_REQUEST, "the message has an invalid method or id")
            elif request_id is None:
                self._handle_notification(session, method, get_object(message, "params"))
            else:
                return await self._handle_request(session, channel, message)
        except RpcError as error:
            return error.build_response(request_id)
        except Exception:
            logger.exception("a request failed")
            return RpcError(INTERNAL_ERROR, "the gate failed; see its log").build_response(
                request_id
            )
        return None

    def _handle_notification(self, session: Session, method: str, params: Message) -> None:
        if method == "notifications/initialized":
            session.mark_initialized()
        elif method == "notifications/cancelled":
            reason = params.get("reason")
            # Clients that share a key may reuse an id. Cancelling every match is fail-safe.
            for exchange in list(session.exchanges):
                if exchange.request_id == params.get("requestId"):
                    exchange.end(Ending.CANCELLED, reason if isinstance(reason, str) else "")
        elif _CLIENT_NOTIFICATIONS.get(method, set()) & self.config.settings.server_requests:
            backend = self._backends.get(session)
            upstream = backend.upstream if backend and not backend.is_shared else None
            if upstream and upstream.has_connected and not upstream.server.is_stateless:
                upstream.send_message(build_notification(method, params or None))

    async def _handle_request(self, session: Session, channel: Channel, request: Message) -> Json:
        exchange = self._read_request(session, channel, request)
        session.exchanges[exchange] = None
        try:
            result = await self._run_handler(exchange)
        except asyncio.CancelledError:
            if exchange.ending is None:
                raise
            if not exchange.is_open:
                return None
            result = build_failure(exchange, _STOPPING_TEXT)
        finally:
            del session.exchanges[exchange]
            exchange.close()
        if exchange.is_stateless:
            result = convert_to_stateless(exchange.method, result)
        return {"jsonrpc": "2.0", "id": exchange.request_id, "result": result}

    def _read_request(self, session: Session, channel: Channel, request: Message) -> Exchange:
        method = request["method"]
        if method not in self._handlers:
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {quote_untrusted(method)}")
        require_portable(request)
        params, meta = read_params(method, request.get("params"))
        exchange = Exchange(session, channel, request["id"], method, params, meta)
        if exchange.is_stateless:
            _check_envelope(meta)
        if method in (
            _HANDSHAKE_ONLY_METHODS if exchange.is_stateless else _STATELESS_ONLY_METHODS
        ):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: this revision has no {method}")
        if len(session.exchanges) >= limits.MAX_GATE_OPEN_REQUESTS:
            message = f"not_run: the client has {limits.MAX_GATE_OPEN_REQUESTS:,} open requests"
            raise RpcError(INTERNAL_ERROR, message)
        return exchange

    async def _run_handler(self, exchange: Exchange) -> Message:
        session = exchange.session
        # A running task still needs its `tasks/` requests.
        if session.is_closed or (self.is_stopping and not exchange.method.startswith("tasks/")):
            return build_failure(exchange, _STOPPING_TEXT)
        backend = self._backends.get(session) or self._attach_session(exchange)
        try:
            if exchange.method == "initialize":
                session.client = self._build_client_profile(exchange)
                if not backend.is_shared:
                    backend.upstream.replace_client(session.client)
                await backend.upstream.wait_until_connected()
            elif not backend.upstream.has_connected:
                await backend.upstream.wait_until_connected()
            elif session.client and not session.initialized.is_set():
                session.mark_initialized()
        except NotSentError as error:
            return build_failure(exchange, str(error))
        result = await self._handlers[exchange.method](backend, exchange)
        if backend.upstream.server.is_stateless and not exchange.is_stateless:
            return convert_to_handshake(result)
        return result

    def _attach_session(self, exchange: Exchange) -> Backend:
        settings = self.config.settings
        backend = self.main_backend
        needs_own_connection = self._is_remote or settings.per_session or settings.server_requests
        if backend.is_shared and needs_own_connection:
            backend = Backend(self._connect, self.config, is_shared=False)
        backend.upstream.offer_client(self._build_client_profile(exchange))
        backend.add_session(exchange.session)
        self._backends[exchange.session] = backend
        return backend

    def _build_client_profile(self, exchange: Exchange) -> ClientProfile:
        params, meta = exchange.params, exchange.meta
        if exchange.is_stateless:
            version = STATELESS_VERSION
            capabilities, info = meta[CAPABILITIES_KEY], meta.get(CLIENT_INFO_KEY)
        else:
            version = params.get("protocolVersion", "")
            version = version if version in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1]
            capabilities, info = get_object(params, "capabilities"), params.get("clientInfo")
        allowed_kinds = self.config.settings.server_requests
        return ClientProfile(version, filter_client_capabilities(capabilities, allowed_kinds), info)


def _check_envelope(meta: Message) -> None:
    version = meta[VERSION_KEY]
    if not isinstance(version, str) or not isinstance(meta.get(CAPABILITIES_KEY), dict):
        raise RpcError(INVALID_PARAMS, f"params._meta needs {VERSION_KEY} and {CAPABILITIES_KEY}")
    if version != STATELESS_VERSION:
        data = {"supported": [STATELESS_VERSION], "requested": version}
        raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", data)
