"""The configuration file of a gate or a hook."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

from vera import limits
from vera.council.charter import AMEND
from vera.errors import InputError
from vera.policy.model import Allow, Deny, PolicyDecision, RequireApproval
from vera.policy.proxy_settings import (
    ALLOW,
    PROXY_DEFAULTS,
    ProxySettings,
    read_proxy_settings,
    read_seconds,
)
from vera.policy.rules import CallPolicy
from vera.remedies import Remedy
from vera.text.escaping import quote_untrusted
from vera.wire import keys
from vera.wire.config_reader import ConfigValue
from vera.wire.validators import is_digest
lazy from vera.policy.policy_toml import read_policy

TOOL_NAME_RULE = (
    f"a tool name must have 1 to {limits.MAX_TOOL_NAME_CHARS} printable characters and no *"
)
_PROTECTION_RULE = "vera.protected-files"


@dataclass(frozen=True)
class GateConfig:
    council: str
    # Each tool's council rule, or None to allow it. To decide a call, use `policy`.
    tools: Mapping[str, str | None]
    wait_seconds: float = 30
    proposal_seconds: float = 900
    max_view_seconds: float = 10
    max_pending: int = 16  # For each caller.
    proxy: ProxySettings = field(default_factory=ProxySettings)
    callers: Mapping[str, str] = field(default_factory=dict)  # From key to name.
    call_policy: CallPolicy | None = None  # From the table `[policy]`. It includes `tools`.

    def __post_init__(self) -> None:
        if not is_digest(self.council):
            council = quote_untrusted(str(self.council))
            raise InputError(f"`council` must be a full id of 64 hex digits, not {council}")
        for tool, council_rule in self.tools.items():
            if council_rule == AMEND:
                raise InputError(
                    f"the rule {AMEND} is reserved for amendments, "
                    f"and cannot guard the tool {quote_untrusted(tool)}"
                )

    @cached_property
    def policy(self) -> CallPolicy:
        """The policy for `evaluate_call`. Each entry of `tools` is a rule named after its tool."""
        return self.call_policy or CallPolicy(tool_decisions=_build_tool_decisions(self.tools))

    def guard_changed_tools(self, tools: Collection[str]) -> GateConfig:
        """Return a configuration that allows no call of `tools`, which differ from their pins."""
        if not tools:
            return self
        policy = copy(self.policy)
        policy.tool_decisions = dict(policy.tool_decisions)
        reason = "its definition has changed since it was confirmed"
        for tool in tools:
            decision = policy.tool_decisions.get(tool)
            if isinstance(decision, Allow):
                council_rule = self.proxy.pins[tool].council_rule
                policy.tool_decisions[tool] = RequireApproval("pins", council_rule, reason)
            elif decision is None:
                # An entry that required approval would also admit the calls that no rule matches.
                policy.tool_decisions[tool] = Deny("pins", reason)
        return replace(self, call_policy=policy)

    @classmethod
    def from_toml(
        cls, text: str, source: str = "the configuration", *, for_hook: bool = False
    ) -> GateConfig:
        """Parse a configuration. `source` names it in the message of an `InputError`.

        With `for_hook`, `[policy]` defaults to the built-in packs and allows unmatched calls.
        """
        return cls.from_value(ConfigValue.from_toml(text, source), for_hook=for_hook)

    @classmethod
    def from_value(cls, root: ConfigValue, *, for_hook: bool) -> GateConfig:
        fields = root.read_table(
            "council",
            tools={},
            policy={},
            wait_seconds=cls.wait_seconds,
            proposal_seconds=cls.proposal_seconds,
            max_view_seconds=cls.max_view_seconds,
            max_pending=cls.max_pending,
            callers={},
            **PROXY_DEFAULTS,
        )
        tools = _read_tools(fields["tools"])
        call_policy = None
        if for_hook or "policy" in root.value:
            tool_decisions = _build_tool_decisions(tools)
            call_policy = read_policy(fields["policy"], tool_decisions, for_hook=for_hook)
        elif "tools" not in root.value:
            root.raise_invalid("`tools` is missing", "add a table [tools] or [policy]")
        return cls(
            council=_read_council_id(fields["council"]),
            tools=tools,
            wait_seconds=read_seconds(fields["wait_seconds"], minimum=0),
            proposal_seconds=read_seconds(fields["proposal_seconds"], minimum=1),
            max_view_seconds=read_seconds(fields["max_view_seconds"], minimum=0.1),
            max_pending=fields["max_pending"].read_integer(1, limits.MAX_PENDING_CALLS),
            proxy=read_proxy_settings(fields),
            callers=_read_callers(fields["callers"]),
            call_policy=call_policy,
        )


def read_proxy_config(text: str, source: str) -> GateConfig:
    """Parse the configuration of the MCP proxy, which denies protected paths without `[policy]`.

    Otherwise an allowed tool could read the gate's key, or write its configuration.
    """
    config = GateConfig.from_toml(text, source)
    if config.call_policy:
        return config
    decisions = config.policy.tool_decisions
    default_policy = read_policy(ConfigValue({}, source), decisions, for_hook=False)
    # `[tools]` decides everything else, also for a tool that runs a shell.
    rules = [rule for rule in default_policy.rules if rule.decision.policy_rule == _PROTECTION_RULE]
    policy = CallPolicy(rules, tool_decisions=decisions, programs=default_policy.programs)
    return replace(config, call_policy=policy)


def read_call_policy(text: str, source: str, *, for_hook: bool | None) -> CallPolicy:
    """Return only the policy of a configuration, which may leave out `council`.

    If `for_hook` is None, a configuration that has `[tools]` or `[callers]` is a gate's.
    """
    root = ConfigValue.from_toml(text, source)
    if for_hook is None:
        for_hook = root.value.keys().isdisjoint(("tools", "callers"))
    root = replace(root, value={"council": "0" * 64, **root.value})
    return GateConfig.from_value(root, for_hook=for_hook).policy


def _build_tool_decisions(tools: Mapping[str, str | None]) -> dict[str, PolicyDecision]:
    decisions: dict[str, PolicyDecision] = {}
    for tool, council_rule in tools.items():
        if council_rule is None:
            decisions[tool] = Allow(tool)
        elif council_rule:
            decisions[tool] = RequireApproval(tool, council_rule)
        else:
            decisions[tool] = Deny(tool)
    return decisions


def _read_council_id(entry: ConfigValue) -> str:
    council_id = entry.read_text().strip().lower()
    if not is_digest(council_id):
        entry.raise_invalid("it must be the council's full id", Remedy.SHOW_COUNCIL)
    return council_id


def is_tool_name(name: str) -> bool:
    return 0 < len(name) <= limits.MAX_TOOL_NAME_CHARS and name.isprintable() and "*" not in name


def _read_tools(table: ConfigValue) -> dict[str, str | None]:
    tools = {}
    for name, entry in table.read_entries().items():
        if not is_tool_name(name):
            entry.raise_invalid(TOOL_NAME_RULE)
        tools[name] = _read_council_rule(entry)
    return tools


def _read_council_rule(entry: ConfigValue) -> str | None:
    if entry.value == ALLOW:
        return None
    if not isinstance(entry.value, dict):
        entry.raise_invalid(
            'it must be "allow" or { rule = "NAME" }', "to deny a tool, leave it out"
        )
    return entry.read_table("rule")["rule"].read_text()


def _read_callers(table: ConfigValue) -> dict[str, str]:
    names_by_key = {}
    for name, entry in table.read_entries().items():
        key = entry.read_text().strip()
        if not keys.is_key(key):
            entry.raise_invalid("it must be a full key", Remedy.GIVE_FULL_KEY)
        names_by_key[key] = name
    return names_by_key
