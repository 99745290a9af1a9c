"""Decides whether an approval under one rule always satisfies another rule."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vera.council.charter import Charter
from vera.council.tally import Rule, apply_rule


class _Requirement(NamedTuple):
    """The approvals that a rule needs from the members other than the proposer."""

    total: int
    by_domain: Counter[str]


def implies_rule(
    electorate: Mapping[str, str], rule: Rule, other_rule: Rule, proposer: str
) -> bool:
    """Return whether every set of approvers that passes `rule` also passes `other_rule`.

    Members of one domain are interchangeable, so this compares the smallest counts that pass
    `rule` with the minimums of `other_rule`, with and without the proposer's yes.
    """
    other_members = [key for key in electorate if key != proposer]
    domain_sizes = Counter(electorate[key] for key in other_members)
    for largest_set in (other_members, list(electorate)):
        if not apply_rule(electorate, rule, largest_set, proposer).approved:
            continue
        if not apply_rule(electorate, other_rule, largest_set, proposer).approved:
            return False
        approving_proposer = proposer if proposer in largest_set else None
        provided = _compute_requirement(electorate, rule, approving_proposer)
        needed = _compute_requirement(electorate, other_rule, approving_proposer)
        if max(provided.total, provided.by_domain.total()) < needed.total:
            return False
        for domain, minimum in needed.by_domain.items():
            outside_count = len(other_members) - domain_sizes[domain]
            if max(provided.by_domain[domain], provided.total - outside_count) < minimum:
                return False
    return True


def list_sufficient_rules(charter: Charter, rule_names: Sequence[str], proposer: str) -> list[str]:
    """Return those of `rule_names` that imply all the others, in the given order.

    The result is empty if `charter` lacks any of them.
    """
    if not all(name in charter.rules for name in rule_names):
        return []
    return [
        name
        for name in rule_names
        if all(
            implies_rule(charter.electorate, charter.rules[name], charter.rules[other], proposer)
            for other in rule_names
            if other != name
        )
    ]


def _compute_requirement(
    electorate: Mapping[str, str], rule: Rule, approving_proposer: str | None
) -> _Requirement:
    total = rule.get_required_approvals(len(electorate))
    by_domain = Counter(rule.domain_minimums)
    if approving_proposer is not None and rule.proposer_votes:
        total -= 1
        by_domain -= Counter([electorate[approving_proposer]])
    return _Requirement(total, by_domain)
