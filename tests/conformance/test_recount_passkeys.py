"""Passkey ballots (spec/passkeys.md). Both verifiers check each attestation."""

import json

import pytest

from support.attestation_builders import (
    ANN,
    BOB,
    HOUR_MS,
    NON_MEMBER,
    NOW_MS,
    KeyPair,
    Vote,
    add_inclusion_proofs,
    build_decision,
    encode_base64url,
    seal_attestation,
    sign_ballot,
    sign_record,
)
from support.authenticator import (
    ALGORITHMS,
    ASSERTION_FAULTS,
    USER_PRESENT,
)
from support.councils import verify_with_both_verifiers
from support.passkey_polls import (
    AUTHENTICATORS,
    CHARTER,
    KEYLESS_SEAT,
    KIM_AUTHENTICATOR,
    POLL,
    VIEWER,
    Poll,
    build_passkey_charter,
    change_kim_passkey,
    list_mutations,
    verify_document,
)
from support.paths import REPOSITORY_DIRECTORY
from support.trail_builders import propose_standing_capability, recount_trail

VECTORS = json.loads((REPOSITORY_DIRECTORY / "spec/passkey-vectors.json").read_bytes())
UNKNOWN_DIGEST = "f" * 64


@pytest.mark.parametrize("case", VECTORS["attestations"], ids=lambda case: case["name"])
def test_verifiers_agree_on_attestation_vector(case):
    report = verify_with_both_verifiers(case["attestation"], VECTORS["council"], VECTORS["at"])
    assert case["report"].items() <= report.items()


@pytest.mark.slow
@pytest.mark.parametrize("case", VECTORS["ballots"], ids=lambda case: case["name"])
def test_verifiers_agree_on_ballot_vector(case):
    template = VECTORS["attestations"][0]["attestation"]
    assert template["proposal"] == VECTORS["proposal"]
    sealer = KeyPair("0")  # The vectors derive the first member's key from this text.
    result = template["result"] | {"approvals": 1}
    attestation = seal_attestation(template, sealer, ballots=[case["record"]], result=result)
    expected_reasons = {
        "verifies": "approved",
        "dropped": "result_mismatch",
        "ill-formed": "bad_ballot",
    }
    assert verify_document(attestation)["reason"] == expected_reasons[case["result"]]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_passkey_ballot_counts(algorithm):
    POLL.assert_approval_count([POLL.sign_passkey_ballot(AUTHENTICATORS[algorithm])], 1)


