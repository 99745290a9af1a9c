"""`Backend`: one server connection, and the routing of its messages to the right client.

Several callers may share a connection. A message that names no request, task or subscription is
delivered only while a single caller has used the connection.
"""

import asyncio
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from vera import limits
from vera.wire.canonical import Json
from vera_tools.gate.catalog import ToolCatalog
from vera_tools.gate.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Message,
    NoResponseError,
    RpcError,
    get_object,
    get_result,
    is_request_id,
)
from vera_tools.gate.live_config import LiveConfig
from vera_tools.gate.revisions import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    LOG_LEVEL_KEY,
    RELATED_TASK_KEY,
    SERVER_REQUEST_KINDS,
    ClientProfile,
    filter_client_capabilities,
)
from vera_tools.gate.session import Ending, Exchange, Session
from vera_tools.gate.subscriptions import LIST_FILTERS, RESOURCES, TASKS, Subscriber, Subscriptions
from vera_tools.gate.upstream import Connector, Upstream

_LIST_CHANGES = {f"notifications/{name}/list_changed": name for name in LIST_FILTERS}
_CLIENT_TASK_METHODS = ("tasks/get", "tasks/result", "tasks/cancel", "tasks/list")


class TaskOwner(NamedTuple):
    exchange: Exchange  # The request that created the task.
    progress_token: str | None


