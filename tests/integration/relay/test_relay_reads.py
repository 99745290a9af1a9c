"""The read-only routes of one relay whose log holds `ENVELOPES`."""

import pytest

from support.nginx import start_nginx
from support.peers import Sender, encode_ndjson, send_request, upload_envelopes
from support.polling import read_metric, wait_until
from support.relay_processes import run_shared_relay
from vera import Node
from vera.wire import discovery

# `--store postgres` selects the tests that use `start_relay`.
pytestmark = pytest.mark.usefixtures("start_relay")

SENDER = Sender()
ENVELOPES = SENDER.sign_messages(7, ts=5)
METRICS_PATH_VARIANTS = ["/metrics/", "/metrics//", "/metrics/?a=b", "/metrics%2F", "/%6detrics/"]


@pytest.fixture(scope="module")
def relay(request, tmp_path_factory):
    with run_shared_relay(request, tmp_path_factory, "--open") as relay:
        upload_envelopes(relay, ENVELOPES)
        yield relay


@pytest.fixture
def relay_discovery(relay):
    return discovery.verify_discovery(send_request(relay, discovery.PATH).json)


def test_discovery_is_signed_by_relay_key(relay, relay_discovery):
    assert relay_discovery.key == relay.key


def test_relay_key_differs_from_node_key(relay):
    with Node(relay.directory) as node:
        assert relay.key != node.key


def test_discovery_lists_log_endpoint(relay_discovery):
    assert relay_discovery.has_endpoint("log")


def test_discovery_lists_senders(relay_discovery):
    [peer] = relay_discovery.document["peers"]
    assert peer["agentId"] == SENDER.key
    assert peer["messages"] == 7


@pytest.mark.parametrize("path", ["/health", "/health/", "/health//"])
def test_health_reports_log_size_without_caching(relay, path):
    response = send_request(relay, path)
    assert response.json["messages"] == 7
    assert response.headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize(("path", "body"), [("/nope", None), ("/health", b"x"), ("/log/x", None)])
def test_unknown_route_is_not_found(relay, path, body):
    response = send_request(relay, path, body)
    assert response.status == 404
    assert response.json == {"ok": False, "reason": "not_found", "path": path}


def test_metrics_count_accepted_envelopes(relay):
    assert read_metric(relay, "vera_envelopes_total", outcome="accepted") == 7


def test_metrics_are_served_only_at_exact_path(relay):
    assert send_request(relay, "/metrics?a=b").status == 200
    for path in ["/%6detrics", "//host/metrics", *METRICS_PATH_VARIANTS]:
        assert send_request(relay, path).status in (403, 404), path


@pytest.mark.slow
@pytest.mark.parametrize("location", ["location /metrics", "location = /metrics"])
def test_nginx_rule_denies_every_spelling_of_metrics(relay, tmp_path, cleanup, location):
    proxy = start_nginx(relay, tmp_path, cleanup, location)
    for path in ["/metrics", "//metrics", "/%6detrics", "/x/../metrics", *METRICS_PATH_VARIANTS]:
        response = proxy.send_request("127.0.0.1", path)
        assert response.status in (403, 404), path
        assert b"vera_log" not in response.body
    assert proxy.send_request("127.0.0.1", "/metrics/").status == 403
    assert proxy.send_request("127.0.0.1", "/health").status == 200


def test_log_returns_requested_range(relay):
    assert send_request(relay, "/log?from=2&limit=3").body == encode_ndjson(ENVELOPES[2:5])


def test_log_page_past_end_is_empty(relay):
    response = send_request(relay, "/log?from=99")
    assert response.body == b""
    assert response.headers["Vera-Log-Size"] == "7"


def test_long_poll_times_out_with_empty_page(relay):
    assert send_request(relay, "/log?from=7&wait=0.05").body == b""


def test_chain_starts_at_requested_seq(relay):
    response = send_request(relay, f"/chain?sender={SENDER.key}&from=6")
    assert response.body == encode_ndjson(ENVELOPES[5:])


@pytest.mark.parametrize(
    "path", ["/log?from=-1", "/log?limit=x", "/log?wait=nan", "/chain?sender=x"]
)
def test_invalid_query_parameter_is_rejected(relay, path):
    assert send_request(relay, path).json["reason"] == "bad_query"


@pytest.mark.parametrize(
    ("query", "expected_seqs", "cursor_index", "total"),
    [
        ("limit=2", [6, 7], 6, 7),
        ("limit=2&since=0", [1, 2], 1, 7),
        (f"limit=2&since={ENVELOPES[1].id}", [3, 4], 3, 5),
        (f"since={ENVELOPES[6].id}", [], 6, 0),
        ("limit=-1&since=unknown", [1, 2, 3, 4, 5, 6, 7], 6, 7),
    ],
    ids=["newest", "oldest", "after_id", "after_last", "invalid"],
)
def test_messages_page_follows_cursor(relay, query, expected_seqs, cursor_index, total):
    page = send_request(relay, f"/messages?{query}").json
    assert [message["seq"] for message in page["messages"]] == expected_seqs
    assert page["cursor"] == ENVELOPES[cursor_index].id
    assert page["total"] == total


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("inclusion?index=7", 404),
        ("inclusion?index=0&size=8", 400),
        ("consistency?old=8", 400),
        (f"inclusion?id={'0' * 32}", 404),
    ],
)
def test_proof_beyond_log_is_rejected(relay, query, status):
    assert send_request(relay, f"/proof/{query}").status == status


def test_corrupt_merkle_tree_gives_503_until_rebuilt(relay):
    path = "/proof/inclusion?index=0"
    valid_proof = send_request(relay, path).body
    with open(relay.log.with_name("log.tree"), "r+b") as tree_file:
        tree_file.write(bytes(128))
    assert send_request(relay, path).status == 503
    wait_until(lambda: send_request(relay, path).body == valid_proof)
