"""Runs an HTTP service: its event loop, its listening socket and its signal handlers."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from aiohttp import web

from vera import limits
from vera.errors import InputError
from vera.wire.url import normalize_relay_url

try:
    from uvloop import new_event_loop
except ImportError:
    from asyncio import new_event_loop  # type: ignore[assignment]

if sys.platform != "win32":
    import resource

type RequestHandler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

LOOPBACK_BY_WILDCARD_HOST = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}
_SHUTDOWN_TIMEOUT_SECONDS = 5
_LISTEN_BACKLOG = 4096
_SPARE_FILE_DESCRIPTORS = 1000
# A write round allocates thousands of acyclic objects, which the garbage collector would scan
# repeatedly at the default threshold.
_GC_THRESHOLD = 20_000


def run_service[T](
    service: Callable[[Callable[[], None]], AbstractAsyncContextManager[T]],
    on_start: Callable[[T], None],
) -> None:
    """Run `service` until SIGINT, SIGTERM, or a call of the stop function that it receives."""

    async def serve_until_stopped() -> None:
        stop_event = asyncio.Event()
        if sys.platform != "win32":
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        async with service(stop_event.set) as service_info:
            gc.freeze()
            gc.set_threshold(_GC_THRESHOLD)
            # `on_start` may send blocking requests to the service.
            await asyncio.to_thread(on_start, service_info)
            await stop_event.wait()

    _raise_open_files_limit()
    # Windows has no signal handlers. There, Ctrl+C cancels the task, which also shuts down cleanly.
    with suppress(KeyboardInterrupt), asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(serve_until_stopped())


@asynccontextmanager
async def listen_on_port(
    handler: web.Application | RequestHandler, host: str, port: int
) -> AsyncIterator[str]:
    """Serve `handler` and yield its URL. On exit, active requests get a few seconds to finish."""
    runner = _create_runner(handler)
    await runner.setup()
    try:
        await _bind_port(runner, host, port)
        bound_port = runner.addresses[0][1]
        yield _format_local_url(host, bound_port)
    finally:
        await runner.cleanup()


def _create_runner(handler: web.Application | RequestHandler) -> web.BaseRunner:
    options: dict[str, Any] = {
        "handler_cancellation": True,
        "access_log": None,
        "auto_decompress": False,
        # This timer runs from the connection or last response until a request's headers end.
        "keepalive_timeout": limits.MAX_IDLE_CONNECTION_SECONDS,
    }
    if isinstance(handler, web.Application):
        return web.AppRunner(handler, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS, **options)
    server = web.Server(handler, **options)
    return web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS)


async def _bind_port(runner: web.BaseRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port, backlog=_LISTEN_BACKLOG).start()
    except (OSError, UnicodeError) as error:
        # A failed name lookup has a negative errno, or none.
        error_number = getattr(error, "errno", None) or 0
        cause = os.strerror(error_number) if error_number > 0 else "no such host"
        raise InputError(
            f"cannot listen on {host}:{port}: {cause}",
            "choose another --port or --host",
            kind="cannot_listen",
        ) from None


def _format_local_url(host: str, port: int) -> str:
    host = LOOPBACK_BY_WILDCARD_HOST.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    return normalize_relay_url(f"http://{host}:{port}")


def _raise_open_files_limit() -> None:
    """Each waiting reader holds a file descriptor, and the usual soft limit is 256 or 1,024."""
    if sys.platform != "win32":
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        new_limit = limits.MAX_WAITING_READERS + _SPARE_FILE_DESCRIPTORS
        if hard_limit != resource.RLIM_INFINITY:
            new_limit = min(new_limit, hard_limit)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, new_limit), hard_limit))
