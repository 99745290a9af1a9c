"""Sealing, announcing and auditing attestations."""

import json

import pytest

from support.cli import run_program
from support.councils import (
    LiveCouncil,
    build_charter_toml,
    reseal_attestation,
    verify_with_both_verifiers,
)
from support.polling import wait_until
from support.terminal import Terminal
from vera.audit import AuditOptions, audit_relays
from vera.system.clock import get_time_ms
from vera.transparency.checkpoint import Quorum
from vera.wire import keys
from vera.wire.signed_notes import WITNESS_SIGNATURE_TYPE, Verifier
from vera_tools.local_relay import LocalRelay

PRIVATE_ACTION = {"password": "hunter2"}


class LocalWitness(LocalRelay):
    command = "witness"


@pytest.fixture
def private_proposal(ops):
    proposal = ops.propose(PRIVATE_ACTION, private=True)
    ops.approve_proposal(proposal)
    return proposal


def verify_private_action(ops, document):
    return verify_with_both_verifiers(document, ops.id, get_time_ms(), action=PRIVATE_ACTION)[
        "reason"
    ]


def test_private_action_is_readable_only_by_members(ops, private_proposal, tmp_path):
    assert "hunter2" in ops.ana.councils.framed(ops.sync_decision(ops.ana, private_proposal))
    assert "hunter2" not in ops.gate.councils.framed(ops.sync_decision(ops.gate, private_proposal))
    ops.ana.attest(private_proposal, disclose=True)
    for path in tmp_path.rglob("*"):
        assert not path.is_file() or b"hunter2" not in path.read_bytes(), path


def test_private_action_is_disclosed_only_on_request(ops, private_proposal):
    document = ops.ana.attest(private_proposal)
    assert verify_with_both_verifiers(document, ops.id, get_time_ms())["approved"]
    assert verify_private_action(ops, document) == "action_undisclosed"
    assert verify_private_action(ops, ops.ana.attest(private_proposal, disclose=True)) == "approved"

    ops.ci.sync()
    announcement, _ = ops.ci.attestations.list_announcements()
    assert ops.ci.attestations.export_announcement(announcement)["action"] is None
    document = ops.ci.attestations.export_announcement(announcement, disclose=True)
    assert verify_private_action(ops, document) == "approved"


def audit_attestations(relay, *documents):
    """Return the kinds of the audit's errors, and of its findings."""
    attestations = {f"file {index}": document for index, document in enumerate(documents)}
    report = audit_relays(relay.url, options=AuditOptions(attestations=attestations)).report
    error_kinds = [problem.kind for problem in report.errors.items]
    finding_kinds = [problem.kind for problem in report.findings.items]
    return error_kinds, finding_kinds


def test_audit_finds_an_omitted_ballot(ops):
    proposal = ops.propose()
    ops.approve_proposal(proposal)
    result = ops.bot.attestations.create_attestation(proposal)
    assert audit_attestations(ops.relay, result.document) == ([], [])
    ops.ana.vote(proposal, "no")
    assert audit_attestations(ops.relay, result.document) == (
        ["ballot_omitted"],
        ["attestation_outdated"],
    )
    ops.bot.attestations.announce_attestation(result)
    assert audit_attestations(ops.relay) == ([], ["attestation_outdated", "ballot_omitted"])


def test_audit_finds_a_ballot_that_is_not_logged(ops):
    proposal = ops.propose()
    ops.ana.sync()
    ops.ana.councils.cast_vote(proposal, "yes", push=False)
    document = ops.ana.attestations.create_attestation(proposal, offline=True).document
    error_kinds, _ = audit_attestations(ops.relay, document, {})
    assert error_kinds == ["ballot_not_logged", "bad_attestation"]


