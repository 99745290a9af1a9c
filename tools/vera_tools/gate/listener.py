"""The socket on which the gate serves HTTP."""

import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from vera import InputError
from vera.text.escaping import quote_untrusted
from vera.wire.url import is_loopback

_MAX_PORT = 65_535
_MAX_PORT_DIGITS = 5


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    url: str
    tls_context: ssl.SSLContext | None


def open_listener(address: str, certificate: Path | None, key: Path | None) -> Listener:
    tls_context = None
    if certificate:
        tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            tls_context.load_cert_chain(certificate, key)
        except OSError as error:
            message = f"cannot load the certificate {certificate} and its key: {error.strerror}"
            raise InputError(message, "both must be in PEM format") from None
    return Listener(*_bind_socket(address, has_tls=tls_context is not None), tls_context)


def _bind_socket(address: str, *, has_tls: bool) -> tuple[socket.socket, str]:
    """Return a socket that listens on `address`, which is HOST:PORT or PORT, and its URL."""
    host, _, port = address.rpartition(":")
    bind_host = host.strip("[]") or "127.0.0.1"
    is_decimal = port.isascii() and port.isdigit() and len(port) <= _MAX_PORT_DIGITS
    if not is_decimal or int(port) > _MAX_PORT:
        message = f"--listen takes HOST:PORT or PORT, not {quote_untrusted(address)}"
        raise InputError(message, kind="usage")
    if not has_tls and not is_loopback(bind_host):
        raise InputError(
            f"callers' tokens would reach {quote_untrusted(bind_host)} unencrypted",
            "add --tls-cert and --tls-key, or listen on loopback behind a TLS proxy",
        )
    family = socket.AF_INET6 if ":" in bind_host else socket.AF_INET
    try:
        listener = socket.create_server((bind_host, int(port)), family=family)
    except OSError as error:
        message = f"cannot listen on {address}: {error.strerror}"
        raise InputError(message, kind="cannot_listen") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    scheme = "https" if has_tls else "http"
    bound_port = listener.getsockname()[1]
    return listener, f"{scheme}://{host or bind_host}:{bound_port}/mcp"
