"""Reads a hook's settings and policy for each call, and applies the policy."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import vera
from vera.errors import InputError
from vera.gate.call_context import build_call_context
from vera.policy.config import GateConfig
from vera.policy.evaluation import apply_mode, evaluate_call
from vera.policy.model import Deny, PolicyDecision, RequireApproval, ToolCall
from vera.system.files import decode_text, read_user_file
from vera_tools.hooks.adapters import HookCall
from vera_tools.hooks.events import ToolEvent
from vera_tools.hooks.protocol import Request
from vera_tools.hooks.settings import SETTINGS_FILE_NAME, HookSettings, read_hook_settings
from vera_tools.hooks.workspace import find_workspace

_HOOKS_PACKAGE = Path(__file__).parent
# A virtual environment can be inside the workspace. In a source checkout, only the hook is covered.
_CODE_PATHS = (
    (_HOOKS_PACKAGE.parent, Path(vera.__file__).parent)
    if "site-packages" in _HOOKS_PACKAGE.parts
    else (_HOOKS_PACKAGE,)
)


@dataclass(frozen=True)
class DecidedCall:
    event: ToolEvent
    call: HookCall
    settings: HookSettings
    config: GateConfig
    policy_calls: list[ToolCall]  # The call and its implied calls, with the strictest first.
    decision: PolicyDecision  # The decision to enforce.
    policy_decision: PolicyDecision  # It differs in observe mode.


def load_configuration(directory: Path) -> tuple[HookSettings, GateConfig]:
    settings = read_hook_settings(directory)
    if settings is None:
        hint = "ask the user to run `vera protect` again"
        raise InputError(f"{directory} has no {SETTINGS_FILE_NAME}", hint)
    source = str(settings.policy_file)
    try:
        # Timestamps are too coarse to detect every change, so the content is the cache's key.
        with open(source, "rb") as file:
            content = read_user_file(file, source)
    except OSError as error:
        hint = "ask the user to restore it"
        raise InputError(f"cannot read the policy {source}: {error.strerror}", hint) from None
    try:
        return settings, _parse_policy(content, source)
    except InputError as error:
        # The parser's hint is for the file's author. The model may not edit the file.
        hint = "every call is blocked until that file loads, so ask the user to run `vera doctor`"
        raise InputError(error.message, hint, kind=error.kind) from None


@lru_cache(maxsize=1)
def _parse_policy(content: bytes, source: str) -> GateConfig:
    return GateConfig.from_toml(decode_text(content), source, for_hook=True)


def decide_hook_call(
    directory: Path, request: Request, event: ToolEvent, call: HookCall
) -> DecidedCall:
    """Apply the current policy. This needs no key and no relay."""
    settings, config = load_configuration(directory)
    workspace = find_workspace(settings, event.project_directory, request.variables.get("HOME"))
    protected_paths = [directory, settings.policy_file, *settings.protected_paths, *_CODE_PATHS]
    if workspace != (settings.workspace or settings.repository):
        protected_paths += [workspace / name for name in settings.project_paths]
    context = build_call_context(
        call.cwd,
        workspace=str(workspace),
        protected_paths=protected_paths,
        variables=request.variables,
    )
    policy_calls = [
        ToolCall(tool, arguments, context)
        for tool, arguments in [(call.tool, call.arguments), *call.implied_calls]
    ]
    council_rules: list[set[str]] = []
    if call.implied_calls:
        pairs = [(evaluate_call(config.policy, item), item) for item in policy_calls]
        pairs.sort(key=lambda pair: _rank_decision(pair[0]), reverse=True)
        policy_calls = [item for _, item in pairs]
        council_rules = [_get_council_rules(decision) for decision, _ in pairs]
    policy_decision = evaluate_call(config.policy, policy_calls[0])
    decision = apply_mode(config.policy, policy_decision)
    if isinstance(decision, RequireApproval) and any(
        not rules <= council_rules[0] for rules in council_rules
    ):
        raise InputError("its parts need different council rules", "make one call for each part")
    return DecidedCall(event, call, settings, config, policy_calls, decision, policy_decision)


def _get_council_rules(decision: PolicyDecision) -> set[str]:
    if isinstance(decision, RequireApproval):
        return {decision.council_rule, *decision.other_council_rules}
    return set()


def _rank_decision(decision: PolicyDecision) -> tuple[bool, int]:
    return isinstance(decision, Deny), len(_get_council_rules(decision))