@pytest.mark.slow
def test_attestation_proves_inclusion_under_a_witnessed_checkpoint(relay, node, cleanup, tmp_path):
    witness = cleanup.enter_context(LocalWitness(tmp_path / "witness", "--log", relay.key))
    relay.stop()
    relay.options += ("--witness", f"{witness.key}@{witness.url}")
    relay.start()
    ops = LiveCouncil(relay, node)
    proposal = ops.propose()
    ops.approve_proposal(proposal)
    quorum = Quorum.from_keys([witness.key])
    ops.bot.trust.require_witnesses(quorum)

    def is_log_witnessed():
        [result] = ops.bot.sync().relay_results
        return result.pulled and result.witnessed.size == result.checkpoint.size

    def get_reason(**options):
        return verify_with_both_verifiers(document, ops.id, get_time_ms(), **options)["reason"]

    wait_until(is_log_witnessed)
    document = ops.bot.attestations.create_attestation(proposal, prove=True).document
    assert get_reason(relay=relay.key, quorum=quorum) == "approved"
    assert get_reason(relay=ops.ana.key) == "not_logged"
    other_witness = Verifier("other", WITNESS_SIGNATURE_TYPE, keys.Signer().key)
    assert get_reason(quorum=Quorum.from_keys([str(other_witness)])) == "not_witnessed"
    document["inclusion"]["proofs"][1]["index"] -= 1
    document = reseal_attestation(document, ops.bot.node_directory)
    assert get_reason() == "bad_inclusion"


@pytest.mark.slow
def test_cli_takes_a_proposal_from_charter_to_offline_recount(relay, cli, tmp_path):
    ana, ci, bot = cli("ana"), cli("ci"), cli("bot")
    seats = {"ana": (ana.key, "human"), "ci": (ci.key, "infra"), "bot": (bot.key, "agent")}
    charter_path = tmp_path / "charter.toml"
    charter_path.write_bytes(build_charter_toml(seats, LiveCouncil.RULES).encode("utf-16"))
    action_path = tmp_path / "action.json"
    action_path.write_text('{"release": "1.4"}')
    output_path = tmp_path / "attestation.json"
    for member in (ana, ci, bot):
        member("join", "--url", relay.url)
    created = ana("council", "create", "--file", charter_path)
    assert created["cannot_post"] == []
    council_id = created["council"]

    # A member sees a proposal only after trusting the council.
    bot("council", "trust", council_id)
    proposal = bot("propose", "--title", "Ship\x1b[2J", "--action-file", action_path)["proposal"]
    assert ci("proposals") == []
    assert ci("vote", proposal, "yes", "--yes", code=1)["error"]["kind"] == "untrusted_council"
    ci("council", "trust", council_id)
    assert [(item["proposal"], item["waiting"]) for item in ci("proposals")] == [(proposal, True)]

    # Two of three votes do not pass without the domain `human`.
    ci("vote", proposal, "yes", code=2)  # there is no terminal for the confirmation
    for voter in (ci, bot):
        voter("vote", proposal[:8], "yes", "--yes")
    tally = ana("tally", proposal, "--raw")
    assert (tally["reason"], tally["missing_domains"]) == ("domain_assent_failed", ["human"])
    assert (tally["approvals"], tally["electorate_size"], tally["can_pass"]) == (2, 3, True)
    assert tally["domains"]["human"]["silent"] == ["ana"]
    assert tally["untrusted_action"] == {"release": "1.4"}
    assert "\x1b" not in ana.run_text("tally", proposal).stdout
    assert "\x1b" not in ana.run_text("proposals").stdout

    def verify_output(exit_code):
        arguments = [output_path, "--council", council_id, "--action-file", action_path, "--json"]
        report = cli("auditor")("verify-attestation", *arguments, code=exit_code)
        recount_report = json.loads(run_program("vera-recount", *arguments, code=exit_code).stdout)
        for name in ("valid", "approved", "reason"):
            assert report[name] == recount_report[name]
        return report["valid"], report["approved"]

    bot("attest", proposal, "--out", output_path)
    assert verify_output(exit_code=1) == (True, False)

    # `ana` votes at a terminal, and any member can export the announced attestation.
    with Terminal("vote", proposal, "yes", "--dir", ana.directory) as terminal:
        terminal.expect_output(r'(?s)"release": "1.4".*Vote yes\?')
        terminal.type_line("y")
        terminal.expect_output("APPROVED")
    sealed_path = tmp_path / "sealed.json"
    bot("attest", proposal, "--out", sealed_path)
    assert len(ci("attestations", proposal, "--out", output_path)["attestations"]) == 2
    assert json.loads(output_path.read_text()) == json.loads(sealed_path.read_text())
    assert verify_output(exit_code=0) == (True, True)

    # Verification detects a change, and needs a council id but no node directory.
    output_path.write_text(output_path.read_text().replace("1.4", "6.6"))
    assert verify_output(exit_code=1) == (False, False)
    assert cli("auditor")("verify-attestation", output_path, code=2)["valid"] is False
    assert not (tmp_path / "auditor").exists()
