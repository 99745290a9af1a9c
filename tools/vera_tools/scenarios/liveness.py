"""The exact probability that a rule passes when each member approves independently."""

from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from itertools import product
from math import comb

from vera.council.tally import Rule, apply_rule


def compute_pass_probability(
    electorate: Mapping[str, str], rule: Rule, approval_probability: Fraction
) -> Fraction:
    """Return the probability that `rule` passes. `electorate` maps each member to its domain."""
    if not apply_rule(electorate, rule, electorate).approved:
        return Fraction(0)
    subset_counts = _count_approver_subsets(electorate, rule)
    member_count = len(electorate)
    # Integer weights over a common denominator avoid reducing a fraction for each term.
    yes_weight, denominator = approval_probability.as_integer_ratio()
    no_weight = denominator - yes_weight
    total_weight = 0
    for yes_count in range(rule.get_required_approvals(member_count), member_count + 1):
        no_count = member_count - yes_count
        total_weight += subset_counts[yes_count] * yes_weight**yes_count * no_weight**no_count
    return Fraction(total_weight, denominator**member_count)


def _count_approver_subsets(electorate: Mapping[str, str], rule: Rule) -> Counter[int]:
    """Count, for each size, the subsets of `electorate` that meet every domain's minimum."""
    subset_counts = Counter({0: 1})
    for domain, domain_size in Counter(electorate.values()).items():
        allowed_sizes = range(rule.domain_minimums.get(domain, 0), domain_size + 1)
        domain_counts = [(size, comb(domain_size, size)) for size in allowed_sizes]
        combined_counts: Counter[int] = Counter()
        pairs = product(subset_counts.items(), domain_counts)
        for (size, count), (added_size, added_count) in pairs:
            combined_counts[size + added_size] += count * added_count
        subset_counts = combined_counts
    return subset_counts
