"""For each check of a trail (spec/gate.md, "Trails"), trails that pass it and trails that fail it.

Each case is a function, so that its records are signed only when the test runs.
"""

import pytest

from support.attestation_builders import (
    ANN,
    APPROVAL,
    BOB,
    CAT,
    CLOCK_SKEW_MS,
    DENIAL_OPTIONS,
    HOUR_MS,
    NON_MEMBER,
    NOW_MS,
    PROPOSAL_EXPIRES_AT,
    compute_digest,
    compute_record_digest,
)
from support.trail_builders import (
    ARGUMENTS,
    CALL,
    CAPABILITY_EXPIRES_AT,
    DELEGATE,
    DELEGATION,
    GATE,
    HOLDER,
    NOT_RUN,
    STANDING,
    STARTED,
    SUCCEEDED,
    UNKNOWN_DIGEST,
    propose_call,
    propose_standing_capability,
    recount_trail,
)

DENIED_CALL = propose_call(**DENIAL_OPTIONS)
DENIED_STANDING = propose_standing_capability(**DENIAL_OPTIONS)
SIBLING_DELEGATION = STANDING.sign_delegation(holder=NON_MEMBER.key)
LAST_FRESH_TIME = NOW_MS + 24 * HOUR_MS

# Each case uses the `STANDING` builder unless it specifies another.
build_trail = STANDING.build_trail
sign_mint = STANDING.sign_mint
sign_delegation = STANDING.sign_delegation
sign_revocation = STANDING.sign_revocation
sign_receipt = STANDING.sign_receipt
sign_delegated_receipt = STANDING.sign_delegated_receipt


def build_delegated_trail(delegation, disclosed_arguments=None, **receipt_options):
    """Return a trail with `delegation` and one run under it."""
    salted_arguments = []
    if disclosed_arguments is not None:
        salted_arguments = [STANDING.salt_arguments(disclosed_arguments)]
        receipt_options["arguments"] = compute_digest(salted_arguments[0])
    receipt = sign_delegated_receipt(delegation, **receipt_options)
    return build_trail(receipt, delegations=[delegation], arguments=salted_arguments)


def build_revocation_trail(target_record, sender):
    """Return a trail with two sibling delegations, in which `sender` revokes `target_record`."""
    revocation = sign_revocation(sender, capability=compute_record_digest(target_record))
    return build_trail(delegations=[DELEGATION, SIBLING_DELEGATION], revocations=[revocation])


def build_failed_run_trail(**outcome_overrides):
    return build_trail(STARTED, STANDING.sign_outcome("failed", STARTED, **outcome_overrides))


VALID_TRAILS = {
    # malformed, bad_seal, not_a_capability
    "standing_capability_without_receipts": build_trail,
    "call_without_receipts": CALL.build_trail,
    "run_without_outcome": lambda: build_trail(STARTED),
    "uses_at_limit": lambda: propose_standing_capability({"uses": 10_000}).build_trail(),
    # bad_record
    "delegated_run": lambda: build_delegated_trail(DELEGATION),
    "revocation_by_gate": lambda: build_revocation_trail(DELEGATION, GATE),
    "revocation_by_member": lambda: build_revocation_trail(DELEGATION, CAT),
    "revocation_by_parent_holder": lambda: build_revocation_trail(DELEGATION, HOLDER),
    "revocation_by_own_holder": lambda: build_revocation_trail(DELEGATION, DELEGATE),
    "revocation_of_call": lambda: CALL.build_trail(revocations=[CALL.sign_revocation(HOLDER)]),
    "arguments_disclosed_twice": lambda: build_trail(arguments=[STANDING.salt_arguments()] * 2),
    "same_seq_from_different_senders": lambda: build_trail(
        sign_receipt(seq=2), revocations=[sign_revocation(HOLDER, seq=2)]
    ),
    "body_below_size_limit": lambda: build_trail(sign_receipt("denied", reason="x" * 32_000)),
    # bad_outcome
    "outcome_listed_before_start": lambda: build_trail(SUCCEEDED, STARTED),
    # not_approved
    "denied_call_without_run": DENIED_CALL.build_trail,
    "denied_capability_without_mint": lambda: DENIED_STANDING.build_trail(mint=None),
    "cancelled_start_without_mint": lambda: build_trail(STARTED, NOT_RUN, mint=None),
    "denial_before_mint": lambda: build_trail(
        sign_receipt("denied", seq=2), STARTED, mint=sign_mint(seq=STARTED["seq"] - 1)
    ),
    "mint_at_max_age": lambda: build_trail(mint=sign_mint(ts=LAST_FRESH_TIME)),
    "call_at_max_age": lambda: CALL.build_trail(CALL.sign_receipt(ts=LAST_FRESH_TIME)),
    # out_of_scope
    "run_before_expiry": lambda: build_trail(sign_receipt(ts=CAPABILITY_EXPIRES_AT - 1)),
    "run_before_delegation_expiry": lambda: build_delegated_trail(
        sign_delegation(expires=NOW_MS + 1)
    ),
    "undisclosed_arguments_outside_limits": lambda: build_delegated_trail(
        sign_delegation(arguments={})
    ),
    # overspent
    "cancelled_start_beyond_use_limit": lambda: build_trail(
        STARTED, NOT_RUN, sign_receipt(seq=2), sign_receipt(seq=3)
    ),
}

