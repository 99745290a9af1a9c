"""Obtains the approval for a tool call, sends the call once, and records its outcome."""

import asyncio
import logging
import re
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from vera import AsyncNode, AwaitingAssent, VeraError, limits
from vera.activity.recorder import CallRecord
from vera.capability.arguments import normalize_arguments
from vera.capability.enforcer import EnforcementResult, ReceiptEvent
from vera.capability.model import CallRequest
from vera.capability.reasons import DenialReason
from vera.gate.async_start import start_unless_cancelled
from vera.gate.service import Gate
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.gate import metrics
from vera_tools.gate.backend import Backend, get_created_task_id
from vera_tools.gate.jsonrpc import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_CLIENT_CAPABILITY,
    UNSUPPORTED_VERSION,
    Message,
    NoResponseError,
    NotSentError,
    RpcError,
    encode_payload,
    get_object,
    get_result,
)
from vera_tools.gate.live_config import LiveConfig
from vera_tools.gate.revisions import CAPABILITIES_KEY, ENVELOPE_KEYS, TASKS_EXTENSION
from vera_tools.gate.session import Ending, Exchange
from vera_tools.gate.tool_definitions import build_param_headers, require_callable_tool

# These codes mean that the server rejected the call. After any other error, it may have run.
_REJECTION_CODES = (
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    INVALID_PARAMS,
    HEADER_MISMATCH,
    MISSING_CLIENT_CAPABILITY,
    UNSUPPORTED_VERSION,
)
_PROGRESS_INTERVAL_SECONDS = 1
_TASK_POLL_SECONDS = 0.5
_MAX_TASK_POLL_FAILURES = 120
# A client also cancels when it times out. It may then call again, and needs the votes so far.
_TIMEOUT_REASON_PATTERN = re.compile(r"time[d -]*out|deadline", re.IGNORECASE)
_TRACEPARENT_PATTERN = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")

logger = logging.getLogger("vera.gate")


@dataclass(frozen=True)
class _SuspendedCall:
    """An approved call for which the server has asked a stateless client for input."""

    started: EnforcementResult
    result: Message


