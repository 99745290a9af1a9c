"""Each kind of relay misconduct, and the check in a sync or an audit that detects it."""

import json
from pathlib import Path

import pytest

from support.malicious_relay import MaliciousRelay
from support.peers import Sender, forge_envelope, list_problem_kinds
from vera import Misconduct, Refused, limits
from vera.audit import AuditOptions, audit_relays
from vera.transparency.proofs import SplitViewProof, parse_and_verify_proof
from vera.wire import discovery, keys
from vera.wire.canonical import encode_canonical
from vera.wire.envelope import parse_envelope

PAGE_TRANSFORMS = {
    "line omitted": lambda lines: lines[:1] + lines[2:],
    "page withheld": lambda lines: [],
    "last line withheld": lambda lines: lines[:-1],
    "reordered": lambda lines: lines[::-1],
    "altered": lambda lines: [line.replace(b"message", b"massage") for line in lines],
    "line inserted": lambda lines: [*lines, Sender("other").sign_message().line],
}
LOG_TRANSFORMS = {
    "line omitted": lambda log: log[:1] + log[2:],
    "reordered": lambda log: log[::-1],
    "altered": lambda log: [forge_envelope(log[0], body="x"), *log[1:]],
}


@pytest.fixture
def sender():
    return Sender()


@pytest.fixture
def malicious_relay(cleanup, sender):
    return cleanup.enter_context(MaliciousRelay(sender.sign_messages(4)))


@pytest.fixture
def reader(node, malicious_relay):
    reader = node()
    assert reader.join(malicious_relay.url).received.accepted == 4
    return reader


def assert_sync_raises_alarm(reader, expected_kind):
    """Check that each sync reports the alarm, saves evidence and leaves the log unchanged."""
    log_path = reader.directory / "log.jsonl"
    original_log = log_path.read_bytes()
    error = reader.sync().error
    assert isinstance(error, Misconduct)
    assert error.kind == expected_kind
    assert error.exit_code == 1
    assert log_path.read_bytes() == original_log
    assert any(str(path) in error.hint for path in reader.status().evidence)
    assert reader.sync().error.kind == expected_kind


def run_audit(relay, **options):
    return audit_relays(relay.url, options=AuditOptions(**options)).report


def collect_error_kinds(output):
    return {error["kind"] for error in output["errors"]}


@pytest.mark.parametrize("transform", PAGE_TRANSFORMS.values(), ids=PAGE_TRANSFORMS.keys())
def test_page_that_does_not_match_checkpoint_is_rejected(
    malicious_relay, reader, sender, transform
):
    malicious_relay.log += sender.sign_messages(3)
    malicious_relay.transform_page = transform
    assert_sync_raises_alarm(reader, "altered")
    assert not run_audit(malicious_relay).ok
    malicious_relay.transform_page = lambda lines: lines
    assert reader.sync().received.accepted == 3


def test_each_page_is_verified_before_it_is_stored(malicious_relay, node, monkeypatch):
    def reverse_second_page(lines):
        return lines[::-1] if b"message 3" in lines[0] else lines

    monkeypatch.setattr(limits, "MAX_BATCH_LINES", 2)
    malicious_relay.transform_page = reverse_second_page
    report = node().join(malicious_relay.url)
    assert report.error.kind == "altered"
    assert report.received.accepted == 2


@pytest.mark.parametrize("transform", LOG_TRANSFORMS.values(), ids=LOG_TRANSFORMS.keys())
@pytest.mark.parametrize("appended_count", [1, 5])
def test_rewritten_log_yields_split_view_proof(
    malicious_relay, reader, sender, transform, appended_count
):
    malicious_relay.log = transform(malicious_relay.log) + sender.sign_messages(appended_count)
    assert_sync_raises_alarm(reader, "rewrite")
    [proof_path] = reader.status().evidence
    assert isinstance(parse_and_verify_proof(proof_path.read_text()), SplitViewProof)


def test_verify_proof_command_attributes_rewrite_to_relay(malicious_relay, reader, cli):
    malicious_relay.log.reverse()
    reader.sync()
    [proof_path] = reader.status().evidence
    output = cli("verifier")("verify-proof", proof_path)
    assert output["kind"] == "split_view"
    assert output["fault"] == "relay"
    assert output["key"] == malicious_relay.signer.key


def test_sync_detects_rewrite_if_relay_withholds_proofs(malicious_relay, reader, sender):
    malicious_relay.log = malicious_relay.log[::-1] + sender.sign_messages(2)
    malicious_relay.serves_proofs = False
    assert_sync_raises_alarm(reader, "rewrite")


def test_audit_proves_rewrite_only_with_earlier_checkpoint(malicious_relay, sender, tmp_path):
    checkpoint = malicious_relay.checkpoint
    malicious_relay.log = malicious_relay.log[::-1] + sender.sign_messages(2)
    malicious_relay.serves_proofs = False
    assert run_audit(malicious_relay).ok
    report = run_audit(
        malicious_relay, checkpoints=[checkpoint], evidence_directory=tmp_path / "evidence"
    )
    [error] = report.errors.items
    assert error.kind == "split_view"
    assert error.fault == "relay"
    assert isinstance(parse_and_verify_proof(Path(error.proof).read_text()), SplitViewProof)


