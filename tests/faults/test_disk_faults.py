"""Nodes and relays with a full disk, a failing fsync, a read-only directory or a corrupt index."""

import json
import random
import resource
import sys
from contextlib import contextmanager

import pytest

from support import faults
from support.faults import inject_child_fault, kill_process, make_read_only
from support.log_consistency import assert_logs_consistent, fetch_log_bodies, fetch_log_lines
from support.peers import Sender, encode_ndjson, send_request, upload_envelopes
from vera import limits
from vera.errors import VeraError

pytestmark = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the fault injection needs Linux")


def enlarge_log(writer):
    """Make the log the largest file, so that a file size limit affects it first."""
    for _ in range(10):
        writer.post("x" * 30_000)


def compute_file_size_limit(log_path, free_bytes):
    """Return a limit that lets the log grow by `free_bytes`. With None, no file can grow."""
    if free_bytes is None:
        return 0
    return log_path.stat().st_size + free_bytes


@pytest.fixture
def writer(relay, node):
    """A node with one post. It is closed, so that only the tested command opens its files."""
    with node() as writer:
        writer.join(relay.url)
        writer.post("before")
    return writer


def assert_post_fails_with_store_error(cli, expected_cause):
    result = json.loads(cli().run_text("post", "lost", "--json", code=1).stdout)
    assert result["ok"] is False
    assert result["error"]["kind"] == "store_error"
    assert expected_cause in result["error"]["message"]
    assert "disk" in result["error"]["hint"]


def assert_node_recovers(relay, writer, cli):
    previous_bodies = fetch_log_bodies(relay)
    assert {"text": "lost"} not in previous_bodies
    assert cli()("post", "after")["published"]
    assert fetch_log_bodies(relay) == [*previous_bodies, {"text": "after"}]
    assert_logs_consistent(relay, writer)


@pytest.mark.parametrize(
    ("free_bytes", "expected_cause"), [(None, "I/O error"), (100, "File too large")]
)
def test_node_recovers_from_full_disk(relay, writer, cli, tmp_path, free_bytes, expected_cause):
    with writer:
        enlarge_log(writer)
    log_path = writer.directory / "log.jsonl"
    original_content = log_path.read_bytes()
    fault = faults.FULL_DISK.format(max_file_bytes=compute_file_size_limit(log_path, free_bytes))
    with inject_child_fault(fault, tmp_path):
        assert_post_fails_with_store_error(cli, expected_cause)
    assert log_path.read_bytes() == original_content
    assert_node_recovers(relay, writer, cli)


@linux_only
def test_node_recovers_from_failed_fsync(relay, writer, cli, tmp_path):
    with inject_child_fault(faults.FAILING_SYNC.format(trigger_path=str(tmp_path)), tmp_path):
        assert_post_fails_with_store_error(cli, "Input/output error")
    assert_node_recovers(relay, writer, cli)


@linux_only
def test_read_only_node_verifies_but_does_not_post(relay, writer, cli, tmp_path):
    with make_read_only(writer.directory), inject_child_fault(faults.NO_CAPABILITIES, tmp_path):
        assert_post_fails_with_store_error(cli, str(writer.directory))
        assert cli()("verify")["messages"] == 1
    assert_node_recovers(relay, writer, cli)


@pytest.fixture
def start_faulty_relay(start_relay, node, tmp_path, monkeypatch):
    """Starts a relay with a fault, and returns it with a node that has joined it."""

    def start_with_fault(fault_source):
        with inject_child_fault(fault_source, tmp_path):
            relay = start_relay("--open")
        writer = node()
        writer.join(relay.url)
        assert writer.post("before").published
        return relay, writer

    monkeypatch.setattr(limits, "MAX_BUSY_RETRY_SECONDS", 0)
    return start_with_fault


@contextmanager
def limit_file_size(process, max_file_bytes):
    soft_limit, hard_limit = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
    yield
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@contextmanager
def create_trigger_file(path):
    path.touch()
    yield
    path.unlink()