def test_three_forms_of_member_count_together():
    ballots = [POLL.sign_passkey_ballot(), POLL.sign_key_ballot(BOB), POLL.sign_kim_ballot()]
    assert verify_document(add_inclusion_proofs(POLL.seal_ballots(ballots, 3)))["approved"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("fault_name", ASSERTION_FAULTS)
def test_faulty_assertion_counts_in_neither_verifier(fault_name, algorithm):
    ballot = POLL.sign_passkey_ballot(AUTHENTICATORS[algorithm], ASSERTION_FAULTS[fault_name])
    POLL.assert_approval_count([ballot], 0)


@pytest.mark.parametrize(
    ("name", "signed_value"),
    [
        ("council", UNKNOWN_DIGEST),
        ("proposal", UNKNOWN_DIGEST),
        ("seat", KEYLESS_SEAT),
        ("vote", "no"),
        ("counter", 1),
        ("reason", "x"),
        ("ts", NOW_MS - 1),
    ],
)
def test_assertion_for_other_statement_does_not_count(name, signed_value):
    body = POLL.sign_body(**{name: signed_value}) | {"ballot": POLL.build_statement()}
    POLL.assert_approval_count([POLL.carry_body(body)], 0)


@pytest.mark.parametrize(
    "overrides",
    [
        {"council": UNKNOWN_DIGEST},
        {"proposal": UNKNOWN_DIGEST},
        {"proposal": POLL.proposal_digest[:32] + "0" * 32},
        {"seat": KEYLESS_SEAT},
        {"seat": BOB.key},
        {"seat": VIEWER.key},
        {"seat": "2" * 32},
    ],
    ids=["council", "proposal", "proposal_suffix", "keyless", "key_only", "viewer", "unknown"],
)
def test_statement_for_other_council_proposal_or_seat_does_not_count(overrides):
    POLL.assert_approval_count([POLL.sign_passkey_ballot(**overrides)], 0)


def test_signature_of_other_credential_does_not_count():
    fault = {"credential_id": AUTHENTICATORS["ES256"].credential_id}
    POLL.assert_approval_count([POLL.sign_passkey_ballot(KIM_AUTHENTICATOR, fault)], 0)


def test_duplicated_ballot_counts_once():
    body = POLL.sign_body()
    ballots = [POLL.carry_body(body), POLL.carry_body(body), POLL.carry_body(body, BOB)]
    ballots += [POLL.sign_passkey_ballot(item) for item in AUTHENTICATORS.values()]
    POLL.assert_approval_count(ballots, 1)


def test_replayed_yes_does_not_replace_later_no():
    replayed_yes = POLL.carry_body(POLL.sign_body(), seq=9, ts=NOW_MS + 1)
    POLL.assert_approval_count([POLL.sign_passkey_ballot(vote="no", counter=1), replayed_yes], 0)


def test_replayed_yes_keeps_timestamp_of_statement():
    ballot = POLL.sign_passkey_ballot(ts=NOW_MS - 24 * HOUR_MS - 1)
    assert POLL.verify_ballots([ballot], 1)["reason"] == "too_old"


def test_two_passkeys_with_different_votes_void_their_member():
    ballots = [
        POLL.sign_passkey_ballot(),
        POLL.sign_passkey_ballot(AUTHENTICATORS["EdDSA"], vote="no"),
        POLL.sign_passkey_ballot(counter=1),
    ]
    POLL.assert_approval_count(ballots, 0)


@pytest.mark.parametrize("voter", [ANN, VIEWER], ids=["passkey_seat", "viewer"])
def test_key_of_passkey_seat_or_viewer_counts_in_neither_verifier(voter):
    ballot = sign_ballot(Vote(voter, domain="ops"), POLL.proposal_digest)
    POLL.assert_approval_count([ballot], 0)


@pytest.mark.parametrize("counter", [0, 1])
def test_dropped_no_neither_voids_nor_replaces_yes(counter):
    unverified_no = POLL.sign_passkey_ballot(
        fault={"flags": USER_PRESENT}, vote="no", counter=counter
    )
    key_no = POLL.sign_key_ballot(ANN, "no", counter)
    POLL.assert_approval_count([unverified_no, key_no, POLL.sign_passkey_ballot()], 1)


def test_proposer_votes_excludes_only_passkey_of_proposer():
    poll = Poll(build_passkey_charter(rule_overrides={"proposer_votes": False}))
    poll.assert_approval_count([poll.sign_passkey_ballot(), poll.sign_kim_ballot()], 1)


def test_passkey_ballot_has_domain_of_its_member():
    poll = Poll(build_passkey_charter(rule_overrides={"approvals_per_domain": {"law": 1}}))
    poll.assert_approval_count([poll.sign_kim_ballot()], 1)
    assert poll.verify_ballots([poll.sign_passkey_ballot()], 1, "domain_assent_failed")["valid"]


def test_denial_is_final_only_after_keyless_seat_refuses():
    ballots = [POLL.sign_passkey_ballot(vote="no"), POLL.sign_key_ballot(BOB, "no")]
    assert not POLL.verify_ballots(ballots, 0)["final"]
    ballots.append(POLL.sign_passkey_ballot(KIM_AUTHENTICATOR, seat=KEYLESS_SEAT, vote="no"))
    assert POLL.verify_ballots(ballots, 0)["final"]


@pytest.mark.parametrize(
    ("sealer", "expected_reason"), [(ANN, "approved"), (VIEWER, "unknown_sealer")]
)
def test_key_of_passkey_seat_is_listed_unlike_viewer(sealer, expected_reason):
    attestation = seal_attestation(POLL.seal_ballots([POLL.sign_kim_ballot()], 1), sealer)
    assert verify_document(attestation)["reason"] == expected_reason


def build_amended_poll(sign_amendment_ballot):
    """Return a poll under a second charter, which replaces the keyless seat's credential id."""
    successor = change_kim_passkey(id="AA") | {"epoch": 1, "parent": POLL.council_id}
    options = {"rule_name": "amend", "value": successor}
    ballot = sign_amendment_ballot(Poll(CHARTER, **options))
    amendment = build_decision(CHARTER, votes=[], **options) | {"ballots": [ballot]}
    return Poll(CHARTER, current_charter=successor, amendments=[amendment])


def test_amendment_replaces_passkey():
    poll = build_amended_poll(Poll.sign_kim_ballot)
    poll.assert_approval_count([poll.sign_kim_ballot({"credential_id": b"\0"})], 1)
    poll.assert_approval_count([poll.sign_kim_ballot()], 0)


@pytest.mark.parametrize(
    "sign_amendment_ballot",
    [
        lambda poll: poll.sign_key_ballot(ANN),
        lambda poll: poll.sign_kim_ballot({"flags": USER_PRESENT}),
        lambda poll: poll.sign_kim_ballot({"credential_id": b"\0"}),
    ],
    ids=["key_of_passkey_seat", "no_user_verification", "passkey_of_next_charter"],
)
def test_dropped_ballot_does_not_pass_amendment(sign_amendment_ballot):
    poll = build_amended_poll(sign_amendment_ballot)
    assert poll.verify_ballots([], 0)["reason"] == "bad_amendment"


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("ballot", "counter", True),
        ("ballot", "reason", "x" * 501),
        ("ballot", "seat", "A" * 32),
        ("ballot", "ts", -1),
        ("assertion", "credential", encode_base64url(bytes(1024))),
        ("assertion", "credential", "A"),
        ("assertion", "credential", "AB"),
        ("assertion", "credential", "AA+A"),
        ("assertion", "credential", "AA\nAA"),
        ("assertion", "authenticator_data", encode_base64url(bytes(2049))),
        ("assertion", "user_handle", "AA"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ill_formed_passkey_ballot_is_bad_ballot(part, name, value):
    body = POLL.sign_body()
    body[part][name] = value
    assert POLL.verify_ballots([POLL.carry_body(body)], 0)["reason"] == "bad_ballot"


def test_ill_formed_record_of_passkey_ballot_is_bad_ballot():
    body = POLL.sign_body()
    key_ballot = POLL.sign_key_ballot(BOB)
    for record in (
        POLL.carry_body(body, expires=NOW_MS + HOUR_MS),
        POLL.carry_body(body) | {"sig": key_ballot["sig"]},
        POLL.carry_body(key_ballot["body"], BOB),
        sign_record(NON_MEMBER, key_ballot["topic"], body),
    ):
        assert POLL.verify_ballots([record], 0)["reason"] == "bad_ballot"


@pytest.mark.slow
def test_verifiers_agree_on_mutated_passkey_ballots():
    ballots = [POLL.carry_body(body) for body in list_mutations(POLL.sign_body())]
    reasons = {POLL.verify_ballots([ballot], 0)["reason"] for ballot in ballots}
    assert reasons == {"bad_ballot", "threshold_failed"}


def build_passkey_trail_builder(approval_count, sign_poll_ballot):
    builder = propose_standing_capability(first_charter=CHARTER, votes=[])
    poll = Poll(CHARTER, value=builder.attestation["action"]["value"])
    builder.attestation = poll.seal_ballots([sign_poll_ballot(poll)], approval_count)
    return builder


@pytest.mark.parametrize(
    ("approval_count", "sign_poll_ballot", "expected_reason"),
    [
        (1, Poll.sign_kim_ballot, "ok"),
        (1, lambda poll: poll.sign_passkey_ballot(ts=NOW_MS - 25 * HOUR_MS), "not_approved"),
        (0, lambda poll: poll.sign_kim_ballot({"flags": USER_PRESENT}), "not_approved"),
        (0, lambda poll: poll.sign_key_ballot(ANN), "not_approved"),
    ],
    ids=["valid", "old_statement", "no_user_verification", "key_of_passkey_seat"],
)
def test_trail_needs_valid_passkey_ballot(approval_count, sign_poll_ballot, expected_reason):
    builder = build_passkey_trail_builder(approval_count, sign_poll_ballot)
    assert recount_trail(builder.build_trail(builder.sign_receipt()))["reason"] == expected_reason


@pytest.mark.parametrize(("sender", "expected_reason"), [(ANN, "ok"), (VIEWER, "bad_record")])
def test_key_of_passkey_seat_revokes_unlike_viewer(sender, expected_reason):
    builder = build_passkey_trail_builder(1, Poll.sign_kim_ballot)
    trail = builder.build_trail(revocations=[builder.sign_revocation(sender)])
    assert recount_trail(trail)["reason"] == expected_reason
