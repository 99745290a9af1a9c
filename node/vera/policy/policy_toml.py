"""Reads the table `[policy]`: its settings, its packs and its own rules."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
lazy from difflib import get_close_matches

from vera.council.charter import AMEND
from vera.policy.condition_toml import (
    CONDITION_KEYS,
    read_alternatives,
    read_conditions,
    read_exceptions,
    read_present_fields,
    read_word_pattern,
)
from vera.policy.examples import check_examples
from vera.policy.model import SHELL_TOOL, Allow, Deny, PolicyDecision, RequireApproval
from vera.policy.patterns import WordPattern
from vera.policy.rules import CallPolicy, PolicyRule
from vera.policy.shell.programs import get_builtin_programs
from vera.text.escaping import quote_untrusted
from vera.wire.config_reader import ConfigValue

DEFAULT_COUNCIL_RULE = "deploy"
PACKS = (
    *("vera", "files", "credentials", "git", "kubernetes", "infrastructure", "clouds", "hosting"),
    *("databases", "containers", "publishing", "system", "routine"),
)
# Without these, a policy could be avoided or disabled by the calls that it judges.
_REQUIRED_PACKS = ("vera", "shell")
_SUBJECT_KEYS = ("tool", "command", "arguments")
_DECISIONS = (Allow.name, RequireApproval.name, Deny.name)
_RULE_KEYS = (
    *("name", "decision", "council_rule", "reason", "enabled", "examples", "counterexamples"),
    *CONDITION_KEYS,
    "unless",
)
_HOOK_TOOLS_BY_CLIENT_NAME = {
    **dict.fromkeys(("Bash", "Shell", "run_shell_command"), SHELL_TOOL),
    "Read": "read",
    "Write": "write",
    "Edit": "edit",
    "apply_patch": "edit",
    "WebFetch": "fetch",
}
_MCP_SHELL_TOOLS = ("bash", "shell", "execute_command", "run_command", "start_process")
_DEFAULT_SHELL_TOOLS = (SHELL_TOOL, *(f"mcp__*__{name}" for name in _MCP_SHELL_TOOLS))


@dataclass(slots=True)
class RuleSource:
    """A rule's table, after any change that the configuration makes to it."""

    name: str
    table: ConfigValue
    fields: dict[str, ConfigValue]
    is_builtin: bool = False
    changes_pack_rule: bool = False
    exceptions: list[ConfigValue] = field(default_factory=list)  # The values of `unless`.


@cache
def read_pack(pack: str) -> Sequence[RuleSource]:
    content = pkgutil.get_data("vera.policy", f"packs/{pack}.toml") or b""
    root = ConfigValue.from_toml(content.decode(), f"the pack {pack}").read_table(
        "rules", unless=None
    )
    # A pack's own `unless` applies to each of its rules.
    pack_exceptions = [] if root["unless"].value is None else [root["unless"]]
    sources = []
    for table in root["rules"].read_items():
        fields = read_present_fields(table, _RULE_KEYS)
        name = f"{pack}.{fields['name'].read_text()}"
        exceptions = [fields.pop("unless")] if "unless" in fields else []
        exceptions += pack_exceptions
        sources.append(RuleSource(name, table, fields, is_builtin=True, exceptions=exceptions))
    return sources


def read_policy(
    table: ConfigValue, tool_decisions: Mapping[str, PolicyDecision], *, for_hook: bool
) -> CallPolicy:
    settings = table.read_table(
        council_rule=DEFAULT_COUNCIL_RULE,
        packs=["default"] if for_hook else [],
        unmatched=Allow.name if for_hook else Deny.name,
        mode="enforce",
        rules=[],
        programs=[],
        shell_tools=[],
    )
    council_rule = _read_council_rule(settings["council_rule"])
    packs = _read_pack_names(settings["packs"])
    sources = _merge_rules(packs, settings["rules"].read_items())
    if for_hook:
        _check_tool_names(sources)
    rules = [_build_rule(source, council_rule) for source in sources]
    programs = get_builtin_programs()
    if program_tables := settings["programs"].read_items():
        programs = programs.extend_table(program_tables)
    unmatched_name = settings["unmatched"].read_choice(_DECISIONS)
    policy = CallPolicy(
        rules,
        tool_decisions=dict(tool_decisions),
        unmatched=_create_decision(unmatched_name, None, council_rule, "no rule matches it"),
        is_observing=settings["mode"].read_choice(["enforce", "observe"]) == "observe",
        shell_tools=WordPattern([*_DEFAULT_SHELL_TOOLS, *settings["shell_tools"].read_texts()]),
        programs=programs,
    )
    for rule, source in zip(rules, sources, strict=True):
        if not source.is_builtin:
            check_examples(policy, rule, source.fields)
    return policy


