"""A relay's write permissions and rate limits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.nginx import start_nginx
from support.peers import Sender, encode_ndjson, forge_envelope, send_request, upload_envelopes
from support.polling import read_metric, wait_until
from support.relay_processes import run_shared_relay
from vera import Level, Node

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("start_relay")  # `--store postgres` selects tests by this fixture.
class TestAllowList:
    @pytest.fixture(scope="class")
    @classmethod
    def relay(cls, request, tmp_path_factory):
        with run_shared_relay(request, tmp_path_factory) as relay:
            yield relay

    @pytest.fixture
    def operator(self, relay):
        with Node(relay.directory) as node:
            yield node

    def test_unlisted_key_cannot_post(self, relay):
        envelope = Sender("unlisted").sign_message()
        assert send_request(relay, "/messages", envelope.line).status == 403

    def test_posting_follows_level_changes(self, relay, operator):
        sender = Sender()
        first, second = sender.sign_messages(2)
        operator.allow(sender.key, Level.POSTER)
        reasons = upload_envelopes(relay, [first, Sender("other").sign_message()])
        assert reasons == [None, "not_permitted"]
        operator.allow(sender.key, Level.OBSERVER)
        assert upload_envelopes(relay, [second]) == ["not_permitted"]

    def test_operator_can_post(self, operator):
        assert operator.post("from the operator").published

    def test_unreadable_allow_list_gives_503(self, relay, operator, cleanup):
        sender = Sender("listed")
        operator.allow(sender.key, Level.POSTER)
        path = operator.node_directory.trust_files.allowlist.path
        cleanup.callback(path.write_bytes, path.read_bytes())
        path.write_text("{")
        assert send_request(relay, "/messages", sender.sign_message().line).status == 503

    def test_join_without_invite_explains_how_to_get_one(self, relay, cli):
        result = cli().run_text("join", "--url", relay.url, code=1)
        assert "ask an admin for an invite link" in result.stderr


def test_key_rate_limit_counts_only_appended_envelopes(start_relay):
    relay = start_relay("--open", "--rate-limit", "1")
    first, *middle, last = Sender().sign_messages(60)
    upload_envelopes(relay, [first] * 100 + [forge_envelope(middle[0], body=1)] * 100)
    assert upload_envelopes(relay, middle) == [None] * 58
    response = send_request(relay, "/messages", last.line)
    assert response.status == 503
    assert response.json["reason"] == "rate_limited"
    assert int(response.headers["Retry-After"]) > 0
    assert upload_envelopes(relay, [Sender("other").sign_message()]) == [None]


@pytest.mark.parametrize(
    ("options", "expected_status"),
    [
        (["--address-rate-limit", "1"], 503),
        pytest.param(["--rate-limit", "0"], 200, marks=pytest.mark.slow),
    ],
)
def test_address_is_limited_unless_limits_are_off(start_relay, options, expected_status):
    relay = start_relay("--open", *options)
    upload_envelopes(relay, [b"junk"] * 1000)
    assert send_request(relay, "/log", b"junk").status == expected_status


def test_long_poll_works_behind_nginx(relay, tmp_path, cleanup):
    proxy = start_nginx(relay, tmp_path, cleanup)
    batch = encode_ndjson(Sender().sign_messages(60))
    with ThreadPoolExecutor() as pool:
        long_poll = pool.submit(proxy.send_request, "127.0.0.2", "/log?wait=50")
        wait_until(lambda: read_metric(relay, "vera_waiting_readers") == 1)
        assert proxy.send_request("127.0.0.2", "/log", batch).status == 200
        assert long_poll.result().body == batch


@pytest.mark.parametrize(
    ("options", "other_client_status"),
    [(["--trusted-proxy", "127.0.0.1"], 200), pytest.param([], 503, marks=pytest.mark.slow)],
)
def test_clients_have_separate_rates_only_behind_trusted_proxy(
    start_relay, tmp_path, cleanup, options, other_client_status
):
    relay = start_relay("--open", "--address-rate-limit", "1", *options)
    proxy = start_nginx(relay, tmp_path, cleanup)
    batch = encode_ndjson(Sender().sign_messages(60))
    assert proxy.send_request("127.0.0.2", "/log", batch).status == 200
    line = Sender("other").sign_message().line
    spoofed_headers = {"X-Forwarded-For": "127.0.0.9"}
    assert proxy.send_request("127.0.0.2", "/log", line, spoofed_headers).status == 503
    assert proxy.send_request("127.0.0.3", "/log", line).status == other_client_status
