"""The 22 cases of MCX's failure catalogue. Each test's name starts with the cases' numbers."""

import json
from dataclasses import replace
from functools import partial

import pytest

from support.councils import (
    InMemoryCouncil,
    build_charter_toml,
    reseal_attestation,
    verify_with_both_verifiers,
)
from support.peers import Sender
from vera.capability.records import get_mint_topic
from vera.council.tally import Rule
from vera.system.clock import get_time_ms
from vera.wire.canonical import encode_canonical
from vera.wire.signed_documents import sign_statement
from vera_recount import recount

LIMITS = {"recipient": {"equals": "ops"}, "classification": {"one_of": ["public"]}}
VALID_ARGUMENTS = {"recipient": "ops", "classification": "public"}


def assert_tally(council, ballots, *, reason, approvals):
    report = verify_with_both_verifiers(council.seal_attestation(ballots), council.id)
    assert report["reason"] == reason
    assert report["approvals"] == approvals
    assert report["electorate_size"] == len(council.members)


def reseal_and_verify(council, attestation):
    resealed = reseal_attestation(attestation, council.members[0])
    return verify_with_both_verifiers(resealed, council.id)


def is_minted(gate, proposal):
    history = gate.node.capabilities.get_history(proposal)
    return history is not None and history.find_mint() is not None


def count_mints(ops):
    store = ops.gate.node_directory.store
    return len(list(store.read_topic_records([get_mint_topic(ops.id)], 0)))


@pytest.fixture
def council():
    """Three agents with an open proposal, which needs two approvals."""
    return InMemoryCouncil("aaa", Rule("2/3")).propose()


@pytest.mark.parametrize(
    ("rule", "expected_reason"),
    [
        (Rule("2/3", ["h", "i"], True), "domain_assent_failed"),
        (Rule("2/3", ["h", "i"], False), "approved"),
        (Rule("2/3", ["a"], True), "insufficient_required_domains"),
    ],
)
def test_1_2_6_only_agents_approve(rule, expected_reason):
    council = InMemoryCouncil("hiaaaa", rule).propose()
    agent_ballots = [council.sign_ballot(index) for index in range(2, 6)]
    assert_tally(council, agent_ballots, reason=expected_reason, approvals=4)


def test_3_ballot_of_non_member_is_not_counted(council):
    ballots = [council.sign_ballot(0), council.sign_ballot(Sender("non-member"), domain="a")]
    assert_tally(council, ballots, reason="threshold_failed", approvals=1)


def test_4_ballots_do_not_count_for_changed_action(council):
    ballots = [council.sign_ballot(index) for index in range(3)]
    council.propose("changed action")
    assert_tally(council, ballots, reason="threshold_failed", approvals=0)


@pytest.mark.parametrize("has_later_ballot", [False, True])
def test_5_19_conflicting_ballots_void_voter_permanently(council, has_later_ballot):
    ballots = [council.sign_ballot(0), council.sign_ballot(1), council.sign_ballot(1, "no")]
    if has_later_ballot:
        ballots.append(council.sign_ballot(1, counter=1))
    assert_tally(council, ballots, reason="threshold_failed", approvals=1)


def test_7_swapped_signature_invalidates_attestation(council):
    attestation = council.seal_attestation([council.sign_ballot(0), council.sign_ballot(1)])
    attestation["ballots"][0]["sig"] = attestation["ballots"][1]["sig"]
    report = reseal_and_verify(council, attestation)
    assert report["valid"] is False
    assert report["approved"] is False
    assert report["reason"] == "bad_ballot"


def test_8_13_21_unapproved_capability_is_not_minted(gate, shared_ops):
    capability = gate.grant_standing_capability(voters=[shared_ops.bot, shared_ops.bot2])
    assert not is_minted(gate, capability)
    assert gate.present_capability(capability, shared_ops.bot, to="ops") == "domain_assent_failed"


def test_8_13_21_capability_for_another_bundle_is_not_minted(gate):
    assert not is_minted(gate, gate.grant_standing_capability(bundle="0" * 64))


def test_8_13_21_approved_capability_is_minted_once(gate, shared_ops):
    initial_count = count_mints(shared_ops)
    assert is_minted(gate, gate.grant_standing_capability())
    gate.service.mint_capabilities()
    assert count_mints(shared_ops) == initial_count + 1


def test_14_capability_of_another_council_is_unknown(gate, shared_ops):
    bot = shared_ops.bot
    other_council = bot.councils.create(build_charter_toml({"me": (bot.key, "human")})).council
    gate.node.councils.trust(other_council)
    capability = bot.capabilities.propose_capability(
        other_council,
        "deploy",
        gate=gate.node.key,
        bundle=gate.service.store.bundle,
        holder=bot.key,
        tool="send",
        arguments={},
        uses=1,
        lifetime_ms=10**7,
    ).digest
    bot.vote(capability, "yes")
    assert gate.present_capability(capability, bot) == "unknown_capability"
    gate.service.mint_capabilities()
    assert not is_minted(gate, capability)


