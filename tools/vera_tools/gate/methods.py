"""Handles each request of a client other than `tools/call`. spec/mcp-proxy.md lists them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from vera.gate.service import Gate
from vera.policy.proxy_settings import NamePatterns
from vera_tools.gate.backend import Backend
from vera_tools.gate.catalog import fetch_list
from vera_tools.gate.jsonrpc import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Message,
    RpcError,
    get_object,
)
from vera_tools.gate.live_config import LiveConfig
from vera_tools.gate.revisions import (
    HANDSHAKE_VERSIONS,
    SERVER_INFO_KEY,
    STATELESS_VERSION,
    SUBSCRIPTION_KEY,
    filter_server_capabilities,
)
from vera_tools.gate.session import Ending, Exchange
from vera_tools.gate.subscriptions import LIST_FILTERS, RESOURCES, TASKS, Subscriber
from vera_tools.gate.tool_definitions import present_tools

type Handler = Callable[[Backend, Exchange], Awaitable[Message]]


class Methods:
    def __init__(self, gate: Gate, config: LiveConfig) -> None:
        self._gate = gate
        self._config = config
        self.handlers: dict[str, Handler] = {
            "initialize": self._initialize,
            "server/discover": self._discover,
            "ping": self._ping,
            "logging/setLevel": self._set_log_level,
            "tools/list": self._list_tools,
            "prompts/list": partial(self._list_items, "prompts", "name"),
            "prompts/get": self._get_prompt,
            "resources/list": partial(self._list_items, "resources", "uri"),
            "resources/templates/list": partial(
                self._list_items, "resourceTemplates", "uriTemplate"
            ),
            "resources/read": self._read_resource,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
            "subscriptions/listen": self._listen,
            "completion/complete": self._complete,
            "tasks/list": self._list_tasks,
            "tasks/get": self._forward_task_request,
            "tasks/result": self._forward_task_request,
            "tasks/cancel": self._forward_task_request,
            "tasks/update": self._forward_task_request,
        }

    def _build_capabilities(self, backend: Backend, exchange: Exchange) -> Message:
        return filter_server_capabilities(
            backend.upstream.server,
            self._config.settings,
            is_client_stateless=exchange.is_stateless,
        )

    async def _initialize(self, backend: Backend, exchange: Exchange) -> Message:
        server = backend.upstream.server
        requested_version = exchange.params["protocolVersion"]
        if requested_version not in HANDSHAKE_VERSIONS:
            requested_version = HANDSHAKE_VERSIONS[-1]
        capabilities = self._build_capabilities(backend, exchange)
        subscriber = _get_session_subscriber(backend, exchange)
        subscriber.lists = {name for name in LIST_FILTERS if name in capabilities}
        return _copy_description(server.result) | {
            "protocolVersion": min(requested_version, server.version),
            "capabilities": capabilities,
            "serverInfo": server.get_info(),
        }

    async def _discover(self, backend: Backend, exchange: Exchange) -> Message:
        server = backend.upstream.server
        has_session_features = (
            "tasks" in server.capabilities
            or "logging" in server.capabilities
            or self._config.settings.server_requests
        )
        # The client then uses `initialize`, as it would directly, and loses nothing in translation.
        if not server.is_stateless and has_session_features:
            raise RpcError(METHOD_NOT_FOUND, "Method not found: the server needs `initialize`")
        return _copy_description(server.result) | {
            "supportedVersions": [STATELESS_VERSION],
            "capabilities": self._build_capabilities(backend, exchange),
            "_meta": get_object(server.result, "_meta") | {SERVER_INFO_KEY: server.get_info()},
        }

    async def _ping(self, backend: Backend, exchange: Exchange) -> Message:
        if backend.upstream.server.is_stateless:
            return {}
        return await backend.forward_request(exchange, {})

    async def _set_log_level(self, backend: Backend, exchange: Exchange) -> Message:
        result = {}
        if not backend.upstream.server.is_stateless:
            result = await backend.forward_request(exchange, exchange.params)
        exchange.session.log_level = exchange.params["level"]
        return result

    async def _list_tools(self, backend: Backend, exchange: Exchange) -> Message:
        _reject_cursor(exchange)
        result = await backend.catalog.fetch_tools(partial(backend.send_request, exchange))
        policy = self._gate.config.policy
        tools = present_tools(result["tools"], policy, is_stateless=exchange.is_stateless)
        return result | {"tools": tools}

    async def _list_items(
        self, field: str, name_field: str, backend: Backend, exchange: Exchange
    ) -> Message:
        _reject_cursor(exchange)
        settings = self._config.settings
        patterns = settings.prompts if field == "prompts" else settings.resources
        if not patterns:
            return {field: []}
        result = await fetch_list(partial(backend.send_request, exchange), field)
        items = [item for item in result[field] if patterns.matches_name(item[name_field])]
        return result | {field: items}

    async def _get_prompt(self, backend: Backend, exchange: Exchange) -> Message:
        _require_listed(self._config.settings.prompts, exchange.params["name"], "prompt")
        return await backend.forward_request(exchange, exchange.params)

    async def _read_resource(self, backend: Backend, exchange: Exchange) -> Message:
        _require_listed(self._config.settings.resources, exchange.params["uri"], "resource")
        return await backend.forward_request(exchange, exchange.params)

    async def _complete(self, backend: Backend, exchange: Exchange) -> Message:
        reference = exchange.params["ref"]
        settings = self._config.settings
        if reference["type"] == "ref/prompt":
            _require_listed(settings.prompts, reference["name"], "prompt")
            fields = ["type", "name", "title"]
        else:
            _require_listed(settings.resources, reference["uri"], "resource")
            fields = ["type", "uri"]
        reference = {name: reference[name] for name in fields if name in reference}
        return await backend.forward_request(exchange, exchange.params | {"ref": reference})

    async def _subscribe(self, backend: Backend, exchange: Exchange) -> Message:
        uri = exchange.params["uri"]
        _require_listed(self._config.settings.resources, uri, "resource")
        subscriber = _get_session_subscriber(backend, exchange)
        await backend.subscriptions.add_topic(subscriber, (RESOURCES, uri))
        return {}

    async def _unsubscribe(self, backend: Backend, exchange: Exchange) -> Message:
        subscriber = _get_session_subscriber(backend, exchange)
        backend.subscriptions.remove_topic(subscriber, (RESOURCES, exchange.params["uri"]))
        return {}

    async def _listen(self, backend: Backend, exchange: Exchange) -> Message:
        """Acknowledge the part of the filter that is served, and stay open until the end."""
        if exchange.channel.send is None:
            raise RpcError(INVALID_PARAMS, "subscriptions/listen needs Accept: text/event-stream")
        served_filter = self._restrict_filter(backend, exchange)
        subscriber = Subscriber(exchange.session, exchange, set())
        backend.subscriptions.subscribers[exchange] = subscriber
        try:
            with exchange.allow_interruption():
                for kind in (RESOURCES, TASKS):
                    for name in served_filter.get(kind, ()):
                        await backend.subscriptions.add_topic(subscriber, (kind, name))
                subscriber.lists = {
                    name for name, key in LIST_FILTERS.items() if key in served_filter
                }
                subscriber.acknowledge_filter(served_filter)
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            if exchange.ending is not Ending.STOPPING:
                raise
        finally:
            backend.subscriptions.remove_subscriber(exchange)
        return {"_meta": {SUBSCRIPTION_KEY: exchange.request_id}}

    def _restrict_filter(self, backend: Backend, exchange: Exchange) -> Message:
        requested = exchange.params["notifications"]
        capabilities = self._build_capabilities(backend, exchange)
        served: Message = {
            key: requested.get(key) is True and name in capabilities
            for name, key in LIST_FILTERS.items()
        }
        if get_object(capabilities, "resources").get("subscribe"):
            uris = requested.get(RESOURCES) or []
            served[RESOURCES] = list(filter(self._config.settings.resources.matches_name, uris))
        if backend.upstream.server.is_stateless:
            task_ids = requested.get(TASKS) or []
            caller = exchange.session.caller
            served[TASKS] = [item for item in task_ids if backend.find_task(caller, item)]
        return {key: value for key, value in served.items() if value}

    async def _list_tasks(self, backend: Backend, exchange: Exchange) -> Message:
        _reject_cursor(exchange)
        result = await fetch_list(partial(backend.send_request, exchange), "tasks")
        caller = exchange.session.caller
        tasks = [task for task in result["tasks"] if backend.find_task(caller, task["taskId"])]
        return result | {"tasks": tasks}

    async def _forward_task_request(self, backend: Backend, exchange: Exchange) -> Message:
        creator = backend.require_task(exchange.session.caller, exchange.params["taskId"])
        settings = self._config.settings
        if exchange.method == "tasks/update" and (
            not settings.server_requests
            or (creator.is_guarded and not settings.allows_guarded_input)
        ):
            raise RpcError(INVALID_PARAMS, "denied: the gate forwards no input to this task")
        result = await backend.forward_request(exchange, exchange.params)
        backend.check_input_requests(result)
        return result


def _get_session_subscriber(backend: Backend, exchange: Exchange) -> Subscriber:
    if subscriber := backend.subscriptions.subscribers.get(exchange.session):
        return subscriber
    raise RpcError(INVALID_REQUEST, "the session is closed")


def _copy_description(result: Message) -> Message:
    """Return the fields of a handshake's result that every revision has."""
    return {name: result[name] for name in ("instructions", "_meta") if result.get(name)}


def _reject_cursor(exchange: Exchange) -> None:
    if exchange.params.get("cursor"):
        raise RpcError(INVALID_PARAMS, "the cursor is invalid: the gate's lists have one page")


def _require_listed(patterns: NamePatterns, name: str, noun: str) -> None:
    if not patterns.matches_name(name):
        raise RpcError(INVALID_PARAMS, f"denied: the gate does not list that {noun}")
