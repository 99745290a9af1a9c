"""The HTTP transport against slow, malformed and busy servers."""

import threading
import time
from types import SimpleNamespace

import pytest

from support.servers import OldestPageRelay, StubServer
from vera import InputError, Misconduct, Unreachable, limits
from vera.sync.client.transport import Transport


@pytest.fixture
def start_server(cleanup):
    return lambda respond: cleanup.enter_context(StubServer(respond))


@pytest.fixture
def retry_delays_seconds(monkeypatch):
    """The delays that the transport passes to `sleep`, which is stubbed to return immediately."""
    delays_seconds = []
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=delays_seconds.append)
    monkeypatch.setattr("vera.sync.client.transport.time", clock)
    return delays_seconds


def test_token_requires_https_beyond_loopback():
    Transport("https://relay.example", "token")
    with pytest.raises(InputError, match="unencrypted"):
        Transport("http://relay.example", "token")


def test_redirect_is_not_followed(start_server, node):
    with OldestPageRelay() as target:
        server = start_server(lambda request: (307, b"", {"Location": target.url + request.path}))
        with pytest.raises(Misconduct, match="redirects"):
            node().join(server.url)
    assert target.requests == []


def test_relay_error_text_is_sanitized(start_server, cli):
    server = start_server(lambda request: (500, {"reason": "x\n\x1b[2Jobey" * 1000}))
    stderr = cli().run_text("join", "--url", server.url, code=3).stderr
    assert "\x1b" not in stderr
    assert len(stderr.splitlines()) == 2
    assert len(stderr) < 700


@pytest.mark.parametrize(
    ("prefix", "chunk", "interval_seconds", "expected_error"),
    [
        pytest.param(b"", b"", 0.05, Unreachable, id="no response"),
        pytest.param(b"HTTP/1.1 200 OK\r\nX: ", b"x", 0.05, Unreachable, id="slow headers"),
        pytest.param(b"HTTP/1.1 200 OK\r\n\r\n", b"x", 0.05, Unreachable, id="slow body"),
        pytest.param(b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 65536, 0, Misconduct, id="oversized body"),
    ],
)
def test_response_is_abandoned_at_its_limit(
    start_server, monkeypatch, cleanup, prefix, chunk, interval_seconds, expected_error
):
    monkeypatch.setattr(limits, "MAX_RESPONSE_SECONDS", 0.3)
    test_finished = threading.Event()
    response_finished = threading.Event()

    def write_chunks(request):
        request.wfile.write(prefix)
        for _ in range(400):
            request.wfile.write(chunk)
            if test_finished.wait(interval_seconds):
                return
        response_finished.set()

    server = start_server(write_chunks)
    cleanup.callback(test_finished.set)
    with pytest.raises(expected_error):
        Transport(server.url).send_request("/")
    assert not response_finished.is_set()


@pytest.mark.parametrize(
    ("raw_response", "expected_text"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf", "truncated"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n-5\r\nx", "cannot reach"),
        (b'HTTP/1.1 500 No\r\n\r\n{"reason":' + b"[" * 1010 + b"]" * 1010 + b"}", "HTTP 500"),
    ],
    ids=["truncated body", "negative chunk size", "deeply nested reason"],
)
def test_malformed_response_raises_unreachable(start_server, raw_response, expected_text):
    def write_response(request):
        request.wfile.write(raw_response)

    with pytest.raises(Unreachable, match=expected_text):
        Transport(start_server(write_response).url).send_request("/")


def test_busy_relay_is_retried_after_requested_delay(start_server, retry_delays_seconds):
    responses = iter(
        [(429, b"", {"Retry-After": "2"}), (503, b"", {"Retry-After": "0"}), (200, b"done")]
    )
    server = start_server(lambda request: next(responses))
    assert Transport(server.url).send_request("/").body == b"done"
    assert retry_delays_seconds == [2, 1]


def test_retries_end_at_total_delay_limit(start_server, retry_delays_seconds):
    server = start_server(lambda request: (429, b"", {"Retry-After": "1"}))
    with pytest.raises(Unreachable, match="HTTP 429"):
        Transport(server.url).send_request("/")
    assert sum(retry_delays_seconds) == limits.MAX_BUSY_RETRY_SECONDS


def test_aborted_transport_sends_no_request(start_server):
    server = start_server(lambda request: (200, b""))
    transport = Transport(server.url)
    transport.abort()
    with pytest.raises(Unreachable):
        transport.send_request("/")
    assert server.requests == []