def test_rollback_is_detected(malicious_relay, reader):
    checkpoint = malicious_relay.checkpoint
    malicious_relay.log.pop()
    assert_sync_raises_alarm(reader, "rollback")
    report = run_audit(malicious_relay, checkpoints=[checkpoint])
    assert list_problem_kinds(report.errors) == [("rollback", None)]


def test_inbox_command_fails_after_rollback(malicious_relay, reader, cli):
    malicious_relay.log.pop()
    assert cli()("inbox", code=1)["synced"] is False


def test_rollback_evidence_is_not_accepted_as_proof(malicious_relay, reader, cli):
    malicious_relay.log.pop()
    reader.sync()
    output = cli()("verify-proof", reader.status().evidence[0], code=1)
    assert "proves nothing" in output["error"]["message"]


def test_changed_key_is_detected(malicious_relay, reader):
    pinned_key = malicious_relay.signer.key
    malicious_relay.signer = keys.Signer()
    assert_sync_raises_alarm(reader, "key_changed")
    report = run_audit(malicious_relay, keys=[pinned_key])
    assert list_problem_kinds(report.errors) == [("key_changed", None)]


def test_accept_requires_new_key_after_key_change(malicious_relay, reader):
    malicious_relay.signer = keys.Signer()
    with pytest.raises(Refused, match="another key"):
        reader.accept_relay()
    assert reader.accept_relay(key=malicious_relay.signer.key).error is None


def test_page_without_checkpoint_is_rejected(malicious_relay, reader, sender):
    malicious_relay.log += sender.sign_messages(1)
    malicious_relay.signs_pages = False
    assert_sync_raises_alarm(reader, "unsigned_checkpoint")
    assert list_problem_kinds(run_audit(malicious_relay).errors) == [("unsigned_checkpoint", None)]


def test_acknowledged_but_unlogged_post_stays_in_outbox(malicious_relay, reader):
    malicious_relay.stores_posts = False
    posted = reader.post("hello")
    assert not posted.published
    assert posted.sync.error.kind == "dropped"
    assert_sync_raises_alarm(reader, "dropped")
    malicious_relay.stores_posts = True
    assert reader.sync().relay_results[0].pushed == 1


def test_post_logged_with_different_signature_is_not_published(node):
    class SignatureReplacingRelay(MaliciousRelay):
        def handle_upload(self, body):
            response = super().handle_upload(body)
            fields = self.log[-1].fields | {"sig": keys.encode_base64url(bytes(64))}
            self.log[-1] = parse_envelope(encode_canonical(fields))
            return response

    with SignatureReplacingRelay() as relay:
        posted = node().post("hello", url=relay.url)
    assert not posted.published
    assert posted.sync.error.kind == "dropped"


def test_misconduct_of_one_relay_fails_sync_with_two(malicious_relay, reader):
    with MaliciousRelay() as honest_relay:
        reader.join(honest_relay.url, also=True)
        malicious_relay.log.pop()
        posted = reader.post("hello")
    assert posted.published
    assert posted.sync.error.kind == "rewrite"


@pytest.fixture
def complete_relay():
    with MaliciousRelay(Sender().sign_messages(5)) as relay:
        yield relay


@pytest.fixture
def censoring_relay(complete_relay):
    """A relay with only the first and third messages of `complete_relay`."""
    with MaliciousRelay([complete_relay.log[0], complete_relay.log[2]]) as relay:
        yield relay


def test_audit_reports_omitted_message_as_gap(censoring_relay):
    report = run_audit(censoring_relay)
    assert report.ok
    [finding] = report.findings.items
    assert finding.kind == "gap"
    assert finding.fault == "sender_or_relay"


def test_audit_of_two_relays_reveals_omitted_tail(complete_relay, censoring_relay):
    [_, finding] = audit_relays(complete_relay.url, censoring_relay.url).report.findings.items
    assert finding.kind == "missing"
    assert finding.relay == censoring_relay.url
    assert "3 envelopes" in finding.detail


def test_second_relay_supplies_omitted_messages(complete_relay, censoring_relay, node):
    reader = node()
    reader.join(censoring_relay.url)
    reader.join(complete_relay.url, also=True)
    assert len(reader.inbox(held=True).messages) == 5