def _read_council_rule(entry: ConfigValue) -> str:
    if entry.read_text() == AMEND:
        entry.raise_invalid(f"the rule {AMEND} is reserved for amendments")
    return entry.read_text()


def _read_pack_names(entry: ConfigValue) -> list[str]:
    names = list(_REQUIRED_PACKS)
    for item in entry.read_items():
        name = item.read_choice(["default", *PACKS])
        names += PACKS if name == "default" else [name]
    return list(dict.fromkeys(names))


def _merge_rules(packs: Sequence[str], tables: Sequence[ConfigValue]) -> list[RuleSource]:
    """Return the configuration's own rules, then the packs' rules with its changes applied."""
    builtin_sources = {source.name: source for pack in packs for source in read_pack(pack)}
    own_sources = []
    names = set()
    for number, table in enumerate(tables, start=1):
        fields = read_present_fields(table, _RULE_KEYS)
        name = fields["name"].read_text() if "name" in fields else f"rule {number}"
        if name in names:
            fields.get("name", table).raise_invalid(f"two rules are named {quote_untrusted(name)}")
        names.add(name)
        exceptions = [fields.pop("unless")] if "unless" in fields else []
        source = RuleSource(name, table, fields, exceptions=exceptions)
        if base := builtin_sources.pop(name, None):
            inherited = {key: item for key, item in base.fields.items() if "examples" not in key}
            source.fields = inherited | fields
            source.changes_pack_rule = True
            # `unless` adds to the pack's exceptions, which keeps dry runs allowed.
            source.exceptions += base.exceptions
        elif (name.partition(".")[0] in PACKS and "." in name) or not _has_condition(fields):
            matches = get_close_matches(name, builtin_sources, n=1)
            table.raise_invalid(
                f"{quote_untrusted(name)} is not a rule of the chosen packs, and a rule of "
                "your own needs a condition and a name that is not a pack's",
                f'did you mean "{matches[0]}"?' if matches else "add `tool`, `command` or `path`",
            )
        if "enabled" not in fields or fields["enabled"].read_boolean():
            own_sources.append(source)
    return own_sources + list(builtin_sources.values())


def _has_condition(fields: Mapping[str, ConfigValue]) -> bool:
    return any(key in CONDITION_KEYS and key != "match_unknown" for key in fields)


def _check_tool_names(sources: Sequence[RuleSource]) -> None:
    """Refuse the names that clients give their tools, which a hook never passes to a policy."""
    for source in sources:
        entry = source.fields.get("tool")
        for name in read_alternatives(entry) if entry else ():
            if entry and name in _HOOK_TOOLS_BY_CLIENT_NAME:
                hint = f'write "{_HOOK_TOOLS_BY_CLIENT_NAME[name]}"'
                entry.raise_invalid(f'a hook has no tool named "{name}"', hint)


def _build_rule(source: RuleSource, default_council_rule: str) -> PolicyRule:
    fields = source.fields
    if "decision" not in fields:
        source.table.raise_invalid("`decision` is missing", f"it is one of {', '.join(_DECISIONS)}")
    decision_name = fields["decision"].read_choice(_DECISIONS)
    council_rule = default_council_rule
    if "council_rule" in fields:
        council_rule = _read_council_rule(fields["council_rule"])
        if decision_name != RequireApproval.name:
            fields["council_rule"].raise_invalid('it needs decision = "require_approval"')
    is_allow = decision_name == Allow.name
    if is_allow and not source.changes_pack_rule and fields.keys().isdisjoint(_SUBJECT_KEYS):
        source.table.raise_invalid(
            "an allow rule must say what it allows", "add `tool` or `command`"
        )
    default_reason = "the rule allows it" if is_allow else "it matches the rule"
    reason = fields["reason"].read_text() if "reason" in fields else default_reason
    conditions = read_conditions(fields)
    for exception in source.exceptions:
        conditions += read_exceptions(exception, fields)
    return PolicyRule(
        decision=_create_decision(decision_name, source.name, council_rule, reason),
        conditions=conditions,
        tool=read_word_pattern(fields["tool"]) if "tool" in fields else None,
        is_builtin=source.is_builtin,
        is_required=source.is_builtin and source.name.partition(".")[0] in _REQUIRED_PACKS,
    )


def _create_decision(name: str, rule: str | None, council_rule: str, reason: str) -> PolicyDecision:
    if name == RequireApproval.name:
        return RequireApproval(rule, council_rule, reason)
    return Allow(rule, reason) if name == Allow.name else Deny(rule, reason)
