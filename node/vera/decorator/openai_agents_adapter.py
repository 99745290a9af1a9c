"""The adapter for the OpenAI Agents SDK."""

from collections.abc import Callable
from typing import Any

lazy from agents import FunctionSpanData, FunctionTool, RunContextWrapper, get_current_span

from vera.decorator.framework import Framework, list_instances, list_wrapped_functions


class OpenAIAgents(Framework):
    tool_module = "agents.tool"
    tool_class_name = "FunctionTool"
    calling_modules = ("agents.tool", "agents.util._asyncio_tasks")

    def is_running_tool(self, function: Callable[..., Any]) -> bool:
        # The SDK calls a sync tool with `asyncio.to_thread`, which leaves no frame of the SDK's.
        span = get_current_span()  # It exists even with tracing disabled.
        if span is None or not isinstance(span.span_data, FunctionSpanData):
            return False
        span_name = f".{span.span_data.name}"  # It may start with a namespace.
        return any(
            span_name.endswith(f".{tool.name}") and function in list_wrapped_functions(tool)
            for tool in list_instances(FunctionTool)
        )

    def is_context(self, index: int, value: object) -> bool:
        # At any other index, the SDK would build the object from the model's arguments.
        return index == 0 and isinstance(value, RunContextWrapper)
