"""vera-recount's report for trails, and its handling of options, chains and limits."""

import pytest

from support.attestation_builders import (
    ANN,
    BOB,
    HOUR_MS,
    NON_MEMBER,
    NOW_MS,
    PROPOSAL_EXPIRES_AT,
    build_charter,
    compute_digest,
    compute_record_digest,
    generate_mutations,
)
from support.trail_builders import (
    ARGUMENTS,
    CALL,
    DELEGATE,
    DELEGATION,
    GATE,
    HOLDER,
    NOT_RUN,
    STANDING,
    STARTED,
    UNKNOWN_DIGEST,
    UNRESTRICTED_LIMITS,
    propose_standing_capability,
    recount_trail,
)

OMITTED = sentinel("OMITTED")


def test_report_of_valid_trail_has_all_fields():
    delegation_id = compute_record_digest(DELEGATION)
    failed_run = STANDING.sign_receipt(seq=3, ts=NOW_MS + 2)
    unfinished_run = STANDING.sign_delegated_receipt(DELEGATION, seq=4, arguments=UNKNOWN_DIGEST)
    backdated_revocation = STANDING.sign_revocation(DELEGATE, ts=0, capability=delegation_id)
    trail = STANDING.build_trail(
        unfinished_run,
        STANDING.sign_outcome("failed", failed_run),
        failed_run,
        STARTED,
        NOT_RUN,
        STANDING.sign_receipt("denied", caller=None, chain=[UNKNOWN_DIGEST, STANDING.root_id]),
        STANDING.sign_receipt("checked"),
        delegations=[DELEGATION],
        revocations=[backdated_revocation],
        arguments=[STANDING.salt_arguments()],
    )
    assert recount_trail(trail) == {
        "valid": True,
        "reason": "ok",
        "detail": "Approved with approvals from 2 of 3 members.",
        "proposed": {
            "proposal": STANDING.root_id,
            "rule": "main",
            "epoch": 0,
            "proposer": ANN.key,
            "gate": GATE.key,
            "holder": HOLDER.key,
            "tool": "pay",
        },
        "approved": True,
        "approvals": 2,
        "electorate_size": 3,
        "executed": [
            {
                "receipt": compute_record_digest(failed_run),
                "at": NOW_MS + 2,
                "caller": HOLDER.key,
                "outcome": "failed",
                "arguments_checked": True,
            },
            {
                "receipt": compute_record_digest(unfinished_run),
                "at": NOW_MS,
                "caller": DELEGATE.key,
                "outcome": "unknown",
                "arguments_checked": False,
            },
        ],
        "revocations": [{"capability": delegation_id, "by": DELEGATE.key, "at": 0}],
        "denials": 1,
    }


def test_report_of_invalid_trail_has_no_approval_fields():
    assert recount_trail(STANDING.build_trail(), gate=ANN.key) == {
        "valid": False,
        "reason": "wrong_gate",
        "detail": f"The capability's 'gate' is {GATE.key}; expected {ANN.key}.",
    }


def test_attestation_is_malformed_as_trail():
    assert recount_trail(STANDING.attestation)["reason"] == "malformed"


def test_attestation_is_checked_before_trail_seal():
    assert recount_trail(STANDING.build_trail(sealer=BOB), rule="other")["reason"] == "wrong_rule"


def test_call_can_start_until_proposal_expires():
    trail = CALL.build_trail(CALL.sign_receipt(ts=PROPOSAL_EXPIRES_AT - 1))
    [run] = recount_trail(trail, max_age=48 * HOUR_MS)["executed"]
    assert run["arguments_checked"]


def test_call_started_at_proposal_expiry_is_out_of_scope():
    trail = CALL.build_trail(CALL.sign_receipt(ts=PROPOSAL_EXPIRES_AT))
    assert recount_trail(trail, max_age=48 * HOUR_MS)["reason"] == "out_of_scope"


@pytest.mark.parametrize(
    ("nonce", "expected_reason"),
    [
        ("0f" * 16, "ok"),
        *((value, "bad_record") for value in ("0" * 31, "0" * 33, "F" * 32, None, 0)),
        ("0" * 32 + "\n", "bad_record"),
    ],
)
def test_receipt_nonce_is_32_hex_digits(nonce, expected_reason):
    trail = STANDING.build_trail(STANDING.sign_receipt(nonce=nonce))
    assert recount_trail(trail)["reason"] == expected_reason


@pytest.mark.parametrize(
    ("ballots", "expected_reason"),
    [
        *((value, "ok") for value in ([], [UNKNOWN_DIGEST], [UNKNOWN_DIGEST] * 401)),
        *((value, "bad_record") for value in (None, {}, UNKNOWN_DIGEST)),
        *(([item], "bad_record") for item in (None, "f" * 63, "F" * 64)),
    ],
)
class TestBallotsMember:
    @pytest.mark.parametrize("builder", [CALL, STANDING], ids=["call", "standing"])
    def test_receipt_accepts_any_list_of_digests(self, builder, ballots, expected_reason):
        trail = builder.build_trail(builder.sign_receipt(ballots=ballots))
        assert recount_trail(trail)["reason"] == expected_reason

    def test_mint_accepts_any_list_of_digests(self, ballots, expected_reason):
        trail = STANDING.build_trail(mint=STANDING.sign_mint(body_overrides={"ballots": ballots}))
        assert recount_trail(trail)["reason"] == expected_reason


def test_ballots_member_does_not_affect_approval_count():
    trail = CALL.build_trail(CALL.sign_receipt(ballots=[]))
    assert recount_trail(trail)["approvals"] == 2


