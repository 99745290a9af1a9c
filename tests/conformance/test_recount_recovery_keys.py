"""Recovery keys and replaced seats (spec/council.md). Both verifiers check each attestation."""

import functools
import random

import pytest

from support.attestation_builders import (
    ANN,
    BOB,
    HOUR_MS,
    NOW_MS,
    KeyPair,
    Vote,
    build_decision,
    compute_digest,
    seal_attestation,
    sign_ballot,
)
from support.councils import verify_with_both_verifiers
from support.passkey_polls import (
    ANN_MEMBER,
    BOB_MEMBER,
    KEYLESS_SEAT,
    KIM_AUTHENTICATOR,
    KIM_MEMBER,
    VIEWER,
    Poll,
    build_passkey_charter,
    verify_document,
)
from support.trail_builders import propose_standing_capability, recount_trail

ANN_RECOVERY = KeyPair("ann-recovery")
BOB_RECOVERY = KeyPair("bob-recovery")
SUCCESSOR = KeyPair("successor")
RECOVERABLE_ANN = ANN_MEMBER | {"recovery": ANN_RECOVERY.key}
RECOVERABLE_BOB = BOB_MEMBER | {"recovery": BOB_RECOVERY.key}
SIGNERS = {"ann": ANN, "ann_recovery": ANN_RECOVERY, "bob": BOB, "bob_recovery": BOB_RECOVERY}
STALE_MS = NOW_MS - 25 * HOUR_MS


def build_recovery_charter(bob=RECOVERABLE_BOB, kim=KIM_MEMBER, **overrides):
    """ANN has passkeys and a recovery key, BOB only a recovery key. One approval is enough."""
    return build_passkey_charter(members=[RECOVERABLE_ANN, bob, kim], **overrides)


CHARTER = build_recovery_charter()
NEXT_CHARTER = build_recovery_charter(
    RECOVERABLE_BOB | {"key": SUCCESSOR.key}, epoch=1, parent=compute_digest(CHARTER)
)


@functools.cache
def build_poll(rule_name, proposer=ANN, proposer_votes=True, has_wildcard=False):
    charter = build_recovery_charter(
        rule_overrides={"proposer_votes": proposer_votes}, proposers=["*"] if has_wildcard else []
    )
    next_charter = NEXT_CHARTER | {"parent": compute_digest(charter)}
    return Poll(charter, rule_name=rule_name, value=next_charter, proposer=proposer)


@functools.cache
def sign_vote(poll, signer_name, choice="yes", counter=0, timestamp=NOW_MS, domain="ops"):
    if signer_name == "ann_passkey":
        return poll.sign_passkey_ballot(vote=choice, counter=counter, ts=timestamp)
    vote = Vote(SIGNERS[signer_name], choice, counter, timestamp, domain)
    return sign_ballot(vote, poll.proposal_digest)


def verify_votes(poll, votes, approval_count, sealer=ANN):
    """Return the report for an attestation of `votes` that states `approval_count`."""
    ballots = [sign_vote(poll, *vote) for vote in votes]
    attestation = seal_attestation(poll.seal_ballots(ballots, approval_count), sealer)
    rule_name = attestation["proposal"]["body"]["rule"]
    return verify_with_both_verifiers(attestation, poll.council_id, rule=rule_name)


# Each case is the votes, and the approval counts on an ordinary proposal and on an amendment.
COUNT_CASES = {
    "alone": ([("bob_recovery", "yes")], 0, 1),
    "beside_seat_key": ([("bob", "yes"), ("bob_recovery", "yes")], 1, 1),
    "yes_against_seat_key": ([("bob", "no", 1), ("bob_recovery", "yes")], 0, 1),
    "no_against_seat_key": ([("bob", "yes"), ("bob_recovery", "no", 1)], 1, 1),
    "same_counter_as_seat_key": ([("bob", "yes"), ("bob_recovery", "no")], 1, 1),
    "other_domain": ([("bob_recovery", "yes", 0, NOW_MS, "law")], 0, 0),
    "seat_with_passkeys": ([("ann_recovery", "yes")], 0, 1),
    "beside_passkey": ([("ann_passkey", "yes"), ("ann_recovery", "yes")], 1, 1),
    "key_of_seat_with_passkeys": ([("ann", "yes"), ("ann_recovery", "no")], 0, 0),
    "two_seats": ([("ann_recovery", "yes"), ("bob_recovery", "yes")], 0, 2),
}


