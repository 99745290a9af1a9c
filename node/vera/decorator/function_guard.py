"""`FunctionGuard`: the policy and the gate of one guarded function."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from vera.activity.recorder import CallRecord
from vera.capability.model import CallRequest
from vera.decorator.parameters import BoundCall, ParameterBinder
from vera.errors import InputError
from vera.gate.call_context import build_call_context
from vera.gate.service import Gate
from vera.node import Node
from vera.policy.config import GateConfig
from vera.policy.evaluation import apply_mode, evaluate_call
from vera.policy.model import Allow, RequireApproval, ToolCall
from vera.system.cancellation import cancellation_event
from vera.system.files import decode_text, read_user_file
from vera.wire.canonical import Json

# Not an attribute of the wrapper, because `functools.wraps` copies attributes to other functions.
guards_by_wrapper: WeakKeyDictionary[Callable[..., Any], FunctionGuard] = WeakKeyDictionary()


class FunctionGuard:
    def __init__(
        self,
        node: Node,
        config: GateConfig,
        tool: str,
        identity: str,
        binder: ParameterBinder,
        protected_paths: Sequence[str],
    ) -> None:
        self.tool = tool
        self.binder = binder
        self._node = node
        self._recorder = node.activity.recorder
        self._config = config
        self._upstream = {"function": identity}
        self._protected_paths = protected_paths
        self._gate: Gate | None = None
        self._gate_lock = threading.Lock()

    def get_gate(self) -> Gate:
        """Return the gate. It is opened on first use, since that may need the relay."""
        with self._gate_lock:
            if self._gate is None:
                self._gate = self._node.open_gate(self._config, self._upstream, self._build_call)
            return self._gate

    def decide_call(self, call: BoundCall) -> tuple[bool, CallRecord]:
        """Record `call`. Return whether the policy lets it run without the gate, and its record."""
        policy = self._config.policy
        decision = evaluate_call(policy, self._build_call(self.tool, call.arguments))
        record = self._recorder.record_call(self._config, self.tool, call.arguments, decision)
        if isinstance(apply_mode(policy, decision), Allow):
            return True, record
        with record.track_denial():
            call.check_arguments()
        return False, record

    def requires_approval(self, call: BoundCall) -> bool:
        """Return whether `call` would need a vote. Unlike `decide_call`, it records nothing."""
        policy = self._config.policy
        decision = evaluate_call(policy, self._build_call(self.tool, call.arguments))
        return isinstance(decision, RequireApproval) and not policy.is_observing

    async def authorize_in_thread(self, call: BoundCall) -> CallRequest:
        """Run `Gate.authorize_call` on a thread. Cancelling the task ends the thread's wait."""
        stop_event = threading.Event()
        context_token = cancellation_event.set(stop_event)
        try:
            return await asyncio.to_thread(self._authorize_call, call)
        finally:
            stop_event.set()
            cancellation_event.reset(context_token)

    def _authorize_call(self, call: BoundCall) -> CallRequest:
        return self.get_gate().authorize_call(self.tool, call.arguments)

    def _build_call(self, tool: str, arguments: Mapping[str, Json]) -> ToolCall:
        return ToolCall(tool, arguments, build_call_context(protected_paths=self._protected_paths))


def load_config(
    tool: str,
    council: str | None,
    rule: str | None,
    config: GateConfig | str | os.PathLike[str] | None,
    wait_seconds: float | None,
) -> GateConfig:
    """Return the configuration that the arguments of `guarded` describe."""
    if config is None:
        # To `GateConfig`, a rule of None means that the tool needs no approval.
        if council is None or rule is None:
            raise InputError("`guarded` needs both `council` and `rule`, or else `config`")
        config = GateConfig(council, {tool: rule})
    elif council is not None or rule is not None:
        raise InputError("`guarded` takes either `config`, or `council` and `rule`, but not both")
    elif not isinstance(config, GateConfig):
        config = _read_config(os.fspath(config))
    return config if wait_seconds is None else replace(config, wait_seconds=wait_seconds)


def _read_config(path: str) -> GateConfig:
    try:
        with open(path, "rb") as file:
            content = read_user_file(file, path)
    except OSError as error:
        raise InputError(f"cannot read the configuration {path}: {error.strerror}") from None
    return GateConfig.from_toml(decode_text(content), path)
