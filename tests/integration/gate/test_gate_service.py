"""The approval of a single call."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from support.gates import GateHarness
from vera import Denied, InputError, Node
from vera.capability.records import build_call_action


def count_gate_envelopes(ops):
    store = ops.gate.node_directory.store
    return store.query_index(lambda index: index.count_chain(ops.gate.key, 1))


def test_repeated_call_joins_pending_proposal(gate, shared_ops):
    proposal = gate.propose_call(shared_ops.bot, to="ops")
    assert gate.propose_call(shared_ops.bot, to="ops") == proposal


def test_different_call_gets_its_own_proposal(gate, shared_ops):
    proposal = gate.propose_call(shared_ops.bot, to="ops")
    assert gate.propose_call(shared_ops.bot, to="other") != proposal
    assert gate.propose_call(shared_ops.bot2, to="ops") != proposal


def test_arguments_are_readable_by_voters_but_not_by_relay(gate, shared_ops):
    proposal = gate.approve_call(shared_ops.bot, to="top secret")
    assert gate.attempt_call(shared_ops.bot, to="top secret") == "ran"
    assert "top secret" in shared_ops.ana.councils.framed(shared_ops.ana.tally(proposal))
    assert b"top secret" not in shared_ops.relay.log.read_bytes()


def test_trail_of_open_proposal_has_no_run(gate):
    proposal = gate.propose_call(n=1)
    assert gate.recount_trail(proposal)["approved"] is False
    assert gate.list_outcomes(proposal) == []


def test_approval_does_not_cover_different_call(gate, shared_ops):
    gate.approve_call(shared_ops.bot, to="ops")
    assert gate.attempt_call(shared_ops.bot, to="other").kind == "pending"
    assert gate.attempt_call(shared_ops.bot2, to="ops").kind == "pending"


def test_approved_call_runs_once(gate, shared_ops):
    proposal = gate.approve_call(shared_ops.bot, to="ops")
    assert gate.attempt_call(shared_ops.bot, to="ops") == "ran"
    assert gate.attempt_call(shared_ops.bot, to="ops").proposal != proposal
    assert len(gate.effects) == 1


def test_trail_keeps_approval_after_vote_is_changed(gate, shared_ops):
    proposal = gate.approve_call(shared_ops.bot, to="ops")
    gate.attempt_call(shared_ops.bot, to="ops")
    shared_ops.ana.vote(proposal, "no")
    for exporter in (shared_ops.gate, shared_ops.ci):
        report = gate.recount_trail(proposal, exporter)
        assert report["valid"]
        assert report["approved"]
        [run] = report["executed"]
        assert run["outcome"] == "succeeded"
        assert run["arguments_checked"]


def test_interrupted_call_has_unknown_outcome(gate):
    proposal = gate.approve_call(n=1)
    with pytest.raises(KeyboardInterrupt), gate.service.guard_call("send", {"n": 1}):
        raise KeyboardInterrupt
    assert gate.list_outcomes(proposal) == ["unknown"]


def test_refused_call_is_denied_without_new_proposal(gate, shared_ops):
    proposal = gate.propose_call(n=1)
    shared_ops.ana.vote(proposal, "no")
    assert gate.attempt_call(n=1).kind == "refused"
    assert gate.attempt_call(n=1).proposal == proposal
    assert gate.recount_trail(proposal)["denials"] == 2
    assert gate.effects == []


@pytest.mark.parametrize("tool", ["unlisted", "allowed"])
def test_tool_without_council_rule_is_denied(open_gate, tool):
    gate = open_gate(tools={"send": "deploy", "allowed": None})
    assert gate.attempt_call(tool=tool).kind == "tool_not_listed"
    assert gate.effects == []


def test_setup_check_rejects_rule_missing_from_charter(open_gate):
    gate = open_gate(tools={"look": None, "send": "deploy", "drop": "typo"})
    with pytest.raises(InputError, match=r'no rule "typo".*"drop"'):
        gate.service.check_setup()


def test_invalid_token_is_denied_before_any_proposal(gate):
    with pytest.raises(Denied) as raised:
        gate.service.authorize_call("send", {}, "invalid")
    assert raised.value.kind == "holder_not_proven"
    assert raised.value.proposal is None


def test_wait_ends_when_proposal_expires(open_gate):
    gate = open_gate(proposal_seconds=0.3, wait_seconds=60)
    assert gate.attempt_call(n=1).kind == "proposal_expired"
    assert gate.effects == []


def test_pending_calls_are_limited_for_each_caller(open_gate, node):
    gate = open_gate(max_pending=2)
    caller = node("caller")
    first_proposal = gate.propose_call(caller, n=0)
    gate.propose_call(caller, n=1)
    denial = gate.attempt_call(caller, n=2)
    assert denial.kind == "too_many_pending"
    assert "even if it was refused" in denial.message
    assert gate.propose_call(caller, n=0) == first_proposal
    assert gate.attempt_call(node("other caller"), n=2).kind == "pending"


def test_vote_withdrawn_during_start_denies_call(gate, shared_ops):
    proposal = gate.approve_call(n=1)
    withdraw_vote = partial(shared_ops.ana.vote, proposal, "no")
    reason = gate.present_capability(proposal, before_lock=withdraw_vote, n=1)
    assert reason == "domain_assent_failed"
    shared_ops.ana.vote(proposal, "yes")
    assert gate.present_capability(proposal, n=1) == "allowed"


def test_enforcer_rejects_other_arguments_for_approved_call(gate):
    proposal = gate.approve_call(n=1)
    assert gate.present_capability(proposal, n=2) == "argument_out_of_scope"
    assert gate.present_capability(proposal, n=1, extra=1) == "argument_not_allowed"


def test_enforcer_rejects_second_use_of_approved_call(gate):
    proposal = gate.approve_call(n=1)
    assert gate.present_capability(proposal, n=1) == "allowed"
    assert gate.present_capability(proposal, n=1) == "capability_spent"


def test_call_proposed_by_member_grants_no_capability(gate, shared_ops):
    ops = shared_ops
    action = build_call_action(ops.gate.key, gate.service.upstream, ops.bot.key, "send", {})
    proposal = ops.propose(action, private=True)
    ops.approve_proposal(proposal)
    assert gate.present_capability(proposal, ops.bot) == "unknown_capability"


def test_fifty_concurrent_starts_spend_one_use(gate, shared_ops, cleanup):
    proposal = gate.approve_call(n=1)
    second_node = cleanup.enter_context(Node(shared_ops.gate.directory))
    second_gate = GateHarness(shared_ops, second_node, gate.service.upstream)
    starts = []
    for service in (gate.service, second_gate.service):
        request = service.authorize_call("send", {"n": 1})
        starts.append(partial(service.enforcer.start_call, request))
    with ThreadPoolExecutor(50) as pool:
        futures = [pool.submit(start) for start in starts * 25]
    reasons = sorted(future.result().reason for future in futures)
    assert reasons == ["allowed"] + ["capability_spent"] * 49
    assert gate.list_outcomes(proposal) == ["unknown"]


def test_denial_receipts_are_rate_limited_for_each_caller(gate, shared_ops, monkeypatch):
    monkeypatch.setattr("vera.limits.MAX_DENIAL_RECEIPTS_PER_MINUTE", 2)
    initial_count = count_gate_envelopes(shared_ops)
    for _ in range(9):
        assert gate.attempt_call(shared_ops.bot, tool="unlisted").kind == "tool_not_listed"
    gate.attempt_call(shared_ops.bot2, tool="unlisted")
    receipt_count = count_gate_envelopes(shared_ops) - initial_count
    assert 3 <= receipt_count <= 5  # The count resets if a new minute starts.


def test_denial_receipt_omits_unlisted_tool_name(gate, shared_ops):
    gate.attempt_call(shared_ops.bot, tool="UNLISTED TOOL")
    relay_log = shared_ops.relay.log.read_bytes()
    assert b"tool_not_listed" in relay_log
    assert b"UNLISTED TOOL" not in relay_log