@pytest.mark.parametrize("event", ["checked", "denied", "succeeded", "failed", "not_run"])
@pytest.mark.parametrize(
    ("optional_members", "expected_reason"),
    [({}, "ok"), ({"nonce": "0" * 32}, "bad_record"), ({"ballots": []}, "bad_record")],
)
def test_only_started_receipt_accepts_optional_members(event, optional_members, expected_reason):
    started = STANDING.sign_receipt(seq=2, nonce="0" * 32, ballots=[UNKNOWN_DIGEST])
    if event in ("checked", "denied"):
        receipt = STANDING.sign_receipt(event, **optional_members)
    else:
        receipt = STANDING.sign_outcome(event, started, **optional_members)
    assert recount_trail(STANDING.build_trail(started, receipt))["reason"] == expected_reason


def test_proposer_that_is_not_member_cannot_revoke():
    builder = propose_standing_capability(first_charter=build_charter(proposers=[NON_MEMBER.key]))
    trail = builder.build_trail(revocations=[builder.sign_revocation(NON_MEMBER)])
    assert recount_trail(trail)["reason"] == "bad_record"


def sign_delegation_chain(delegation_count):
    """Return nested delegations, from the deepest to the child of the root."""
    delegations = [DELEGATION]
    while len(delegations) < delegation_count:
        parent_id = compute_record_digest(delegations[0])
        delegations.insert(0, STANDING.sign_delegation(DELEGATE, parent=parent_id))
    return delegations


@pytest.mark.parametrize(("link_count", "expected_reason"), [(16, "ok"), (17, "out_of_scope")])
def test_chain_of_run_has_at_most_16_links(link_count, expected_reason):
    delegations = sign_delegation_chain(link_count - 1)
    chain = [*map(compute_record_digest, delegations), STANDING.root_id]
    receipt = STANDING.sign_receipt(caller=DELEGATE.key, chain=chain)
    trail = STANDING.build_trail(receipt, delegations=delegations)
    assert recount_trail(trail)["reason"] == expected_reason


def test_root_holder_can_revoke_descendant_beyond_chain_limit():
    delegations = sign_delegation_chain(17)
    revocation = STANDING.sign_revocation(HOLDER, capability=compute_record_digest(delegations[0]))
    trail = STANDING.build_trail(delegations=delegations, revocations=[revocation])
    assert recount_trail(trail)["reason"] == "ok"


def recount_run_with_argument(limit_entry, value):
    """Return the reason for a run whose argument `x` has `value`, under `limit_entry`."""
    builder = propose_standing_capability({"arguments": UNRESTRICTED_LIMITS | {"x": limit_entry}})
    arguments = ARGUMENTS if value is OMITTED else ARGUMENTS | {"x": value}
    salted_arguments = builder.salt_arguments(arguments)
    receipt = builder.sign_receipt(arguments=compute_digest(salted_arguments))
    return recount_trail(builder.build_trail(receipt, arguments=[salted_arguments]))["reason"]


@pytest.mark.parametrize(
    ("limit_entry", "allowed_values", "rejected_values"),
    [
        ({"equals": None}, [None], [0]),
        ({"one_of": [1, {"a": 2}]}, [1.0, {"a": 2}], [True]),
        ({"one_of": [1, 2], "equals": 1}, [1], [2]),
        ({"min_length": 1, "max_length": 2}, ["😀😀", [0]], ["", [0] * 3, {"a": 1}]),
        ({"minimum": 0, "maximum": 1.5, "any": False}, [0, 1.5], [-1, 2, True, "1"]),
        ({"any": True, "optional": False}, [[]], [OMITTED]),
        ({"any": True, "optional": True}, [OMITTED], []),
    ],
)
def test_limit_allows_only_matching_values(limit_entry, allowed_values, rejected_values):
    for value in allowed_values:
        assert recount_run_with_argument(limit_entry, value) == "ok", value
    for value in rejected_values:
        assert recount_run_with_argument(limit_entry, value) == "out_of_scope", value


@pytest.mark.parametrize(
    "limit_entry",
    [
        [],
        {"optional": True},
        {"any": False},
        {"any": 1},
        {"any": True, "equals": 1},
        {"min_length": -1},
        {"maximum": True},
        {"one_of": "a"},
        {"equals": 1, "like": 1},
    ],
)
def test_delegation_with_invalid_limit_is_rejected(limit_entry):
    delegation = STANDING.sign_delegation(arguments={"x": limit_entry})
    assert recount_trail(STANDING.build_trail(delegations=[delegation]))["reason"] == "bad_record"


@pytest.mark.parametrize(
    "member_name",
    [
        "arguments",
        pytest.param("mint", marks=pytest.mark.slow),
        pytest.param("delegations", marks=pytest.mark.slow),
        pytest.param("revocations", marks=pytest.mark.slow),
        pytest.param("receipts", marks=pytest.mark.slow),
    ],
)
def test_resealed_mutation_of_trail_raises_no_exception(member_name):
    valid_members = {
        "mint": STANDING.mint,
        "delegations": [DELEGATION],
        "revocations": [STANDING.sign_revocation(GATE)],
        "receipts": [STARTED],
        "arguments": [STANDING.salt_arguments()],
    }
    for mutation in generate_mutations(valid_members[member_name]):
        trail = STANDING.build_trail(**{member_name: mutation})
        assert recount_trail(trail)["reason"] in ("ok", "malformed", "bad_record"), mutation
