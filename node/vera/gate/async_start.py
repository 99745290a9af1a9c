"""Starts a guarded call from asyncio, so that the call does not run if its task is cancelled."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from vera.capability.enforcer import EnforcementResult
from vera.capability.model import CallRequest
from vera.capability.reasons import DenialReason
from vera.gate.service import Gate


async def start_unless_cancelled(
    gate: Gate,
    request: CallRequest,
    on_release: Callable[[asyncio.Future[None]], None] | None = None,
) -> EnforcementResult:
    """Run `gate.start_call` on a thread. If the task is cancelled meanwhile, release the use.

    `on_release` then receives a future of that release, to wait for before closing `gate`.
    """
    cancelled_event = threading.Event()

    def check_cancellation() -> DenialReason | None:
        return DenialReason.CANCELLED if cancelled_event.is_set() else None

    executor = ThreadPoolExecutor(1, "vera-start")
    start_future = executor.submit(gate.start_call, request, check_cancellation)

    def release_use() -> None:
        if not start_future.cancelled() and start_future.exception() is None:
            gate.release_call(start_future.result(), DenialReason.CANCELLED)

    try:
        return await asyncio.wrap_future(start_future)
    except asyncio.CancelledError:
        cancelled_event.set()
        release = executor.submit(release_use)  # The only thread runs it after `start_call`.
        if on_release:
            on_release(asyncio.wrap_future(release))
        raise
    finally:
        executor.shutdown(wait=False)