class GuardedCalls:
    def __init__(self, node: AsyncNode, gate: Gate, config: LiveConfig) -> None:
        self.running_tasks: set[asyncio.Future[Any]] = set()  # Each of these records an outcome.
        self._node = node
        self._gate = gate
        self._config = config
        self._waiters: dict[bytes, set[Exchange]] = {}  # By caller, tool and arguments.
        self._suspended_calls: dict[str, _SuspendedCall] = {}  # By the gate's own `requestState`.

    async def deny_call(self, exchange: Exchange) -> None:
        """Pass a call that the policy denies to the gate, which signs a receipt and raises."""
        await self._request_approval(exchange, b"")

    async def run_call(
        self, backend: Backend, exchange: Exchange, save_call: Callable[[], CallRecord]
    ) -> Message:
        """Return the tool's result. Raises `VeraError` or `RpcError`.

        `save_call` records the request, unless it continues a call that has a record.
        """
        exchange.is_guarded = True
        exchange.meta = _filter_meta(exchange.meta)
        if "requestState" in exchange.params or "inputResponses" in exchange.params:
            try:
                started, input_params = self._resume_call(exchange)
            except (RpcError, VeraError) as error:
                save_call().save_denial(error)
                raise
        else:
            record = save_call()
            with record.track_denial():
                started, input_params = await self._start_call(backend, exchange), {}
            record.save_receipt(started.receipt)
        # A caller that leaves does not interrupt the call, so that its outcome is known.
        task = self._start_task(self._execute_call(backend, exchange, started, input_params))
        await asyncio.wait([task])
        return task.result()

    def _start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine, eager_start=True)
        self._track_future(task)
        # Without this, asyncio logs the exception of a call whose caller has left.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    def _track_future(self, future: asyncio.Future[Any]) -> None:
        self.running_tasks.add(future)
        future.add_done_callback(self.running_tasks.discard)

    async def _start_call(self, backend: Backend, exchange: Exchange) -> EnforcementResult:
        params = exchange.params
        call_key = encode_payload(
            [exchange.session.caller, params["name"], params.get("arguments")]
        )
        progress_task = asyncio.create_task(_report_waiting(exchange))
        self._waiters.setdefault(call_key, set()).add(exchange)
        metrics.WAITING_CALLS.inc()
        try:
            with exchange.allow_interruption():
                # Nobody is asked to vote, and no approval is spent, unless the server responds.
                await require_callable_tool(backend, exchange)
                request = await self._request_approval(exchange, call_key)
                await require_callable_tool(backend, exchange)
                return await start_unless_cancelled(self._gate, request, self._track_future)
        except VeraError as error:
            outcome = "pending" if isinstance(error, AwaitingAssent) else "denied"
            _log_outcome(params["name"], outcome, getattr(error, "proposal", None), error.kind)
            raise
        except RpcError, asyncio.CancelledError:
            _log_outcome(params["name"], ReceiptEvent.NOT_RUN, None)
            raise
        finally:
            progress_task.cancel()
            metrics.WAITING_CALLS.dec()
            self._waiters[call_key].remove(exchange)
            if not self._waiters[call_key]:
                del self._waiters[call_key]

    async def _request_approval(self, exchange: Exchange, call_key: bytes) -> CallRequest:
        name, arguments = exchange.params["name"], exchange.params.get("arguments", {})
        token = exchange.channel.token

        def note_proposal(error: AwaitingAssent) -> None:
            exchange.waiting_text = f"proposal {error.proposal} waits for the council's votes"

        def authorize_call() -> CallRequest:
            """Runs on a thread. Cancelling the request ends only its wait for votes."""
            try:
                return self._gate.authorize_call(name, arguments, token, on_wait=note_proposal)
            except AwaitingAssent as error:
                is_timeout = _TIMEOUT_REASON_PATTERN.search(exchange.cancellation_reason)
                is_abandoned = exchange.ending is Ending.CANCELLED and not is_timeout
                has_other_waiter = not self._waiters.get(call_key, set()) <= {exchange}
                if is_abandoned and error.proposal and not has_other_waiter:
                    self._gate.withdraw_call(error.proposal)
                raise

        return await self._node.run(authorize_call)

    async def _execute_call(
        self, backend: Backend, exchange: Exchange, started: EnforcementResult, inputs: Message
    ) -> Message:
        request = started.request
        params: Message = {"name": request.tool, "arguments": dict(request.arguments)}
        if "task" in exchange.params:
            ttl = exchange.params["task"].get("ttl")
            params["task"] = {} if ttl is None else {"ttl": ttl}
        headers = build_param_headers(backend, request.tool, request.arguments)
        backend.guarded_call_count += 1
        metrics.RUNNING_CALLS.inc()
        outcome: ReceiptEvent | None = None
        is_deferred = False
        try:
            for _ in range(limits.MAX_INPUT_ROUNDS):
                try:
                    response = await backend.send_request(exchange, params | inputs, headers)
                except NotSentError as error:
                    if inputs:
                        raise NoResponseError(error.cause) from None
                    outcome = ReceiptEvent.NOT_RUN
                    raise
                if task_id := get_created_task_id(exchange, response):
                    self._start_task(self._follow_task(backend, task_id, started))
                    is_deferred = True
                    return get_result(response)
                if get_object(response, "result").get("resultType") != "input_required":
                    outcome = read_outcome(response)
                    return get_result(response)
                result = response["result"]
                self._check_input(backend, result)
                if exchange.is_stateless:
                    is_deferred = True
                    return self._suspend_call(started, result)
                inputs = await backend.collect_input(exchange, result)
            raise NoResponseError("the server asked for input too many times")
        finally:
            backend.guarded_call_count -= 1
            metrics.RUNNING_CALLS.dec()
            if not is_deferred:
                await self._record_outcome(started, outcome)

    def _check_input(self, backend: Backend, result: Message) -> None:
        if not self._config.settings.allows_guarded_input:
            raise NoResponseError("the server asked for input, which no voter has approved")
        if not result.get("inputRequests") and not result.get("requestState"):
            raise NoResponseError("the server asked for input without naming any")
        backend.check_input_requests(result)

    def _suspend_call(self, started: EnforcementResult, result: Message) -> Message:
        """Replace the server's state with a token that continues this call once."""
        token = secrets.token_urlsafe()
        self._suspended_calls[token] = _SuspendedCall(started, result)
        if len(self._suspended_calls) > limits.MAX_GATE_TASKS:
            del self._suspended_calls[next(iter(self._suspended_calls))]
        return result | {"requestState": token}

    def _resume_call(self, exchange: Exchange) -> tuple[EnforcementResult, Message]:
        params = exchange.params
        token = params.get("requestState", "")
        call = self._suspended_calls.get(token)
        arguments = normalize_arguments(params.get("arguments", {}))
        request = call.started.request if call else None
        identity = request and (request.caller, request.tool, encode_payload(request.arguments))
        actual_identity = (exchange.session.caller, params["name"], encode_payload(arguments))
        if (
            call is None
            or identity != actual_identity
            or not self._config.settings.allows_guarded_input
        ):
            message = "requestState and inputResponses can only continue an approved call, once"
            raise RpcError(INVALID_PARAMS, message)
        del self._suspended_calls[token]
        requested_keys = get_object(call.result, "inputRequests")
        responses = get_object(params, "inputResponses")
        inputs = {
            "inputResponses": {key: responses[key] for key in responses if key in requested_keys}
        }
        if call.result.get("requestState") is not None:
            inputs["requestState"] = call.result["requestState"]
        return call.started, inputs

    async def _follow_task(
        self, backend: Backend, task_id: str, started: EnforcementResult
    ) -> None:
        """Record the outcome of a task, which its caller may never ask for."""
        backend.guarded_call_count += 1
        metrics.RUNNING_CALLS.inc()
        outcome = None
        try:
            outcome = await _poll_task(backend, task_id, started.request.caller or "")
        finally:
            backend.guarded_call_count -= 1
            metrics.RUNNING_CALLS.dec()
            await self._record_outcome(started, outcome)

    async def _record_outcome(
        self, started: EnforcementResult, outcome: ReceiptEvent | None
    ) -> None:
        if outcome is ReceiptEvent.NOT_RUN:
            await self._node.run(self._gate.release_call, started, DenialReason.CANNOT_START)
        elif outcome:
            await self._node.run(self._gate.finish_call, started, outcome)
        _log_outcome(started.request.tool, outcome or "unknown", started.request.capability)


