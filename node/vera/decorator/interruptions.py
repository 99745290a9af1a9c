"""Defers a pending call in the OpenAI Agents SDK, where a tool's function cannot suspend a run."""

import copy
import inspect
import json
from collections.abc import Callable
from typing import Any

lazy from agents import FunctionTool, RunContextWrapper, RunState, ToolApprovalItem
lazy from agents.function_schema import function_schema

from vera.decorator.callers import Caller
from vera.decorator.function_guard import FunctionGuard, guards_by_wrapper
from vera.decorator.openai_agents_adapter import OpenAIAgents
from vera.errors import AwaitingAssent, InputError, VeraError


class _ApprovalCheck:
    """A tool's `needs_approval`. It consumes no approval: the guarded function does that."""

    def __init__(self, function: Callable[..., Any], guard: FunctionGuard) -> None:
        self._guard = guard
        self._schema = function_schema(function, use_docstring_info=False, strict_json_schema=False)

    async def __call__(self, context: object, arguments: dict[str, Any], call_id: str) -> bool:
        return await self.find_pending_proposal(json.dumps(arguments)) is not None

    async def find_pending_proposal(self, arguments_json: str) -> str | None:
        """Propose the call if necessary, and return the proposal's digest while it is open."""
        try:
            fields = self._schema.params_pydantic_model.model_validate(json.loads(arguments_json))
            args, kwargs = self._schema.to_call_args(fields)
            if self._schema.takes_context:
                args.insert(0, RunContextWrapper(None))
            call = self._guard.binder.bind_call(args, kwargs, Caller(OpenAIAgents()))
            if self._guard.requires_approval(call):
                await self._guard.authorize_in_thread(call)
        except AwaitingAssent as pending:
            return pending.proposal
        except VeraError, ValueError:
            pass  # The invocation meets the same error, and reports it to the model.
        return None


def interrupt_when_pending(tool: FunctionTool) -> FunctionTool:
    """Return a copy of `tool` that interrupts the run while the council has not decided a call.

    `tool` is the result of `function_tool` for a guarded function.
    """
    function: Any = getattr(tool, "__wrapped__", None)
    guard = guards_by_wrapper.get(function) if inspect.isfunction(function) else None
    if guard is None or not isinstance(tool, FunctionTool):
        raise InputError(
            "`interrupt_when_pending` takes the FunctionTool of a guarded function",
            "the order is @interrupt_when_pending, @function_tool, @guarded(...), `def`",
        )
    if tool.needs_approval is not False:
        raise InputError(f"the tool {tool.name!r} already sets `needs_approval`")

    # With its own invoker, the SDK interrupts without calling `needs_approval` whenever validation
    # changes an argument, as it does for a default or a pydantic model.
    async def invoke_tool(context: Any, arguments_json: str) -> Any:
        return await tool.on_invoke_tool(context, arguments_json)

    deferring_tool = copy.copy(tool)
    deferring_tool.on_invoke_tool = invoke_tool
    deferring_tool.needs_approval = _ApprovalCheck(function, guard)
    return deferring_tool


async def resolve_interruptions(state: RunState[Any, Any]) -> list[str]:
    """Let each call in `state` resume if the council has decided it, whether for or against.

    Returns the digests of the proposals that are still open. Other tools' interruptions remain.
    """
    open_proposals = []
    for interruption in state.get_interruptions():
        check = _find_approval_check(interruption)
        if check is None:
            continue
        if proposal := await check.find_pending_proposal(interruption.arguments or "{}"):
            open_proposals.append(proposal)
        else:
            state.approve(interruption)
    return open_proposals


def _find_approval_check(interruption: ToolApprovalItem) -> _ApprovalCheck | None:
    for tool in interruption.agent.tools:
        if isinstance(tool, FunctionTool) and tool.qualified_name == interruption.qualified_name:
            return tool.needs_approval if isinstance(tool.needs_approval, _ApprovalCheck) else None
    return None
