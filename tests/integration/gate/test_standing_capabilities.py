"""Standing capabilities: their limits, delegation and revocation."""

import pytest

from support.cli import Cli
from vera import InputError, Refused
from vera.capability.caller_token import sign_caller_token
from vera.capability.model import CallRequest
from vera.capability.records import build_delegation_draft, build_revocation_draft
from vera.system.clock import get_time_ms

DEV_ONLY = {"to": {"equals": "dev"}}


@pytest.fixture
def root(gate):
    """The id of a standing capability that `bot` holds, limited to three uses."""
    return gate.grant_standing_capability()


def delegate_capability(delegator, capability, holder, **terms):
    return delegator.capabilities.delegate_capability(capability, holder.key, **terms).digest


def get_state(node, capability):
    return node.capabilities.find_capability(capability).get_state(get_time_ms())


def test_only_call_within_limits_runs_without_vote(gate, shared_ops, root):
    assert gate.attempt_call(shared_ops.bot, to="ops") == "ran"
    for arguments in ({"to": "x"}, {"to": "ops", "note": "too long"}, {"to": "ops", "cc": 1}, {}):
        assert gate.attempt_call(shared_ops.bot, **arguments).kind == "pending"


def test_wider_delegation_is_refused(shared_ops, root):
    for terms in ({"uses": 4}, {"lifetime_ms": 10**9}, {"arguments": {"to": {"any": True}}}):
        with pytest.raises(Refused, match=r"broadens|outlives"):
            delegate_capability(shared_ops.bot, root, shared_ops.bot2, **terms)


def test_approval_of_single_call_cannot_be_delegated(gate, shared_ops):
    proposal = gate.approve_call(shared_ops.bot, n=1)
    with pytest.raises(Refused) as raised:
        delegate_capability(shared_ops.bot, proposal, shared_ops.bot2)
    assert raised.value.kind == "not_delegable"


def test_delegation_inherits_limits_of_its_parent(gate, shared_ops, root):
    child = delegate_capability(shared_ops.bot, root, shared_ops.bot2, arguments=DEV_ONLY)
    delegate_capability(shared_ops.bot2, child, shared_ops.ci)
    assert gate.attempt_call(shared_ops.ci, to="dev") == "ran"
    assert gate.attempt_call(shared_ops.ci, to="ops").kind == "pending"


def test_delegated_use_counts_against_root(gate, shared_ops, root):
    delegate_capability(shared_ops.bot, root, shared_ops.bot2)
    assert gate.attempt_call(shared_ops.bot, to="ops") == "ran"
    assert gate.attempt_call(shared_ops.bot2, to="dev") == "ran"
    assert gate.present_capability(root, shared_ops.bot, to="dev") == "allowed"
    assert gate.present_capability(root, shared_ops.bot, to="dev") == "capability_spent"
    assert get_state(shared_ops.ana, root) == "spent"
    assert gate.list_outcomes(root) == ["succeeded"] * 3
    assert all(run["arguments_checked"] for run in gate.recount_trail(root)["executed"])


def test_revocation_covers_descendants_but_not_parent(gate, shared_ops, root):
    child = delegate_capability(shared_ops.bot, root, shared_ops.bot2)
    grandchild = delegate_capability(shared_ops.bot2, child, shared_ops.ci)
    shared_ops.bot.capabilities.revoke_capability(child)
    assert gate.present_capability(grandchild, shared_ops.ci, to="dev") == "revoked_at_effect_time"
    assert get_state(shared_ops.ana, grandchild) == "revoked"
    assert gate.present_capability(root, shared_ops.bot, to="dev") == "allowed"
    assert gate.list_outcomes(root) == ["succeeded"]


def test_unrelated_key_cannot_revoke(gate, shared_ops, root, node):
    outsider = node("outsider")
    outsider.join(shared_ops.relay.url)
    outsider.councils.trust(shared_ops.id)
    with pytest.raises(Refused) as raised:
        outsider.capabilities.revoke_capability(root)
    assert raised.value.kind == "not_authorized"
    outsider.sync_service.publish_drafts([build_revocation_draft(root, root)])
    assert gate.present_capability(root, shared_ops.bot, to="ops") == "allowed"


