"""`Upstream`: connects to a server, and connects again with backoff when the connection ends."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from vera import limits
from vera.system.backoff import Backoff
from vera.text.escaping import quote_untrusted
from vera_tools.gate import metrics
from vera_tools.gate.connection import Connection, MessageHandler
from vera_tools.gate.jsonrpc import (
    UNSUPPORTED_VERSION,
    Message,
    NoResponseError,
    NotSentError,
    RpcError,
    get_result,
)
from vera_tools.gate.revisions import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    ENVELOPE_KEYS,
    HANDSHAKE_VERSIONS,
    STATELESS_VERSION,
    VERSION_KEY,
    ClientProfile,
    ServerProfile,
)

type Connector = Callable[[MessageHandler], Awaitable[Connection]]

_INITIAL_RESTART_SECONDS = 0.1
# After a connection has lasted this long, the next restart is immediate again.
_STABLE_SECONDS = 10
# A request waits for a restart that is due within this time, and otherwise fails at once.
_RESTART_WAIT_SECONDS = 2
# Some servers ignore a method that they do not know.
_DISCOVERY_TIMEOUT_SECONDS = 3

logger = logging.getLogger("vera.gate")


class Upstream:
    server: ServerProfile  # It is set by the first handshake.

    def __init__(
        self,
        connect: Connector,
        on_message: MessageHandler,
        on_connect: Callable[[], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        self.client = ClientProfile()
        self.has_connected = False
        self._connect = connect
        self._on_message = on_message
        self._on_connect = on_connect
        self._on_disconnect = on_disconnect
        self._background_requests: set[asyncio.Task[None]] = set()
        self._connection: Connection | None = None
        self._client_known = asyncio.Event()
        self._is_ready = False
        self._attempt_finished = asyncio.Event()
        self._next_attempt_at = 0.0
        self._failure = ""
        self._skips_discovery = False
        self._is_reconnect_requested = False
        self._supervisor = asyncio.create_task(self._supervise_connection())

    @property
    def is_healthy(self) -> bool:
        connection = self._get_open_connection()
        return connection is not None and connection.is_reachable

    def offer_client(self, client: ClientProfile) -> None:
        """Let the first handshake begin. Until then, the server's process only starts."""
        if not self._client_known.is_set():
            self.client = client
            self._client_known.set()

    def replace_client(self, client: ClientProfile) -> None:
        """Connect again if the server's session depends on other capabilities than `client`'s."""
        connection = self._get_open_connection()
        is_different = client.capabilities != self.client.capabilities
        self.client = client
        if connection and is_different and not self.server.is_stateless:
            self._is_reconnect_requested = True
            connection.mark_closed("the client's capabilities have changed")

    async def wait_until_connected(self) -> Connection:
        """Return the connection, or raise `NotSentError` if the next attempt fails or is late."""
        if connection := self._get_open_connection():
            return connection
        is_attempt_due = self._next_attempt_at - time.monotonic() <= _RESTART_WAIT_SECONDS
        if is_attempt_due and not self._supervisor.done():
            await self._attempt_finished.wait()
        if connection := self._get_open_connection():
            return connection
        raise NotSentError(self._failure)

    async def send_request(
        self,
        method: str,
        params: Message,
        origin: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> Message:
        """Return the response. `params` may have the `_meta` of either kind of revision."""
        connection = await self.wait_until_connected()
        try:
            return await connection.send_request(
                method, self._adapt_params(params), origin, headers
            )
        except NotSentError:
            if not connection.closed.is_set():
                raise
        # The session had ended, so the server has not acted on the request.
        connection = await self.wait_until_connected()
        return await connection.send_request(method, self._adapt_params(params), origin, headers)

    def start_request(self, method: str, params: Message) -> None:
        """Send a request if the server is connected, and ignore the response."""

        async def send_request(connection: Connection) -> None:
            with suppress(RpcError):
                await connection.send_request(method, self._adapt_params(params))

        if connection := self._get_open_connection():
            # An eager start keeps this request ahead of later ones.
            task = asyncio.create_task(send_request(connection), eager_start=True)
            self._background_requests.add(task)
            task.add_done_callback(self._background_requests.discard)

    def send_message(self, message: Message) -> None:
        if self._connection:
            self._connection.send_message(message)

    async def close(self) -> None:
        self._failure = "the gate has disconnected from it"
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor])
        self._attempt_finished.set()

    def _get_open_connection(self) -> Connection | None:
        connection = self._connection
        is_open = self._is_ready and connection and not connection.closed.is_set()
        return connection if is_open else None

    def _adapt_params(self, params: Message) -> Message:
        """Return `params` with the `_meta` that the server's revision defines."""
        meta = params.get("_meta")
        if self.server.is_stateless:
            defaults = {VERSION_KEY: STATELESS_VERSION, CAPABILITIES_KEY: {}}
            return params | {"_meta": defaults | (meta or {})}
        if meta is None:
            return params
        meta = {key: value for key, value in meta.items() if key not in ENVELOPE_KEYS}
        params = params | {"_meta": meta}
        if not meta:
            del params["_meta"]
        return params

    async def _supervise_connection(self) -> None:
        backoff = Backoff(_INITIAL_RESTART_SECONDS, limits.MAX_UPSTREAM_RESTART_SECONDS)
        try:
            while True:
                uptime_seconds = await self._run_connection()
                if uptime_seconds > _STABLE_SECONDS:
                    backoff.reset_delay()
                delay_seconds = 0 if self._is_reconnect_requested else backoff.get_next_delay()
                self._next_attempt_at = time.monotonic() + delay_seconds
                if self.has_connected and not self._is_reconnect_requested:
                    metrics.RESTARTS.inc()
                    message = "the server is unavailable: %s; the next attempt is in %.1f s"
                    logger.warning(message, self._failure, delay_seconds)
                self._is_reconnect_requested = False
                await self._close_connection()
                await asyncio.sleep(delay_seconds)
        finally:
            await self._close_connection()

    async def _run_connection(self) -> float:
        """Connect, and return the connection's duration in seconds when it has ended."""
        try:
            connection = await self._establish_connection()
        except Exception as error:
            if isinstance(error, NotSentError | NoResponseError):
                self._failure = error.cause
            elif isinstance(error, RpcError):
                self._failure = f"it rejected the MCP handshake: {quote_untrusted(str(error))}"
            else:
                self._failure = f"the handshake failed with {type(error).__name__}"
            self._finish_attempt()
            return 0
        if self.has_connected:
            logger.info("the server is available")
        self._is_ready = self.has_connected = True
        self._finish_attempt()
        self._on_connect()
        connected_at = time.monotonic()
        await connection.closed.wait()
        self._failure = connection.close_cause
        return time.monotonic() - connected_at

    def _finish_attempt(self) -> None:
        self._attempt_finished.set()
        self._attempt_finished = asyncio.Event()

    async def _close_connection(self) -> None:
        self._is_ready = False
        self._on_disconnect()
        if self._connection:
            await self._connection.close()
            self._connection = None

    async def _establish_connection(self) -> Connection:
        connection = self._connection = await self._connect(self._on_message)
        if not self._client_known.is_set():
            await wait_for_any(self._client_known, connection.closed)
            if connection.closed.is_set():
                raise NotSentError(connection.close_cause)
        try:
            async with asyncio.timeout(limits.MAX_UPSTREAM_START_SECONDS):
                if self.client.version == STATELESS_VERSION and not self._skips_discovery:
                    with suppress(RpcError, TimeoutError):
                        async with asyncio.timeout(_DISCOVERY_TIMEOUT_SECONDS):
                            await self._discover(connection)
                        return connection
                    try:
                        return await self._initialize(connection)
                    except RpcError:
                        # Some servers exit on `server/discover`, or reject all that follows it.
                        await self._close_connection()
                        connection = self._connection = await self._connect(self._on_message)
                return await self._initialize(connection)
        except TimeoutError:
            timeout_seconds = limits.MAX_UPSTREAM_START_SECONDS
            raise NotSentError(f"it completed no MCP handshake in {timeout_seconds} s") from None

    async def _discover(self, connection: Connection) -> None:
        meta = {
            VERSION_KEY: STATELESS_VERSION,
            CAPABILITIES_KEY: self.client.capabilities,
            CLIENT_INFO_KEY: self.client.get_info(),
        }
        result = get_result(await connection.send_request("server/discover", {"_meta": meta}))
        versions = result.get("supportedVersions")
        if not isinstance(versions, list) or STATELESS_VERSION not in versions:
            raise NotSentError(f"it does not support the revision {STATELESS_VERSION}")
        connection.version = STATELESS_VERSION
        self.server = ServerProfile(STATELESS_VERSION, result)
        self._skips_discovery = False

    async def _initialize(self, connection: Connection) -> Connection:
        client = self.client
        is_supported = client.version in HANDSHAKE_VERSIONS
        params = {
            "protocolVersion": client.version if is_supported else HANDSHAKE_VERSIONS[-1],
            "capabilities": client.capabilities,
            "clientInfo": client.get_info(),
        }
        response = await connection.send_request("initialize", params)
        if "error" in response:
            # The server may be stateless only, or may have answered the discovery late.
            try:
                await self._discover(connection)
            except RpcError:
                if response["error"]["code"] == UNSUPPORTED_VERSION:
                    raise NotSentError("it supports no revision of MCP that the gate has") from None
            else:
                return connection
        result = get_result(response)
        version = result.get("protocolVersion")
        if version not in HANDSHAKE_VERSIONS:
            raise NotSentError(f"it chose the unknown revision {quote_untrusted(version)}")
        connection.version = version
        self.server = ServerProfile(version, result)
        self._skips_discovery = True
        await connection.finish_handshake()
        return connection


async def wait_for_any(*events: asyncio.Event) -> None:
    waiters = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waiters, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for waiter in waiters:
            waiter.cancel()