def assert_relay_refuses_writes_only_during(fault_context, relay, writer):
    original_content = relay.log.read_bytes()
    envelope = Sender("other").sign_message("uploaded")
    with fault_context:
        for route in ("/messages", "/log"):
            response = send_request(relay, route, envelope.line)
            assert response.status == 503
            assert response.json["reason"] == "unavailable"
        assert send_request(relay, "/health").status == 503
        result = writer.post("queued")
        assert not result.published
        assert result.sync.error.kind == "unreachable"
        assert relay.log.read_bytes() == original_content
        assert encode_ndjson(fetch_log_lines(relay)) == original_content

    assert_logs_consistent(relay, writer)
    assert upload_envelopes(relay, [envelope]) == [None]
    assert send_request(relay, "/health").status == 200

    assert kill_process(relay.process)
    relay.start()
    original_line_count = original_content.count(b"\n")
    assert fetch_log_bodies(relay)[original_line_count:] == ["queued", "uploaded"]
    assert_logs_consistent(relay, writer)


@linux_only
@pytest.mark.embedded
@pytest.mark.parametrize("free_bytes", [None, 100])
def test_relay_acknowledges_nothing_on_full_disk(start_faulty_relay, free_bytes):
    # The empty fault only disables bytecode files, which the limit would truncate.
    relay, writer = start_faulty_relay("")
    enlarge_log(writer)
    full_disk = limit_file_size(relay.process, compute_file_size_limit(relay.log, free_bytes))
    assert_relay_refuses_writes_only_during(full_disk, relay, writer)


@linux_only
@pytest.mark.embedded
def test_relay_acknowledges_nothing_after_failed_fsync(start_faulty_relay, tmp_path):
    trigger_path = tmp_path / "trigger"
    relay, writer = start_faulty_relay(faults.FAILING_SYNC.format(trigger_path=str(trigger_path)))
    assert_relay_refuses_writes_only_during(create_trigger_file(trigger_path), relay, writer)


@linux_only
@pytest.mark.embedded
def test_relay_acknowledges_nothing_in_read_only_directory(start_faulty_relay):
    relay, writer = start_faulty_relay(faults.NO_CAPABILITIES)
    assert_relay_refuses_writes_only_during(make_read_only(relay.log.parent), relay, writer)


@linux_only
@pytest.mark.embedded
def test_relay_does_not_start_in_read_only_directory(relay, writer, tmp_path):
    relay.stop()
    with (
        make_read_only(relay.log.parent),
        inject_child_fault(faults.NO_CAPABILITIES, tmp_path),
        pytest.raises(VeraError, match="Permission denied"),
    ):
        relay.start()
    relay.start()
    assert fetch_log_bodies(relay) == ["before"]


@pytest.mark.embedded
@pytest.mark.parametrize(
    "intact_bytes", [None, 0, 8192], ids=["deleted", "overwritten", "partly overwritten"]
)
def test_relay_rebuilds_unusable_index(relay, intact_bytes):
    sender = Sender()
    envelopes = sender.sign_messages(50)
    upload_envelopes(relay, envelopes)
    checkpoint = send_request(relay, "/checkpoint").body
    relay.stop()

    index_path = relay.log.with_name("index.sqlite")
    content = index_path.read_bytes()
    index_path.unlink()
    if intact_bytes is not None:
        random_bytes = random.Random(4).randbytes(len(content) - intact_bytes)
        index_path.write_bytes(content[:intact_bytes] + random_bytes)

    relay.start()
    assert send_request(relay, "/checkpoint").body == checkpoint
    conflicting_envelope = Sender().sign_message("another envelope at seq 1")
    new_envelope = sender.sign_message()
    reasons = upload_envelopes(relay, [envelopes[21], conflicting_envelope, new_envelope])
    assert reasons == ["duplicate", "fork", None]
    response = send_request(relay, f"/chain?sender={sender.key}&from=2")
    assert response.body == encode_ndjson([*envelopes[1:], new_envelope])
    assert_logs_consistent(relay)
