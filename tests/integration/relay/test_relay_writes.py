"""`POST /messages` and `POST /log`. The tests share one relay, and each uses its own sender."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.peers import Sender, encode_ndjson, forge_envelope, send_request, upload_envelopes
from support.polling import read_metric, wait_until
from support.relay_processes import run_shared_relay
from vera import limits
from vera.system.clock import get_time_ms

# `--store postgres` selects the tests that use `start_relay`.
pytestmark = pytest.mark.usefixtures("start_relay")


@pytest.fixture(scope="module")
def relay(request, tmp_path_factory):
    with run_shared_relay(request, tmp_path_factory, "--open") as relay:
        yield relay


@pytest.fixture
def sender(request):
    return Sender(request.node.name)


def get_log_size(relay):
    return send_request(relay, "/health").json["messages"]


def test_live_post_returns_envelope_id(relay, sender):
    envelope = sender.sign_message()
    response = send_request(relay, "/messages", envelope.line)
    assert response.status == 201
    assert response.json == {"ok": True, "accepted": True, "id": envelope.id}


def test_live_post_is_stored_in_canonical_form(relay, sender):
    start = get_log_size(relay)
    envelope = sender.sign_message()
    assert send_request(relay, "/messages", json.dumps(envelope.fields, indent=2)).status == 201
    assert send_request(relay, f"/log?from={start}").body == envelope.line + b"\n"


def test_repeated_live_post_is_duplicate(relay, sender):
    envelope = sender.sign_message()
    upload_envelopes(relay, [envelope])
    size = get_log_size(relay)
    response = send_request(relay, "/messages", envelope.line)
    assert response.status == 200
    assert response.json["ok"] is True
    assert response.json["reason"] == "duplicate"
    assert get_log_size(relay) == size


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"{", 400, "bad_json"),
        (b"[]", 400, "bad_shape"),
        (b" " * 200_000, 413, "body_too_large"),
    ],
    ids=["json", "shape", "request_size"],
)
def test_invalid_live_post_is_rejected(relay, body, status, reason):
    response = send_request(relay, "/messages", body)
    assert response.status == status
    assert response.json["ok"] is False
    assert response.json["reason"] == reason


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [({"body": "x" * 40_000}, 422, "blocked"), ({"refs": ["x" * 70_000]}, 400, "too_large")],
)
def test_oversized_live_post_is_rejected(relay, sender, fields, status, reason):
    response = send_request(relay, "/messages", sender.sign_raw_fields(**fields))
    assert response.status == status
    assert response.json["ok"] is False
    assert response.json["reason"] == reason


def test_live_post_with_bad_signature_is_rejected(relay, sender):
    response = send_request(relay, "/messages", forge_envelope(sender.sign_message(), seq=2).line)
    assert response.status == 400
    assert response.json["ok"] is False
    assert response.json["reason"] == "bad_sig"


@pytest.mark.parametrize(
    ("skew_ms", "status", "reason"),
    [(-400_000, 400, "bad_ts"), (400_000, 422, "blocked"), (-200_000, 201, None)],
)
def test_live_post_is_limited_by_clock_skew(relay, sender, skew_ms, status, reason):
    response = send_request(relay, "/messages", sender.sign_raw_fields(ts=get_time_ms() + skew_ms))
    assert response.status == status
    assert response.json["ok"] is (reason is None)
    assert response.json.get("reason") == reason


def test_live_fork_is_rejected_with_stored_side(relay, sender):
    stored_envelope = sender.sign_message()
    upload_envelopes(relay, [stored_envelope])
    response = send_request(relay, "/messages", sender.sign_raw_fields(body="other"))
    assert response.status == 409
    assert response.json["ok"] is False
    assert response.json["reason"] == "fork"
    assert response.json["first"] == stored_envelope.fields


def test_batch_of_old_envelopes_gets_one_result_per_line(relay, sender):
    start = get_log_size(relay)
    first, second, third = sender.sign_messages(3, ts=5)
    batch = [third, b"junk", first, first, forge_envelope(second, body=1), second]
    assert upload_envelopes(relay, batch) == [None, "bad_json", None, "duplicate", "bad_sig", None]
    assert send_request(relay, f"/log?from={start}").body == encode_ndjson([third, first, second])


def test_relay_verifies_every_signature_in_chain(relay, sender):
    forged = sender.continue_from(forge_envelope(sender.sign_message(), body="changed"))
    reasons = upload_envelopes(relay, [forged, *sender.sign_messages(40)])
    assert reasons == ["bad_sig"] + [None] * 40


def test_fork_is_rejected_with_its_successors(relay, sender):
    parent, tip = sender.sign_messages(2)
    upload_envelopes(relay, [parent, tip])
    sender.continue_from(parent)
    assert upload_envelopes(relay, sender.sign_messages(4, topic="other")) == ["fork"] * 4
    sender.continue_from(tip)
    assert upload_envelopes(relay, sender.sign_messages(1)) == [None]


def test_batch_response_includes_at_most_16_stored_fork_sides(relay, sender):
    upload_envelopes(relay, [sender.sign_message()])
    forks = [sender.sign_raw_fields(body=number) for number in range(20)]
    results = send_request(relay, "/log", encode_ndjson(forks)).json["results"]
    assert ["first" in result for result in results] == [True] * 16 + [False] * 4


def test_batch_is_limited_to_1000_envelopes(relay, sender):
    line = sender.sign_message().line
    assert len(upload_envelopes(relay, [line] * 1000)) == 1000
    assert send_request(relay, "/log", encode_ndjson([line] * 1001)).status == 413


@pytest.mark.parametrize("extra_header", [b"", b"Expect: 100-continue\r\n"])
def test_oversized_content_length_is_rejected_before_body(relay, extra_header):
    headers = b"POST /log HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n"
    with socket.create_connection(("127.0.0.1", relay.port), 30) as connection:
        connection.sendall(headers + extra_header + b"\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_expect_header_gets_continue_response(relay, sender):
    body = encode_ndjson([sender.sign_message()])
    headers = b"POST /log HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", relay.port), 30) as connection:
        connection.sendall(headers % len(body))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_append_wakes_every_waiting_reader(relay, sender):
    envelope = sender.sign_message()
    path = f"/log?from={get_log_size(relay)}&wait=60"
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(send_request, relay, path) for _ in range(3)]
        wait_until(lambda: read_metric(relay, "vera_waiting_readers") == 3)
        upload_envelopes(relay, [envelope])
        assert [reader.result().body for reader in readers] == [encode_ndjson([envelope])] * 3


class TestLogLargerThanOnePage:
    ENVELOPE_COUNT = 280

    @pytest.fixture(scope="class")
    @classmethod
    def envelopes(cls, relay):
        sender = Sender("large")
        envelopes = [sender.sign_message("x" * 32_000) for _ in range(cls.ENVELOPE_COUNT)]
        upload_envelopes(relay, envelopes)
        return envelopes

    def test_log_page_ends_at_last_line_within_byte_limit(self, relay, envelopes):
        start = send_request(relay, f"/proof/inclusion?id={envelopes[0].id}").json["index"]
        page = send_request(relay, f"/log?from={start}").body
        assert limits.MAX_PAGE_BYTES - 33_000 < len(page) <= limits.MAX_PAGE_BYTES
        assert encode_ndjson(envelopes).startswith(page)
        assert page.endswith(b"\n")

    def test_newest_messages_page_is_limited_in_bytes(self, relay, envelopes):
        messages = send_request(relay, "/messages?limit=1000").json["messages"]
        assert len(messages) < self.ENVELOPE_COUNT
        assert messages[-1]["seq"] == self.ENVELOPE_COUNT

    def test_node_receives_every_page(self, relay, envelopes, node):
        assert node().join(relay.url).received.accepted == get_log_size(relay)
