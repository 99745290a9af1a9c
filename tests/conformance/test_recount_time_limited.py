"""Trails of time-limited approvals and of suspended councils (spec/gate.md)."""

import pytest

from support.attestation_builders import (
    BOB,
    CAT,
    Vote,
    build_charter_with_rule,
    compute_digest,
    generate_mutations,
)
from support.cli import InProcessCli
from support.councils import LiveCouncil
from support.gates import GateHarness
from support.trail_builders import (
    CAPABILITY_EXPIRES_AT,
    UNKNOWN_DIGEST,
    UNRESTRICTED_LIMITS,
    propose_standing_capability,
    recount_trail,
)

SEALED_LIMITS = {"salt": "0" * 64, "value": {"amount": {"equals": 5}}}


def propose_time_limited(value_overrides=None, limits=SEALED_LIMITS, **attestation_options):
    value = {"call": UNKNOWN_DIGEST, "varying": [], "arguments": compute_digest(limits)}
    return propose_standing_capability(value | (value_overrides or {}), **attestation_options)


APPROVAL = propose_time_limited()


@pytest.mark.parametrize(("amount", "expected_reason"), [(5, "ok"), (6, "out_of_scope")])
def test_disclosed_arguments_must_satisfy_sealed_limits(amount, expected_reason):
    arguments = APPROVAL.salt_arguments({"amount": amount})
    receipt = APPROVAL.sign_receipt(arguments=compute_digest(arguments))
    trail = APPROVAL.build_trail(receipt, arguments=[arguments, SEALED_LIMITS])
    assert recount_trail(trail)["reason"] == expected_reason


def test_sealed_limits_alone_leave_arguments_unchecked():
    trail = APPROVAL.build_trail(APPROVAL.sign_receipt(), arguments=[SEALED_LIMITS])
    [run] = recount_trail(trail)["executed"]
    assert not run["arguments_checked"]


def test_run_at_expiry_is_out_of_scope():
    receipt = APPROVAL.sign_receipt(ts=CAPABILITY_EXPIRES_AT)
    trail = APPROVAL.build_trail(receipt, arguments=[SEALED_LIMITS])
    assert recount_trail(trail)["reason"] == "out_of_scope"


def test_trail_without_sealed_limits_is_not_a_capability():
    broader_limits = SEALED_LIMITS | {"value": UNRESTRICTED_LIMITS}
    for arguments in ([], [broader_limits], list(generate_mutations(SEALED_LIMITS))):
        trail = APPROVAL.build_trail(arguments=arguments)
        assert recount_trail(trail)["reason"] == "not_a_capability"


@pytest.mark.parametrize(
    ("limits", "expected_reason"),
    [
        (SEALED_LIMITS | {"value": {"amount": {}}}, "not_a_capability"),
        ({"salt": "0"}, "not_a_capability"),
        ([], "not_a_capability"),
        (SEALED_LIMITS | {"salt": None}, "bad_record"),
    ],
)
def test_ill_formed_sealed_limits_are_rejected(limits, expected_reason):
    trail = propose_time_limited(limits=limits).build_trail(arguments=[limits])
    assert recount_trail(trail)["reason"] == expected_reason


@pytest.mark.parametrize(
    "overrides", [{"call": "0"}, {"varying": ["amount"]}, {"arguments": UNRESTRICTED_LIMITS}]
)
def test_ill_formed_action_is_not_a_capability(overrides):
    trail = propose_time_limited(overrides).build_trail(arguments=[SEALED_LIMITS])
    assert recount_trail(trail)["reason"] == "not_a_capability"


def test_delegation_of_time_limited_approval_is_bad_record():
    delegations = [APPROVAL.sign_delegation()]
    trail = APPROVAL.build_trail(arguments=[SEALED_LIMITS], delegations=delegations)
    assert recount_trail(trail)["reason"] == "bad_record"


@pytest.mark.parametrize(("voter", "expected_reason"), [(CAT, "ok"), (BOB, "not_approved")])
def test_time_limited_approval_must_pass_with_gate_as_proposer(voter, expected_reason):
    builder = propose_time_limited(
        {"gate": BOB.key},
        first_charter=build_charter_with_rule(threshold="1/3", proposer_votes=False),
        votes=[Vote(voter)],
        approval_count=1,
    )
    trail = builder.build_trail(mint=builder.sign_mint(BOB), arguments=[SEALED_LIMITS])
    assert recount_trail(trail)["reason"] == expected_reason


@pytest.fixture
def live_council(relay, node):
    return LiveCouncil(relay, node)


@pytest.fixture
def live_gate(live_council, cleanup):
    harness = GateHarness(live_council)
    cleanup.enter_context(harness.service)
    return harness


@pytest.mark.slow
def test_exported_trail_of_time_limited_approval_is_valid(live_council, live_gate):
    call = live_gate.propose_call(to="a", note="x")
    for voter in (live_council.ana, live_council.ci):
        approval, _ = voter.timed_approvals.approve_similar_calls(call, vary=["note"])
    assert live_gate.attempt_call(to="a", note="y") == "ran"
    live_council.bot2.vote(approval.id, "no")
    live_council.ana.timed_approvals.revoke_approval(approval.id)

    for exporter in (live_council.gate, live_council.ana):
        report = live_gate.recount_trail(approval.id, exporter)
        assert report["valid"], report
        [run] = report["executed"]
        assert run["outcome"] == "succeeded"
        assert run["arguments_checked"] == (exporter is live_council.gate)


@pytest.mark.slow
def test_exported_trail_shows_denial_during_suspension(live_council, live_gate):
    call = live_gate.approve_call(to="a")
    request = live_gate.service.authorize_call("send", {"to": "a"})
    cli = InProcessCli(live_council.bot2.directory)
    cli("suspend")
    assert live_gate.service.enforcer.start_call(request).reason == "council_suspended"
    report = live_gate.recount_trail(call)
    assert (report["executed"], report["denials"]) == ([], 1)

    cli("resume")
    assert live_gate.attempt_call(to="a") == "ran"
    assert live_gate.list_outcomes(call) == ["succeeded"]
