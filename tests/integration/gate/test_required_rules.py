"""A call whose parts require several council rules, and a policy that is reloaded."""

import pytest

from support.councils import LiveCouncil
from support.gates import GateHarness
from vera import Denied, InputError
from vera.policy.config import GateConfig
from vera.policy.model import RequireApproval

pytestmark = pytest.mark.slow

RULES = """
[rules.deploy]
approvals = 1
[rules.two]
approvals = 2
[rules.human]
approvals = 1
approvals_per_domain = { human = 1 }
"""


@pytest.fixture
def gate(relay, node, cleanup):
    harness = GateHarness(LiveCouncil(relay, node, RULES))
    cleanup.enter_context(harness.service)
    return harness


def require_rules(gate, first_rule, *other_rules):
    requirement = RequireApproval("send", first_rule, other_council_rules=other_rules)
    gate.service.policy.evaluate_call = lambda tool, arguments: requirement


def reload_policy(gate, setting):
    toml = f'council = "{gate.ops.id}"\nwait_seconds = 0\n[tools]\nsend = {setting}'
    gate.service.policy.config = GateConfig.from_toml(toml, "gate.toml")


def test_call_is_proposed_under_the_rule_that_implies_the_others(gate):
    require_rules(gate, "deploy", "two")
    proposal = gate.propose_call(n=1)
    gate.ops.ana.vote(proposal, "yes")
    assert gate.attempt_call(n=1).kind == "pending"
    gate.ops.ci.vote(proposal, "yes")
    assert gate.attempt_call(n=1) == "ran"


def test_call_without_a_sufficient_rule_is_denied(gate):
    require_rules(gate, "two", "human")
    denial = gate.attempt_call(n=1)
    assert (denial.kind, denial.proposal) == ("conflicting_rules", None)
    assert "separately" in denial.hint
    require_rules(gate, "two", "missing")
    with pytest.raises(InputError, match='no rule "missing"'):
        gate.attempt_call(n=1)


def test_standing_capability_must_be_under_a_sufficient_rule(gate):
    caller = gate.ops.bot
    capability = gate.grant_standing_capability()
    assert gate.attempt_call(caller, to="ops") == "ran"
    require_rules(gate, "deploy", "two")
    assert gate.present_capability(capability, caller, to="ops") == "wrong_rule"
    assert gate.attempt_call(caller, to="ops").kind == "pending"


def test_reload_applies_to_an_approved_call(gate):
    gate.approve_call(n=1)
    request = gate.service.authorize_call("send", {"n": 1})
    reload_policy(gate, '{ rule = "two" }')
    with pytest.raises(Denied, match="wrong_rule"):
        gate.service.start_call(request)
    reload_policy(gate, '"allow"')
    assert gate.service.start_call(request).is_allowed
    assert gate.attempt_call(n=2).kind == "policy_changed"


def load_rules(gate, *rules):
    """Each of `rules` is a matcher in TOML, and the council rule that it requires."""
    toml = f'council = "{gate.ops.id}"\nwait_seconds = 0\n'
    for matcher, council_rule in rules:
        toml += (
            f'[[policy.rules]]\n{matcher}\ndecision = "require_approval"\n'
            f'council_rule = "{council_rule}"\n'
        )
    gate.service.policy.config = GateConfig.from_toml(toml, "gate.toml", for_hook=True)


def test_shell_line_combines_the_rules_of_its_commands(gate):
    load_rules(
        gate,
        ('command = ["stub-a"]', "deploy"),
        ('command = ["stub-b"]', "two"),
        ('command = ["stub-c"]', "human"),
    )
    gate.service.check_setup()
    proposal = gate.attempt_call(tool="shell", command="stub-a && stub-b").proposal
    assert gate.ops.ana.tally(proposal).proposal.rule == "two"
    gate.ops.approve_proposal(proposal)
    assert gate.attempt_call(tool="shell", command="stub-a && stub-b") == "ran"
    assert gate.attempt_call(tool="shell", command="stub-b; stub-c").kind == "conflicting_rules"

    load_rules(gate, ('command = ["stub-a"]', "missing"))
    with pytest.raises(InputError, match='no rule "missing"'):
        gate.service.check_setup()


def test_standing_capability_is_minted_for_a_glob_rule(gate):
    load_rules(gate, ('tool = "se*"', "two"))
    gate.grant_standing_capability(rule="deploy")
    assert gate.attempt_call(gate.ops.bot, to="ops").kind == "pending"
    gate.grant_standing_capability(rule="two")
    assert gate.attempt_call(gate.ops.bot, to="ops") == "ran"
