"""`implies_rule`, compared with an enumeration of every set of approvers."""

from itertools import combinations, product

import pytest

from vera.council.implication import implies_rule
from vera.council.tally import Rule, apply_rule

DOMAIN_TERMS = [
    {},
    {"approvals_per_domain": {"h": 1}},
    {"approvals_per_domain": {"h": 2}},
    {"approvals_per_domain": {"h": 2, "i": 1}},
    {"required_domains": ["h", "i"], "require_domain_assent": True},
    {"required_domains": ["h"], "require_domain_assent": True},
    {"required_domains": ["i"]},
]
RULES = [
    Rule(threshold, proposer_votes=proposer_votes, **terms)
    for threshold, proposer_votes, terms in product(
        (1, 2, 3, "bft", "1"), (True, False), DOMAIN_TERMS
    )
]
SLOW_COUNCILS = ("h", "hh", "hi", "hhh", "hia", "hhhi", "hhii", "hhia", "hhhii", "hhiia")


def list_passing_sets(electorate, rule, proposer):
    return {
        approvers
        for size in range(len(electorate) + 1)
        for approvers in combinations(electorate, size)
        if apply_rule(electorate, rule, approvers, proposer).approved
    }


@pytest.mark.parametrize(
    "domains", ["hhi", *(pytest.param(item, marks=pytest.mark.slow) for item in SLOW_COUNCILS)]
)
def test_implication_matches_enumeration(domains):
    electorate = {f"key{index}": domain for index, domain in enumerate(domains)}
    one_key_per_domain = {domain: key for key, domain in electorate.items()}.values()
    for proposer in (*one_key_per_domain, "non-member"):
        cases = [(rule, list_passing_sets(electorate, rule, proposer)) for rule in RULES]
        for (rule, passing_sets), (other_rule, other_sets) in product(cases, repeat=2):
            actual = implies_rule(electorate, rule, other_rule, proposer)
            assert actual == (passing_sets <= other_sets), (rule, other_rule, proposer)
