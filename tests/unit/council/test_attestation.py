"""Both verifiers give the same reason for each way in which an attestation can fail."""

import copy
import json
import random

import pytest

from support.councils import (
    HOUR_MS,
    NOW_MS,
    InMemoryCouncil,
    reseal_attestation,
    verify_with_both_verifiers,
)
from support.peers import Sender
from vera.council.tally import Rule

RULES = [
    Rule("bft"),
    Rule("2/3", ["h", "i"], True),
    Rule("1/2", ["a", "h"], True, {"a": 2}, proposer_votes=False),
]
TWO_RULES = {"deploy": Rule("1/4"), "strict": Rule("3/4")}


@pytest.fixture
def council():
    return InMemoryCouncil(rules={"deploy": Rule("bft"), "other": Rule("1/4")}).propose({"n": 1})


@pytest.fixture
def ballots(council):
    return [council.sign_ballot(member) for member in range(3)]


@pytest.fixture
def document(council, ballots):
    return council.seal_attestation(ballots)


def get_reason(document, council, rule="deploy", **options):
    return verify_with_both_verifiers(document, council.id, rule=rule, **options)["reason"]


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"action": {"n": 1.0}}, "approved"),
        ({"action": {"n": True}}, "wrong_action"),
        ({"action": None}, "wrong_action"),
        ({"rule": None}, "rule_required"),
        ({"rule": "other"}, "wrong_rule"),
        ({"at": NOW_MS - HOUR_MS}, "future_date"),
        ({"at": NOW_MS + 24 * HOUR_MS}, "approved"),
        ({"at": NOW_MS + 24 * HOUR_MS + 1}, "too_old"),
        ({"at": NOW_MS + 25 * HOUR_MS, "max_age": 26 * HOUR_MS}, "approved"),
        ({"at": NOW_MS + 101 * HOUR_MS, "max_age": 200 * HOUR_MS}, "proposal_expired"),
        ({"min_epoch": 1}, "old_epoch"),
        ({"relay": Sender("relay").key}, "not_logged"),
    ],
)
def test_verifier_policy_is_applied(council, document, options, expected_reason):
    assert get_reason(document, council, **options) == expected_reason


@pytest.mark.parametrize(
    ("changed_fields", "expected_reason"),
    [
        ({"sealed_at": NOW_MS + 1}, "bad_seal"),
        ({"action": {"kind": "vera/action", "salt": None, "value": 2}}, "bad_action"),
        ({"action": None}, "bad_action"),
    ],
)
def test_changed_field_is_refused(council, document, changed_fields, expected_reason):
    assert get_reason(document | changed_fields, council) == expected_reason


def test_attestation_of_another_council_is_refused(council):
    other_council = InMemoryCouncil("h", names=["other"]).propose()
    document = other_council.seal_attestation([other_council.sign_ballot(0)])
    assert get_reason(document, council) == "wrong_council"


def test_unlisted_sealer_is_refused(council, ballots):
    document = council.seal_attestation(ballots, Sender("non-member"))
    assert get_reason(document, council) == "unknown_sealer"


def test_stated_result_must_match_the_ballots(council, document):
    del document["ballots"][2]
    document = reseal_attestation(document, council.members[0])
    assert get_reason(document, council) == "result_mismatch"


def test_ballot_with_a_wrong_signature_is_refused(council, document):
    document["ballots"][0]["sig"] = document["ballots"][1]["sig"]
    document = reseal_attestation(document, council.members[0])
    assert get_reason(document, council) == "bad_ballot"


def test_duplicate_json_key_is_refused(council, document):
    content = json.dumps(document).replace('"n": 1', '"n": 2, "n": 1').encode()
    assert get_reason(content, council) == "malformed"


@pytest.mark.parametrize(
    ("renewed_count", "expected_reason"),
    [(0, "too_old"), (1, "too_old"), (2, "too_old"), (3, "approved")],
)
def test_approval_is_renewed_only_by_enough_new_ballots(
    council, ballots, renewed_count, expected_reason
):
    later_ms = NOW_MS + 30 * HOUR_MS
    for member in range(renewed_count):
        ballots.append(council.sign_ballot(member, counter=1, ts=later_ms))
    document = council.seal_attestation(ballots, at=later_ms)
    assert get_reason(document, council, at=later_ms) == expected_reason


@pytest.mark.parametrize(
    ("other_voters", "expected_reason"), [([0, 1], "future_date"), ([0, 1, 3], "approved")]
)
def test_postdated_ballot_is_left_out_of_the_count(council, other_voters, expected_reason):
    ballots = [council.sign_ballot(member) for member in other_voters]
    ballots.append(council.sign_ballot(2, ts=NOW_MS + HOUR_MS))
    assert get_reason(council.seal_attestation(ballots), council) == expected_reason


