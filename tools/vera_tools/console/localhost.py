"""Serves the origin `http://localhost:PORT`, which a laptop's passkey is pinned to."""

import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

from aiohttp import web

from vera import InputError, Node
from vera_relay.http.runner import listen_on_port

DEFAULT_CONSOLE_PORT = 8789
_HTTP_PORT = 80
_PORT_SEARCH_COUNT = 100


@asynccontextmanager
async def listen_on_localhost(
    create_application: Callable[[], web.Application], port: int
) -> AsyncIterator[str]:
    """Listen on both loopback addresses, and yield the origin.

    A browser tries `::1` first, so another program that listened there would get this origin.
    """
    async with AsyncExitStack() as stack:
        ipv4_listener = listen_on_port(create_application(), "127.0.0.1", port)
        try:
            url = await stack.enter_async_context(ipv4_listener)
            if _has_ipv6_loopback():
                ipv6_listener = listen_on_port(create_application(), "::1", get_origin_port(url))
                await stack.enter_async_context(ipv6_listener)
        except InputError as error:
            error.hint = "a passkey pins its port; stop the console or program that listens there"
            raise
        yield url.replace("127.0.0.1", "localhost")


def get_origin_port(origin: str) -> int:
    return urlsplit(origin).port or _HTTP_PORT


def is_localhost_origin(origin: str) -> bool:
    return origin.startswith("http://")  # A charter allows this scheme only for `localhost`.


def list_pinned_ports(node: Node) -> list[int]:
    """Return the ports of the `localhost` passkeys in this key's seats."""
    ports = (
        get_origin_port(passkey.origin)
        for council in node.councils.list_councils()
        for passkey in council.charter.passkeys.get(node.key, ())
        if is_localhost_origin(passkey.origin)
    )
    return list(dict.fromkeys(ports))


def select_console_port(pinned_ports: Sequence[int] = ()) -> int:
    """Return the port for a new passkey: the pinned one, else the first free one from 8789."""
    if pinned_ports:
        return pinned_ports[0]
    ports = range(DEFAULT_CONSOLE_PORT, DEFAULT_CONSOLE_PORT + _PORT_SEARCH_COUNT)
    return next(filter(_is_port_free, ports), DEFAULT_CONSOLE_PORT)


def _is_port_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _has_ipv6_loopback() -> bool:
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True
