"""Opens PostgreSQL connections. This is the only module that imports asyncpg."""

import random
import socket
import ssl
from contextlib import suppress
from typing import Any

from vera import limits
from vera.errors import InputError, StoreError
from vera_relay.storage.postgres_url import ConnectionOptions, Server

try:
    import asyncpg
except ImportError:
    raise InputError(
        "--database needs asyncpg",
        "install vera with the extra `postgres`, or run `pipx inject vera-node asyncpg`",
    ) from None

DATABASE_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)
_NEXT_SERVER_ERRORS = (
    OSError,
    asyncpg.CannotConnectNowError,
    asyncpg.PostgresConnectionError,
    asyncpg.TargetServerAttributeNotMatched,
)
_MAX_POOL_CONNECTIONS = 4


async def create_pool(options: ConnectionOptions) -> Any:
    async def connect_for_pool(*arguments: object, **keywords: object) -> Any:
        return await open_connection(options)

    try:
        return await asyncpg.create_pool(
            connect=connect_for_pool,
            init_size=1,
            min_size=0,  # Otherwise asyncpg logs a traceback for each try during an outage.
            max_size=_MAX_POOL_CONNECTIONS,
            reset=_skip_session_reset,
        )
    except asyncpg.ClientConfigurationError as error:
        raise InputError(f"the database's URL is invalid: {error}") from None
    except (*DATABASE_ERRORS, ValueError) as error:
        raise build_unavailable_error(options, error) from None


async def open_connection(options: ConnectionOptions) -> Any:
    """Connect to the first available primary. As in libpq, the timeout applies to each server."""
    servers = list(options.servers)
    if options.shuffle_servers:
        random.shuffle(servers)
    for server in servers[:-1]:
        with suppress(*_NEXT_SERVER_ERRORS):
            return await _connect_to_server(server, options)
    return await _connect_to_server(servers[-1], options)


async def is_behind_pooler(connection: Any) -> bool:
    """A pooler, such as PgBouncer, gives its client a process id that is not the server's."""
    return await _check_condition(connection, f"pg_backend_pid() != {connection.get_server_pid()}")


async def _connect_to_server(server: Server, options: ConnectionOptions) -> Any:
    connection = await _open_socket(server, options)
    try:
        if await _check_condition(connection, "pg_is_in_recovery()"):
            raise asyncpg.TargetServerAttributeNotMatched("the server is a standby")
        is_pooled = await is_behind_pooler(connection)
        if await _check_condition(connection, "current_setting('synchronous_commit') = 'off'"):
            if is_pooled:
                raise StoreError(
                    "synchronous_commit is off, and cannot be set through a connection pooler",
                    "run `ALTER ROLE name SET synchronous_commit = on`, and restart the pooler",
                    kind="database_unavailable",
                )
            await connection.execute("SET synchronous_commit = on")
    except BaseException:
        connection.terminate()
        raise
    if not is_pooled:
        return connection
    # In transaction mode, a named prepared statement would stay in another client's session.
    await connection.close()
    return await _open_socket(server, options, statement_cache_size=0)


async def _check_condition(connection: Any, condition: str) -> bool:
    """Evaluate the SQL `condition` without a prepared statement."""
    return bool(await connection.execute(f"SELECT WHERE {condition}") == "SELECT 1")


async def _open_socket(server: Server, options: ConnectionOptions, **driver_options: int) -> Any:
    connection = await asyncpg.connect(
        options.dsn,
        host=server.host,
        port=server.port,
        ssl=True if options.use_default_ssl_context else None,
        timeout=options.timeout_seconds,
        command_timeout=limits.MAX_DATABASE_WAIT_SECONDS,
        **driver_options,
    )
    try:
        # asyncpg has no public accessor for its socket.
        server_socket = connection._transport.get_extra_info("socket")
        if server_socket.family in (socket.AF_INET, socket.AF_INET6):
            for option in options.socket_options:
                server_socket.setsockopt(*option)
    except BaseException:
        connection.terminate()
        raise
    return connection


def build_unavailable_error(options: ConnectionOptions, error: Exception) -> StoreError:
    cause = str(error) or type(error).__name__
    hint = None
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "give the server's CA certificate as sslrootcert=FILE in the URL"
    message = f"the database on {options.host_names} cannot be used: {cause}"
    return StoreError(message, hint, kind="database_unavailable")


async def _skip_session_reset(connection: Any) -> None:
    """Do nothing. asyncpg's default reset would undo `synchronous_commit` and cost a round trip."""
