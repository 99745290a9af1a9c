"""A relay that collects cosignatures, and nodes that require them."""

import threading
from dataclasses import replace

import pytest

from support.malicious_relay import MaliciousRelay
from support.peers import Sender, send_request, upload_envelopes
from support.polling import read_metric, wait_until
from support.relay_processes import LocalWitness
from support.servers import StubServer
from vera import limits
from vera.audit import AuditOptions, audit_relays
from vera.directory.identity import Identity
from vera.system.clock import get_time_ms
from vera.transparency.checkpoint import Quorum
from vera.wire import keys
from vera.wire.signed_notes import WITNESS_SIGNATURE_TYPE, Verifier

WITNESS_SIGNER = keys.Signer(bytes(32))
WITNESS_VERIFIER = Verifier("witness", WITNESS_SIGNATURE_TYPE, WITNESS_SIGNER.key)
SIGNATURE_LINE_PREFIX = "\N{EM DASH}".encode()


class WitnessedRelay:
    """A relay with two working witnesses and one that never responds, and one posted message."""

    def __init__(self, tmp_path, start_relay, cleanup, client):
        self.relay_key = Identity(tmp_path / "server" / "relay").key
        self.working_witnesses = [
            cleanup.enter_context(LocalWitness(tmp_path / name, f"--log={self.relay_key}"))
            for name in ("first", "second")
        ]
        stalled_witness = start_stalled_witness(cleanup)
        witnesses = [*self.working_witnesses, stalled_witness]
        relay_options = [f"--witness={witness.key}@{witness.url}" for witness in witnesses]
        self.relay = start_relay("--open", *relay_options)
        self.witness_options = [f"--witness={witness.key}" for witness in witnesses]
        wait_until(lambda: stalled_witness.requests)
        self.message = client("post", "hello", "--url", self.relay.url)
        assert self.message["published"]
        self.wait_for_cosignatures()
        client("trust", *self.witness_options, "--quorum", 2)

    def wait_for_cosignatures(self):
        for witness in self.working_witnesses:
            name = Verifier.parse(witness.key).name
            wait_until(
                lambda name=name: read_metric(self.relay, "vera_witness_lag", witness=name) == 0
            )


def start_stalled_witness(cleanup):
    release_event = threading.Event()

    def stall_request(request):
        release_event.wait(60)

    server = cleanup.enter_context(StubServer(stall_request))
    cleanup.callback(release_event.set)
    server.key = str(Verifier("stalled", WITNESS_SIGNATURE_TYPE, keys.Signer().key))
    return server


def sync_witness_status(client):
    return client("sync")["relays"][0]["witnessed"]


@pytest.fixture
def scenario(tmp_path, start_relay, cleanup, cli):
    return WitnessedRelay(tmp_path, start_relay, cleanup, cli())


@pytest.mark.slow
def test_sync_reaches_quorum_of_two_despite_stalled_witness(scenario, cli):
    client = cli()
    status = sync_witness_status(client)
    assert status["size"] == 1
    assert status["lag"] == 0
    assert status["missing"] == ["stalled"]
    assert send_request(scenario.relay, "/checkpoint").body.count(SIGNATURE_LINE_PREFIX) == 3
    client("trust", *scenario.witness_options, "--quorum", 3)
    assert client("inbox", code=1)["error"]["kind"] == "not_witnessed"


@pytest.mark.slow
def test_verification_commands_enforce_quorum(scenario, cli, tmp_path):
    client = cli()
    audit_arguments = ["audit", scenario.relay.url, *scenario.witness_options]
    assert client(*audit_arguments)["witnessed"]["lag"] == 0
    assert client(*audit_arguments, "--quorum", 3, code=1)["errors"][0]["kind"] == "not_witnessed"

    proof_path = tmp_path / "proof"
    client("sync")
    client("proof", scenario.message["id"], "--out", proof_path)
    verify_arguments = ["verify-proof", proof_path, f"--key={scenario.relay_key}"]
    verify_arguments += scenario.witness_options
    assert cli("non-member")(*verify_arguments)["witnessed"]["size"] == 1
    cli("non-member")(*verify_arguments, "--quorum", 3, code=1)


@pytest.mark.slow
def test_witness_lag_is_reported_until_witness_returns(scenario, cli):
    client = cli()
    client("sync")
    second_witness = scenario.working_witnesses[1]
    second_witness.stop()
    upload_envelopes(scenario.relay, Sender().sign_messages(3))
    assert "all but the last 3 lines witnessed" in client.run_text("sync").stdout
    scenario.relay.stop()
    scenario.relay.start()
    assert sync_witness_status(client)["lag"] == 3
    second_witness.start()
    scenario.wait_for_cosignatures()
    assert sync_witness_status(client)["lag"] == 0


@pytest.fixture
def malicious_relay(cleanup):
    return cleanup.enter_context(MaliciousRelay(Sender().sign_messages(2)))


@pytest.fixture
def reader(node):
    """A node that requires a cosignature by `WITNESS_VERIFIER`."""
    reader = node()
    reader.node_directory.trust_files.require_witnesses(Quorum.from_keys([str(WITNESS_VERIFIER)]))
    return reader


def cosign_checkpoint(relay, age_ms=0):
    signed_at_seconds = (get_time_ms() - age_ms) // 1000
    note = relay.checkpoint.note.add_signature(WITNESS_SIGNER, WITNESS_VERIFIER, signed_at_seconds)
    relay.witnessed = [replace(relay.checkpoint, note=note)]


def test_node_receives_nothing_without_fresh_quorum(malicious_relay, reader):
    assert reader.join(malicious_relay.url).error.kind == "not_witnessed"
    cosign_checkpoint(malicious_relay, age_ms=limits.MAX_WITNESS_AGE_MS + 60_000)
    assert "since" in reader.sync().error.message
    assert reader.status().messages == 0
    cosign_checkpoint(malicious_relay)
    assert reader.sync().received.accepted == 2


def test_node_rejects_log_that_conflicts_with_cosigned_checkpoint(malicious_relay, reader):
    cosign_checkpoint(malicious_relay)
    malicious_relay.log = Sender("other").sign_messages(3)
    assert reader.join(malicious_relay.url).error.kind == "rewrite"
    assert reader.status().messages == 0


def test_audit_reports_log_that_conflicts_with_cosigned_checkpoint(malicious_relay):
    cosign_checkpoint(malicious_relay)
    malicious_relay.log = Sender("other").sign_messages(3)
    options = AuditOptions(quorum=Quorum.from_keys([str(WITNESS_VERIFIER)]))
    report = audit_relays(malicious_relay.url, options=options).report
    assert [error.kind for error in report.errors.items] == ["split_view"]