@pytest.mark.slow
def test_exported_checkpoint_reveals_split_view(malicious_relay, reader, sender, cli, tmp_path):
    common_log = list(malicious_relay.log)
    malicious_relay.log += sender.sign_messages(1)
    reader.sync()
    checkpoint_path = tmp_path / "checkpoint"
    cli()("checkpoint", "--out", checkpoint_path)
    # PowerShell's redirection writes UTF-16 with CRLF line endings.
    checkpoint_text = checkpoint_path.read_text("utf-8")
    checkpoint_path.write_text(checkpoint_text, "utf-16", newline="\r\n")
    run_command = cli("auditor")
    arguments = ("audit", malicious_relay.url, "--checkpoint", checkpoint_path)
    assert run_command(*arguments)["ok"]

    malicious_relay.log = common_log + Sender("other").sign_messages(2)
    cli("second")("join", "--url", malicious_relay.url)
    [error] = run_command(*arguments, "--evidence", tmp_path / "proofs", code=1)["errors"]
    output = run_command("verify-proof", error["proof"], "--key", malicious_relay.signer.key)
    assert output["sizes"] == [5, 6]
    run_command("verify-proof", error["proof"], "--key", reader.key, code=1)


@pytest.mark.slow
def test_audit_fails_relay_that_stopped_signing_checkpoints(cli, tmp_path):
    class DowngradedRelay(MaliciousRelay):
        def respond(self, request):
            if request.route == discovery.PATH:
                fields = {"endpoints": {"messages": "/messages"}, "peers": []}
                return 200, discovery.sign_discovery(self.signer, fields)
            return 200, {"ok": True, "messages": [], "cursor": None, "total": 0}

    checkpoint_path = tmp_path / "checkpoint"
    with DowngradedRelay(Sender().sign_messages(2)) as relay:
        checkpoint_path.write_bytes(str(relay.checkpoint).encode())
        assert cli()("audit", relay.url)["ok"]
        output = cli()("audit", relay.url, "--checkpoint", checkpoint_path, code=1)
    assert collect_error_kinds(output) == {"unsigned_checkpoint"}


@pytest.fixture
def snapshot_directory(malicious_relay, cli, tmp_path):
    directory = tmp_path / "snapshot"
    cli()("audit", malicious_relay.url, "--save", directory)
    return directory


def test_snapshot_is_audited_offline(malicious_relay, snapshot_directory, cli):
    malicious_relay.close()
    output = cli()("audit", "--copy", snapshot_directory, "--key", malicious_relay.signer.key)
    assert output["messages"] == 4


@pytest.mark.slow
def test_snapshot_audit_fails_with_wrong_key(snapshot_directory, cli):
    cli()("audit", "--copy", snapshot_directory, "--key", Sender().key, code=1)


@pytest.mark.slow
def test_truncated_snapshot_fails_audit(snapshot_directory, cli):
    log_path = snapshot_directory / "log.jsonl"
    lines = log_path.read_bytes().splitlines(keepends=True)
    log_path.write_bytes(b"".join(lines[:-1]))
    [error] = cli()("audit", "--copy", snapshot_directory, code=1)["errors"]
    assert error["kind"] == "root_mismatch"
    # Deleting the checkpoint must not hide the truncation.
    (snapshot_directory / "copy.json").write_text(json.dumps({"v": 1, "checkpoint": None}))
    cli()("audit", "--copy", snapshot_directory, code=1)


@pytest.mark.slow
def test_snapshot_reveals_rollback(malicious_relay, snapshot_directory, cli):
    del malicious_relay.log[2:]
    output = cli()("audit", malicious_relay.url, "--copy", snapshot_directory, code=1)
    assert "rollback" in collect_error_kinds(output)


@pytest.mark.slow
def test_snapshot_is_replaced_only_by_consistent_log(
    malicious_relay, snapshot_directory, sender, cli
):
    run_command = cli()
    original_log = malicious_relay.log
    malicious_relay.log = original_log[:2]
    output = run_command("audit", malicious_relay.url, "--save", snapshot_directory, code=1)
    assert collect_error_kinds(output) == {"rollback"}
    assert run_command("audit", "--copy", snapshot_directory)["messages"] == 4
    malicious_relay.log = original_log + sender.sign_messages(1)
    run_command("audit", malicious_relay.url, "--save", snapshot_directory)
    assert run_command("audit", "--copy", snapshot_directory)["messages"] == 5


def test_evidence_files_of_one_kind_are_limited(malicious_relay, reader, monkeypatch):
    monkeypatch.setattr(limits, "MAX_EVIDENCE_FILES", 2)
    for _ in range(3):
        malicious_relay.log.pop()
        assert reader.sync().error.kind == "rollback"
    assert len(reader.status().evidence) == 2


def test_pull_needs_no_proof_for_checkpoint_that_ends_in_page(malicious_relay, reader, sender):
    assert reader.post("advances the checkpoint, but not the cursor").published
    malicious_relay.log += sender.sign_messages(2)
    malicious_relay.serves_proofs = False
    report = reader.sync()
    assert report.error is None
    assert report.received.accepted == 2


def test_pull_detects_rewrite_between_cursor_and_checkpoint(malicious_relay, reader, sender):
    assert reader.post("advances the checkpoint, but not the cursor").published
    malicious_relay.log[-1:] = sender.sign_messages(2)
    assert_sync_raises_alarm(reader, "rewrite")
