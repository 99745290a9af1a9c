"""vera-recount's checks and report for attestations (spec/attestation.md, spec/council.md)."""

import itertools

import pytest

from support.attestation_builders import (
    ANN,
    APPROVAL,
    BOB,
    CAT,
    CLOCK_SKEW_MS,
    DENIAL_OPTIONS,
    FIRST_CHARTER,
    HOUR_MS,
    NON_MEMBER,
    NOW_MS,
    PROPOSAL_EXPIRES_AT,
    RELAY,
    SECOND_CHARTER,
    TWO_RULE_CHARTER,
    TWO_YES_VOTES,
    WITNESS,
    WITNESS_VERIFIER_KEY,
    Vote,
    add_inclusion_proofs,
    build_amendment,
    build_attestation,
    build_charter,
    build_charter_with_rule,
    build_decision,
    build_rule,
    compute_digest,
    compute_record_digest,
    encode_base64,
    generate_mutations,
    recount_attestation,
    seal_attestation,
)
from vera_recount import OptionError

LOGGED_APPROVAL = add_inclusion_proofs(APPROVAL)
FIRST_BALLOT, SECOND_BALLOT = APPROVAL["ballots"]
WITNESS_OPTIONS = {"witnesses": [WITNESS_VERIFIER_KEY]}

# Each case is the expected reason, the attestation and the verifier's options.
INVALID_ATTESTATIONS = {
    "boolean_version": ("malformed", APPROVAL | {"v": True}, {}),
    "changed_after_sealing": ("bad_seal", APPROVAL | {"sealed_at": 1}, {}),
    "other_council": ("wrong_council", APPROVAL, {"council": "0" * 64}),
    "unreduced_threshold": (
        "bad_charter",
        build_attestation(build_charter_with_rule(threshold="2/4")),
        {},
    ),
    "amendment_without_ballots": (
        "bad_amendment",
        seal_attestation(APPROVAL, amendments=[build_amendment(votes=[])]),
        {},
    ),
    "ordinary_proposal_as_amendment": (
        "bad_amendment",
        seal_attestation(APPROVAL, amendments=[build_decision(value=SECOND_CHARTER)]),
        {},
    ),
    "unknown_rule": ("bad_proposal", build_attestation(rule_name="unknown"), {}),
    "round_in_ordinary_proposal": (
        "bad_proposal",
        build_attestation(body_overrides={"round": 1}),
        {},
    ),
    "unlisted_sealer": ("unknown_sealer", seal_attestation(APPROVAL, NON_MEMBER), {}),
    "wrong_ballot_signature": (
        "bad_ballot",
        seal_attestation(APPROVAL, ballots=[FIRST_BALLOT | {"sig": APPROVAL["sig"]}]),
        {},
    ),
    "missing_public_action": ("bad_action", APPROVAL | {"action": None}, {}),
    "repeated_ballot": (
        "result_mismatch",
        seal_attestation(APPROVAL, ballots=[FIRST_BALLOT, FIRST_BALLOT]),
        {},
    ),
    "proofs_in_wrong_order": (
        "bad_inclusion",
        seal_attestation(LOGGED_APPROVAL, ballots=[SECOND_BALLOT, FIRST_BALLOT]),
        {},
    ),
    "forged_cosignature": (
        "bad_inclusion",
        add_inclusion_proofs(APPROVAL, cosigner=NON_MEMBER),
        WITNESS_OPTIONS,
    ),
    "witness_required_without_proofs": ("not_logged", APPROVAL, WITNESS_OPTIONS),
    "other_relay": ("not_logged", LOGGED_APPROVAL, {"relay": NON_MEMBER.key}),
    "missing_cosignature": ("not_witnessed", LOGGED_APPROVAL, WITNESS_OPTIONS),
    "epoch_below_minimum": ("old_epoch", APPROVAL, {"min_epoch": 1}),
    "ambiguous_rule": ("rule_required", build_attestation(TWO_RULE_CHARTER), {}),
    "other_rule": ("wrong_rule", APPROVAL, {"rule": "other"}),
    "undisclosed_action": (
        "action_undisclosed",
        build_attestation(is_private=True) | {"action": None},
        {"action": b"null"},
    ),
    "other_action": ("wrong_action", APPROVAL, {"action": b"null"}),
    "sealed_in_future": ("future_date", APPROVAL, {"at": NOW_MS - CLOCK_SKEW_MS - 1}),
}


def test_report_of_cosigned_approval_has_all_fields():
    attestation = add_inclusion_proofs(APPROVAL, cosigner=WITNESS)
    # A witness that is given twice counts once towards the default quorum.
    witnesses = [WITNESS_VERIFIER_KEY, WITNESS_VERIFIER_KEY]
    assert recount_attestation(attestation, relay=RELAY.key, witnesses=witnesses) == {
        "valid": True,
        "approved": True,
        "expired": False,
        "final": False,
        "reason": "approved",
        "detail": "Approved with approvals from 2 of 3 members.",
        "proposal": compute_record_digest(APPROVAL["proposal"]),
        "rule": "main",
        "epoch": 0,
        "approvals": 2,
        "electorate_size": 3,
    }