@pytest.mark.parametrize("case_name", COUNT_CASES)
def test_recovery_key_counts_for_its_seat_only_on_amendment(case_name):
    votes, ordinary_count, amendment_count = COUNT_CASES[case_name]
    for rule_name, expected_count in (("main", ordinary_count), ("amend", amendment_count)):
        poll = build_poll(rule_name)
        assert verify_votes(poll, votes, expected_count)["valid"], rule_name
        assert verify_votes(poll, votes, expected_count + 1)["reason"] == "result_mismatch"


@pytest.mark.parametrize(("rule_name", "is_final"), [("main", False), ("amend", True)])
def test_recovery_key_no_makes_only_amendment_denial_final(rule_name, is_final):
    poll = build_poll(rule_name)
    kim_ballot = poll.sign_passkey_ballot(KIM_AUTHENTICATOR, seat=KEYLESS_SEAT, vote="no")
    ballots = [kim_ballot, *(sign_vote(poll, name, "no") for name in ("bob", "ann_recovery"))]
    attestation = poll.seal_ballots(ballots, 0)
    report = verify_with_both_verifiers(attestation, poll.council_id, rule=rule_name)
    assert (report["valid"], report["final"]) == (True, is_final)


@pytest.mark.parametrize(
    ("stale_name", "fresh_name"), [("bob", "bob_recovery"), ("bob_recovery", "bob")]
)
def test_earliest_yes_of_seat_determines_freshness(stale_name, fresh_name):
    votes = [(fresh_name, "yes"), (stale_name, "yes", 0, STALE_MS)]
    assert verify_votes(build_poll("amend"), votes, 1)["reason"] == "too_old"


@pytest.mark.parametrize("proposer", [BOB, BOB_RECOVERY], ids=["seat_key", "recovery_key"])
def test_proposer_is_excluded_whichever_of_its_keys_signs(proposer):
    poll = build_poll("amend", proposer, proposer_votes=False)
    votes = [("bob", "yes"), ("bob_recovery", "yes"), ("ann_recovery", "yes")]
    assert verify_votes(poll, votes, 1)["approved"]


def test_recovery_key_cannot_sign_ordinary_proposal():
    report = verify_votes(build_poll("main", BOB_RECOVERY), [("bob", "yes")], 1)
    assert report["reason"] == "bad_proposal"


def test_recovery_key_is_any_unlisted_proposer_under_wildcard():
    poll = build_poll("main", BOB_RECOVERY, proposer_votes=False, has_wildcard=True)
    assert verify_votes(poll, [("bob", "yes")], 1, BOB_RECOVERY)["approved"]


@pytest.mark.parametrize(
    ("has_wildcard", "expected_reason"), [(False, "unknown_sealer"), (True, "approved")]
)
def test_recovery_key_seals_its_amendment_only_under_wildcard(has_wildcard, expected_reason):
    poll = build_poll("amend", BOB_RECOVERY, has_wildcard=has_wildcard)
    assert verify_votes(poll, [("bob", "yes")], 1, ANN_RECOVERY)["reason"] == "unknown_sealer"
    assert verify_votes(poll, [("bob", "yes")], 1, BOB_RECOVERY)["reason"] == expected_reason


ILL_FORMED_CHARTERS = {
    name: build_recovery_charter(BOB_MEMBER | {"recovery": value})
    for name, value in {
        "own_key": BOB.key,
        "other_member_key": ANN.key,
        "other_recovery_key": ANN_RECOVERY.key,
        "viewer": VIEWER.key,
        "null": None,
        "wildcard": "*",
        "truncated": BOB_RECOVERY.key[:-1],
        "list": [BOB_RECOVERY.key],
    }.items()
} | {
    "proposer": build_recovery_charter(proposers=[BOB_RECOVERY.key]),
    "member_with_id": build_recovery_charter(kim=KIM_MEMBER | {"recovery": SUCCESSOR.key}),
}


