"""Identifies the framework that called a guarded function, and reports to it in its own terms.

The direct caller matters, not the enclosing run: a tool's own code that calls a guarded helper must
get an exception, or it would continue as if the helper had run.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from vera.decorator.framework import Framework
from vera.decorator.langgraph_adapter import LangGraph
from vera.decorator.openai_agents_adapter import OpenAIAgents
from vera.decorator.pydantic_ai_adapter import PydanticAI
from vera.errors import AwaitingAssent, VeraError

FRAMEWORKS = (PydanticAI(), LangGraph(), OpenAIAgents())
_EXECUTOR_MODULE = "concurrent.futures.thread"
_VARIADIC_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@dataclass(frozen=True)
class Caller:
    """`frame` made the call. `framework` is None unless that frame is a framework's."""

    framework: Framework | None = None
    frame: FrameType | None = None

    def is_injected(self, index: int, annotation: Any, value: object) -> bool:
        """Return whether a framework supplied the argument `value`, so that no model chose it."""
        if self.framework is not None:
            return self.framework.is_context(index, value) or self.framework.is_injected(annotation)
        # A tool may pass its context to a guarded helper.
        return any(item.is_imported() and item.is_context(index, value) for item in FRAMEWORKS)

    def report_error(self, error: VeraError, wrapper: Callable[..., Any], defer: bool) -> Any:
        """Return the tool result for a call of `wrapper` that did not run, or raise."""
        framework = self.framework or self._find_submitting_framework(wrapper)
        if framework is None or self.frame is None:
            raise error
        if isinstance(error, AwaitingAssent):
            if defer:
                framework.defer_call(error)
            text = f"pending, {error}"
        else:
            text = f"not run, {error}"
        if error.hint:
            text += f"\nhint: {error.hint}"
        return framework.build_result(text, self.frame)

    def _find_submitting_framework(self, wrapper: Callable[..., Any]) -> Framework | None:
        if self.frame is None or self.frame.f_globals.get("__name__") != _EXECUTOR_MODULE:
            return None
        frameworks = filter(Framework.is_imported, FRAMEWORKS)
        return next((item for item in frameworks if item.is_running_tool(wrapper)), None)


def find_caller() -> Caller:
    """Return the caller of the function that calls this one. It affects no approval."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        module = frame.f_globals.get("__name__")
        for framework in FRAMEWORKS:
            if module in framework.calling_modules and framework.is_imported():
                return Caller(framework, frame)
        if not _is_decorator_frame(frame):
            break
        frame = frame.f_back
    return Caller(None, frame)


def _is_decorator_frame(frame: FrameType) -> bool:
    """Return whether `frame` runs a closure with the signature `(*args, **kwargs)`."""
    code = frame.f_code
    is_variadic = code.co_flags & _VARIADIC_FLAGS == _VARIADIC_FLAGS
    return is_variadic and code.co_argcount == 0 and bool(code.co_freevars)
