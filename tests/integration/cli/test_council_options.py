"""The options of the commands for councils, attestations and capabilities."""

import json
import time

import pytest

from support.gates import ARGUMENT_LIMITS, GateHarness

SECRET_ACTION = {"password": "swordfish"}


@pytest.fixture
def attestation_path(tmp_path):
    return tmp_path / "attestation.json"


@pytest.fixture
def proposal(council):
    """An approved proposal with a private action."""
    digest = council.propose(SECRET_ACTION, private=True)
    council.approve_proposal(digest)
    return digest


def list_proposal_digests(command_line, *options):
    return [entry["proposal"] for entry in command_line("proposals", *options)]


def test_trail_shows_approval_at_time_of_execution(council, vera):
    gate = GateHarness(council)
    digest = gate.approve_call(n=1)
    assert gate.attempt_call(n=1) == "ran"
    council.ana.vote(digest, "no")
    assert "\nAPPROVED: 2 of 4\n" in vera("ci").run_text("trail", digest).stdout


def test_attest_discloses_private_action_only_on_request(proposal, vera):
    assert "swordfish" not in vera("ci").run_text("attest", proposal, "--out", "-").stdout
    assert "swordfish" in vera("ci").run_text("attest", proposal, "--out", "-", "--disclose").stdout


@pytest.mark.slow
def test_attestations_disclose_private_action_only_on_request(proposal, vera, attestation_path):
    vera("ci")("attest", proposal, "--out", attestation_path)
    arguments = ("attestations", proposal, "--out", "-")
    assert "swordfish" not in vera("ana").run_text(*arguments).stdout
    assert "swordfish" in vera("ana").run_text(*arguments, "--disclose").stdout


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected_exit_code"), [(["--prove"], 0), ([], 1)])
def test_relay_requirement_needs_prove(
    council, proposal, vera, attestation_path, options, expected_exit_code
):
    vera("ci")("attest", proposal, "--out", attestation_path, *options)
    verify_arguments = ("verify-attestation", attestation_path, "--council", council.id)
    vera("auditor")(*verify_arguments)
    vera("auditor")(*verify_arguments, "--relay", council.relay.key, code=expected_exit_code)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "expected_count"), [("--announce", 1), ("--no-announce", 0)])
def test_announce_flag_controls_publication(proposal, vera, attestation_path, flag, expected_count):
    vera("ci")("attest", proposal, "--out", attestation_path, flag)
    assert len(vera("ana")("attestations")["attestations"]) == expected_count


def test_min_epoch_refuses_older_charter(council, proposal, vera, attestation_path):
    epoch = vera("ci")("attest", proposal, "--out", attestation_path)["epoch"]
    arguments = ("verify-attestation", attestation_path, "--council", council.id, "--min-epoch")
    assert vera("auditor")(*arguments, epoch)["approved"]
    assert "epoch" in vera("auditor")(*arguments, epoch + 1, code=1)["error"]["message"]


@pytest.mark.slow
def test_audit_compares_attestation_with_log(council, proposal, vera, attestation_path):
    vera("ci")("attest", proposal, "--out", attestation_path)
    arguments = ("audit", council.relay.url, "--attestation", attestation_path)
    assert vera("auditor")(*arguments)["ok"]

    attestation = json.loads(attestation_path.read_text())
    attestation_path.write_text(json.dumps(attestation | {"sealed_at": 1}))

    assert vera("auditor")(*arguments, code=1)["error"]["kind"] == "audit_failed"


@pytest.mark.slow
def test_vote_reason_is_published(council, vera):
    vera("ci")("vote", council.propose(), "no", "--yes", "--reason", "not on a Friday")
    assert b"not on a Friday" in council.relay.log.read_bytes()


@pytest.mark.slow
def test_waiting_omits_proposals_with_own_ballot(council, proposal, vera):
    open_proposal = council.propose()
    assert set(list_proposal_digests(vera("ci"))) == {proposal, open_proposal}
    assert list_proposal_digests(vera("ci"), "--waiting") == [open_proposal]


@pytest.mark.slow
def test_all_includes_expired_proposals(council, vera, monkeypatch):
    digest = council.propose(lifetime_ms=60_000)
    council.ci.sync()
    one_hour_later_ns = time.time_ns() + 3600 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: one_hour_later_ns)
    assert list_proposal_digests(vera("ci"), "--offline") == []
    assert list_proposal_digests(vera("ci"), "--offline", "--all") == [digest]


@pytest.mark.slow
def test_council_trust_can_be_removed_by_name(council, vera):
    council.ci.sync()
    assert vera("ci")("council", "trust", "ops", "--remove")["council"] == council.id
    assert vera("ci")("council", "show")["councils"] == []


def test_council_trust_can_be_removed_before_charter_arrives(vera):
    council_id = "a" * 64
    vera()("council", "trust", council_id)
    assert vera()("council", "show")["awaited"] == [council_id]
    vera()("council", "trust", council_id, "--remove")
    assert vera()("council", "show")["awaited"] == []


@pytest.mark.slow
def test_uses_sets_call_count_of_capability(council, vera):
    gate = GateHarness(council)
    arguments = ["capability", "propose", "--gate", council.gate.key, "--tool", "send"]
    arguments += ["--bundle", gate.service.store.bundle, "--holder", council.bot.key]
    arguments += ["--limits-file", "-", "--uses", 7]
    digest = vera("bot")(*arguments, input=json.dumps(ARGUMENT_LIMITS).encode())["capability"]
    council.approve_proposal(digest)
    council.gate.sync()
    gate.service.mint_capabilities()
    council.gate.sync()

    vera("bot")("capability", "delegate", digest, "--holder", council.bot2.key, "--uses", 2)

    entries = vera("bot")("capability", "list")["capabilities"]
    remaining_uses = {entry["holder"]: entry["uses_left"] for entry in entries}
    assert remaining_uses == {council.bot.key: 7, council.bot2.key: 2}
