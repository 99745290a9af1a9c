"""Runs the proxy as a process: its start, its signals, its periodic work and its shutdown."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from vera import AsyncNode, VeraError
from vera.gate.service import Gate
from vera_tools.gate import metrics
from vera_tools.gate.jsonrpc import NotSentError, RpcError
from vera_tools.gate.live_config import LiveConfig
from vera_tools.gate.mcp_proxy import McpProxy
from vera_tools.gate.revisions import ClientProfile
from vera_tools.gate.server_target import ServerTarget
from vera_tools.gate.stdio_server import StdioServer
from vera_tools.gate.subscriptions import LIST_FILTERS
lazy from vera_tools.gate.http_server import HttpServer
lazy from vera_tools.gate.listener import Listener

_WATCH_INTERVAL_SECONDS = 0.5
_SYNC_INTERVAL_SECONDS = 25  # A revocation must apply to allowed calls within 30 s.
_PROBE_INTERVAL_SECONDS = 30
# After a client has closed its input, how long its allowed calls may still take.
_END_OF_INPUT_SECONDS = 10

logger = logging.getLogger("vera.gate")


class GateProcess:
    def __init__(
        self,
        node: AsyncNode,
        gate: Gate,
        config: LiveConfig,
        target: ServerTarget,
        listener: Listener | None,
    ) -> None:
        """Start the server. Call this in the event loop, and then call one `serve_` method."""
        self._node = node
        self._gate = gate
        self._target = target
        self._config = config
        self._proxy = McpProxy(
            node,
            gate,
            self._config,
            target.open_connection,
            has_many_sessions=listener is not None,
            is_remote=target.remote is not None,
        )
        self._upstream = self._proxy.main_backend.upstream
        self._http_server = HttpServer(self._proxy, listener, node.key) if listener else None
        self._stop_requested = asyncio.Event()
        self._abort_requested = asyncio.Event()
        self._is_reload_requested = False
        metrics.RELAY_UP.set(gate.store.is_current())
        loop = asyncio.get_running_loop()
        with suppress(NotImplementedError):  # Windows has only KeyboardInterrupt.
            loop.add_signal_handler(signal.SIGINT, self._request_stop)
            loop.add_signal_handler(signal.SIGTERM, self._request_stop)
            loop.add_signal_handler(signal.SIGHUP, self._request_reload)

    async def serve_stdio(self, caller: str, token: str | None) -> None:
        """Serve until the end of standard input, SIGINT or SIGTERM."""
        input_ended = asyncio.Event()
        StdioServer(self._proxy, caller, token, input_ended.set)

        async def wait_for_client() -> None:
            # The handshake waits for the client's first request, which it repeats to the server.
            await _run_until(self._wait_for_start(), input_ended)
            self._upstream.offer_client(ClientProfile())
            await self._wait_for_start()
            await input_ended.wait()

        await self._serve_and_shut_down(wait_for_client())

    async def serve_http(self, on_start: Callable[[], None]) -> None:
        """Serve until SIGINT or SIGTERM."""

        async def listen() -> None:
            self._upstream.offer_client(ClientProfile())
            await self._wait_for_start()
            if self._http_server:
                await self._update_callers()
                await self._http_server.start()
            on_start()
            await self._stop_requested.wait()

        await self._serve_and_shut_down(listen())

    async def _wait_for_start(self) -> None:
        try:
            if not self._upstream.has_connected:
                await self._upstream.wait_until_connected()
        except NotSentError as error:
            raise self._target.build_start_error(error) from None

    async def _serve_and_shut_down(self, serve: Coroutine[Any, Any, None]) -> None:
        periodic_tasks = [
            asyncio.create_task(_run_periodically(self._watch_config, _WATCH_INTERVAL_SECONDS)),
            asyncio.create_task(_run_periodically(self._sync_gate, _SYNC_INTERVAL_SECONDS)),
            asyncio.create_task(_run_periodically(self._probe_server, _PROBE_INTERVAL_SECONDS)),
        ]
        try:
            await _run_until(serve, self._stop_requested)
            await _run_until(self._drain_calls(), self._abort_requested)
        finally:
            for task in periodic_tasks:
                task.cancel()
            await self._proxy.close()
            self._config.reload_file()  # One of the last calls may have written the file.
            if self._http_server:
                await self._http_server.close()

    async def _drain_calls(self) -> None:
        if not self._upstream.has_connected:
            return
        self._proxy.stop_accepting()
        if self._http_server:
            await self._http_server.stop_listening()
        timeout_seconds = self._config.settings.shutdown_seconds
        try:
            async with asyncio.timeout(timeout_seconds):
                if self._stop_requested.is_set():
                    await self._proxy.wait_for_requests(None)
                else:
                    # A client that closes the input and then sends SIGTERM sends SIGKILL next.
                    responses = self._proxy.wait_for_requests(_END_OF_INPUT_SECONDS)
                    await _run_until(responses, self._stop_requested)
                await self._proxy.wait_for_approved_calls()
        except TimeoutError:
            logger.warning("calls still ran after %g s (shutdown_seconds)", timeout_seconds)

    def _request_stop(self) -> None:
        """The first signal lets running calls finish, and the second one does not."""
        if self._stop_requested.is_set():
            self._abort_requested.set()
        self._stop_requested.set()

    def _request_reload(self) -> None:
        self._is_reload_requested = True

    async def _watch_config(self) -> None:
        is_requested, self._is_reload_requested = self._is_reload_requested, False
        is_due = self._config.is_reload_due() or is_requested
        is_reloaded = is_due and self._config.reload_file(is_confirmed=is_requested)
        if is_reloaded:
            self._proxy.publish_list_changes(LIST_FILTERS)
        await self._update_callers()
        if is_reloaded:
            await self._node.run(self._gate.check_setup)

    async def _update_callers(self) -> None:
        if self._http_server:
            policy = await self._node.run(self._node.blocking.trust.get_policy)
            callers = self._config.loaded.callers
            self._http_server.revoked_callers = frozenset(filter(policy.is_revoked, callers))
            self._http_server.close_stale_sessions()

    async def _sync_gate(self) -> None:
        """Receive revocations promptly, and mint capabilities while their votes are fresh."""
        try:
            await self._node.run(self._gate.store.refresh_view)
        except VeraError:
            metrics.RELAY_UP.set(0)
            raise
        metrics.RELAY_UP.set(1)
        await self._node.run(self._gate.mint_capabilities)

    async def _probe_server(self) -> None:
        """Keep `/health` current for a remote server, whose failure closes no connection."""
        if self._http_server and self._target.remote:
            with suppress(RpcError):
                await self._proxy.main_backend.catalog.refresh(0)


async def _run_periodically(action: Callable[[], Awaitable[None]], interval_seconds: float) -> None:
    while True:
        await asyncio.sleep(interval_seconds)
        try:
            await action()
        except (VeraError, OSError) as error:
            logger.warning("guarded calls may be denied for now: %s", error)
        except Exception:
            logger.exception("a periodic task failed")


async def _run_until(coroutine: Coroutine[Any, Any, None], event: asyncio.Event) -> None:
    """Run `coroutine`, and cancel it if `event` is set first."""
    task = asyncio.create_task(coroutine)
    waiter = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([task, waiter], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
    finally:
        task.cancel()
        waiter.cancel()
