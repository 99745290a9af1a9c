"""Chooses the council rule that a new configuration file names."""

from vera.council.charter import AMEND, Charter
from vera.errors import InputError
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_count


def select_rule(charter: Charter, requested_rule: str | None) -> str:
    """Return `requested_rule`, or by default the only rule of `charter` that can guard a tool."""
    rules = [name for name in charter.rules if name != AMEND]
    if requested_rule is None:
        if len(rules) == 1:
            return rules[0]
        problem = "no --rule was given"
    elif requested_rule in rules:
        return requested_rule
    else:
        problem = f"it has no rule {quote_untrusted(requested_rule)}"
    raise InputError(
        f"the charter has {format_count(len(rules), 'rule')}, and {problem}",
        f"add --rule with one of {', '.join(map(quote_untrusted, rules))}",
        kind="unknown_rule",
    )