MALFORMED_TRAILS = {
    "unknown_version": lambda: build_trail(v=2),
    "unknown_member": lambda: build_trail(extra=1),
    "receipts_not_list": lambda: build_trail(receipts={}),
    "null_attestation": lambda: build_trail(attestation=None),
}

BAD_SEAL_TRAILS = {
    "other_sealer": lambda: build_trail(sealer=BOB),
    "receipt_removed_after_sealing": lambda: build_trail(STARTED) | {"receipts": []},
}

NOT_A_CAPABILITY_TRAILS = {
    "ordinary_action": lambda: CALL.build_trail(attestation=APPROVAL),
    "undisclosed_action": lambda: CALL.build_trail(attestation=CALL.attestation | {"action": None}),
    "public_call": lambda: propose_call(is_private=False).build_trail(),
    "private_capability": lambda: propose_standing_capability(is_private=True).build_trail(),
    "call_not_proposed_by_gate": lambda: propose_call(gate=BOB).build_trail(),
    "arguments_not_object": lambda: propose_call({"arguments": []}).build_trail(),
    "uses_above_limit": lambda: propose_standing_capability({"uses": 10_001}).build_trail(),
    "empty_limit": lambda: propose_standing_capability({"arguments": {"amount": {}}}).build_trail(),
}

BAD_RECORD_TRAILS = {
    "mint_from_other_sender": lambda: build_trail(mint=sign_mint(ANN)),
    "mint_of_other_capability": lambda: build_trail(
        mint=sign_mint(body_overrides={"capability": UNKNOWN_DIGEST})
    ),
    "mint_with_other_expiry": lambda: build_trail(
        mint=sign_mint(expires=CAPABILITY_EXPIRES_AT + 1)
    ),
    "mint_with_other_topic": lambda: build_trail(
        mint=sign_mint(topic=f"vera/mint/{STANDING.root_id[:32]}")
    ),
    "mint_with_nonce": lambda: build_trail(mint=sign_mint(body_overrides={"nonce": "0" * 32})),
    "mint_of_call": lambda: CALL.build_trail(mint=CALL.sign_mint(expires=PROPOSAL_EXPIRES_AT)),
    "delegation_of_call": lambda: CALL.build_trail(delegations=[CALL.sign_delegation()]),
    "duplicate_delegation": lambda: build_trail(delegations=[DELEGATION, DELEGATION]),
    "delegation_by_non_holder": lambda: build_delegated_trail(sign_delegation(NON_MEMBER)),
    "delegation_with_unknown_parent": lambda: build_delegated_trail(
        sign_delegation(parent=UNKNOWN_DIGEST)
    ),
    "delegation_of_other_root": lambda: build_delegated_trail(sign_delegation(root=UNKNOWN_DIGEST)),
    "delegation_with_zero_uses": lambda: build_delegated_trail(sign_delegation(uses=0)),
    "delegation_with_ballots": lambda: build_trail(delegations=[sign_delegation(ballots=[])]),
    "revocation_by_second_sibling": lambda: build_revocation_trail(DELEGATION, NON_MEMBER),
    "revocation_by_first_sibling": lambda: build_revocation_trail(SIBLING_DELEGATION, DELEGATE),
    "revocation_of_root_by_delegate": lambda: build_revocation_trail(
        STANDING.attestation["proposal"], DELEGATE
    ),
    "revocation_of_unknown_capability": lambda: build_revocation_trail(STARTED, GATE),
    "revocation_with_nonce": lambda: build_trail(
        revocations=[sign_revocation(GATE, nonce="0" * 32)]
    ),
    "duplicate_receipt": lambda: build_trail(STARTED, STARTED),
    "seq_shared_by_receipts": lambda: build_trail(
        STARTED, sign_receipt("denied", seq=STARTED["seq"])
    ),
    "seq_shared_with_mint": lambda: build_trail(STARTED, mint=sign_mint(seq=STARTED["seq"])),
    "seq_shared_with_revocation": lambda: build_trail(
        sign_receipt(seq=2), revocations=[sign_revocation(GATE, seq=2)]
    ),
    "invalid_signature": lambda: build_trail(STARTED | {"sig": SUCCEEDED["sig"]}),
    "invalid_proof_of_work": lambda: build_trail(STARTED | {"pow": "no"}),
    "receipt_from_other_sender": lambda: build_trail(sign_receipt(sender=HOLDER)),
    "receipt_with_other_topic": lambda: build_trail(
        sign_receipt(topic=f"vera/receipt/{UNKNOWN_DIGEST[:32]}")
    ),
    "empty_chain": lambda: build_trail(sign_receipt("denied", chain=[])),
    "body_above_size_limit": lambda: build_trail(sign_receipt("denied", reason="x" * 32_768)),
    "outcome_without_use": lambda: build_trail(sign_receipt("succeeded")),
    "start_with_use": lambda: build_trail(sign_receipt(use=compute_record_digest(STARTED))),
    "chain_with_missing_delegation": lambda: build_trail(sign_delegated_receipt(DELEGATION)),
    "arguments_not_object": lambda: build_trail(arguments=[STANDING.salt_arguments([])]),
}

