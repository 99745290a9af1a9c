"""Relates the council rules that a policy requires for one call to a charter."""

from collections.abc import Iterable

from vera.council.charter import AMEND, Charter
from vera.council.implication import list_sufficient_rules
from vera.errors import InputError
from vera.policy.model import RequireApproval
from vera.remedies import Remedy
from vera.text.escaping import quote_untrusted


def list_rule_names(requirement: RequireApproval) -> list[str]:
    return list(dict.fromkeys((requirement.council_rule, *requirement.other_council_rules)))


def list_acceptable_rules(
    charter: Charter, requirement: RequireApproval, proposer: str
) -> list[str]:
    """Return the rules under which one approval of a proposal by `proposer` meets `requirement`."""
    return list_sufficient_rules(charter, list_rule_names(requirement), proposer)


def check_charter(charter: Charter, requirements: Iterable[RequireApproval], gate_key: str) -> None:
    """Raise `InputError` if `charter` lacks a required rule, or `gate_key` may not propose."""
    usable_names = [name for name in charter.rules if name != AMEND]
    for requirement in requirements:
        for rule_name in list_rule_names(requirement):
            if rule_name not in usable_names:
                policy_rule = quote_untrusted(requirement.policy_rule or "unmatched")
                raise InputError(
                    f"the charter has no rule {quote_untrusted(rule_name)}, which "
                    f"the configuration requires for {policy_rule}",
                    f"it has {', '.join(map(quote_untrusted, usable_names))}",
                    kind="unknown_rule",
                )
    if not charter.can_propose(gate_key):
        hint = Remedy.ADD_PROPOSER.with_values(key=gate_key)
        raise InputError("the charter does not list this gate's key", hint, kind="not_a_member")
