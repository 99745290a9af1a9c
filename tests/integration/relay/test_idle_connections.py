"""The header timeout of `listen_on_port`, which the relay, the witness and the console share."""

import http.client
import select
import socket

import pytest

from support.faults import inject_child_fault
from support.peers import Sender
from support.polling import wait_until
from support.relay_processes import LocalWitness
from vera import limits

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 1
SHORT_TIMEOUT = f"from vera import limits; limits.MAX_IDLE_CONNECTION_SECONDS = {TIMEOUT_SECONDS}"


@pytest.fixture
def short_timeout(tmp_path):
    with inject_child_fault(SHORT_TIMEOUT, tmp_path):
        yield


@pytest.fixture
def relay(short_timeout, start_relay):
    return start_relay("--open")


@pytest.fixture(params=["relay", "witness"])
def server(request, short_timeout, tmp_path, cleanup):
    if request.param == "relay":
        return request.getfixturevalue("relay")
    return cleanup.enter_context(LocalWitness(tmp_path / "witness", f"--log={Sender().key}"))


def is_closed(connection):
    readable, _, _ = select.select([connection], [], [], 0)
    if not readable:
        return False
    try:
        return connection.recv(65536) == b""
    except ConnectionError:
        return True


def test_silent_connections_are_closed(server, cleanup):
    address = ("127.0.0.1", server.port)
    connections = [cleanup.enter_context(socket.create_connection(address)) for _ in range(60)]
    wait_until(lambda: all(map(is_closed, connections)))


@pytest.mark.parametrize("earlier_request", [b"", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"])
def test_connection_with_incomplete_headers_is_closed(server, earlier_request):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(earlier_request + b"GET /health HTTP/1.1\r\nX-Slow: ")

        def is_closed_after_sending_byte():
            try:
                connection.send(b"a")
            except ConnectionError:
                return True
            return is_closed(connection)

        wait_until(is_closed_after_sending_byte)


def test_long_poll_beyond_timeout_keeps_connection(relay):
    connection = http.client.HTTPConnection("127.0.0.1", relay.port)
    connection.connect()
    original_socket = connection.sock
    for path in (f"/log?wait={2 * TIMEOUT_SECONDS}", "/health"):
        connection.request("GET", path)
        response = connection.getresponse()
        response.read()
        assert response.status == 200
    assert connection.sock is original_socket


def test_timeout_exceeds_client_connection_lifetime():
    assert limits.MAX_IDLE_CONNECTION_SECONDS > limits.MAX_CONNECTION_AGE_SECONDS
