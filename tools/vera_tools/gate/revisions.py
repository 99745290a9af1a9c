"""The revisions of MCP, and the differences between them that the gate translates.

A *handshake* revision opens a session with `initialize`. In a *stateless* revision, each request
carries its version and the client's capabilities in `_meta`.
"""

from collections.abc import Container
from dataclasses import dataclass, field
lazy from importlib.metadata import version as get_package_version

from vera.policy.proxy_settings import ProxySettings
from vera.wire.canonical import Json
from vera_tools.gate.jsonrpc import Message, get_object

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"
ENVELOPE_KEYS = (VERSION_KEY, CAPABILITIES_KEY, CLIENT_INFO_KEY, LOG_LEVEL_KEY)

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
# The gate forwards the methods of these extensions. The second one adds no method.
_EXTENSIONS = (TASKS_EXTENSION, "io.modelcontextprotocol/ui")

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

# Each request that a server can send, with its name in capabilities and in the configuration.
SERVER_REQUEST_KINDS = {
    "roots/list": "roots",
    "sampling/createMessage": "sampling",
    "elicitation/create": "elicitation",
}
_CACHEABLE_METHODS = (
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/read",
)


@dataclass(frozen=True)
class ClientProfile:
    """What the gate tells a server about its client. `capabilities` is already filtered."""

    version: str = STATELESS_VERSION
    capabilities: Message = field(default_factory=dict)
    info: Json = None

    def get_info(self) -> Message:
        return self.info if isinstance(self.info, dict) else build_gate_info()


@dataclass(frozen=True)
class ServerProfile:
    version: str
    result: Message  # The result of `initialize` or `server/discover`.

    @property
    def is_stateless(self) -> bool:
        return self.version == STATELESS_VERSION

    @property
    def capabilities(self) -> Message:
        return get_object(self.result, "capabilities")

    def get_info(self) -> Message:
        info = get_object(self.result, "serverInfo")
        return info or get_object(self.result.get("_meta"), SERVER_INFO_KEY) or build_gate_info()

    def has_feature(self, capability: str, feature: str) -> bool:
        return get_object(self.capabilities, capability).get(feature) is True


def build_gate_info() -> Message:
    return {"name": "vera-gate", "version": get_package_version("vera-node")}


def filter_client_capabilities(capabilities: Message, allowed_kinds: Container[str]) -> Message:
    """Keep only the capabilities whose requests the gate forwards."""
    filtered = {
        kind: capabilities[kind]
        for kind in SERVER_REQUEST_KINDS.values()
        if kind in allowed_kinds and kind in capabilities
    }
    tasks = get_object(capabilities, "tasks")
    task_requests = get_object(tasks, "requests")
    if requests := {kind: task_requests[kind] for kind in filtered if kind in task_requests}:
        filtered["tasks"] = tasks | {"requests": requests}
    if extensions := _filter_extensions(capabilities):
        filtered["extensions"] = extensions
    return filtered


def filter_server_capabilities(
    server: ServerProfile, settings: ProxySettings, *, is_client_stateless: bool
) -> Message:
    """Return the capabilities that the gate serves to a client."""
    served_names = ["tools", "logging"]
    if settings.resources:
        served_names += ["resources", "completions"]
    if settings.prompts:
        served_names += ["prompts", "completions"]
    is_translated = server.is_stateless != is_client_stateless
    if not is_translated:
        served_names.append("tasks")
    capabilities = server.capabilities
    served = {name: get_object(capabilities, name) for name in capabilities if name in served_names}
    # A reload of the configuration changes these lists, even if the server's never change.
    for name in ("tools", "resources", "prompts"):
        if name in served:
            served[name] = served[name] | {"listChanged": True}
    extensions = _filter_extensions(capabilities)
    if is_translated:
        extensions.pop(TASKS_EXTENSION, None)
    if extensions:
        served["extensions"] = extensions
    return served


def _filter_extensions(capabilities: Message) -> Message:
    extensions = get_object(capabilities, "extensions")
    return {name: extensions[name] for name in _EXTENSIONS if name in extensions}


def convert_to_stateless(method: str, result: Message) -> Message:
    """Add the fields that the stateless revision requires, where `result` lacks them."""
    result.setdefault("resultType", "complete")
    if method in _CACHEABLE_METHODS and result["resultType"] == "complete":
        result.setdefault("ttlMs", 0)
        result.setdefault("cacheScope", "private")
    return result


def convert_to_handshake(result: Message) -> Message:
    """Remove the fields of a stateless result that no handshake revision defines."""
    for name in ("resultType", "ttlMs", "cacheScope"):
        result.pop(name, None)
    meta = get_object(result, "_meta")
    meta.pop(SERVER_INFO_KEY, None)
    if not meta:
        result.pop("_meta", None)
    if not isinstance(result.get("structuredContent", {}), dict):
        del result["structuredContent"]
    return result


def is_level_enabled(level: Json, minimum_level: Json) -> bool:
    if level not in LOG_LEVELS or minimum_level not in LOG_LEVELS:
        return False
    return LOG_LEVELS.index(level) >= LOG_LEVELS.index(minimum_level)