BAD_OUTCOME_TRAILS = {
    "outcome_without_start": lambda: build_trail(SUCCEEDED),
    "two_outcomes": lambda: build_trail(STARTED, SUCCEEDED, NOT_RUN),
    "outcome_of_outcome": lambda: build_trail(
        STARTED, SUCCEEDED, STANDING.sign_outcome("failed", SUCCEEDED)
    ),
    "other_caller": lambda: build_failed_run_trail(caller=None),
    "other_tool": lambda: build_failed_run_trail(tool="other"),
    "other_bundle": lambda: build_failed_run_trail(bundle=UNKNOWN_DIGEST),
    "other_arguments": lambda: build_failed_run_trail(arguments=UNKNOWN_DIGEST),
    "other_chain": lambda: build_failed_run_trail(chain=[UNKNOWN_DIGEST, STANDING.root_id]),
}

NOT_APPROVED_TRAILS = {
    "run_of_denied_call": lambda: DENIED_CALL.build_trail(DENIED_CALL.sign_receipt()),
    "run_of_denied_call_listing_ballots": lambda: DENIED_CALL.build_trail(
        DENIED_CALL.sign_receipt(ballots=[UNKNOWN_DIGEST, "e" * 64])
    ),
    "mint_of_denied_capability": DENIED_STANDING.build_trail,
    "run_without_mint": lambda: build_trail(STARTED, mint=None),
    "run_before_mint": lambda: build_trail(STARTED, sign_receipt(seq=2), mint=sign_mint(seq=3)),
    "mint_after_max_age": lambda: build_trail(mint=sign_mint(ts=LAST_FRESH_TIME + 1)),
    "call_after_max_age": lambda: CALL.build_trail(
        CALL.sign_receipt(), CALL.sign_receipt(seq=2, ts=LAST_FRESH_TIME + 1)
    ),
    "call_before_ballots": lambda: CALL.build_trail(
        CALL.sign_receipt(ts=NOW_MS - CLOCK_SKEW_MS - 1)
    ),
}

OUT_OF_SCOPE_TRAILS = {
    "run_at_expiry": lambda: build_trail(sign_receipt(ts=CAPABILITY_EXPIRES_AT)),
    "run_at_delegation_expiry": lambda: build_delegated_trail(sign_delegation(expires=NOW_MS)),
    "arguments_outside_delegation_limits": lambda: build_delegated_trail(
        sign_delegation(arguments={}), ARGUMENTS
    ),
    "arguments_outside_root_limits": lambda: build_delegated_trail(DELEGATION, {"amount": 11}),
    "caller_not_holder": lambda: build_delegated_trail(DELEGATION, caller=HOLDER.key),
    "repeated_link": lambda: build_trail(sign_receipt(chain=[STANDING.root_id, STANDING.root_id])),
    "other_tool": lambda: build_trail(sign_receipt(tool="other")),
    "other_bundle": lambda: build_trail(sign_receipt(bundle=UNKNOWN_DIGEST)),
    "other_call_arguments": lambda: CALL.build_trail(CALL.sign_receipt(arguments=UNKNOWN_DIGEST)),
}

OVERSPENT_TRAILS = {
    "call_run_twice": lambda: CALL.build_trail(CALL.sign_receipt(), CALL.sign_receipt(seq=2)),
    "delegated_run_exceeds_root_uses": lambda: build_trail(
        STARTED, sign_receipt(seq=2), sign_delegated_receipt(DELEGATION), delegations=[DELEGATION]
    ),
    "runs_exceed_delegation_uses": lambda: build_trail(
        sign_delegated_receipt(DELEGATION),
        sign_delegated_receipt(DELEGATION, seq=2),
        delegations=[DELEGATION],
    ),
}

TRAILS_BY_REASON = {
    "ok": VALID_TRAILS,
    "malformed": MALFORMED_TRAILS,
    "bad_seal": BAD_SEAL_TRAILS,
    "not_a_capability": NOT_A_CAPABILITY_TRAILS,
    "bad_record": BAD_RECORD_TRAILS,
    "bad_outcome": BAD_OUTCOME_TRAILS,
    "not_approved": NOT_APPROVED_TRAILS,
    "out_of_scope": OUT_OF_SCOPE_TRAILS,
    "overspent": OVERSPENT_TRAILS,
}


def list_cases():
    cases = []
    for reason, trails in TRAILS_BY_REASON.items():
        cases += [(reason, case_name) for case_name in trails]
    return cases


@pytest.mark.parametrize(("expected_reason", "case_name"), list_cases())
def test_trail_reports_first_failed_check(expected_reason, case_name):
    build_case = TRAILS_BY_REASON[expected_reason][case_name]
    assert recount_trail(build_case())["reason"] == expected_reason
