"""HTTP to one relay. Redirects are not followed, and each response has a size and a time limit.

This module uses `http.client` directly because the alternatives are too slow for a command that
runs for a fraction of a second. CPU time on CPython 3.15, with a keep-alive GET over loopback:

    client         import    request
    this module     25 ms    0.21 ms
    urllib3 2.8     60 ms    0.35 ms
    aiohttp 3.14   155 ms    0.30 ms

urllib3 would also still need `_BoundedSocketReader`, because its timeouts apply to each read.
"""

import base64
import http.client
import io
import selectors
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from vera import limits
from vera.errors import InputError, Invalid, Misconduct, Unreachable
from vera.sync.client.proxy import find_proxy
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json, parse_json
from vera.wire.url import is_loopback, validate_token

_RETRY_HINT = "check that the relay is running and the URL is right; nothing is lost meanwhile"
_MAX_HEADER_BYTES = 64 * limits.KIB
_MAX_INTEGER_DIGITS = 18  # Any such number fits in a signed 64-bit integer.
_BUSY_STATUSES = (429, 503)

# A function writes the body to the socket, for each attempt. It needs a Content-Length header.
type RequestBody = bytes | Callable[[socket.socket], None] | None
# Receives a function that reads a number of bytes. A retry calls it again, from the first byte.
type BodyConsumer = Callable[[Callable[[int], bytes]], None]


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def parse_json(self) -> dict[str, Json]:
        """Return the body as a JSON object, or an empty dict if it is anything else."""
        try:
            value = parse_json(self.body)
        except Invalid:
            return {}
        return value if isinstance(value, dict) else {}

    def parse_integer_header(self, name: str) -> int | None:
        """Return the header `name` as a non-negative integer, or None if it is not one."""
        value = self.headers.get(name, "")
        if value.isascii() and value.isdigit() and len(value) <= _MAX_INTEGER_DIGITS:
            return int(value)
        return None

    def format_summary(self) -> str:
        """Return the status, followed by the body's `reason` and `detail` in quotes."""
        body = self.parse_json()
        parts = [f"HTTP {self.status}"]
        for name in ("reason", "detail"):
            if body.get(name):
                parts.append(quote_untrusted(body[name]))
        return " ".join(parts)


