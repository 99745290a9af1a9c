"""`guarded`: runs a function only if its policy allows the call or a council has approved it."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Collection
from functools import wraps
from typing import Any, cast

from vera.activity.recorder import CallRecord
from vera.capability.enforcer import EnforcementResult, ReceiptEvent
from vera.decorator.callers import FRAMEWORKS, find_caller
from vera.decorator.function_guard import FunctionGuard, guards_by_wrapper, load_config
from vera.decorator.parameters import InvalidArguments, ParameterBinder
from vera.errors import Denied, InputError
from vera.gate.async_start import start_unless_cancelled
from vera.gate.function_identity import identify_function
from vera.gate.service import Gate, RunningCall
from vera.node import Node
from vera.policy.config import GateConfig


def guarded[F: Callable[..., Any]](
    node: Node,
    *,
    council: str | None = None,
    rule: str | None = None,
    wait_seconds: float | None = None,
    name: str | None = None,
    config: GateConfig | str | os.PathLike[str] | None = None,
    exclude: Collection[str] = (),
    defer: bool = False,
) -> Callable[[F], F]:
    """For each call, require the approval of `council` under `rule`, or apply `config`'s policy.

    A call that does not run raises `AwaitingAssent` or `Denied`. If an agent framework made the
    call, the model receives the reason as the tool's result instead.

    `name` distinguishes functions that share their code, such as closures and bound methods.
    `exclude` names parameters that voters do not see, which the model must be unable to choose.
    With `defer`, a pending call suspends the framework's run, and `wait_seconds` defaults to 0.
    """
    if not isinstance(node, Node):
        message = f"the first argument of `guarded` must be a Node, not a {type(node).__name__}"
        raise InputError(message, "write @guarded(node, ...); for an AsyncNode, pass node.blocking")
    if defer and wait_seconds is None:
        wait_seconds = 0
    protected_paths = [] if isinstance(config, GateConfig | None) else [os.path.abspath(config)]

    def decorate_function(function: F) -> F:
        _check_function(function)
        binder = ParameterBinder(function, exclude)
        identity = name or identify_function(
            function, node.node_directory.signer, has_excluded=bool(exclude)
        )
        tool = name or function.__name__
        gate_config = load_config(tool, council, rule, config, wait_seconds)
        guard = FunctionGuard(node, gate_config, tool, identity, binder, protected_paths)
        if config is None:
            guard.get_gate()  # Every call needs the council, so report an unknown one now.
        build_wrapper = _wrap_async if inspect.iscoroutinefunction(function) else _wrap_blocking
        wrapper = build_wrapper(function, guard, defer)
        guards_by_wrapper[wrapper] = guard
        return cast(F, wrapper)

    return decorate_function


def _check_function(function: Callable[..., Any]) -> None:
    for framework in FRAMEWORKS:
        if framework.is_imported():
            framework.check_decorator_order(function)
    if not callable(function):
        raise InputError(f"`guarded` takes a function, not a {type(function).__name__}")
    unwrapped = inspect.unwrap(function)
    if inspect.isgeneratorfunction(unwrapped) or inspect.isasyncgenfunction(unwrapped):
        raise InputError(
            "a generator function cannot be guarded, because its body runs after the call"
        )


def _wrap_blocking(
    function: Callable[..., Any], guard: FunctionGuard, defer: bool
) -> Callable[..., Any]:
    @wraps(function)
    def call_blocking(*args: Any, **kwargs: Any) -> Any:
        caller = find_caller()
        try:
            call = guard.binder.bind_call(args, kwargs, caller)
            is_allowed, record = guard.decide_call(call)
            if not is_allowed:
                with record.track_denial():
                    gate = guard.get_gate()
                    started = gate.start_call(gate.authorize_call(guard.tool, call.arguments))
                record.save_receipt(started.receipt)
        except (Denied, InvalidArguments) as error:
            return caller.report_error(error, call_blocking, defer)

        # An error of the function itself, even a `Denied` from a nested call, is not reported.
        if is_allowed:
            with record.track_failure():
                result = function(*call.args, **call.kwargs)
            if inspect.iscoroutine(result):
                return _await_and_record(record, result)
            record.save_outcome(ReceiptEvent.SUCCEEDED)
            return result
        with RunningCall(gate, started) as running_call:
            result = function(*call.args, **call.kwargs)
            if inspect.iscoroutine(result):
                return _await_and_finish(gate, running_call.defer_outcome(), result)
            return result

    return call_blocking


def _wrap_async(
    function: Callable[..., Any], guard: FunctionGuard, defer: bool
) -> Callable[..., Any]:
    @wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        caller = find_caller()
        try:
            call = guard.binder.bind_call(args, kwargs, caller)
            started = None
            is_allowed, record = guard.decide_call(call)
            if not is_allowed:
                with record.track_denial():
                    request = await guard.authorize_in_thread(call)
                    started = await start_unless_cancelled(guard.get_gate(), request)
                record.save_receipt(started.receipt)
        except (Denied, InvalidArguments) as error:
            return caller.report_error(error, call_async, defer)

        coroutine = function(*call.args, **call.kwargs)
        if started is None:
            return await _await_and_record(record, coroutine)
        return await _await_and_finish(guard.get_gate(), started, coroutine)

    return call_async


async def _await_and_record(record: CallRecord, call: Awaitable[Any]) -> Any:
    with record.track_failure():
        result = await call
    record.save_outcome(ReceiptEvent.SUCCEEDED)
    return result


async def _await_and_finish(gate: Gate, started: EnforcementResult, call: Awaitable[Any]) -> Any:
    try:
        result = await call
    except Exception:
        await asyncio.to_thread(gate.finish_call, started, ReceiptEvent.FAILED)
        raise
    await asyncio.to_thread(gate.finish_call, started, ReceiptEvent.SUCCEEDED)
    return result
