"""How each interface reports a decision after execution, revocation, amendment or clock skew."""

import json
import re

import pytest

from support.councils import HOUR_MS, LiveCouncil, verify_with_both_verifiers
from support.gates import GateHarness
from support.mcp import launch_mcp_server
from vera import Level, Refused
from vera.audit import AuditOptions, audit_relays
from vera.capability.enforcer import EnforcementResult
from vera.capability.model import CallRequest
from vera.capability.receipts import build_receipt_draft
from vera.council import records
from vera.system.clock import get_time_ms
from vera_tools.console.responses import Form
from vera_tools.console.views.verification import verify_file

pytestmark = pytest.mark.slow


@pytest.fixture
def gate(ops):
    return GateHarness(ops)


@pytest.fixture
def executed_proposal(gate):
    proposal = gate.approve_call(n=1)
    assert gate.attempt_call(n=1) == "ran"
    return proposal


def amend_charter(ops):
    amendment = ops.ana.councils.propose_amendment(ops.id, ops.toml.replace("1/2", "1/3"))
    ops.approve_proposal(amendment.posted.digest)


@pytest.mark.parametrize("later_event", ["vote", "amendment", "expiry"])
def test_executed_decision_keeps_its_record(ops, executed_proposal, later_event):
    now = get_time_ms()
    if later_event == "vote":
        ops.ana.vote(executed_proposal, "no")
    elif later_event == "amendment":
        amend_charter(ops)
    else:
        now += 48 * HOUR_MS
    report = ops.ci.tally(executed_proposal).to_json(now)
    assert (report["state"], report["approvals"], report["expired"]) == ("approved", 2, False)
    assert report["executed_at"] is not None
    document = ops.ci.attest(executed_proposal)
    assert verify_with_both_verifiers(document, ops.id, get_time_ms())["approved"]
    audit_report = audit_relays(
        ops.relay.url, options=AuditOptions(attestations={"file": document})
    ).report
    assert audit_report.errors.total_count == audit_report.findings.total_count == 0


def test_decision_that_was_not_executed_follows_later_votes(ops, gate):
    proposal = gate.approve_call(n=1)
    ops.ana.vote(proposal, "no")
    report = ops.ci.tally(proposal).to_json(get_time_ms())
    assert (report["state"], report["executed_at"]) == ("refused", None)


def test_record_ignores_a_ballot_that_was_stored_before_the_receipt(ops, gate):
    proposal = gate.approve_call(n=1)
    ops.ana.sync()
    ops.ana.councils.cast_vote(proposal, "no", push=False)
    assert gate.attempt_call(n=1) == "ran"
    assert ops.ana.tally(proposal).approved
    assert gate.recount_trail(proposal, ops.ana)["valid"]


def test_vote_can_be_changed_twice_after_execution(ops, executed_proposal):
    ops.ana.vote(executed_proposal, "no")
    ops.ana.vote(executed_proposal, "abstain")
    assert ops.ana.tally(executed_proposal).latest.count.get_vote(ops.ana.key) == "abstain"


def test_receipt_does_not_fix_the_record_of_an_ordinary_proposal(ops):
    proposal = ops.propose("not a call", private=True)
    ops.approve_proposal(proposal)
    enforcement_result = EnforcementResult(
        "started", "allowed", CallRequest(proposal, "send", {}, ""), (proposal,)
    )
    ops.bot.sync_service.publish_drafts(
        [build_receipt_draft(enforcement_result, "0" * 64, {}, ops.bot.tally(proposal).count)]
    )
    ops.ana.vote(proposal, "no")
    assert not ops.ci.tally(proposal).approved


@pytest.mark.parametrize(("is_run", "reason"), [(True, "approved"), (False, "superseded")])
def test_all_interfaces_give_one_verdict(ops, gate, cli, tmp_path, is_run, reason):
    proposal = gate.approve_call(n=1)
    if is_run:
        gate.attempt_call(n=1)
    document = ops.ci.attest(proposal)
    amend_charter(ops)
    path = tmp_path / "attestation.json"
    path.write_text(json.dumps(document))
    from_cli = cli("ci")("verify-attestation", path, "--council", ops.id, code=int(not is_run))
    with launch_mcp_server("mcp", "--dir", ops.ci.directory) as client:
        from_mcp = client("verify_attestation", attestation=document)
    from_console = verify_file(ops.ci, Form({}, path.read_bytes())).values["verification"]
    assert from_cli["reason"] == from_mcp["reason"] == from_console.reason == reason
    assert from_cli["ok"] == from_mcp["valid"] == bool(from_console) == is_run


@pytest.fixture
def revoked_vote(relay, node):
    """A call that only `bot` approved, before its key was revoked."""
    ops = LiveCouncil(relay, node, '[rules.deploy]\nthreshold = "1/4"')
    for member in ops.nodes.values():
        member.node_directory.trust_root(ops.ana.key)
    gate = GateHarness(ops)
    proposal = gate.propose_call(n=1)
    ops.bot.vote(proposal, "yes")
    assert ops.gate.tally(proposal).approved
    ops.ana.members.apply_change(ops.ana.members.plan_grant(ops.bot.key, Level.POSTER))
    ops.ana.members.apply_change(ops.ana.members.plan_revoke(ops.bot.key))
    return ops, gate, proposal


def test_gate_does_not_count_a_revoked_key(revoked_vote):
    ops, gate, proposal = revoked_vote
    assert gate.present_capability(proposal, n=1) == "threshold_failed"
    ops.ci.vote(proposal, "yes")
    assert gate.attempt_call(n=1) == "ran"
    assert gate.recount_trail(proposal)["approvals"] == 1


def test_revoked_seat_is_named(revoked_vote, cli):
    _, _, proposal = revoked_vote
    assert cli("ci")("council", "show")["revoked_seats"] == ["bot"]
    assert cli("ci")("tally", proposal)["domains"]["agent"]["revoked"] == ["bot"]


def test_approval_by_a_revoked_key_is_not_attested(revoked_vote):
    ops, _, proposal = revoked_vote
    with pytest.raises(Refused, match="revoked keys"):
        ops.ci.attest(proposal)


@pytest.mark.parametrize(
    ("skew_ms", "expected"), [(HOUR_MS, "ahead of"), (-25 * HOUR_MS, "before")]
)
def test_denial_reports_ballot_with_clock_skew(ops, gate, monkeypatch, skew_ms, expected):
    proposal = gate.propose_call(n=1)
    ops.ci.vote(proposal, "yes")
    with monkeypatch.context() as patch:
        patch.setattr("vera.sync.chain_tip.get_time_ms", lambda: get_time_ms() + skew_ms)
        ops.ana.sync_service.publish_drafts(
            [records.build_ballot_draft(proposal, "yes", 0, "human")]
        )
    assert re.search(
        f"is approved, but .* {expected} the gate's clock", gate.attempt_call(n=1).message
    )
    ops.ana.vote(proposal, "yes")
    assert gate.attempt_call(n=1) == "ran"


def test_amendment_that_needs_a_revoked_key_cannot_pass(ops):
    ops.ana.node_directory.trust_root(ops.ana.key)
    amendment = ops.ana.councils.propose_amendment(ops.id, ops.toml).posted.digest
    assert ops.ana.tally(amendment).get_state(get_time_ms()) == "open"
    ops.ana.members.apply_change(ops.ana.members.plan_revoke(ops.ci.key))
    assert ops.ana.tally(amendment).get_state(get_time_ms()) == "refused"
