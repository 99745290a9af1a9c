"""An HTTP load generator. It shares the CPU with the relay, so it parses as little as possible."""

import asyncio
import json
import re
import resource
import time
from collections.abc import Sequence
from statistics import median
from typing import cast

# How long to wait for the relay to register the long polls before a POST is timed.
SINGLE_POLL_DELAY_SECONDS = 0.002
FAN_OUT_POLL_DELAY_SECONDS = 1.5

_SPARE_FILE_DESCRIPTORS = 1000
_CONTENT_LENGTH = re.compile(rb"content-length: *([0-9]+)", re.IGNORECASE)


class Connection(asyncio.Protocol):
    """A connection with one request in flight: each response triggers the next request."""

    def __init__(self) -> None:
        self.response_bodies: list[bytes] = []
        self._buffer = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send_requests(self, requests: Sequence[bytes]) -> asyncio.Future[float]:
        """Return a future that resolves to the `perf_counter` time of the last response."""
        self._unsent_requests = iter(requests)
        self._end_time: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self.transport.write(next(self._unsent_requests))
        return self._end_time

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        headers, separator, body = self._buffer.partition(b"\r\n\r\n")
        if not separator:
            return
        content_length = _CONTENT_LENGTH.search(headers)
        if content_length and len(body) >= int(content_length[1]):
            self.handle_response(body)

    def handle_response(self, body: bytes) -> None:
        self.response_bodies.append(body)
        self._buffer = b""
        request = next(self._unsent_requests, None)
        if request is None:
            self._end_time.set_result(time.perf_counter())
        else:
            self.transport.write(request)


def encode_get(path: str) -> bytes:
    return b"GET %s HTTP/1.1\r\nHost: bench\r\n\r\n" % path.encode()


def encode_post(path: str, body: bytes) -> bytes:
    header_template = b"POST %s HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n"
    return header_template % (path.encode(), len(body)) + body


async def open_connection[T: Connection](connection_class: type[T], port: int) -> T:
    loop = asyncio.get_running_loop()
    _, connection = await loop.create_connection(connection_class, "127.0.0.1", port)
    return connection


async def measure_request_seconds(
    connections: Sequence[Connection], request_lists: Sequence[Sequence[bytes]]
) -> float:
    """Send each list of requests on its connection, and return the time until all complete."""
    start_time = time.perf_counter()
    futures = map(Connection.send_requests, connections, request_lists, strict=True)
    end_times = await asyncio.gather(*futures)
    return max(end_times) - start_time


def count_in_responses(connections: Sequence[Connection], substring: bytes) -> int:
    total = 0
    for connection in connections:
        total += sum(body.count(substring) for body in connection.response_bodies)
    return total


async def measure_ack_rate(
    port: int, request_lists: Sequence[Sequence[bytes]], envelope_count: int
) -> float:
    """Return the envelopes acknowledged per second, with one connection for each request list.

    Raises RuntimeError unless the relay accepts exactly `envelope_count` envelopes.
    """
    connections = [await open_connection(Connection, port) for _ in request_lists]
    seconds = await measure_request_seconds(connections, request_lists)
    for connection in connections:
        connection.transport.close()
    accepted_count = count_in_responses(connections, b'"accepted":true')
    if accepted_count != envelope_count:
        last_body = connections[0].response_bodies[-1]
        raise RuntimeError(
            f"the relay accepted {accepted_count} of {envelope_count} envelopes; "
            f"the last response on the first connection starts with {last_body[:200]!r}"
        )
    return envelope_count / seconds


async def measure_delivery_seconds(port: int, lines: Sequence[bytes]) -> float:
    """Return the median time from the POST of a line to its arrival at a long-polling reader."""
    writer = await open_connection(Connection, port)
    reader = await open_connection(Connection, port)
    latencies = []
    for position, line in enumerate(lines):
        delivery = reader.send_requests([encode_get(f"/log?from={position}&wait=10")])
        await asyncio.sleep(SINGLE_POLL_DELAY_SECONDS)
        start_time = time.perf_counter()
        acknowledgement = writer.send_requests([encode_post("/messages", line)])
        delivery_time = await delivery
        latencies.append(delivery_time - start_time)
        await acknowledgement
        _require_delivery(reader, line, position)
    writer.transport.close()
    reader.transport.close()
    return median(latencies)


async def measure_fan_out_seconds(
    port: int, lines: Sequence[bytes], reader_count: int, stalled_count: int
) -> float:
    """Return the median time from the POST of a line to its arrival at the last reader.

    `stalled_count` further connections request a large page and never read the response.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (reader_count + _SPARE_FILE_DESCRIPTORS, hard_limit))
    writer = await open_connection(Connection, port)
    stalled_readers = [await open_connection(Connection, port) for _ in range(stalled_count)]
    readers = [await open_connection(Connection, port) for _ in range(reader_count)]
    for reader in stalled_readers:
        reader.transport.pause_reading()
        reader.transport.write(encode_get("/log?limit=10000"))
    await writer.send_requests([encode_get("/health")])
    log_size = json.loads(writer.response_bodies[0])["messages"]

    latencies = []
    for position, line in enumerate(lines, start=log_size):
        long_poll = encode_get(f"/log?from={position}&wait=30")
        deliveries = [reader.send_requests([long_poll]) for reader in readers]
        await asyncio.sleep(FAN_OUT_POLL_DELAY_SECONDS)
        start_time = time.perf_counter()
        await writer.send_requests([encode_post("/log", line)])
        delivery_times = await asyncio.gather(*deliveries)
        latencies.append(max(delivery_times) - start_time)
        for reader in readers:
            _require_delivery(reader, line, position)
    for connection in (writer, *stalled_readers, *readers):
        connection.transport.abort()
    return median(latencies)


def _require_delivery(reader: Connection, line: bytes, position: int) -> None:
    if reader.response_bodies[-1] != line + b"\n":
        raise RuntimeError(f"a reader did not receive the envelope at position {position}")
