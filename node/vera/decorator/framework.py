"""What `guarded` needs to know about an agent framework."""

import gc
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

from vera.errors import AwaitingAssent, InputError


class Framework:
    """An adapter. Only `is_imported` may be called before the application imports the framework."""

    tool_module: ClassVar[str]  # The module that defines the framework's tool class.
    tool_class_name: ClassVar[str]
    calling_modules: ClassVar[tuple[str, ...]]  # The modules that call a tool's function.

    def is_imported(self) -> bool:
        return hasattr(sys.modules.get(self.tool_module), self.tool_class_name)

    def check_decorator_order(self, function: Callable[..., Any]) -> None:
        """Raise `InputError` if the framework has already made a tool of `function`."""
        if isinstance(function, getattr(sys.modules[self.tool_module], self.tool_class_name)):
            raise build_order_error(f"a {type(function).__name__}")

    def is_running_tool(self, function: Callable[..., Any]) -> bool:
        """Return whether the framework submitted `function` itself to the current worker thread."""
        return False

    def is_context(self, index: int, value: object) -> bool:
        """Return whether `value`, the argument at `index`, is an object of the framework's own."""
        raise NotImplementedError

    def is_injected(self, annotation: Any) -> bool:
        """Return whether the framework, in the current call, overwrites such a parameter."""
        return False

    def defer_call(self, pending: AwaitingAssent) -> None:
        """Raise the exception that suspends the run, or return if the run cannot be suspended."""

    def build_result(self, text: str, frame: FrameType) -> Any:
        """Return the tool result that gives `text` to the model. `frame` called the tool."""
        return text


def list_instances[T](instance_class: type[T]) -> list[T]:
    """Scan the heap. No framework has a registry of its tools."""
    return [item for item in gc.get_objects() if issubclass(type(item), instance_class)]


def list_wrapped_functions(function: Any) -> list[Any]:
    """Return `function` and each function that it wraps."""
    wrappers: list[Any] = []
    innermost = inspect.unwrap(function, stop=wrappers.append)
    return [*wrappers, innermost]


def build_order_error(subject: str) -> InputError:
    return InputError(
        f"`guarded` was applied to {subject}, so the framework would call the unguarded function",
        "put @guarded(...) below the framework's decorator, directly above `def`",
    )


def describe_pending_call(pending: AwaitingAssent) -> dict[str, Any]:
    """Return the data that the application receives with a deferred call."""
    return {"kind": pending.kind, "proposal": pending.proposal, "message": pending.message}
