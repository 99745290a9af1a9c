"""A relay answers 503 while its storage fails, and recovers without a restart."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.faults import inject_child_fault
from support.peers import Sender, encode_ndjson, send_request
from support.polling import wait_until
from support.requirements import require_dependency
from vera.audit import audit_relays
from vera.transparency.checkpoint import Checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.embedded]

# Mounts a small tmpfs in a private mount namespace of the relay process, before the relay starts.
SMALL_DISK = """
import os, subprocess
if not os.environ.get("IS_MOUNTED"):
    os.environ["IS_MOUNTED"] = "1"
    user, group = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
    settings = dict(setgroups="deny", uid_map=f"0 {{user}} 1", gid_map=f"0 {{group}} 1")
    for name, text in settings.items():
        with open(f"/proc/self/{{name}}", "w") as file:
            file.write(text)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", {directory!r}], check=True)
"""
FAILING_FUNCTION = """
import importlib, os, sqlite3
owner = importlib.import_module({module!r})
if {class_name!r}:
    owner = getattr(owner, {class_name!r})
def fail_while_triggered(*arguments, original=owner.{function}):
    if os.path.exists({trigger_path!r}):
        raise {error}("injected")
    return original(*arguments)
owner.{function} = fail_while_triggered
"""
INDEX_WRITE = ("vera.log.index", "Index", "add_envelopes")
HEAD_WRITE = ("vera.log.journal", "Journal", "_update_head")
SIGNATURE_CHECK = ("vera_relay.signature_verifier", "SignatureVerifier", "find_bad_signatures")
CHECKPOINT_SAVE = ("vera_relay.checkpoint_signer", "CheckpointSigner", "save_checkpoint")


class RetryingWriter:
    """Posts one chain, and resends a batch until it is acknowledged."""

    def __init__(self, relay):
        self.relay = relay
        self.sender = Sender()
        self.acknowledged_envelopes = []
        self.pending_batch = []
        self.checkpoint_sizes = []

    def post_batch(self, batch_size=20):
        if not self.pending_batch:
            self.pending_batch = self.sender.sign_messages(batch_size)
        status = send_request(self.relay, "/log", encode_ndjson(self.pending_batch)).status
        assert status in (200, 503)
        if status == 200:
            self.acknowledged_envelopes += self.pending_batch
            self.pending_batch = []
        note = send_request(self.relay, "/checkpoint").body.decode()
        self.checkpoint_sizes.append(Checkpoint.parse_unverified(note).size)
        return status

    def assert_recovers(self):
        wait_until(lambda: self.post_batch() == 200)
        assert self.post_batch() == 200
        assert send_request(self.relay, "/health").status == 200
        assert send_request(self.relay, "/log?limit=10000").body == encode_ndjson(
            self.acknowledged_envelopes
        )
        assert self.checkpoint_sizes == sorted(self.checkpoint_sizes)
        assert audit_relays(self.relay.url).report.ok


def fill_disk(path, free_bytes):
    with open(path, "wb", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        file.truncate(file.tell() - free_bytes)


@pytest.mark.parametrize("free_bytes", [0, 20_000, 150_000])
def test_full_disk_gives_503_until_space_is_freed(start_relay, tmp_path, free_bytes):
    require_dependency(sys.platform == "linux" and shutil.which("unshare"), "unshare")
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are disabled")
    directory = tmp_path / "server"
    directory.mkdir()
    with inject_child_fault(SMALL_DISK.format(directory=str(directory)), tmp_path):
        relay = start_relay("--open", "--rate-limit", "0")
    writer = RetryingWriter(relay)
    assert writer.post_batch(900) == 200
    filler_path = Path(f"/proc/{relay.process.pid}/root{directory}/filler")
    fill_disk(filler_path, free_bytes)
    wait_until(lambda: writer.post_batch() == 503)
    # The idle task then fails to commit the index, and every later write round tries a rebuild.
    wait_until(lambda: send_request(relay, "/log?limit=1").status == 503)
    assert {writer.post_batch() for _ in range(5)} == {503}
    assert send_request(relay, "/health").status == 503
    os.unlink(filler_path)
    writer.assert_recovers()


@pytest.fixture
def trigger_path(tmp_path):
    return tmp_path / "failing"


@pytest.fixture
def start_faulty_relay(start_relay, tmp_path, trigger_path):
    """Start a relay in which each of `targets` raises `error` while `trigger_path` exists."""

    def start_with_faults(targets, error):
        fault = ""
        for module, class_name, function in targets:
            fault += FAILING_FUNCTION.format(
                module=module,
                class_name=class_name,
                function=function,
                trigger_path=str(trigger_path),
                error=error,
            )
        with inject_child_fault(fault, tmp_path):
            return start_relay("--open")

    return start_with_faults


@pytest.mark.parametrize("error", ["sqlite3.OperationalError", "MemoryError"])
@pytest.mark.parametrize("target", [INDEX_WRITE, HEAD_WRITE, SIGNATURE_CHECK])
def test_error_in_round_gives_503_until_it_ends(start_faulty_relay, trigger_path, target, error):
    writer = RetryingWriter(start_faulty_relay([target], error))
    assert writer.post_batch() == 200
    trigger_path.touch()
    assert writer.post_batch() == 503
    writer.post_batch()  # This succeeds if the first attempt had already fsynced the lines.
    trigger_path.unlink()
    writer.assert_recovers()


def test_error_in_idle_task_clears_without_write(start_faulty_relay, trigger_path):
    relay = start_faulty_relay([CHECKPOINT_SAVE], "MemoryError")
    trigger_path.touch()
    wait_until(lambda: send_request(relay, "/health").status == 503)
    trigger_path.unlink()
    wait_until(lambda: send_request(relay, "/health").status == 200)


def test_failed_index_rebuild_does_not_shrink_checkpoint(start_faulty_relay, trigger_path):
    writer = RetryingWriter(start_faulty_relay([HEAD_WRITE, INDEX_WRITE], "OSError"))
    assert writer.post_batch() == 200
    trigger_path.touch()
    assert {writer.post_batch() for _ in range(3)} == {503}
    assert set(writer.checkpoint_sizes) == {len(writer.acknowledged_envelopes)}
