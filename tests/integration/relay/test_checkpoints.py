"""An honest relay's checkpoints and proofs, and recovery after it is restored from a backup."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.paths import TEST_DIRECTORY
from support.peers import Sender, import_envelopes, list_bodies, send_request, upload_envelopes
from support.relay_processes import kill_server
from support.requirements import require_dependency
from vera import Level, Unreachable
from vera.audit import audit_relays
from vera.transparency.checkpoint import Checkpoint
from vera.wire import discovery

pytestmark = pytest.mark.slow

GO_PATH = Path("/usr/share/gocode")


def fetch_checkpoint_note(relay):
    return send_request(relay, "/checkpoint").body.decode()


def fetch_proof_hashes(relay, query):
    return send_request(relay, f"/proof/{query}").json["hashes"]


def back_up_relay(relay, backup_directory):
    relay.stop()
    shutil.copytree(relay.log.parent, backup_directory)
    relay.start()


def restore_relay(relay, backup_directory):
    relay.stop()
    shutil.rmtree(relay.log.parent)
    shutil.copytree(backup_directory, relay.log.parent)
    relay.start()


def test_go_tlog_verifies_relay_proofs(relay):
    has_go = shutil.which("go") and (GO_PATH / "src/golang.org/x/mod").is_dir()
    require_dependency(has_go, "Go with golang.org/x/mod")
    envelopes = Sender().sign_messages(21)
    notes_by_size = {}
    for size, envelope in enumerate(envelopes, 1):
        upload_envelopes(relay, [envelope])
        notes_by_size[size] = fetch_checkpoint_note(relay)

    valid_cases = []
    for size, note in notes_by_size.items():
        for index in range(size):
            line = envelopes[index].line.decode()
            hashes = fetch_proof_hashes(relay, f"inclusion?index={index}&size={size}")
            valid_cases.append({"Checkpoint": note, "Line": line, "Index": index, "Hashes": hashes})
            older_note = notes_by_size[index + 1]
            hashes = fetch_proof_hashes(relay, f"consistency?old={index + 1}&size={size}")
            valid_cases.append({"Checkpoint": note, "Older": older_note, "Hashes": hashes})
    invalid_cases = [
        valid_cases[-2] | {"Index": 0},
        valid_cases[-3] | {"Older": notes_by_size[3]},
        valid_cases[0] | {"Checkpoint": "x" + notes_by_size[1]},
    ]

    verifier_key = send_request(relay, discovery.PATH).json["vkey"]
    output = subprocess.check_output(
        ["go", "run", TEST_DIRECTORY / "go" / "check.go"],
        input=json.dumps({"Key": verifier_key, "Cases": valid_cases + invalid_cases}),
        env=os.environ | {"GO111MODULE": "off", "GOPATH": str(GO_PATH)},
        text=True,
    )
    assert output.split() == ["true"] * len(valid_cases) + ["false"] * len(invalid_cases)


@pytest.fixture
def proof_path(tmp_path):
    return tmp_path / "message.tlog-proof"


@pytest.fixture
def proven_message(relay, node, cli, proof_path):
    """Write the inclusion proof of a message by the node `writer`, then stop the relay."""
    writer = node("writer")
    writer.join(relay.url)
    upload_envelopes(relay, Sender().sign_messages(5))
    message = writer.post("hello")
    upload_envelopes(relay, Sender("other").sign_messages(2))
    assert cli("writer")("proof", message.id[:8], "--out", proof_path)["index"] == 5
    relay.stop()
    return message


def test_inclusion_proof_verifies_offline_against_pinned_key(proven_message, cli, proof_path):
    assert proof_path.read_bytes().startswith(b"c2sp.org/tlog-proof@v1\nextra ")
    assert cli("writer")("verify-proof", proof_path)["id"] == proven_message.id


@pytest.mark.usefixtures("proven_message")
def test_inclusion_proof_without_pin_needs_relay_key(relay, node, cli, proof_path):
    non_member = cli("non-member")
    writer_key = node("writer").key
    assert non_member("verify-proof", proof_path, "--key", relay.key)["from"] == writer_key
    assert non_member("verify-proof", proof_path, code=2)["error"]["kind"] == "no_pin"
    non_member("verify-proof", proof_path, "--key", writer_key, code=1)


@pytest.mark.usefixtures("proven_message")
def test_inclusion_proof_with_wrong_index_is_rejected(cli, proof_path):
    proof_path.write_bytes(proof_path.read_bytes().replace(b"index 5", b"index 4"))
    assert cli("writer")("verify-proof", proof_path, code=1)["error"]["kind"] == "not_included"


@pytest.mark.embedded
def test_accept_republishes_lines_lost_in_restore(team, cli, tmp_path):
    relay = team.relay
    members = team.root.members
    early_member = team.add_member("early")
    early_member.post("before the backup")
    back_up_relay(relay, tmp_path / "backup")

    late_member = team.add_member("late")
    revoked_member = team.add_member("revoked")
    late_member.post("after the backup")
    early_member.post("also after")
    members.apply_change(members.plan_revoke(revoked_member.key))
    outsider = Sender("outsider")
    members.apply_change(members.plan_grant(outsider.key, Level.POSTER))
    import_envelopes(late_member, [outsider.sign_message("never on this relay")])
    late_member.sync()
    original_log = relay.log.read_bytes()

    restore_relay(relay, tmp_path / "backup")
    assert "vera accept" in cli("early")("sync", code=1)["error"]["hint"]
    assert late_member.sync().error.kind == "not_a_member"
    result = cli("late")("accept")
    assert result["republished"] == 8
    assert result["refused"] == 0
    assert relay.log.read_bytes() == original_log
    assert early_member.sync().error is None
    assert not revoked_member.post("after the restore").published


@pytest.mark.embedded
def test_accept_republishes_own_unread_messages(relay, node, tmp_path):
    writer = node()
    writer.join(relay.url)
    back_up_relay(relay, tmp_path / "backup")
    writer.post("lost")
    restore_relay(relay, tmp_path / "backup")
    upload_envelopes(relay, Sender().sign_messages(2))
    assert writer.sync().error.kind == "rewrite"
    assert writer.accept_relay().relay_results[0].pushed == 1
    assert list_bodies(writer.inbox(held=True)) == ["message 1", "message 2"]
    assert writer.status().evidence
    assert audit_relays(relay.url).report.messages == 3


def test_honest_relay_raises_no_alarm_in_1000_syncs(start_relay, node):
    relay = start_relay("--open", "--rate-limit", "0")
    # Two nodes share a directory, as a CLI process and a server process would.
    nodes = [node("shared"), node("shared"), node("third"), node("fourth")]
    for member in nodes:
        member.join(relay.url)
    restart_lock = threading.Lock()

    def restart_relay(use_sigkill):
        with restart_lock:
            if use_sigkill:
                kill_server(relay)
            else:
                relay.stop()
            relay.start()

    def run_syncs(member):
        sync_count = 0
        while sync_count < 250:
            reports = []
            if sync_count % 4 == 0:
                reports.append(member.post(sync_count).sync)
            reports.append(member.sync())
            errors = [report.error for report in reports if report and report.error]
            assert all(isinstance(error, Unreachable) for error in errors), errors
            if errors:
                with restart_lock:  # This waits until the restart is complete.
                    continue
            sync_count += 1
            if member is nodes[-1] and sync_count % 50 == 0:
                restart_relay(use_sigkill=sync_count % 100 != 0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_syncs, nodes))
    assert [member.sync().error for member in nodes * 2] == [None] * 8
    checkpoint = Checkpoint.parse_and_verify(fetch_checkpoint_note(relay), relay.key)
    for member in nodes:
        assert member.status().messages == checkpoint.size
        assert not member.status().evidence
    audit_report = audit_relays(relay.url).report
    assert audit_report.ok
    assert audit_report.findings.total_count == 0
    assert audit_report.messages >= 250
