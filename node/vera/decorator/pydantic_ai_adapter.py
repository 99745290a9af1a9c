"""The adapter for pydantic-ai."""

import gc
from collections.abc import Callable
from typing import Any, NoReturn

lazy from pydantic_ai import ApprovalRequired, RunContext, Tool

from vera.decorator.framework import (
    Framework,
    build_order_error,
    describe_pending_call,
    list_instances,
    list_wrapped_functions,
)
from vera.errors import AwaitingAssent


class PydanticAI(Framework):
    tool_module = "pydantic_ai.tools"
    tool_class_name = "Tool"
    calling_modules = ("pydantic_ai._function_schema", "pydantic_ai._utils")

    def check_decorator_order(self, function: Callable[..., Any]) -> None:
        super().check_decorator_order(function)
        if not _find_registered_tools(function):
            return
        gc.collect()  # The tools may belong to an agent that no longer exists.
        tools = _find_registered_tools(function)
        if not tools:
            return
        subject = f"the function of the registered tool {tools[0].name!r}"

        def reject_call(*args: Any, **kwargs: Any) -> NoReturn:
            raise build_order_error(subject)

        # In a notebook, the agent and its unguarded tool outlive the error.
        for tool in tools:
            tool.function = tool.function_schema.function = reject_call
        raise build_order_error(subject)

    def is_context(self, index: int, value: object) -> bool:
        return isinstance(value, RunContext)

    def defer_call(self, pending: AwaitingAssent) -> None:
        # `ctx.tool_call_approved` is never read: a resumed call goes through the gate again.
        raise ApprovalRequired(describe_pending_call(pending))


def _find_registered_tools(function: Callable[..., Any]) -> list[Any]:
    """Return the tools that call `function`, or a function that it wraps.

    `@agent.tool` registers a function and returns it unchanged, so only the heap has a record.
    """
    function_ids = set(map(id, list_wrapped_functions(function)))
    tools = list_instances(Tool)
    return [tool for tool in tools if id(getattr(tool, "function", None)) in function_ids]