def test_14_capability_under_another_rule_is_denied(open_gate, shared_ops):
    gate = open_gate(tools={"send": "stricter"})
    capability = gate.grant_standing_capability(rule="deploy")
    assert not is_minted(gate, capability)
    assert gate.present_capability(capability, shared_ops.bot, to="ops") == "wrong_rule"


def test_9_10_11_18_delegate_cannot_present_parent_capability(gate, shared_ops):
    root = gate.grant_standing_capability(LIMITS)
    shared_ops.bot.capabilities.delegate_capability(root, shared_ops.bot2.key)
    reason = gate.present_capability(root, shared_ops.bot2, **VALID_ARGUMENTS)
    assert reason == "delegation_not_attenuated"
    assert gate.effects == []


def test_9_10_11_18_capability_covers_only_arguments_within_limits(gate, shared_ops):
    root = gate.grant_standing_capability(LIMITS)
    present = partial(gate.present_capability, root, shared_ops.bot, **VALID_ARGUMENTS)
    assert present(payload={"recipient": "other"}) == "argument_not_allowed"
    assert present(recipient="other") == "argument_out_of_scope"
    assert present(classification="restricted") == "argument_out_of_scope"
    assert gate.effects == []
    assert present() == "allowed"


def test_9_10_11_18_capability_for_another_gate_is_denied(gate, shared_ops):
    root = gate.grant_standing_capability(LIMITS, gate=shared_ops.ci.key)
    assert gate.present_capability(root, shared_ops.bot, **VALID_ARGUMENTS) == "audience_mismatch"
    assert gate.effects == []


@pytest.mark.parametrize("is_delegated", [False, True])
def test_12_16_revocation_during_start_denies_call(gate, shared_ops, is_delegated):
    bot = shared_ops.bot
    root = gate.grant_standing_capability()
    capability = root
    if is_delegated:
        capability = bot.capabilities.delegate_capability(root, bot.key).digest
    revoke_root = partial(shared_ops.ana.capabilities.revoke_capability, root)
    reason = gate.present_capability(capability, bot, revoke_root, to="ops")
    assert reason == "revoked_at_effect_time"
    assert gate.effects == []


def test_15_22_gate_with_another_upstream_denies_call(gate, open_gate, shared_ops):
    root = gate.grant_standing_capability()
    other_gate = open_gate(upstream={"test": "other"})
    reason = other_gate.present_capability(root, shared_ops.bot, to="ops")
    assert reason == "enforcement_bundle_mismatch"


@pytest.mark.parametrize(
    ("attribute", "value", "expected_reason"),
    [
        ("get_time", lambda: get_time_ms() + 10**8, "capability_expired"),
        ("bundle", "0" * 64, "enforcement_bundle_mismatch"),
    ],
    ids=["clock", "bundle"],
)
def test_15_22_change_during_start_denies_call(gate, shared_ops, attribute, value, expected_reason):
    root = gate.grant_standing_capability()
    change_store = partial(setattr, gate.service.store, attribute, value)
    assert gate.present_capability(root, shared_ops.bot, change_store, to="ops") == expected_reason
    assert gate.effects == []


def test_17_altered_denial_receipt_invalidates_trail(gate, shared_ops):
    def recount_trail(trail):
        return recount(
            json.dumps(trail).encode(), shared_ops.id, gate=gate.node.key, at=get_time_ms()
        )

    proposal = gate.propose_call()
    shared_ops.ana.vote(proposal, "no")
    gate.attempt_call()
    trail = gate.node.trails.export_trail(proposal)
    assert recount_trail(trail)["valid"]
    trail["receipts"][0]["body"] |= {"event": "started", "reason": "allowed"}
    del trail["sig"]
    trail["sig"] = sign_statement(gate.node.node_directory.signer, encode_canonical(trail))
    assert recount_trail(trail)["reason"] == "bad_record"


def test_20_action_without_expiry_grants_no_capability(gate, shared_ops):
    history = gate.node.capabilities.get_history(gate.grant_standing_capability())
    proposal = shared_ops.propose(history.action["value"] | {"expires": None})
    shared_ops.approve_proposal(proposal)
    assert gate.present_capability(proposal, shared_ops.bot, to="ops") == "unknown_capability"


def test_20_capability_without_expiry_is_denied(gate, shared_ops, monkeypatch):
    root = gate.grant_standing_capability()
    history = gate.node.capabilities.get_history(root)
    monkeypatch.setattr(history, "root", replace(history.root, expires=None))
    assert gate.present_capability(root, shared_ops.bot, to="ops") == "capability_expiry_missing"


def test_20_proposal_without_expiry_invalidates_attestation():
    council = InMemoryCouncil("a", Rule("1")).propose()
    attestation = council.seal_attestation([council.sign_ballot(0)])
    fields = dict(attestation["proposal"])
    for name in ("expires", "pow", "sig"):
        fields.pop(name, None)
    attestation["proposal"] = json.loads(council.members[0].sign_raw_fields(**fields))
    assert reseal_and_verify(council, attestation)["reason"] == "bad_proposal"