@pytest.mark.parametrize("case_name", ILL_FORMED_CHARTERS)
def test_charter_with_invalid_recovery_key_is_rejected(case_name):
    charter = ILL_FORMED_CHARTERS[case_name]
    assert verify_document(Poll(charter).attestation)["reason"] == "bad_charter"
    next_charter = charter | {"epoch": 1, "parent": compute_digest(CHARTER)}
    amendment_poll = Poll(CHARTER, rule_name="amend", value=next_charter)
    assert verify_document(amendment_poll.attestation)["reason"] == "bad_action"


def build_replacement(signer):
    """Return an amendment of CHARTER on which `signer` is the proposer and the only voter."""
    votes = [Vote(signer, domain="ops")]
    return build_decision(
        CHARTER, rule_name="amend", value=NEXT_CHARTER, proposer=signer, votes=votes
    )


@pytest.mark.parametrize("signer", [BOB, BOB_RECOVERY], ids=["rotation", "recovery"])
def test_only_successor_counts_after_seat_is_replaced(signer):
    builder = propose_standing_capability(
        first_charter=CHARTER,
        current_charter=NEXT_CHARTER,
        amendments=[build_replacement(signer)],
        votes=[Vote(voter, domain="ops") for voter in (BOB, BOB_RECOVERY, SUCCESSOR)],
        approval_count=1,
    )
    report = verify_document(builder.attestation)
    assert (report["approved"], report["epoch"]) == (True, 1)
    for revoker, expected_reason in (
        (SUCCESSOR, "ok"),
        (BOB, "bad_record"),
        (BOB_RECOVERY, "bad_record"),
    ):
        revocations = [builder.sign_revocation(revoker)]
        trail = builder.build_trail(builder.sign_receipt(), revocations=revocations)
        assert recount_trail(trail)["reason"] == expected_reason


def test_recovery_key_has_no_effect_on_amendment_that_adds_it():
    next_charter = build_recovery_charter(
        BOB_MEMBER | {"recovery": SUCCESSOR.key}, epoch=1, parent=compute_digest(CHARTER)
    )
    for proposer, voter, expected_reason in (
        (BOB_RECOVERY, BOB_RECOVERY, "threshold_failed"),
        (SUCCESSOR, BOB_RECOVERY, "bad_amendment"),
        (BOB_RECOVERY, SUCCESSOR, "bad_amendment"),
    ):
        votes = [Vote(voter, domain="ops")]
        amendment = build_decision(
            CHARTER, rule_name="amend", value=next_charter, proposer=proposer, votes=votes
        )
        poll = Poll(CHARTER, current_charter=next_charter, amendments=[amendment])
        assert poll.verify_ballots([], 0)["reason"] == expected_reason


def generate_votes(generator):
    return [
        (
            generator.choice([*SIGNERS, "ann_passkey"]),
            generator.choice(["yes", "yes", "no", "abstain"]),
            generator.choice([0, 1]),
            generator.choice([NOW_MS, NOW_MS, STALE_MS]),
            generator.choice(["ops", "ops", "ops", "law"]),
        )
        for _ in range(generator.randrange(8))
    ]


def find_valid_report(poll, votes):
    """Both verifiers must accept the same one of all the approval counts that can be stated."""
    reports = [verify_votes(poll, votes, approval_count) for approval_count in range(4)]
    [valid_report] = [report for report in reports if report["valid"]]
    return valid_report


@pytest.mark.slow
@pytest.mark.parametrize("proposer_votes", [True, False])
class TestRandomBallots:
    def test_recovery_ballots_do_not_affect_ordinary_proposal(self, proposer_votes):
        generator = random.Random(1)
        poll = build_poll("main", BOB, proposer_votes)
        for _ in range(60):
            votes = generate_votes(generator)
            seat_votes = [vote for vote in votes if not vote[0].endswith("_recovery")]
            assert find_valid_report(poll, votes) == find_valid_report(poll, seat_votes), votes

    def test_amendment_counts_each_seat_with_valid_yes_once(self, proposer_votes):
        generator = random.Random(2)
        poll = build_poll("amend", BOB_RECOVERY, proposer_votes)
        for _ in range(100):
            votes = generate_votes(generator)
            approvers = {
                name.partition("_")[0]
                for name, choice, _, _, domain in votes
                if choice == "yes" and name != "ann" and (domain == "ops" or name == "ann_passkey")
            }
            expected_count = len(approvers if proposer_votes else approvers - {"bob"})
            assert find_valid_report(poll, votes)["approvals"] == expected_count, votes