class Backend:
    def __init__(self, connect: Connector, config: LiveConfig, *, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.upstream = Upstream(
            connect, self._receive_message, self._reset_state, self._cancel_server_requests
        )
        self.subscriptions = Subscriptions(self.upstream)
        self.catalog = ToolCatalog(self._read_tool_page, config.compare_pins)
        self.sessions: dict[Session, None] = {}
        self.guarded_call_count = 0  # The approved calls that are running.
        self._config = config
        self._callers: set[str] = set()
        self._progress_routes: dict[str, Exchange] = {}
        self._task_owners: dict[str, TaskOwner] = {}
        self._server_requests: dict[Json, asyncio.Task[None]] = {}
        self._connection_count = 0
        config.catalogs.add(self.catalog)

    async def close(self) -> None:
        self._config.catalogs.discard(self.catalog)
        self._config.compare_pins()
        self.subscriptions.close()
        self._cancel_server_requests()
        await self.upstream.close()

    def add_session(self, session: Session) -> None:
        self.sessions[session] = None
        self._callers.add(session.caller)
        # `initialize` adds the other lists. A session that outlives a restart does not repeat it.
        self.subscriptions.subscribers[session] = Subscriber(session, None, {"tools"})

    def remove_session(self, session: Session) -> None:
        self.sessions.pop(session, None)
        self.subscriptions.remove_subscriber(session)

    async def send_request(
        self, exchange: Exchange, params: Message, headers: Mapping[str, str] | None = None
    ) -> Message:
        """Send `params` with the method and `_meta` of `exchange`, and return the response."""
        await self.upstream.wait_until_connected()
        exchange.is_forwarded = True
        meta = self._build_meta(exchange)
        token = None
        if meta.get("progressToken") is not None:
            # The tokens of two callers may be equal.
            token = meta["progressToken"] = secrets.token_hex(12)
            self._progress_routes[token] = exchange
        task_id = None
        try:
            params = params | {"_meta": meta} if meta else params
            response = await self.upstream.send_request(exchange.method, params, exchange, headers)
            task_id = get_created_task_id(exchange, response)
            return response
        finally:
            if task_id is not None:
                self._add_task(task_id, TaskOwner(exchange, token))
            elif token:
                self._progress_routes.pop(token, None)

    async def forward_request(
        self, exchange: Exchange, params: Message, headers: Mapping[str, str] | None = None
    ) -> Message:
        """Return the result of a request that needs no approval, or raise the server's error."""
        round_params = params
        for _ in range(limits.MAX_INPUT_ROUNDS):
            result = get_result(await self.send_request(exchange, round_params, headers))
            if result.get("resultType") != "input_required":
                return result
            self.check_input_requests(result)
            if exchange.is_stateless:
                return result
            round_params = params | await self.collect_input(exchange, result)
        message = f"the server asked for input more than {limits.MAX_INPUT_ROUNDS} times"
        raise RpcError(INTERNAL_ERROR, message)

    def check_input_requests(self, result: Message) -> None:
        for request in get_object(result, "inputRequests").values():
            method = request.get("method") if isinstance(request, dict) else None
            if SERVER_REQUEST_KINDS.get(str(method)) not in self._config.settings.server_requests:
                message = "denied: the server asked for input that the gate does not allow"
                raise RpcError(INTERNAL_ERROR, message)

    async def collect_input(self, exchange: Exchange, result: Message) -> Message:
        """Ask a client of a handshake revision. Returns the extra parameters of the retry."""
        responses = {}
        for key, request in get_object(result, "inputRequests").items():
            method = request["method"]
            if not _supports_request(exchange.session, method):
                raise RpcError(INTERNAL_ERROR, f"the server needs {method}, which the client lacks")
            params = request.get("params")
            if get_object(request, "params").get("mode") == "url":
                params = {"elicitationId": key} | params
            try:
                with exchange.allow_interruption():
                    response = await exchange.session.send_request(method, params, exchange)
            except asyncio.CancelledError:
                if exchange.ending is not Ending.STOPPING:
                    raise
                raise NoResponseError(
                    "the session closed while the server waited for input"
                ) from None
            if "result" not in response:
                raise RpcError(INTERNAL_ERROR, f"the client rejected the server's {method}")
            responses[key] = response["result"]
        retry_params = {"inputResponses": responses, "requestState": result.get("requestState")}
        return {name: value for name, value in retry_params.items() if value}

    def find_task(self, caller: str, task_id: Json) -> Exchange | None:
        """Return the request that created the task, if `caller` made it."""
        owner = self._task_owners.get(task_id) if isinstance(task_id, str) else None
        return owner.exchange if owner and owner.exchange.session.caller == caller else None

    def require_task(self, caller: str, task_id: Json) -> Exchange:
        if exchange := self.find_task(caller, task_id):
            return exchange
        raise RpcError(INVALID_PARAMS, "the task is not found")

    def _add_task(self, task_id: str, owner: TaskOwner) -> None:
        self._task_owners[task_id] = owner
        if len(self._task_owners) > limits.MAX_GATE_TASKS:
            oldest_owner = self._task_owners.pop(next(iter(self._task_owners)))
            self._progress_routes.pop(oldest_owner.progress_token or "", None)

    def _build_meta(self, exchange: Exchange) -> Message:
        meta = dict(exchange.meta)
        if RELATED_TASK_KEY in meta:
            task_id = get_object(meta, RELATED_TASK_KEY).get("taskId")
            self.require_task(exchange.session.caller, task_id)
            meta[RELATED_TASK_KEY] = {"taskId": task_id}
        if not self.upstream.server.is_stateless:
            return meta
        settings = self._config.settings
        if exchange.is_stateless:
            capabilities = get_object(meta, CAPABILITIES_KEY)
        else:
            client = exchange.session.client or ClientProfile(info={})
            capabilities = {
                kind: client.capabilities.get(kind) for kind in settings.server_requests
            }
            capabilities = {
                kind: value for kind, value in capabilities.items() if value is not None
            }
            meta[LOG_LEVEL_KEY] = exchange.session.log_level or "debug"
            if client.info:
                meta[CLIENT_INFO_KEY] = client.info
        is_input_blocked = exchange.is_guarded and not settings.allows_guarded_input
        allowed_kinds = frozenset() if is_input_blocked else settings.server_requests
        meta[CAPABILITIES_KEY] = filter_client_capabilities(capabilities, allowed_kinds)
        return meta

    async def _read_tool_page(self, params: Message) -> Message:
        """Read a page as the client would, since the list may depend on its capabilities."""
        meta = {CAPABILITIES_KEY: self.upstream.client.capabilities}
        return await self.upstream.send_request("tools/list", params | {"_meta": meta})

    def _reset_state(self) -> None:
        """Clear the state of the previous connection, and restore what clients have set."""
        self.catalog.invalidate()
        self.subscriptions.restore_subscriptions()
        self._connection_count += 1
        if self._connection_count == 1:
            return
        if not self.upstream.server.is_stateless:
            # A new session may give another caller's task the id of an old one.
            self._task_owners.clear()
            self._progress_routes.clear()
            for level in {session.log_level for session in self.sessions if session.log_level}:
                self.upstream.start_request("logging/setLevel", {"level": level})
        for list_name in LIST_FILTERS:
            self.subscriptions.publish_list_change(list_name)

    def _cancel_server_requests(self) -> None:
        for task in self._server_requests.values():
            task.cancel()

    def _receive_message(self, message: Message, origin: object) -> None:
        method = message["method"]
        params = get_object(message, "params")
        exchange = origin if isinstance(origin, Exchange) else None
        if "id" in message:
            self._receive_request(message, exchange)
        elif method == "notifications/progress":
            token = params.get("progressToken")
            route = self._progress_routes.get(token) if isinstance(token, str) else None
            if route and isinstance(params.get("progress"), int | float):
                route.forward_progress(params)
        elif method in _LIST_CHANGES:
            if _LIST_CHANGES[method] == "tools":
                self.catalog.invalidate()
            self.subscriptions.publish_list_change(_LIST_CHANGES[method])
        elif method == "notifications/resources/updated":
            uri = params.get("uri")
            if isinstance(uri, str) and self._config.settings.resources.matches_name(uri):
                self.subscriptions.publish_update(RESOURCES, uri, message)
        elif method == "notifications/tasks":
            self.subscriptions.publish_update(TASKS, str(params.get("taskId")), message)
        elif method == "notifications/subscriptions/acknowledged":
            if isinstance(origin, asyncio.Event):
                origin.set()
        elif method == "notifications/cancelled":
            request_id = params.get("requestId")
            if is_request_id(request_id) and request_id in self._server_requests:
                self._server_requests[request_id].cancel()
        elif params:
            self._route_notification(message, exchange)

    def _route_notification(self, message: Message, origin: Exchange | None) -> None:
        method = message["method"]
        is_elicitation_allowed = "elicitation" in self._config.settings.server_requests
        for session, exchange in self._find_recipients(message, origin):
            if method == "notifications/message":
                session.send_log(message, exchange)
            elif exchange and exchange.is_stateless:
                continue
            elif method == "notifications/tasks/status" or (
                method == "notifications/elicitation/complete" and is_elicitation_allowed
            ):
                session.send_message(message, exchange)

    def _find_recipients(
        self, message: Message, origin: Exchange | None
    ) -> list[tuple[Session, Exchange | None]]:
        """Return each session that `message` belongs to, with the request to send it with."""
        if origin:
            return [(origin.session, origin)]
        params = get_object(message, "params")
        related_task = get_object(params.get("_meta"), RELATED_TASK_KEY)
        owner = self._task_owners.get(str(related_task.get("taskId", params.get("taskId"))))
        if owner:
            sessions = [owner.exchange.session]
        elif not self.is_shared:
            sessions = list(self.sessions)
        elif len(self._callers) == 1:
            sessions = [session for session in self.sessions if session.caller in self._callers]
        else:
            return []
        recipients = [(session, _find_forwarded_exchange(session)) for session in sessions]
        return [recipient for recipient in recipients if recipient[1]] or recipients

    def _receive_request(self, request: Message, origin: Exchange | None) -> None:
        request_id = request["id"]
        if not is_request_id(request_id) or request_id in self._server_requests:
            return
        if request["method"] == "ping":
            self.upstream.send_message({"jsonrpc": "2.0", "id": request_id, "result": {}})
            return
        try:
            session, exchange = self._select_client(request, origin)
        except RpcError as error:
            self.upstream.send_message(error.build_response(request_id))
            return

        async def relay_request() -> None:
            response = await session.send_request(
                request["method"], request.get("params"), exchange
            )
            # The call may have started while the client was preparing its response.
            if self._is_input_blocked(request["method"], origin):
                response = _build_guarded_input_error().build_response(request_id)
            outcome = "result" if "result" in response else "error"
            reply = {"jsonrpc": "2.0", "id": request_id, outcome: response.get(outcome)}
            self.upstream.send_message(reply)

        task = asyncio.create_task(relay_request(), eager_start=True)
        self._server_requests[request_id] = task
        task.add_done_callback(lambda _: self._server_requests.pop(request_id))

    def _select_client(
        self, request: Message, origin: Exchange | None
    ) -> tuple[Session, Exchange | None]:
        """Return where to send a server's request, or raise the error to respond with."""
        method = request["method"]
        allowed_kinds = self._config.settings.server_requests
        is_allowed = SERVER_REQUEST_KINDS.get(method) in allowed_kinds or (
            method in _CLIENT_TASK_METHODS and "tasks" in self.upstream.client.capabilities
        )
        recipients = self._find_recipients(request, origin)
        if not is_allowed or not allowed_kinds or self.is_shared or not recipients:
            raise RpcError(METHOD_NOT_FOUND, "the gate does not forward this request")
        session, exchange = recipients[0]
        is_stateless = exchange and exchange.is_stateless and session.client is None
        if is_stateless or (session.client and not _supports_request(session, method)):
            raise RpcError(METHOD_NOT_FOUND, "the client does not support this request")
        if self._is_input_blocked(method, origin):
            raise _build_guarded_input_error()
        if len(self._server_requests) >= limits.MAX_GATE_OPEN_REQUESTS:
            raise RpcError(INTERNAL_ERROR, "too many requests wait for the client")
        return session, exchange

    def _is_input_blocked(self, method: str, origin: Exchange | None) -> bool:
        """Return whether the response could change what an approved call does."""
        if method == "roots/list" or self._config.settings.allows_guarded_input:
            return False
        if origin and origin.method != "tasks/result":
            return origin.is_guarded
        return self.guarded_call_count > 0


def get_created_task_id(exchange: Exchange, response: Message) -> str | None:
    result = get_object(response, "result")
    if result.get("resultType") == "task":
        task_id = result.get("taskId")
    else:
        task_id = get_object(result, "task").get("taskId") if "task" in exchange.params else None
    return task_id if isinstance(task_id, str) else None


def _find_forwarded_exchange(session: Session) -> Exchange | None:
    forwarded = (item for item in reversed(session.exchanges) if item.is_forwarded and item.is_open)
    return next(forwarded, None)


def _supports_request(session: Session, method: str) -> bool:
    capability = SERVER_REQUEST_KINDS.get(method, "tasks")
    return session.client is not None and capability in session.client.capabilities


def _build_guarded_input_error() -> RpcError:
    return RpcError(METHOD_NOT_FOUND, "the gate forwards no input while an approved call runs")