@pytest.mark.parametrize(
    ("voters", "expected_reason"), [([0, 1], "bad_amendment"), ([0, 1, 2], "approved")]
)
def test_amendment_must_pass_every_rule(voters, expected_reason):
    second = InMemoryCouncil(rules=TWO_RULES).pass_amendment(voters, "hh", names=["new", "1"])
    third = second.pass_amendment([0, 1], "h", names=["newest"]).propose()
    document = third.seal_attestation([third.sign_ballot(0)])
    assert get_reason(document, third, min_epoch=2) == expected_reason


def test_amend_rule_replaces_the_other_rules():
    first = InMemoryCouncil(rules=TWO_RULES | {"amend": Rule("1/4")})
    second = first.pass_amendment([3], "h", names=["new"]).propose()
    document = second.seal_attestation([second.sign_ballot(0)])
    assert verify_with_both_verifiers(document, first.id)["epoch"] == 1


def test_former_member_cannot_seal():
    first = InMemoryCouncil(rule=Rule("1/4"))
    second = first.pass_amendment([3], "h", names=["new"]).propose()
    assert get_reason(second.seal_attestation([], first.members[0]), first) == "unknown_sealer"


def list_paths(value, path=()):
    """Yield the path of each value inside `value`."""
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    for step, item in entries:
        yield (*path, step)
        if isinstance(item, dict | list):
            yield from list_paths(item, (*path, step))


def mutate_document(document, rng):
    document = copy.deepcopy(document)
    *parent_path, step = rng.choice(list(list_paths(document)))
    parent = document
    for parent_step in parent_path:
        parent = parent[parent_step]
    original = parent[step]
    replacements = [None, True, 0, 1, 1.0, -1, 0.5, 1e300, "", "yes", "amend", "1/2", [], {}]
    replacements.append([original])
    if isinstance(original, str) and original:
        rotated = original[1:] + original[0]
        replacements += 2 * [original[:-1], original.upper(), original + "\n", rotated]
    match rng.randrange(6):
        case 0:
            del parent[step]
        case 1 if isinstance(parent, dict):
            parent[rng.choice(["extra", "1", "expires", "id"])] = original
        case 1:
            parent.append(original)
        case _:
            parent[step] = rng.choice(replacements)
    return document


def flip_random_bit(document, rng):
    content = bytearray(json.dumps(document, separators=(",", ":")).encode())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(7)
    return bytes(content)


def sign_random_ballot(council, rng):
    return council.sign_ballot(
        member=rng.choice([0, 1, 2, 3] * 3 + [Sender("outsider")]),
        vote=rng.choice(["yes"] * 5 + ["no", "abstain"]),
        counter=rng.randrange(-1, 4),
        ts=NOW_MS + rng.choice([0, 0, 0, -30 * HOUR_MS, HOUR_MS]),
        domain=rng.choice([None] * 9 + ["h"]),
    )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_verifiers_agree_on_mutated_attestations(seed):
    rng = random.Random(seed)
    council = InMemoryCouncil("hiaah", rng.choice(RULES))
    if seed % 2:
        council = council.pass_amendment(range(5), "hiaa", rule=RULES[seed % 3])
    council.propose({"é": [1.5, "x"], "10": 1, "9": 2}, private=seed % 4 > 1)
    ballot_pool = [sign_random_ballot(council, rng) for _ in range(40)]
    sealer = council.members[0]
    reasons = set()
    for _ in range(125):
        ballots = rng.sample(ballot_pool, rng.randrange(12))
        document = council.seal_attestation(ballots)
        document["ballots"] = [json.loads(ballot.line) for _, ballot in ballots]
        document = reseal_attestation(document, sealer)
        now = NOW_MS + rng.choice([0, 20 * HOUR_MS, 200 * HOUR_MS])
        assert verify_with_both_verifiers(document, council.id, now)["valid"]

        content = flip_random_bit(document, rng)
        if verify_with_both_verifiers(content, council.id)["valid"]:
            assert json.loads(content) == document  # the bit changed the case of a hex escape

        for _ in range(3):
            mutated_document = reseal_attestation(mutate_document(document, rng), sealer)
            reasons.add(verify_with_both_verifiers(mutated_document, council.id)["reason"])
    assert reasons >= {"malformed", "wrong_council", "bad_proposal", "bad_ballot", "bad_action"}
