"""Starting, stopping and killing a relay process."""

import http.client
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.peers import Sender, encode_ndjson, forge_envelope, send_request, upload_envelopes
from support.polling import read_metric, wait_until
from support.relay_processes import kill_server
from vera import VeraError
from vera.log import signature_worker

pytestmark = pytest.mark.slow


def list_child_pids(relay):
    pids = []
    for path in Path(f"/proc/{relay.process.pid}/task").glob("*/children"):
        pids += map(int, path.read_text().split())
    return pids


def test_shutdown_answers_waiting_readers(relay):
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(send_request, relay, "/log?wait=60")
        wait_until(lambda: read_metric(relay, "vera_waiting_readers") == 1)
        assert relay.stop() == 0
        assert reader.result().status == 200


def test_restart_keeps_relay_state(relay):
    upload_envelopes(relay, Sender().sign_messages(3))
    original_key = relay.key
    relay.stop()
    relay.start()
    assert relay.key == original_key
    assert send_request(relay, "/health").json["messages"] == 3


def test_simultaneous_posts_share_write_round(relay):
    envelopes = Sender().sign_messages(8)
    connections = [http.client.HTTPConnection("127.0.0.1", relay.port) for _ in envelopes]
    for connection in connections:
        connection.request("GET", "/health")
        connection.getresponse().read()
    relay.process.send_signal(signal.SIGSTOP)  # All requests arrive before the relay reads any.
    for connection, envelope in zip(connections, envelopes, strict=True):
        connection.request("POST", "/messages", envelope.line)
    relay.process.send_signal(signal.SIGCONT)
    assert [connection.getresponse().status for connection in connections] == [201] * 8
    assert read_metric(relay, "vera_rounds_total") < 8


def test_acknowledged_concurrent_posts_survive_sigkill(relay, cli):
    chains = [Sender(str(number)).sign_messages(10) for number in range(16)]

    def post_chain(chain):
        return [send_request(relay, "/messages", envelope.line).status for envelope in chain]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(post_chain, chains)) == [[201] * 10] * 16
    kill_server(relay)
    relay.start()
    expected_lines = [envelope.line for chain in chains for envelope in chain]
    assert sorted(send_request(relay, "/log").body.splitlines()) == sorted(expected_lines)
    assert upload_envelopes(relay, chains[0]) == ["duplicate"] * 10
    assert cli(relay.log.parent)("verify")["messages"] == 160


@pytest.mark.embedded
def test_second_relay_in_same_directory_does_not_start(relay, start_relay):
    with pytest.raises(VeraError, match="already running"):
        start_relay()


def test_second_relay_on_same_port_does_not_start(relay, cli):
    assert cli()("relay", "--port", relay.port, code=2)["error"]["kind"] == "cannot_listen"


@pytest.mark.embedded
def test_only_modified_log_content_stops_writes(relay):
    first, second, third = Sender().sign_messages(3)
    upload_envelopes(relay, [first])
    relay.log.touch()
    assert upload_envelopes(relay, [second]) == [None]
    relay.log.write_bytes(encode_ndjson([first]))
    assert send_request(relay, "/log", third.line).status == 503
    assert send_request(relay, "/health").status == 503


@pytest.mark.embedded
@pytest.mark.parametrize("deleted_files", [[], ["head.json", "log.tree", "index.sqlite"]])
def test_truncated_log_blocks_start_until_repaired(relay, cli, deleted_files):
    first, second, third = Sender().sign_messages(3)
    upload_envelopes(relay, [first, second])
    relay.stop()
    relay.log.write_bytes(encode_ndjson([first]))
    for name in deleted_files:
        relay.log.with_name(name).unlink()
    with pytest.raises(VeraError, match="is not the log that this relay wrote") as raised:
        relay.start()
    assert "backup" in raised.value.hint
    assert "vera repair" in raised.value.hint
    assert cli("server/relay")("repair")["repaired"]
    relay.start()
    assert upload_envelopes(relay, [third]) == [None]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it needs /proc")
@pytest.mark.skipif(signature_worker.WORKER_COUNT < 2, reason="the pool needs two cores")
def test_forgery_is_detected_after_signature_workers_are_killed(start_relay):
    relay = start_relay("--open", "--rate-limit", "0")
    envelopes = Sender().sign_messages(69)
    forged = forge_envelope(envelopes[-1], body="changed")
    assert upload_envelopes(relay, [*envelopes, forged]) == [None] * 69 + ["bad_sig"]

    def assert_forgery_is_detected():
        # A relay verifies duplicates too, and a worker starts its process after 1,000 signatures.
        reasons = upload_envelopes(relay, [*envelopes * 10, forged])
        assert reasons == ["duplicate"] * 690 + ["bad_sig"]

    def has_workers_after_upload():
        assert_forgery_is_detected()
        return len(list_child_pids(relay)) >= 2

    wait_until(has_workers_after_upload)
    assert_forgery_is_detected()
    for pid in list_child_pids(relay):
        os.kill(pid, signal.SIGKILL)
    assert_forgery_is_detected()