@pytest.mark.parametrize("case_name", INVALID_ATTESTATIONS)
def test_invalid_attestation_reports_failed_check(case_name):
    expected_reason, attestation, options = INVALID_ATTESTATIONS[case_name]
    report = recount_attestation(attestation, **options)
    assert report["reason"] == expected_reason
    assert report["valid"] is False
    assert report["approved"] is False


def assert_valid_denial(charter, votes, reason, approval_count, is_final):
    attestation = build_attestation(
        charter, votes=votes, reason=reason, approval_count=approval_count
    )
    report = recount_attestation(attestation)
    assert report["reason"] == reason
    assert report["valid"] is True
    assert report["approved"] is False
    assert report["final"] is is_final


@pytest.mark.parametrize(
    ("rule_overrides", "reason", "approval_count", "is_final"),
    [
        ({"require_domain_assent": True}, "insufficient_required_domains", 2, True),
        ({"required_domains": ["art"]}, "quorum_failed", 2, True),
        ({"approvals_per_domain": {"law": 1}}, "domain_assent_failed", 2, False),
        (
            {"require_domain_assent": True, "required_domains": ["ops", "law"]},
            "domain_assent_failed",
            2,
            False,
        ),
        ({"threshold": "bft"}, "threshold_failed", 2, False),
        ({"proposer_votes": False}, "threshold_failed", 1, False),
    ],
)
def test_stricter_rule_denies_two_yes_votes(rule_overrides, reason, approval_count, is_final):
    charter = build_charter_with_rule(**rule_overrides)
    assert_valid_denial(charter, TWO_YES_VOTES, reason, approval_count, is_final)


def test_ballot_with_higher_counter_replaces_yes_vote():
    votes = [*TWO_YES_VOTES, Vote(BOB, "no", counter=1), Vote(CAT, "no")]
    assert_valid_denial(FIRST_CHARTER, votes, "threshold_failed", approval_count=1, is_final=True)


def test_conflicting_ballots_void_later_ballot_of_same_member():
    votes = [*TWO_YES_VOTES, Vote(BOB, domain="x"), Vote(BOB, counter=1)]
    assert_valid_denial(FIRST_CHARTER, votes, "threshold_failed", approval_count=1, is_final=False)


@pytest.mark.parametrize(
    "vote", [Vote(NON_MEMBER), Vote(CAT, domain="ops")], ids=["non_member", "wrong_domain"]
)
def test_ballot_that_contradicts_charter_is_dropped(vote):
    assert_valid_denial(FIRST_CHARTER, [vote], "threshold_failed", approval_count=0, is_final=False)


@pytest.mark.parametrize(
    ("ballot_time", "verification_time", "expected_reason", "is_expired"),
    [
        (NOW_MS, NOW_MS + 24 * HOUR_MS, "approved", False),
        (NOW_MS, NOW_MS + 24 * HOUR_MS + 1, "too_old", True),
        (NOW_MS, PROPOSAL_EXPIRES_AT + 1, "proposal_expired", True),
        (NOW_MS + CLOCK_SKEW_MS, NOW_MS, "approved", False),
        (NOW_MS + CLOCK_SKEW_MS + 1, NOW_MS, "future_date", True),
    ],
)
def test_stale_approval_is_expired(ballot_time, verification_time, expected_reason, is_expired):
    attestation = build_attestation(votes=[Vote(ANN), Vote(BOB, timestamp=ballot_time)])
    report = recount_attestation(attestation, at=verification_time)
    assert report["approved"] is True
    assert report["reason"] == expected_reason
    assert report["expired"] is is_expired


@pytest.mark.parametrize(
    ("options", "is_expired"),
    [
        ({"at": NOW_MS + 24 * HOUR_MS}, False),
        ({"at": NOW_MS + 24 * HOUR_MS + 1}, True),
        ({"at": PROPOSAL_EXPIRES_AT, "max_age": 100 * HOUR_MS}, False),
        ({"at": PROPOSAL_EXPIRES_AT + 1, "max_age": 100 * HOUR_MS}, True),
    ],
)
def test_stale_denial_is_expired(options, is_expired):
    report = recount_attestation(build_attestation(**DENIAL_OPTIONS), **options)
    assert report["expired"] is is_expired


def test_yes_vote_on_amendment_is_irrevocable():
    amendment = build_amendment(votes=[*TWO_YES_VOTES, Vote(BOB, "no", counter=1)])
    attestation = build_attestation(amendments=[amendment], current_charter=SECOND_CHARTER)
    report = recount_attestation(attestation, min_epoch=1)
    assert report["reason"] == "approved"
    assert report["epoch"] == 1


def test_amendment_must_pass_every_rule_if_charter_has_no_amend_rule():
    charter = build_charter(rules={"main": build_rule(), "strict": build_rule(threshold="1")})
    successor = build_charter(epoch=1, parent=compute_digest(charter))
    attestation = build_attestation(
        charter, rule_name="amend", value=successor, reason="threshold_failed"
    )
    assert recount_attestation(attestation, rule="amend")["reason"] == "threshold_failed"


