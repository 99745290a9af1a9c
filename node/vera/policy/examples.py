"""Checks a rule against its `examples` and `counterexamples`."""

from collections.abc import Mapping

import orjson

from vera.policy.condition_toml import list_values
from vera.policy.evaluation import evaluate_operations
from vera.policy.model import SHELL_TOOL, Allow, CallContext, EmptyFileSystem, ToolCall
from vera.policy.rules import CallPolicy, PolicyRule
from vera.text.escaping import quote_untrusted
from vera.wire.config_reader import ConfigValue

# Examples are judged here, so that a file loads in the same way on every machine.
EXAMPLE_CONTEXT = CallContext(
    cwd="/home/user/project",
    workspace="/home/user/project",
    home="/home/user",
    temporary_directories=("/tmp", "/var/tmp"),
    protected_paths=(),
    variables={},
    file_system=EmptyFileSystem(),
)


def check_examples(policy: CallPolicy, rule: PolicyRule, fields: Mapping[str, ConfigValue]) -> None:
    """Raise `InputError` unless `rule` matches each example and no counterexample."""
    for key in ("examples", "counterexamples"):
        if key in fields and fields[key].value != []:
            for entry in list_values(fields[key]):
                _check_example(policy, rule, entry, should_match=key == "examples")


def _check_example(
    policy: CallPolicy, rule: PolicyRule, entry: ConfigValue, should_match: bool
) -> None:
    call = _read_call(entry)
    results = evaluate_operations(policy, call)
    matched_results = [item for item in results if rule.matches_operation(item.operation, call)]
    subject = f"the rule {quote_untrusted(rule.decision.policy_rule)}"
    example = quote_untrusted(entry.value if isinstance(entry.value, str) else call.tool)
    if should_match and not matched_results:
        entry.raise_invalid(f"{subject} does not match its example {example}")
    if matched_results and not should_match:
        entry.raise_invalid(f"{subject} matches its counterexample {example}")
    for result in matched_results:
        if isinstance(rule.decision, Allow) and not isinstance(result.decision, Allow):
            stricter_rule = quote_untrusted(result.decision.policy_rule)
            entry.raise_invalid(
                f"{subject} allows {example}, but the stricter rule {stricter_rule} stops it",
                "add an exception to that rule with `unless`",
            )


def _read_call(entry: ConfigValue) -> ToolCall:
    if not isinstance(entry.value, dict):
        return ToolCall(SHELL_TOOL, {"command": entry.read_text()}, EXAMPLE_CONTEXT)
    fields = entry.read_table("tool", arguments={})
    fields["arguments"].read_entries()
    # TOML's fractional numbers are read as `Decimal`, and a call has only JSON values.
    arguments = orjson.loads(orjson.dumps(fields["arguments"].value, default=float))
    return ToolCall(fields["tool"].read_text(), arguments, EXAMPLE_CONTEXT)
