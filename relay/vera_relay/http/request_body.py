"""Reads request bodies within limits on size, duration, total memory and rate per address."""

import asyncio
import time
from collections.abc import Container

from aiohttp import web

from vera import limits
from vera.errors import Invalid
from vera.wire.canonical import Json, encode_canonical, parse_json
from vera_relay.errors import RequestError
from vera_relay.http.client_address import get_client_address
from vera_relay.rate_limit import RateLimiter

# An invite or admission request counts as this many envelopes, because it may need its own fsync.
_CONTROL_REQUEST_COST = 20


class UploadLimiter:
    def __init__(self, address_limiter: RateLimiter, trusted_proxies: Container[str] = ()) -> None:
        self.bytes_in_use = 0
        self._trusted_proxies = trusted_proxies
        self._is_rate_limited = address_limiter.is_enabled
        self._address_limiter = address_limiter

    def check_address_rate(self, request: web.BaseRequest) -> None:
        if not self._is_rate_limited:
            return
        address = get_client_address(request, self._trusted_proxies)
        wait_seconds = self._address_limiter.get_wait_seconds(address, time.monotonic())
        if wait_seconds:
            detail = "this address has exceeded its rate limit"
            raise RequestError(503, "rate_limited", detail, retry_after_seconds=wait_seconds)

    def charge_address(self, request: web.BaseRequest, envelope_count: int) -> None:
        if self._is_rate_limited:
            address = get_client_address(request, self._trusted_proxies)
            self._address_limiter.charge_tokens(address, max(1, envelope_count), time.monotonic())

    async def read_control_body(self, request: web.BaseRequest) -> bytes:
        """Rate-limit an invite or admission request, and return its body."""
        self.check_address_rate(request)
        self.charge_address(request, _CONTROL_REQUEST_COST)
        with UploadReservation(self) as reservation:
            return await reservation.read_body(request, limits.MAX_ADMISSION_REQUEST_BYTES)


class UploadReservation:
    """Counts one request's body in `UploadLimiter.bytes_in_use` until the context exits."""

    __slots__ = ("_byte_count", "_limiter")

    def __init__(self, limiter: UploadLimiter) -> None:
        self._limiter = limiter
        self._byte_count = 0

    def __enter__(self) -> UploadReservation:
        return self

    def __exit__(self, *exception: object) -> None:
        self._limiter.bytes_in_use -= self._byte_count

    async def read_body(self, request: web.BaseRequest, max_bytes: int) -> bytes:
        stream = request.content
        if stream.is_eof():  # A small body usually arrives together with its headers.
            body = stream.read_nowait()
            self._reserve_bytes(len(body), max_bytes)
            return body
        if (request.content_length or 0) > max_bytes:
            raise _build_too_large_error(max_bytes)
        await send_continue_response(request)
        chunks = []
        try:
            async with asyncio.timeout(limits.MAX_UPLOAD_SECONDS):
                async for chunk in stream.iter_any():
                    self._reserve_bytes(len(chunk), max_bytes)
                    chunks.append(chunk)
        except TimeoutError:
            detail = f"the body did not arrive within {limits.MAX_UPLOAD_SECONDS} s"
            raise RequestError(408, "timeout", detail) from None
        except web.RequestPayloadError, ConnectionError:
            raise RequestError(400, "bad_request", "the body is truncated or malformed") from None
        return b"".join(chunks)

    def _reserve_bytes(self, byte_count: int, max_bytes: int) -> None:
        self._byte_count += byte_count
        self._limiter.bytes_in_use += byte_count
        if self._byte_count > max_bytes:
            raise _build_too_large_error(max_bytes)
        # A single envelope is always admitted, so that large uploads cannot block other clients.
        is_large = self._byte_count > limits.MAX_LIVE_REQUEST_BYTES
        if is_large and self._limiter.bytes_in_use > limits.MAX_CONCURRENT_UPLOAD_BYTES:
            detail = f"concurrent uploads exceed {limits.MAX_CONCURRENT_UPLOAD_BYTES:,} bytes"
            raise RequestError(503, "busy", detail, retry_after_seconds=1)


async def send_continue_response(request: web.BaseRequest) -> None:
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # The final response has not started.


async def defer_continue_response(request: web.BaseRequest) -> None:
    """An `Expect` handler that leaves `100 Continue` to `read_body`, which first checks limits."""


def parse_json_object(body: bytes) -> dict[str, Json]:
    try:
        value = parse_json(body)
        encode_canonical(value)  # This raises if the value is nested too deeply.
    except Invalid as error:
        raise RequestError(400, "bad_json", error.message) from None
    if not isinstance(value, dict):
        raise RequestError(400, "bad_json", "the body is not a JSON object")
    return value


def _build_too_large_error(max_bytes: int) -> RequestError:
    return RequestError(413, "body_too_large", f"the request body exceeds {max_bytes:,} bytes")