class Transport:
    """One keep-alive connection. Only `abort` may be called from a second thread."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self.url = url
        self._url_parts = urlsplit(url)
        self._target_prefix = self._url_parts.path
        self._default_headers = {"User-Agent": "vera"}
        self._token = token
        self._connection: http.client.HTTPConnection | None = None
        self._is_aborted = False
        if token is not None:
            validate_token(token)
            _require_confidential_channel(self._url_parts)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def is_connected(self) -> bool:
        if self._connection is None or self._connection.sock is None:
            return False
        # An idle socket is readable only if the peer has closed it.
        with selectors.DefaultSelector() as selector:
            selector.register(self._connection.sock, selectors.EVENT_READ)
            return not selector.select(0)

    def abort(self) -> None:
        """Make the request in progress, and every later request, raise `Unreachable`."""
        self._is_aborted = True
        # Each attribute is read once, because the requesting thread may set it to None.
        connection = self._connection
        sock = connection.sock if connection else None
        if sock is not None:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def send_request(
        self,
        path: str,
        body: RequestBody = None,
        headers: Mapping[str, str] | None = None,
        *,
        max_bytes: int = limits.MAX_SMALL_RESPONSE_BYTES,
        wait_seconds: float = 0,
        consume_body: BodyConsumer | None = None,
    ) -> Response:
        """Send a GET, or a POST if there is a `body`.

        The request may be sent more than once, since all of vera's requests are idempotent.
        `wait_seconds` extends the response deadline for a long poll. Raises `Unreachable` for a
        network or server error, and `Misconduct` for a redirect or a body over `max_bytes`.
        `consume_body` streams the body of a response with status 200.
        """
        headers = dict(headers or {})
        if body is not None and self._token is not None:
            headers["Authorization"] = f"Bearer {self._token}"
        remaining_retry_seconds = limits.MAX_BUSY_RETRY_SECONDS
        while True:
            response = self._send_with_reconnect(
                path, body, headers, max_bytes, wait_seconds, consume_body
            )
            retry_delay_seconds = _parse_retry_delay(response)
            if retry_delay_seconds is None or retry_delay_seconds > remaining_retry_seconds:
                break
            remaining_retry_seconds -= retry_delay_seconds
            time.sleep(retry_delay_seconds)
        if response.status >= 500 or retry_delay_seconds is not None:
            message = f"{self.url} is unavailable ({response.format_summary()})"
            raise Unreachable(message, _RETRY_HINT)
        if 300 <= response.status < 400:
            location = response.headers.get("Location", "")
            raise Misconduct(
                f"{self.url} redirects to {quote_untrusted(location)}",
                "vera follows no redirect; if you trust that address, give it yourself",
                kind="redirect",
            )
        return response

    def _send_with_reconnect(
        self,
        path: str,
        body: RequestBody,
        headers: dict[str, str],
        max_bytes: int,
        wait_seconds: float,
        consume_body: BodyConsumer | None,
    ) -> Response:
        while True:
            is_reused = self._connection is not None
            try:
                return self._send_once(path, body, headers, max_bytes, wait_seconds, consume_body)
            except (OSError, ValueError, http.client.HTTPException) as error:
                self.close()
                if is_reused and isinstance(error, ConnectionError | ssl.SSLEOFError):
                    continue  # The relay may have closed the connection while it was idle.
                message = f"cannot reach {self.url}: {_format_cause(error)}"
                raise Unreachable(message, _RETRY_HINT) from None
            except BaseException:
                self.close()
                raise

    def _send_once(
        self,
        path: str,
        body: RequestBody,
        headers: dict[str, str],
        max_bytes: int,
        wait_seconds: float,
        consume_body: BodyConsumer | None,
    ) -> Response:
        if self._is_aborted:
            raise ConnectionAbortedError
        if self._connection is None:
            self._connection = self._create_connection()
        connection = self._connection
        if connection.sock is None:
            connection.connect()
        connection.sock.settimeout(limits.MAX_RESPONSE_SECONDS)
        method = "GET" if body is None else "POST"
        target = self._target_prefix + path
        is_fully_sent = False
        # A proxy may respond with 413 and close before it has read the body. If there is no such
        # response, `getresponse` raises a connection error too.
        with suppress(ConnectionError, ssl.SSLEOFError):
            if callable(body):
                connection.request(method, target, None, self._default_headers | headers)
                body(connection.sock)
            else:
                connection.request(method, target, body, self._default_headers | headers)
            is_fully_sent = True

        def create_response(sock: socket.socket, **options: Any) -> http.client.HTTPResponse:
            timeout_seconds = limits.MAX_RESPONSE_SECONDS + wait_seconds
            reader: Any = _BoundedSocketReader(sock, timeout_seconds, max_bytes, self.url)
            return http.client.HTTPResponse(reader, **options)

        connection.response_class = create_response  # type: ignore[assignment]
        with connection.getresponse() as response:
            if consume_body is None:
                content = _read_body(response)
            elif response.status == 200:
                consume_body(partial(_read_chunk, response))
                content = b""
            else:
                content = response.read(limits.MAX_SMALL_RESPONSE_BYTES)
            is_fully_read = response.isclosed()
        # After a 413, the peer may parse the unread body as the next request.
        if response.will_close or response.status == 413 or not (is_fully_sent and is_fully_read):
            self.close()
        return Response(response.status, response.headers, content)

    def _create_connection(self) -> http.client.HTTPConnection:
        is_https = self._url_parts.scheme == "https"
        host = self._url_parts.hostname or ""
        port = self._url_parts.port or (443 if is_https else 80)
        connection_class = http.client.HTTPSConnection if is_https else http.client.HTTPConnection
        proxy = find_proxy(self._url_parts)
        if proxy is None:
            return connection_class(host, port, timeout=limits.MAX_CONNECT_SECONDS)
        connection = connection_class(
            proxy.hostname or "", proxy.port or 80, timeout=limits.MAX_CONNECT_SECONDS
        )
        if is_https:
            connection.set_tunnel(host, port, _build_proxy_headers(proxy))
        else:
            self._target_prefix = self.url  # A forward proxy expects an absolute URL.
            self._default_headers |= _build_proxy_headers(proxy)
        return connection


class _BoundedSocketReader(io.RawIOBase):
    """Reads one response from a socket, with a deadline and a size limit for all of it.

    The socket timeout applies to each recv() call, so it does not bound the total response time.
    Each received byte extends the deadline at the rate `limits.MIN_RESPONSE_BYTES_PER_SECOND`.
    """

    def __init__(
        self, sock: socket.socket, timeout_seconds: float, max_bytes: int, url: str
    ) -> None:
        self._socket = sock
        self._socket_file = sock.makefile("rb", buffering=0)
        self._timeout_seconds = timeout_seconds
        self._deadline = time.monotonic() + timeout_seconds
        self._max_bytes = max_bytes
        self._remaining_bytes = max_bytes + _MAX_HEADER_BYTES
        self._url = url

    def makefile(self, mode: str) -> io.BufferedReader:
        """Emulate `socket.makefile`, the only method that `HTTPResponse` calls."""
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        remaining_seconds = self._deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError
        self._socket.settimeout(min(remaining_seconds, self._timeout_seconds))
        byte_count = self._socket_file.readinto(buffer) or 0
        self._deadline += byte_count / limits.MIN_RESPONSE_BYTES_PER_SECOND
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            message = f"the response from {self._url} exceeds {self._max_bytes:,} bytes"
            raise Misconduct(message, kind="reply_too_large")
        return byte_count

    def close(self) -> None:
        self._socket_file.close()
        super().close()


def _read_body(response: http.client.HTTPResponse) -> bytes:
    chunks = []
    while chunk := response.read(limits.MIB):
        chunks.append(chunk)
    if response.length:
        raise http.client.IncompleteRead(b"", response.length)
    return b"".join(chunks)


def _read_chunk(response: http.client.HTTPResponse, byte_count: int) -> bytes:
    chunk = response.read(byte_count)
    if len(chunk) < byte_count and response.length:
        raise http.client.IncompleteRead(b"", response.length)
    return chunk


def _parse_retry_delay(response: Response) -> int | None:
    """Return `Retry-After` of a 429 or 503 response in seconds (at least 1), or else None."""
    if response.status not in _BUSY_STATUSES:
        return None
    delay_seconds = response.parse_integer_header("Retry-After")
    return None if delay_seconds is None else max(delay_seconds, 1)


def _build_proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    credentials = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(credentials).decode()}"}


def _require_confidential_channel(url: SplitResult) -> None:
    if url.scheme != "https" and not is_loopback(url.hostname or ""):
        message = f"the token would be sent to {url.hostname} unencrypted"
        raise InputError(message, "use an https URL")


def _format_cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the request timed out"
    if isinstance(error, OSError):
        return error.strerror or quote_untrusted(str(error))
    return "the response is truncated or is not HTTP"
