"""Decides each `tools/call`, and passes it to the server or to the approval process."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from math import inf

lazy from mcp.shared.inbound import validate_mcp_param_headers

from vera import AsyncNode, VeraError
from vera.activity.recorder import CallRecord
from vera.gate.service import Gate
from vera.policy.evaluation import apply_mode
from vera.policy.model import Allow, Deny, PolicyDecision, RequireApproval
from vera.text.escaping import quote_untrusted
from vera.wire import keys
from vera_tools.gate import metrics
from vera_tools.gate.backend import Backend
from vera_tools.gate.guarded_calls import GuardedCalls, read_outcome
from vera_tools.gate.jsonrpc import (
    INTERNAL_ERROR,
    Message,
    NoResponseError,
    NotSentError,
    RpcError,
    get_object,
)
from vera_tools.gate.live_config import LiveConfig
from vera_tools.gate.session import Exchange
from vera_tools.gate.shapes import reject_case_variants
from vera_tools.gate.tool_definitions import build_param_headers, build_unknown_tool_error
lazy from vera_tools.mcp.results import format_error

_DECISION_COUNTERS = {
    decision.name: metrics.DECISIONS.labels(decision.name)
    for decision in (Allow, RequireApproval, Deny)
}

logger = logging.getLogger("vera.gate")


class ToolCalls:
    def __init__(self, node: AsyncNode, gate: Gate, config: LiveConfig) -> None:
        self.guarded_calls = GuardedCalls(node, gate, config)
        self._gate = gate
        self._config = config
        self._gate_key = node.key
        self._recorder = node.blocking.activity.recorder

    async def call_tool(self, backend: Backend, exchange: Exchange) -> Message:
        try:
            return await self._decide_and_run(backend, exchange)
        except VeraError as error:
            return build_failure(exchange, format_error(error))
        except NotSentError as error:
            return build_failure(exchange, str(error))
        except NoResponseError as error:
            suffix = "; the approval is spent" if exchange.is_guarded else ""
            return build_failure(exchange, f"{error}{suffix}")

    async def _check_request(self, backend: Backend, exchange: Exchange) -> None:
        name = exchange.params["name"]
        arguments = exchange.params.get("arguments", {})
        settings = self._config.settings
        if name not in backend.catalog.tools:
            await backend.catalog.refresh(0)
        else:
            await backend.upstream.wait_until_connected()  # A restart invalidates the catalog.
            is_pinned = name in settings.pins
            await backend.catalog.refresh(settings.max_definition_seconds if is_pinned else inf)

        tool = backend.catalog.tools.get(name)
        schema = get_object(tool, "inputSchema")
        if not self._gate.config.policy.is_observing:
            reject_case_variants(arguments, schema)
        _check_param_headers(exchange, schema)
        if tool is None and not self._gate.config.policy.is_observing:
            # A server might resolve a name that it does not list, such as `Write`, to a tool.
            self._log_decision(exchange, Deny(None), " reason=unknown_tool")
            raise build_unknown_tool_error(name)

    async def _decide_and_run(self, backend: Backend, exchange: Exchange) -> Message:
        params = exchange.params
        try:
            await self._check_request(backend, exchange)
        except RpcError as error:
            record = CallRecord(self._recorder, self._gate.config)
            self._save_call(record, exchange, Deny(None, str(error))).save_denial(error)
            raise
        policy_decision = self._gate.policy.evaluate_call(
            params["name"], params.get("arguments", {})
        )
        decision = apply_mode(self._gate.config.policy, policy_decision)
        record = CallRecord(self._recorder, self._gate.config)
        save_call = partial(self._save_call, record, exchange, policy_decision)
        # The server works on an allowed call while the gate writes the log line and the record.
        loop = asyncio.get_running_loop()
        loop.call_soon(self._log_decision, exchange, decision)
        if isinstance(decision, Allow):
            loop.call_soon(save_call)
            return await self._forward_call(backend, exchange, record)
        if isinstance(decision, Deny):
            save_call()
            await self.guarded_calls.deny_call(exchange)
        return await self.guarded_calls.run_call(backend, exchange, save_call)

    async def _forward_call(
        self, backend: Backend, exchange: Exchange, record: CallRecord
    ) -> Message:
        params = exchange.params
        started_at = time.perf_counter()
        headers = build_param_headers(backend, params["name"], params.get("arguments", {}))
        with self._config.track_allowed_call():
            result = await backend.forward_request(exchange, params, headers)
        metrics.CALL_SECONDS.observe(time.perf_counter() - started_at)
        _call_after_reply(partial(record.save_outcome, read_outcome({"result": result})))
        return result

    def _save_call(
        self, record: CallRecord, exchange: Exchange, decision: PolicyDecision
    ) -> CallRecord:
        params, caller = exchange.params, exchange.session.caller
        other_caller = None if caller == self._gate_key else caller
        record.save_call(params["name"], params.get("arguments", {}), decision, other_caller)
        return record

    def _log_decision(self, exchange: Exchange, decision: PolicyDecision, suffix: str = "") -> None:
        """Log no argument, since arguments may be private."""
        _DECISION_COUNTERS[decision.name].inc()
        key = exchange.session.caller
        logger.info(
            "decision=%s tool=%s caller=%s rule=%s%s",
            decision.name,
            quote_untrusted(exchange.params["name"]),
            quote_untrusted(self._config.loaded.callers.get(key) or keys.abbreviate_key(key)),
            quote_untrusted(decision.policy_rule) if decision.policy_rule else "none",
            suffix,
        )


def build_failure(exchange: Exchange, text: str) -> Message:
    """Return an error result, which a model reads. Raises `RpcError` if the client cannot."""
    if exchange.method != "tools/call" or "task" in exchange.params:
        raise RpcError(INTERNAL_ERROR, text)
    return {"content": [{"type": "text", "text": text}], "isError": True}


def _call_after_reply(callback: Callable[[], None]) -> None:
    """Call `callback` after the transport, which waits for the current task, has sent its reply."""
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: task.get_loop().call_soon(callback))


def _check_param_headers(exchange: Exchange, schema: Message) -> None:
    headers = exchange.channel.headers
    if exchange.is_stateless and headers is not None:
        arguments = exchange.params.get("arguments", {})
        if rejection := validate_mcp_param_headers(schema, arguments, headers):
            raise RpcError(rejection.code, rejection.message)
