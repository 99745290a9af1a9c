"""Suspending a council's guarded calls, and lifting that."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cli import InProcessCli
from support.councils import LiveCouncil, build_charter_toml
from support.gates import GateHarness
from vera import Refused
from vera.capability import suspension as records


@pytest.fixture
def gate(ops, cleanup):
    harness = GateHarness(ops)
    cleanup.enter_context(harness.service)
    return harness


def list_suspended_names(ops):
    ops.gate.sync()
    return sorted(item.member_name for item in ops.gate.suspensions.list_suspensions())


def publish_unchecked(node, statement):
    node.sync_service.publish_drafts([records.build_statement_draft(statement)])


def amend_charter(ops, removed_name=None):
    seats = {name: seat for name, seat in ops.seats.items() if name != removed_name}
    toml = build_charter_toml(seats, ops.RULES, f'proposers = ["{ops.gate.key}"]')
    toml += "[rules.other]\napprovals = 1\n"
    ops.approve_proposal(ops.ana.councils.propose_amendment(ops.id, toml).posted.digest)


def test_suspension_stops_approved_standing_and_new_calls_until_resumed(gate, ops):
    gate.grant_standing_capability()
    gate.approve_call(n=1)
    request = gate.service.authorize_call("send", {"n": 1})
    InProcessCli(ops.bot2.directory)("suspend", "--reason", "incident\x1b[2J")

    assert gate.service.enforcer.start_call(request).reason == "council_suspended"
    for denial in (
        gate.attempt_call(n=1),
        gate.attempt_call(ops.bot, to="ops"),
        gate.attempt_call(),
    ):
        assert denial.kind == "council_suspended"
        assert "bot2: incident" in denial.framed
        assert "\x1b" not in denial.framed + denial.message
    assert gate.effects == []
    gate_cli = InProcessCli(ops.gate.directory)
    assert "SUSPENDED" in gate_cli.run_text("status").stdout
    assert "bot2: incident" in gate_cli.run_text("council", "show").stdout

    assert InProcessCli(ops.bot2.directory)("resume")["suspended"] is False
    assert gate.attempt_call(n=1) == gate.attempt_call(ops.bot, to="ops") == "ran"
    assert gate_cli("council", "show")["suspended"] is False


@pytest.mark.slow
def test_only_member_suspends_and_lifts_only_its_own(ops):
    ops.gate.sync()
    with pytest.raises(Refused, match="only a member"):
        ops.gate.suspensions.suspend_calls()
    for member in (ops.gate, ops.ana):
        charter = ops.ana.councils.find_council(ops.id).charter
        publish_unchecked(
            ops.gate, records.build_suspend_statement(ops.id, charter, member.key, "")
        )
    assert list_suspended_names(ops) == []

    ops.ci.suspensions.suspend_calls()
    ops.bot.suspensions.suspend_calls()
    all_ids = [item.id for item in ops.bot.suspensions.list_suspensions()]
    for member in (ops.ci, ops.bot):
        publish_unchecked(ops.bot, records.build_resume_statement(ops.id, member.key, all_ids))
    assert list_suspended_names(ops) == ["ci"]


@pytest.mark.slow
def test_resumption_may_arrive_before_its_suspension(ops):
    statement = ops.ana.suspensions.prepare_suspend(ops.id, ops.ana.key, None)
    suspension_id = records.SuspensionRecord(statement, None, ops.ana.key, 0).id
    publish_unchecked(ops.ana, records.build_resume_statement(ops.id, ops.ana.key, [suspension_id]))
    publish_unchecked(ops.ana, statement)
    assert list_suspended_names(ops) == []


@pytest.mark.slow
def test_waiting_call_is_denied_at_once(ops, cleanup):
    gate = GateHarness(ops, wait_seconds=600)
    cleanup.enter_context(gate.service)
    with ThreadPoolExecutor() as executor:
        result = executor.submit(gate.attempt_call, n=1)
        assert ops.ana.proposals(wait=60)
        ops.ana.suspensions.suspend_calls()
        assert result.result().kind == "council_suspended"


@pytest.mark.slow
def test_passed_proposal_lifts_only_named_suspensions_and_survives_amendment(ops):
    ops.bot.suspensions.suspend_calls()
    proposal = InProcessCli(ops.ci.directory)("resume", code=1)["proposal"]
    assert ops.bot2.suspensions.resume_calls().proposals == [proposal]
    ops.bot2.suspensions.suspend_calls()
    assert list_suspended_names(ops) == ["bot", "bot2"]
    ops.approve_proposal(proposal)
    assert list_suspended_names(ops) == ["bot2"]
    amend_charter(ops)
    assert list_suspended_names(ops) == ["bot2"]


@pytest.mark.slow
def test_weakest_rule_does_not_lift(relay, node):
    ops = LiveCouncil(relay, node, f"{LiveCouncil.RULES}\n[rules.any]\napprovals = 1")
    ops.ana.suspensions.suspend_calls()
    [suspension] = ops.ana.suspensions.list_suspensions()
    proposal = ops.bot.propose("Resume", records.build_resume_action([suspension.id]), rule="any")
    reference = records.build_reference_draft(suspension.id, proposal.digest)
    ops.bot.sync_service.publish_drafts([reference])
    [strict_proposal] = ops.bot2.suspensions.resume_calls().proposals
    assert ops.ci.suspensions.resume_calls().proposals == [strict_proposal] != [proposal.digest]
    ops.bot.vote(proposal.digest, "yes")
    assert list_suspended_names(ops) == ["ana"]
    ops.approve_proposal(strict_proposal)
    assert list_suspended_names(ops) == []


@pytest.mark.slow
def test_resume_proposes_again_only_the_refused_rule(relay, node):
    rules = (
        '[rules.a]\napprovals = 2\nrequired_domains = ["human", "infra"]\n[rules.b]\napprovals = 3'
    )
    ops = LiveCouncil(relay, node, rules)
    ops.ana.suspensions.suspend_calls()
    first, second = ops.bot.suspensions.resume_calls().proposals
    ops.ana.vote(first, "no")
    replacement, kept = ops.bot.suspensions.resume_calls().proposals
    assert (replacement != first, kept) == (True, second)
    ops.approve_proposal(replacement)
    assert ops.bot.suspensions.resume_calls().proposals == [second]


@pytest.mark.slow
def test_removed_member_cannot_suspend(ops):
    ops.bot.suspensions.suspend_calls()
    statement = ops.bot.suspensions.prepare_suspend(ops.id, ops.bot.key, None)
    amend_charter(ops, "bot")
    publish_unchecked(ops.bot, statement)
    assert list_suspended_names(ops) == []
