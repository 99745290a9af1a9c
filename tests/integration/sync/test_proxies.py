"""Forward proxies from the environment, and reverse proxies that limit a request's size."""

import select
import socket
import threading

import pytest

from support.malicious_relay import MaliciousRelay
from support.peers import list_bodies
from support.servers import InterceptingProxy, NewestPageRelay, StubServer
from support.sync_scenarios import back_up_relay, restore_relay
from vera import limits
from vera.errors import Unreachable
from vera.sync.client.transport import Transport


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def format_address(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("variable", "template", "relay_scheme"),
    [
        ("HTTPS_PROXY", "https://ana:hunter2@{}", "https"),
        ("HTTP_PROXY", "HTTPS://ana:hunter2@{}", "http"),
        ("HTTPS_PROXY", "socks5://ana:hunter2@{}", "https"),
        ("ALL_PROXY", "socks5h://ana:hunter2@{}", "https"),
        ("HTTPS_PROXY", "http://ana:hunter2/x@{}", "https"),
        ("HTTPS_PROXY", "http://ana:hunter2@[{}", "https"),
    ],
)
def test_unsupported_proxy_receives_no_connection(
    listener, monkeypatch, variable, template, relay_scheme
):
    monkeypatch.setenv(variable, template.format(format_address(listener)))
    with pytest.raises(Unreachable, match=variable) as raised:
        Transport(f"{relay_scheme}://relay.test").send_request("/health")
    assert raised.value.kind == "unsupported_proxy"
    assert "hunter2" not in str(raised.value.to_json())
    readable_sockets, _, _ = select.select([listener], [], [], 0)
    assert readable_sockets == []


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "ALL_PROXY"])
def test_http_proxy_receives_connect_request(listener, monkeypatch, variable):
    request_lines = []

    def record_request():
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as stream:
            request_lines.append(stream.readline())

    threading.Thread(target=record_request, daemon=True).start()
    monkeypatch.setenv(variable, f"http://{format_address(listener)}")
    with pytest.raises(Unreachable):
        Transport("https://relay.test").send_request("/health")
    assert request_lines[0].startswith(b"CONNECT relay.test:443 ")


def test_loopback_ignores_unsupported_proxy(listener, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{format_address(listener)}")
    with StubServer(lambda request: (200, b"direct")) as server:
        assert Transport(server.url).send_request("/").body == b"direct"


def test_http_request_is_forwarded_with_proxy_credentials(monkeypatch):
    with StubServer(lambda request: (200, b"proxy")) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//ana:pw@"))
        assert Transport("http://relay.test/v").send_request("/health").body == b"proxy"
    [request] = proxy.requests
    assert request.path == "http://relay.test/v/health"
    assert request.headers["Proxy-Authorization"] == "Basic YW5hOnB3"


def test_loopback_bypasses_http_proxy(listener, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{format_address(listener)}")
    with StubServer(lambda request: (200, b"direct")) as server:
        assert Transport(server.url).send_request("/").body == b"direct"


class LimitingProxy(InterceptingProxy):
    max_body_bytes = limits.MIB

    def respond(self, request):
        if len(request.body or b"") > self.max_body_bytes:
            return 413, b"<html>Request Entity Too Large</html>"
        return super().respond(request)


@pytest.fixture
def proxy():
    with MaliciousRelay() as relay, LimitingProxy(relay) as proxy:
        yield proxy


@pytest.fixture
def sender(proxy, node):
    sender = node("sender")
    sender.join(proxy.url)
    return sender


def queue_posts(sender, sizes):
    return [sender.post("x" * size, push=False) for size in sizes]


def test_push_splits_refused_batch(proxy, sender):
    queue_posts(sender, [30_000] * 50)
    assert sender.sync().error is None
    assert len(proxy.relay.log) == 50


def test_oversized_message_is_reported(proxy, sender):
    proxy.max_body_bytes = 10_000
    [oversized] = queue_posts(sender, [30_000])
    error = sender.sync().error
    assert error.kind == "request_too_large"
    assert oversized.id in error.message


def test_oversized_message_does_not_block_later_ones(proxy, sender):
    proxy.max_body_bytes = 10_000
    queue_posts(sender, [10, 30_000, 10])
    assert sender.post("later").published
    assert sender.status().relays[0].waiting == 1


def test_oversized_message_is_sent_once_limit_is_raised(proxy, sender, node):
    proxy.max_body_bytes = 10_000
    queue_posts(sender, [30_000, 10])
    assert sender.sync().error
    proxy.max_body_bytes = limits.MIB
    assert sender.sync().error is None
    reader = node("reader")
    reader.join(proxy.url)
    assert sorted(map(len, list_bodies(reader.inbox(held=True)))) == [10, 30_000]
    assert reader.verify().findings.total_count == 0


@pytest.mark.slow
@pytest.mark.embedded
def test_accept_splits_refused_batch(relay, node, cleanup):
    proxy, sender = cleanup.enter_context(LimitingProxy(relay)), node()
    sender.join(proxy.url)
    back_up_relay(relay)
    queue_posts(sender, [30_000] * 10)
    sender.sync()
    sender.sync()  # Only envelopes that the relay has served are uploaded again.
    restore_relay(relay)
    proxy.max_body_bytes = 100_000
    assert sender.accept_relay().republished == 10


def test_413_from_legacy_relay_leaves_message_in_outbox(node):
    class LimitedRelay(NewestPageRelay):
        def respond(self, request):
            return (413, b"too large") if request.body else super().respond(request)

    with LimitedRelay() as relay:
        sender = node()
        sender.join(relay.url)
        queue_posts(sender, [10])
        assert sender.sync().error.kind == "request_too_large"
        assert sender.status().relays[0].waiting == 1


def test_413_is_read_when_proxy_closes_during_upload(listener):
    def refuse_upload():
        connection, _ = listener.accept()
        with connection:
            connection.recv(1024)
            connection.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")

    threading.Thread(target=refuse_upload, daemon=True).start()
    transport = Transport(f"http://{format_address(listener)}")
    assert transport.send_request("/log", bytes(32 * limits.MIB)).status == 413
