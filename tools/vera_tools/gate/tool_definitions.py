"""What a tool's definition means for listing it and for calling it."""

from collections.abc import Mapping

lazy from mcp.shared.inbound import find_invalid_x_mcp_header, mcp_param_headers, x_mcp_header_map

from vera.policy.evaluation import can_permit_tool, list_approval_requirements
from vera.policy.model import RequireApproval
from vera.policy.rules import CallPolicy
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.gate.backend import Backend
from vera_tools.gate.catalog import warn_once
from vera_tools.gate.jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Message,
    RpcError,
    encode_payload,
    get_object,
)
from vera_tools.gate.session import Exchange

_APPROVAL_NOTICE = "[{} a council's approval. If it is pending, repeat it unchanged later.] "


def present_tools(tools: list[Message], policy: CallPolicy, *, is_stateless: bool) -> list[Message]:
    """Return the tools that a client may call, with a notice on those that need approval."""
    for name in policy.tool_names - {tool["name"] for tool in tools}:
        warn_once(
            f"the configuration lists the tool {quote_untrusted(name)}, which the server lacks"
        )
    presented_tools = []
    for tool in tools:
        name = tool["name"]
        if not policy.is_observing and not can_permit_tool(policy, name):
            continue
        tool = dict(tool)
        if not policy.is_observing and list_approval_requirements(policy, name):
            is_always = isinstance(policy.tool_decisions.get(name), RequireApproval)
            notice = _APPROVAL_NOTICE.format("Each call needs" if is_always else "A call may need")
            tool["description"] = notice + tool.get("description", "")
        # A handshake revision allows only an object, and its clients reject the whole list.
        if not is_stateless and get_object(tool, "outputSchema").get("type") != "object":
            tool.pop("outputSchema", None)
        presented_tools.append(tool)
    return presented_tools


def build_unknown_tool_error(name: str) -> RpcError:
    return RpcError(INVALID_PARAMS, f"Unknown tool: {quote_untrusted(name)}")


async def require_callable_tool(backend: Backend, exchange: Exchange) -> None:
    """Ask the server for its tools, and raise `RpcError` unless it can run the call."""
    await backend.catalog.refresh(0)
    name = exchange.params["name"]
    if name not in backend.catalog.tools:
        raise build_unknown_tool_error(name)
    task_support = get_object(backend.catalog.tools[name], "execution").get("taskSupport")
    if task_support == "required" and "task" not in exchange.params:
        raise RpcError(METHOD_NOT_FOUND, f"the tool {quote_untrusted(name)} runs only as a task")


def build_param_headers(
    backend: Backend, name: str, arguments: Mapping[str, Json]
) -> dict[str, str]:
    """Return the HTTP headers in which a stateless server expects some of `arguments`."""
    if not backend.upstream.server.is_stateless:
        return {}
    schema = get_object(backend.catalog.tools.get(name), "inputSchema")
    if b'"x-mcp-header"' not in encode_payload(schema) or find_invalid_x_mcp_header(schema):
        return {}
    return mcp_param_headers(x_mcp_header_map(schema), arguments)
