"""Attestations and trails that real nodes export after a rotation or a recovery."""

import pytest

from support.councils import build_charter_toml, verify_with_both_verifiers
from support.gates import GateHarness
from vera import Node
from vera.system.clock import get_time_ms

pytestmark = pytest.mark.slow


class RecoverableCouncil:
    """The members `ana`, who has a recovery key, and `ci`. Both must approve. See `LiveCouncil`."""

    def __init__(self, team):
        self.ana, self.ci, self.bot, self.gate = map(team.add_member, ("ana", "ci", "bot", "gate"))
        self.code = self.ana.keys.create_recovery_code()
        seats = {"ana": (self.ana.key, "human"), "ci": (self.ci.key, "infra")}
        proposers = f'proposers = ["{self.bot.key}", "{self.gate.key}"]'
        self.id = self.ana.councils.create(build_charter_toml(seats, top=proposers)).council
        for member in (self.ci, self.bot, self.gate):
            member.councils.trust(self.id)

    def approve_proposal(self, proposal):
        for voter in (self.ana, self.ci):
            assert voter.vote(proposal, "yes").published


@pytest.fixture
def council(team):
    return RecoverableCouncil(team)


@pytest.fixture(params=["rotation", "recovery"])
def change_key(request, council, team, node, cleanup):
    """A function that replaces the key of `council.ana`, and returns the amendment's digest."""

    def change_ana_key():
        if request.param == "rotation":
            owner = council.ana
            result = owner.keys.rotate()
        else:
            owner = node("recovered")
            result = owner.keys.recover(owner.keys.plan_recovery(team.relay.url, council.code))
        council.ana = cleanup.enter_context(Node(owner.directory))
        [amendment] = result.amendments
        return amendment.proposal

    return change_ana_key


def assert_approval(attestation, council, epoch, rule="deploy"):
    report = verify_with_both_verifiers(attestation, council.id, get_time_ms(), rule=rule)
    assert (report["reason"], report["approvals"], report["epoch"]) == ("approved", 2, epoch)


def assert_trail(gate, proposal, exporter, epoch):
    report = gate.recount_trail(proposal, exporter)
    assert report["valid"], report
    assert (report["approvals"], report["proposed"]["epoch"]) == (2, epoch)
    assert [run["outcome"] for run in report["executed"]] == ["succeeded"]
    assert_approval(exporter.trails.export_trail(proposal)["attestation"], gate.ops, epoch)
    return report


def test_verifiers_agree_after_seat_is_replaced(council, change_key):
    gate = GateHarness(council)
    earlier_call = gate.approve_call(n=0)
    assert gate.attempt_call(n=0) == "ran"

    amendment = change_key()
    council.ci.vote(amendment, "yes")
    assert_approval(council.ci.attest(amendment), council, 0, "amend")
    later_call = gate.approve_call(n=1)
    assert_approval(council.ana.attest(later_call), council, 1)
    assert gate.attempt_call(n=1) == "ran"
    for exporter in (council.gate, council.ci):
        assert_trail(gate, earlier_call, exporter, 0)
    for exporter in (council.gate, council.ana):
        assert_trail(gate, later_call, exporter, 1)


def test_trail_keeps_revocation_by_retired_key(council, change_key):
    gate = GateHarness(council)
    capability = gate.grant_standing_capability()
    assert gate.present_capability(capability, council.bot, to="ops") == "allowed"
    retired_key = council.ana.key
    council.ana.capabilities.revoke_capability(capability)

    council.ci.vote(change_key(), "yes")
    report = assert_trail(gate, capability, council.gate, 0)
    assert [revocation["by"] for revocation in report["revocations"]] == [retired_key]
