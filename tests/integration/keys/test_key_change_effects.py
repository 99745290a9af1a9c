"""What a key change does to the features that read records by their sender's key."""

from types import SimpleNamespace

import pytest

from support.cli import InProcessCli
from support.councils import build_charter_toml
from support.gates import GateHarness
from support.key_changes import copy_log, grant_level
from support.terminal import Terminal
from vera import Level
from vera.capability import suspension as records

pytestmark = pytest.mark.slow


@pytest.fixture
def council(team):
    """A council of `ana` alone, in which any member may propose. See `LiveCouncil`."""
    ana, gate = team.add_member("ana"), team.add_member("gate")
    code = ana.keys.create_recovery_code()
    rules = "[rules.deploy]\napprovals = 1\n"
    toml = build_charter_toml({"ana": (ana.key, "human")}, rules, 'proposers = ["*"]')
    council_id = ana.councils.create(toml).council
    gate.councils.trust(council_id)
    return SimpleNamespace(id=council_id, ana=ana, gate=gate, code=code)


def list_suspended_seats(node):
    assert node.sync().error is None
    return [item.member for item in node.suspensions.list_suspensions()]


def test_suspension_follows_seat_and_only_successor_lifts_it(council, steal, reopen):
    council.ana.suspensions.suspend_calls()
    thief = steal(council.ana)
    resumption = thief.suspensions.prepare_resume(council.id, thief.key)
    assert list_suspended_seats(council.gate) == [council.ana.key]
    council.ana.keys.rotate()
    successor = reopen(council.ana)
    assert list_suspended_seats(council.gate) == [successor.key]

    thief.sync_service.publish_drafts([records.build_statement_draft(resumption)], push=False)
    copy_log(thief, council.gate)
    assert list_suspended_seats(council.gate) == [successor.key]
    assert len(successor.suspensions.resume_calls().lifted) == 1
    assert list_suspended_seats(council.gate) == []


def test_recovery_undoes_thief_suspension_and_resumption(council, steal, recover):
    council.ana.suspensions.suspend_calls(reason="genuine")
    thief = steal(council.ana)
    first_act = thief.suspensions.resume_calls().posted
    thief.suspensions.suspend_calls(reason="forged")
    recovered = recover(council.code, stolen_since=first_act.id)
    assert list_suspended_seats(council.gate) == [recovered.key]
    [suspension] = council.gate.suspensions.list_suspensions()
    assert suspension.untrusted_reason == "genuine"


def test_executed_call_stays_listed_and_exportable_after_rotations(council, reopen):
    gate = GateHarness(council)
    proposal = gate.propose_call(n=1)
    assert council.ana.vote(proposal, "yes").published
    assert gate.attempt_call(n=1) == "ran"
    council.ana.keys.rotate()
    council.gate.keys.rotate()

    for successor in (reopen(council.ana), reopen(council.gate)):
        assert (
            proposal[:16] in InProcessCli(successor.directory).run_text("proposals", "--all").stdout
        )
        report = gate.recount_trail(proposal, successor)
        assert report["valid"], report
        assert [run["outcome"] for run in report["executed"]] == ["succeeded"]


def test_notifier_exits_after_rotation_so_that_service_restarts_it(team):
    ana = team.add_member("ana")
    InProcessCli(ana.directory)("notify", "add", "--command", "true")
    with Terminal("notify", "run", "--dir", ana.directory) as terminal:
        terminal.expect_output("Sending notices")
        ana.keys.rotate()
        terminal.expect_output("the key in .* was replaced.*\\s+.*start it again")
        assert terminal.process.wait() == 1


def test_private_attachment_stays_readable_after_both_keys_rotate(team, reopen):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    posted = ana.post("file", to=[bo.key], attachments=[("file", b"content")])
    ana.keys.rotate()
    bo.keys.rotate()
    for successor in (reopen(ana), reopen(bo)):
        [attachment] = successor.messages.read_message(posted.id).attachments
        assert successor.attachments.read_bytes(attachment.digest) == b"content"


def test_trust_bundle_gives_retired_key_no_level(team, node):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    for member in (ana, bo):
        grant_level(team.root, member.key, Level.MODERATOR)
    earlier_bundle = team.root.members.bundles.export_trust_bundle()
    ana.keys.rotate()
    team.root.sync()
    assert team.root.members.bundles.adopt_permits(earlier_bundle, "bundle").added_count == 0

    adopter = node("adopter")
    adopter.members.bundles.adopt_permits(
        team.root.members.bundles.export_trust_bundle(), "bundle", team.root.key
    )
    policy = adopter.trust.get_policy()
    assert [policy.is_member(member.key) for member in (ana, bo)] == [False, True]
