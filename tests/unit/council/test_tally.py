"""The ballot count, against a brute-force count and against the second verifier."""

from fractions import Fraction
from itertools import combinations, permutations, product

import pytest

from support.councils import InMemoryCouncil, verify_with_both_verifiers
from vera.council.tally import Rule, apply_rule
from vera_tools.scenarios.liveness import compute_pass_probability

RULES = [
    Rule("bft"),
    Rule("2/3", ["h", "i"], True),
    Rule("1/2", ["a", "h"], True, {"a": 2}, proposer_votes=False),
]
SIZES = [1, 2, 3, 4, *(pytest.param(size, marks=pytest.mark.slow) for size in (5, 6, 7))]


def passes_by_brute_force(domains, rule, approvers):
    """Member 0 is the proposer."""
    counted_members = [member for member in approvers if member != 0 or rule.proposer_votes]
    share = Fraction(len(counted_members), len(domains))
    if rule.threshold == "bft":
        meets_threshold = share > Fraction(2, 3)
    else:
        meets_threshold = share >= Fraction(rule.threshold)
    counted_domains = [domains[member] for member in counted_members]
    return meets_threshold and all(
        counted_domains.count(domain) >= rule.approvals_per_domain.get(domain, 1)
        for domain in rule.required_domains
    )


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.threshold)
def test_count_matches_brute_force_for_every_vote_combination(size, rule):
    domains = "hiaahai"[:size]
    council = InMemoryCouncil(domains, rule).propose()
    signed_ballots = {
        (member, vote): council.sign_ballot(member, vote)
        for member, vote in product(range(size), ("yes", "no"))
    }
    for votes in product(("yes", "no", None), repeat=size):
        ballots = [signed_ballots[member, vote] for member, vote in enumerate(votes) if vote]
        report = verify_with_both_verifiers(council.seal_attestation(ballots), council.id)
        approvers = [member for member, vote in enumerate(votes) if vote == "yes"]
        possible_approvers = [member for member, vote in enumerate(votes) if vote != "no"]
        assert report["valid"]
        assert report["approved"] == passes_by_brute_force(domains, rule, approvers)
        assert report["final"] != passes_by_brute_force(domains, rule, possible_approvers)


@pytest.mark.parametrize(("size", "expected"), [(4, 3), (5, 4), (7, 5)])
def test_bft_threshold_is_over_two_thirds(size, expected):
    assert Rule("bft").get_required_approvals(size) == expected


def test_bft_quorums_intersect_in_an_honest_member():
    for size in range(1, 200):
        max_faulty = (size - 1) // 3
        assert 2 * Rule("bft").get_required_approvals(size) - size > max_faulty


def test_bft_quorum_needs_no_faulty_member():
    for size in range(1, 200):
        max_faulty = (size - 1) // 3
        assert Rule("bft").get_required_approvals(size) <= size - max_faulty


def test_effective_votes_do_not_depend_on_ballot_order():
    council = InMemoryCouncil().propose()
    ballots = [
        council.sign_ballot(0, "no"),
        council.sign_ballot(0, "yes", counter=1),
        council.sign_ballot(1, "yes"),
        council.sign_ballot(1, "no"),
        council.sign_ballot(1, "yes", counter=1),
        council.sign_ballot(2, "yes", domain="h"),
    ]
    for ordered_ballots in permutations(ballots):
        count = council.count_ballots(ordered_ballots).count
        votes = [count.get_vote(member.key) for member in council.members]
        assert votes == ["yes", "void", "silent", "silent"]


def test_yes_on_an_amendment_is_irrevocable():
    council = InMemoryCouncil(rule=Rule("1/4"))
    council.pass_amendment([], "h", names=["new"])
    ballots = [
        council.sign_ballot(3, "yes"),
        council.sign_ballot(3, "no"),
        council.sign_ballot(3, "no", counter=1),
    ]
    assert council.count_ballots(ballots).approved


@pytest.mark.parametrize(
    "rule", [*RULES[:2], Rule("1/2", ["a", "h"], True, {"a": 2}), Rule("1", ["z", "h"], True)]
)
def test_liveness_equals_the_sum_over_all_approver_sets(rule):
    electorate = dict(enumerate("hiaahai"))
    probability = Fraction(7, 9)
    expected = 0
    for size in range(len(electorate) + 1):
        for approvers in combinations(electorate, size):
            if apply_rule(electorate, rule, approvers).approved:
                expected += probability**size * (1 - probability) ** (len(electorate) - size)
    assert compute_pass_probability(electorate, rule, probability) == expected