@pytest.mark.slow
def test_capability_commands_manage_delegation_chain(gate, shared_ops, root):
    child = delegate_capability(shared_ops.bot, root, shared_ops.bot2, arguments=DEV_ONLY)
    options = ("--holder", shared_ops.ci.key)
    delegation = Cli(shared_ops.bot2.directory)("capability", "delegate", child[:8], *options)
    grandchild = delegation["capability"]
    assert gate.attempt_call(shared_ops.bot, to="ops") == "ran"
    assert gate.attempt_call(shared_ops.ci, to="dev") == "ran"

    listing = Cli(shared_ops.ana.directory)("capability", "list")["capabilities"]
    rows = [row for row in listing if row["root"] == root]
    assert {row["capability"] for row in rows} == {root, child, grandchild}
    assert {row["state"] for row in rows} == {"usable"}
    assert {row["uses_left"] for row in rows} == {1}

    Cli(shared_ops.bot.directory)("capability", "revoke", child)
    assert gate.present_capability(grandchild, shared_ops.ci, to="dev") == "revoked_at_effect_time"


@pytest.mark.parametrize(
    ("signer_name", "limits", "expected_reason"),
    [
        ("bot2", {"to": {"equals": "ops"}}, "delegation_not_attenuated"),
        ("bot", {"to": {"any": True}}, "delegation_broadens_parent"),
    ],
)
def test_forged_delegation_is_denied(gate, shared_ops, root, signer_name, limits, expected_reason):
    terms = {"holder": shared_ops.bot2.key, "arguments": limits, "uses": 1}
    draft = build_delegation_draft(root, root, terms, get_time_ms() + 10**6)
    [forged] = shared_ops.nodes[signer_name].sync_service.publish_drafts([draft])
    assert gate.present_capability(forged.digest, shared_ops.bot2, to="ops") == expected_reason


def test_holder_must_present_valid_token(gate, shared_ops, root):
    def preview_call(token):
        return gate.service.enforcer.preview_call(CallRequest(root, "send", {"to": "ops"}, token))

    ops = shared_ops
    signer = ops.bot.node_directory.signer
    other_gate_token = sign_caller_token(signer, ops.ci.key, get_time_ms() + 10**6)
    expired_token = sign_caller_token(signer, ops.gate.key, get_time_ms() - 1)
    forged_token = gate.sign_token(ops.bot2).replace(ops.bot2.key, ops.bot.key)
    assert preview_call(gate.sign_token(ops.bot)) == "allowed"
    assert preview_call(other_gate_token) == "holder_not_proven"
    assert preview_call(expired_token) == "holder_not_proven"
    assert preview_call(forged_token) == "holder_not_proven"


@pytest.mark.parametrize(
    ("terms", "expected_message"),
    [
        ({"bundle": "abc"}, "64 hex digits"),
        ({"lifetime_ms": 0}, "lifetime"),
        ({"uses": 0}, "`uses`"),
        ({"uses": 10_001}, "`uses`"),
    ],
)
def test_proposal_with_invalid_terms_is_rejected(gate, terms, expected_message):
    with pytest.raises(InputError, match=expected_message):
        gate.grant_standing_capability(**terms)


def test_reopened_gate_finds_capabilities_from_before_and_after_its_saved_index(
    open_gate, shared_ops
):
    first_gate = open_gate()
    first_gate.grant_standing_capability({"to": {"equals": "ops"}})
    later_capability = first_gate.grant_standing_capability({"to": {"equals": 2.0}}, voters=[])
    shared_ops.approve_proposal(later_capability)
    reopened_gate = open_gate()
    assert reopened_gate.attempt_call(shared_ops.bot, to="ops") == "ran"
    assert reopened_gate.attempt_call(shared_ops.bot, to=2) == "ran"
    assert reopened_gate.attempt_call(shared_ops.bot, to="dev").kind == "pending"
