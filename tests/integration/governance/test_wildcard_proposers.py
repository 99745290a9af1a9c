"""Which unlisted keys reach the voters of a charter with `proposers = ["*"]`."""

from types import SimpleNamespace

import pytest

from support.councils import build_charter_toml
from support.gates import GateHarness
from vera import Refused
from vera.trust.levels import Level
from vera.wire.envelope import Draft


def create_council(voter):
    seats = {"ana": (voter.key, "ops")}
    toml = build_charter_toml(seats, "[rules.deploy]\napprovals = 1", 'proposers = ["*"]')
    return voter.councils.create(toml).council, toml


def list_waiting_ids(voter):
    return [decision.proposal.digest for decision in voter.proposals()]


def test_new_member_gates_a_call_without_an_amendment(team):
    voter = team.add_member("voter")
    council_id, _ = create_council(voter)
    assert voter.proposals() == []
    gate = GateHarness(SimpleNamespace(id=council_id), team.add_member("agent"))
    with gate.service:
        proposal = gate.propose_call(n=1)
        assert list_waiting_ids(voter) == [proposal]
        voter.vote(proposal, "yes")
        assert gate.attempt_call(n=1) == "ran"
        assert gate.list_outcomes(proposal) == ["succeeded"]
    assert voter.tally(proposal).executed_at is not None


@pytest.mark.slow
def test_new_member_gates_a_standing_capability(team):
    voter, agent = team.add_member("voter"), team.add_member("agent")
    council_id, _ = create_council(voter)
    gate = GateHarness(SimpleNamespace(id=council_id, bot=voter), agent)
    with gate.service:
        capability = gate.grant_standing_capability(voters=[voter])
        assert gate.attempt_call(voter, to="ops") == "ran"
        assert gate.list_outcomes(capability) == ["succeeded"]
    assert voter.tally(capability).executed_at is not None


@pytest.mark.slow
def test_revoked_proposer_leaves_the_queue_and_stays_in_the_history(team):
    voter, agent = team.add_member("voter"), team.add_member("agent")
    agent.councils.trust(create_council(voter)[0])
    proposal = agent.propose("Deploy").digest
    assert list_waiting_ids(voter) == [proposal]
    team.root.members.apply_change(team.root.members.plan_revoke(agent.key))
    assert list_waiting_ids(voter) == []
    [decision] = voter.councils.list_decisions(past=True)
    assert not decision.is_waiting_for(voter.key, decision.proposal.ts)


@pytest.mark.slow
def test_non_member_on_open_relay_is_counted_but_not_listed(relay, node):
    voter, non_member = node("voter"), node("non-member")
    voter.join(relay.url)
    non_member.join(relay.url)
    council_id, toml = create_council(voter)
    non_member.councils.trust(council_id)
    proposal = non_member.propose("Deploy").digest
    assert list_waiting_ids(voter) == []
    assert voter.councils.list_decisions(past=True) == []
    assert voter.tally(proposal).result == non_member.tally(proposal).result
    with pytest.raises(Refused, match="does not list this key"):
        non_member.councils.propose_amendment(council_id, toml)
    voter.allow(non_member.key, Level.POSTER)
    assert list_waiting_ids(voter) == [proposal]


@pytest.mark.parametrize("other_key_count", [0, 600])
def test_newest_records_are_filtered_by_few_or_many_senders(node, other_key_count):
    sender = node("sender")
    drafts = [Draft("announce", "vera/example", index) for index in range(2)]
    sender.sync_service.publish_drafts(drafts, push=False)
    other_keys = {str(index) for index in range(other_key_count)}

    def list_bodies(senders):
        envelopes = sender.node_directory.store.read_newest_records(["vera/example"], senders)
        return [envelope.fields["body"] for envelope in envelopes]

    assert list_bodies(other_keys) == []
    assert list_bodies({sender.key, *other_keys}) == [1, 0]