async def _report_waiting(exchange: Exchange) -> None:
    while exchange.meta.get("progressToken") is not None:
        await asyncio.sleep(_PROGRESS_INTERVAL_SECONDS)
        exchange.report_waiting()


async def _poll_task(backend: Backend, task_id: str, caller: str) -> ReceiptEvent | None:
    """Return the task's outcome, or None if it is cancelled or lost."""
    capabilities: Message = {"extensions": {TASKS_EXTENSION: {}}}
    params = {"taskId": task_id, "_meta": {CAPABILITIES_KEY: capabilities}}
    failure_count = 0
    while backend.find_task(caller, task_id) and failure_count < _MAX_TASK_POLL_FAILURES:
        try:
            task = get_result(await backend.upstream.send_request("tasks/get", params))
            failure_count = 0
            status = task.get("status")
            if status == "completed" and backend.upstream.server.is_stateless:
                return read_outcome(task) if isinstance(task.get("result"), dict) else None
            if status == "completed":
                response = await backend.upstream.send_request("tasks/result", params)
                return read_outcome(response) if "result" in response else None
            if status in ("failed", "cancelled"):
                return ReceiptEvent.FAILED if status == "failed" else None
        except NotSentError, NoResponseError:
            failure_count += 1
        except RpcError:
            return None
        await asyncio.sleep(_TASK_POLL_SECONDS)
    return None


def read_outcome(response: Message) -> ReceiptEvent | None:
    """Return what the server reported, or None if `response` does not show it."""
    if response.get("error"):
        is_rejected = get_object(response, "error").get("code") in _REJECTION_CODES
        return ReceiptEvent.FAILED if is_rejected else None
    result = response["result"]
    if result.get("isError") is True:
        return ReceiptEvent.FAILED
    is_complete = result.get("resultType", "complete") == "complete" and "task" not in result
    return ReceiptEvent.SUCCEEDED if is_complete and not result.get("isError") else None


def _filter_meta(meta: Message) -> Message:
    """Voters do not see `_meta`, so keep only the keys whose meaning the protocol fixes."""
    kept_keys = ["progressToken", *ENVELOPE_KEYS]
    if _TRACEPARENT_PATTERN.fullmatch(str(meta.get("traceparent"))):
        kept_keys.append("traceparent")
    return {key: meta[key] for key in kept_keys if key in meta}


def _log_outcome(tool: Json, outcome: str, proposal: str | None, reason: str = "") -> None:
    metrics.GUARDED_CALLS.labels(str(outcome)).inc()
    details = f" reason={reason}" if outcome == "denied" else ""
    if proposal:
        details += f" proposal={proposal}"
    logger.info("outcome=%s tool=%s%s", outcome, quote_untrusted(tool), details)