@pytest.mark.parametrize(
    ("body_overrides", "is_valid"),
    [
        ({}, True),
        *(({"round": value}, True) for value in (1, 2.0, 2**53 - 1)),
        *(({"round": value}, False) for value in (0, -1, 1.5, 2.0**53, True, None, "1", [1])),
        ({"round": 1, "unknown": 1}, False),
    ],
)
class TestAmendmentRound:
    def test_attested_amendment_accepts_only_positive_integer(self, body_overrides, is_valid):
        attestation = build_attestation(
            rule_name="amend", value=SECOND_CHARTER, body_overrides=body_overrides
        )
        report = recount_attestation(attestation, rule="amend")
        assert report["reason"] == ("approved" if is_valid else "bad_proposal")

    def test_earlier_amendment_accepts_only_positive_integer(self, body_overrides, is_valid):
        amendment = build_amendment(body_overrides=body_overrides)
        attestation = build_attestation(amendments=[amendment], current_charter=SECOND_CHARTER)
        report = recount_attestation(attestation)
        assert report["reason"] == ("approved" if is_valid else "bad_amendment")


def test_inclusion_proofs_verify_at_every_index_of_small_trees():
    for preceding_count, following_count in itertools.product(range(7), repeat=2):
        attestation = add_inclusion_proofs(APPROVAL, None, preceding_count, following_count)
        assert recount_attestation(attestation)["valid"], (preceding_count, following_count)


@pytest.mark.parametrize(
    "transform_hashes",
    [
        pytest.param(lambda hashes: hashes[:-1], id="too_few"),
        pytest.param(lambda hashes: [*hashes, encode_base64(bytes(32))], id="too_many"),
        pytest.param(lambda hashes: [text.rstrip("=") for text in hashes], id="unpadded"),
    ],
)
def test_proof_with_invalid_hash_list_is_rejected(transform_hashes):
    inclusion = LOGGED_APPROVAL["inclusion"]
    first_proof, *other_proofs = inclusion["proofs"]
    invalid_proof = first_proof | {"hashes": transform_hashes(first_proof["hashes"])}
    invalid_inclusion = inclusion | {"proofs": [invalid_proof, *other_proofs]}
    attestation = seal_attestation(LOGGED_APPROVAL, inclusion=invalid_inclusion)
    assert recount_attestation(attestation)["reason"] == "bad_inclusion"


def test_checkpoint_changed_after_signing_is_rejected():
    inclusion = LOGGED_APPROVAL["inclusion"]
    extended_note = inclusion["checkpoint"].replace("\n\n", "\nextension\n\n")
    attestation = seal_attestation(APPROVAL, inclusion=inclusion | {"checkpoint": extended_note})
    report = recount_attestation(attestation)
    assert report["reason"] == "bad_inclusion"
    assert "invalid signature" in report["detail"]


@pytest.mark.parametrize(
    "member_name",
    [
        "amendments",
        "action",
        "result",
        "inclusion",
        pytest.param("charter", marks=pytest.mark.slow),
        pytest.param("proposal", marks=pytest.mark.slow),
        pytest.param("ballots", marks=pytest.mark.slow),
    ],
)
def test_resealed_mutation_is_reported_as_invalid(member_name):
    original_digest = compute_digest(LOGGED_APPROVAL[member_name])
    for mutation in generate_mutations(LOGGED_APPROVAL[member_name]):
        overrides = {member_name: mutation}
        if member_name == "charter":
            overrides["council"] = compute_digest(mutation)
        attestation = seal_attestation(LOGGED_APPROVAL, **overrides)
        report = recount_attestation(attestation, relay=RELAY.key)
        is_unchanged = compute_digest(mutation) == original_digest
        assert report["valid"] == is_unchanged, mutation


def test_action_larger_than_publishing_limit_is_valid():
    assert recount_attestation(build_attestation(value="x" * 2**20))["approved"]


@pytest.mark.slow
def test_charter_larger_than_publishing_limit_is_valid():
    minimums = {f"{index:064}": 1 for index in range(16_000)}
    charter = build_charter_with_rule(approvals_per_domain=minimums)
    assert recount_attestation(build_attestation(charter, reason="domain_assent_failed"))["valid"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"council": "x"}, "council id"),
        ({"at": -1}, "'at'"),
        ({"min_epoch": -1}, "'min_epoch'"),
        ({"max_age": -1}, "'max_age'"),
        ({"relay": "x"}, "relay key"),
        ({"gate": "x"}, "gate key"),
        ({"action": b"{"}, "action file"),
        ({"quorum": 1}, "quorum"),
        ({"quorum": 0, **WITNESS_OPTIONS}, "quorum"),
        ({"witnesses": ["x"]}, "does not have the form"),
        ({"witnesses": ["x+00000000+AAAA"]}, "not an Ed25519 cosignature key"),
        ({"witnesses": [f"other-{WITNESS_VERIFIER_KEY}"]}, "should have the key id"),
    ],
)
def test_invalid_option_raises_option_error(options, expected_message):
    with pytest.raises(OptionError, match=expected_message):
        recount_attestation(APPROVAL, **options)
