"""The adapter for LangGraph, whose tools are those of LangChain."""

import sys
from types import FrameType
from typing import Any, get_args

lazy from langchain_core.callbacks import BaseCallbackManager
lazy from langchain_core.runnables import RunnableConfig, ensure_config
lazy from langchain_core.tools import InjectedToolCallId
lazy from langgraph.prebuilt import InjectedState, ToolRuntime
lazy from langgraph.store.base import BaseStore
lazy from langgraph.types import interrupt

from vera.decorator.framework import Framework, describe_pending_call
from vera.errors import AwaitingAssent


class LangGraph(Framework):
    tool_module = "langchain_core.tools.base"
    tool_class_name = "BaseTool"
    calling_modules = ("langchain_core.tools.structured", "langchain_core.tools.simple")

    def is_context(self, index: int, value: object) -> bool:
        if isinstance(value, BaseCallbackManager):
            return True
        return _has_tool_node() and isinstance(value, ToolRuntime | BaseStore)

    def is_injected(self, annotation: Any) -> bool:
        if annotation is RunnableConfig or _has_marker(annotation, InjectedToolCallId):
            return True
        # `ToolNode` discards a model's value for injected state, and `tool.invoke` does not.
        is_in_tool_node = "lc_tool_call_id" in ensure_config()["metadata"]
        return is_in_tool_node and _has_tool_node() and _has_marker(annotation, InjectedState)

    def defer_call(self, pending: AwaitingAssent) -> None:
        if not _can_interrupt(ensure_config()):
            return
        # `interrupt` returns the value of each earlier resume, which is no vote, and then raises.
        while True:
            interrupt(describe_pending_call(pending))

    def build_result(self, text: str, frame: FrameType) -> Any:
        response_format = getattr(frame.f_locals.get("self"), "response_format", None)
        return (text, None) if response_format == "content_and_artifact" else text


def _has_tool_node() -> bool:
    """LangChain's tools also work without LangGraph installed."""
    return "langgraph.prebuilt" in sys.modules


def _has_marker(annotation: Any, marker: type) -> bool:
    return any(item is marker or isinstance(item, marker) for item in get_args(annotation)[1:])


def _can_interrupt(config: RunnableConfig) -> bool:
    """Return whether the graph can resume, and would then repeat no other tool call."""
    configurable = config["configurable"]
    if not configurable.get("__pregel_checkpointer"):
        return False
    # A resumed node starts again. `Send` gives each call its own task, and an edge does not.
    if "__pregel_push" in config["metadata"].get("langgraph_triggers", ()):
        return True
    messages = configurable["__pregel_read"](["messages"]).get("messages", ())
    for message in reversed(messages):
        if tool_calls := getattr(message, "tool_calls", None):
            return len(tool_calls) == 1
    return False
