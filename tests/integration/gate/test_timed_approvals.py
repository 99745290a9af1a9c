"""Time-limited approvals of calls like a pending one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.councils import LiveCouncil
from support.gates import GateHarness
from vera import AwaitingAssent, Denied, InputError, Refused, guarded
from vera.capability.sealed_limits import build_sealed_action
from vera.gate import capabilities
from vera.system.clock import get_time_ms


def approve_similar(ops, call, voters=None, **options):
    for voter in voters or (ops.ana, ops.ci):
        approval, _ = voter.timed_approvals.approve_similar_calls(call, **options)
    return approval


def test_approval_covers_only_same_caller_and_arguments(gate, shared_ops):
    bot = shared_ops.bot
    approval = approve_similar(shared_ops, gate.propose_call(bot, to="SECRET"))
    assert approval.state == "active"
    assert [gate.attempt_call(bot, to="SECRET") for _ in range(3)] == ["ran"] * 3
    assert gate.attempt_call(bot, to="other").kind == "pending"
    assert gate.attempt_call(bot, to="SECRET", cc=1).kind == "pending"
    assert gate.attempt_call(shared_ops.bot2, to="SECRET").kind == "pending"
    assert b"SECRET" not in (gate.node.directory / "log.jsonl").read_bytes()
    with pytest.raises(Refused, match="cannot be delegated"):
        bot.capabilities.delegate_capability(approval.id, shared_ops.bot2.key)

    shared_ops.ana.timed_approvals.revoke_approval(approval.id)
    assert gate.attempt_call(bot, to="SECRET").kind == "pending"


def test_second_approver_joins_same_proposal(gate, shared_ops):
    call = gate.propose_call(to="a")
    first = approve_similar(shared_ops, call, [shared_ops.ana])
    assert first.state == "open"
    assert gate.attempt_call(to="a").kind == "pending"
    assert approve_similar(shared_ops, call, [shared_ops.ci]).id == first.id


@pytest.mark.slow
def test_voter_does_not_join_longer_approval(gate, shared_ops):
    call = gate.propose_call(to="a")
    longer = shared_ops.bot.timed_approvals.propose_approval(call, 10 * 3_600_000)
    assert shared_ops.ana.timed_approvals.propose_approval(call).id != longer.id


@pytest.mark.slow
def test_voter_does_not_join_approval_of_another_call(gate, shared_ops):
    first = shared_ops.bot.timed_approvals.propose_approval(gate.propose_call(to="a"), vary=["to"])
    call = gate.propose_call(to="b")
    assert shared_ops.ana.timed_approvals.propose_approval(call, vary=["to"]).id != first.id


@pytest.mark.slow
def test_request_is_proposed_once_and_only_for_yes(gate, shared_ops):
    def list_states():
        assert gate.attempt_call(to="a").kind == "pending"
        approvals = gate.node.timed_approvals.list_approvals()
        return {item.id: item.state for item in approvals if item.scope.call == call}

    call = gate.propose_call(to="a")
    reason = "Also approve calls like this for 30 minutes"
    shared_ops.ana.vote(call, "abstain", reason)
    assert list_states() == {}
    shared_ops.ana.vote(call, "yes", reason)
    [approval] = list_states()
    assert list_states() == {approval: "open"}
    shared_ops.ci.vote(approval, "no")
    assert list_states() == {approval: "revoked"}


@pytest.mark.slow
@pytest.mark.parametrize(("lifetime_ms", "is_valid"), [(10**6, True), (10**5, False)])
def test_approval_must_not_outlast_its_voting_period(gate, shared_ops, lifetime_ms, is_valid):
    call = gate.propose_call(to="a")
    call_action = gate.node.capabilities.get_history(call).action
    action = build_sealed_action(call, call_action, [], 5, get_time_ms() + 10**6)
    shared_ops.bot.sync()
    posted = shared_ops.bot.councils.propose_action(
        None, "deploy", "Approve", action, lifetime_ms=lifetime_ms
    )
    assert (shared_ops.bot.timed_approvals.get_approval(posted.digest) is not None) == is_valid


@pytest.mark.slow
def test_waiting_call_runs_and_is_withdrawn(open_gate, shared_ops):
    call = open_gate().propose_call(to="a")
    approval = shared_ops.bot2.timed_approvals.propose_approval(call)
    with ThreadPoolExecutor() as executor:
        result = executor.submit(open_gate(wait_seconds=60).attempt_call, to="a")
        shared_ops.approve_proposal(approval.id)
        assert result.result() == "ran"
    assert shared_ops.sync_decision(shared_ops.ana, call).reason == "withdrawn"


@pytest.mark.slow
def test_any_members_refusal_revokes(gate, shared_ops):
    approval = shared_ops.ana.timed_approvals.propose_approval(gate.propose_call(to="a"))
    shared_ops.approve_proposal(approval.id)
    assert gate.attempt_call(to="a") == "ran"
    shared_ops.bot2.vote(approval.id, "no")
    assert gate.attempt_call(to="a").kind == "pending"


@pytest.mark.slow
def test_approval_expires(gate, shared_ops, monkeypatch):
    approval = shared_ops.ana.timed_approvals.propose_approval(gate.propose_call(to="a"))
    shared_ops.approve_proposal(approval.id)
    assert gate.attempt_call(to="a") == "ran"
    monkeypatch.setattr(gate.service.store, "get_time", lambda: approval.scope.expires)
    assert gate.attempt_call(to="a").kind == "pending"


@pytest.mark.slow
def test_only_named_argument_varies(gate, shared_ops):
    call = gate.propose_call(to="a", note="x", sql="1")
    with pytest.raises(InputError, match="must stay fixed"):
        approve_similar(shared_ops, call, vary=["sql"])
    approve_similar(shared_ops, call, vary=["note"])
    assert gate.attempt_call(to="a", note="y", sql="1") == "ran"
    assert gate.attempt_call(to="b", note="y", sql="1").kind == "pending"


@pytest.mark.parametrize("change", [{}, {"varying": ["sql"]}, {"tool": "other"}])
def test_action_that_differs_from_its_call_grants_nothing(gate, shared_ops, change):
    call = gate.propose_call(sql="1")
    call_action = gate.node.capabilities.get_history(call).action
    varying_names = change.get("varying", [])
    action = build_sealed_action(call, call_action, varying_names, 5, get_time_ms() + 10**6)
    proposal = shared_ops.propose(action | {"tool": change.get("tool", "send")})
    shared_ops.approve_proposal(proposal)
    assert (gate.attempt_call(sql="1") == "ran") == (not change)


@pytest.mark.slow
def test_gate_vote_does_not_count_if_rule_excludes_proposer(relay, node, cleanup):
    ops = LiveCouncil(relay, node, "[rules.deploy]\napprovals = 1\nproposer_votes = false")
    gate = GateHarness(ops, ops.bot)
    cleanup.enter_context(gate.service)
    approval = ops.bot2.timed_approvals.propose_approval(gate.propose_call(to="a"))
    ops.bot.vote(approval.id, "yes")
    assert gate.attempt_call(to="a").kind == "pending"
    ops.ana.vote(approval.id, "yes")
    assert gate.attempt_call(to="a") == "ran"


@pytest.mark.slow
def test_guarded_function_and_mcp_proxy_obey_approval_and_suspension(ops, proxy):
    @guarded(ops.gate, council=ops.id, rule="deploy", wait_seconds=0, name="restart")
    def restart(host):
        return host

    with pytest.raises(AwaitingAssent) as pending:
        restart("a")
    approve_similar(ops, pending.value.proposal)
    assert [restart("a") for _ in range(3)] == ["a"] * 3

    proxy.start_http()
    client = proxy.connect_http()
    client.call_tool("write")
    [call] = ops.ana.proposals()
    approve_similar(ops, call.proposal.digest)
    for _ in range(3):
        client.call_tool("write")
    assert len(proxy.list_received("tools/call")) == 3

    ops.ci.suspensions.suspend_calls(reason="incident")
    with pytest.raises(Denied, match="ci: incident"):
        restart("a")
    assert "incident" in str(client.call_tool("write"))
    assert len(proxy.list_received("tools/call")) == 3


@pytest.mark.slow
def test_listing_follows_records_and_time_and_reads_other_proposals_once(
    gate, shared_ops, monkeypatch
):
    def list_ids():
        return {item.id for item in shared_ops.ana.timed_approvals.list_approvals()}

    ordinary_id = shared_ops.propose()
    shared_ops.ana.sync()
    earlier_ids = list_ids()
    approval = approve_similar(shared_ops, gate.propose_call(to="a"))
    requested_ids = []
    get_history = capabilities.CapabilityService.get_history

    def record_request(service, digest):
        requested_ids.append(digest)
        return get_history(service, digest)

    monkeypatch.setattr(capabilities.CapabilityService, "get_history", record_request)
    assert list_ids() == {*earlier_ids, approval.id}
    assert ordinary_id not in requested_ids
    with monkeypatch.context() as patch:
        patch.setattr(capabilities, "get_time_ms", lambda: approval.scope.expires + 60_000)
        assert approval.id not in list_ids()
    assert approval.id in list_ids()
