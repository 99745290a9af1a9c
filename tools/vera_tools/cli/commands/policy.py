"""Commands that explain a call policy's decisions, and report what it has stopped."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Annotated, Literal

from vera import Node, limits
from vera.errors import InputError
from vera.gate.call_context import build_call_context
from vera.policy.config import read_call_policy
from vera.policy.evaluation import combine_results, evaluate_operations
from vera.policy.model import SHELL_TOOL, Allow, RequireApproval, ToolCall
from vera.policy.rules import CallPolicy
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera.wire.strict_json import parse_strict_json
from vera_tools.cli.context import CommandContext, describe_source
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import LimitOption, make_duration_option, make_option
from vera_tools.cli.tables import format_columns, format_table
lazy from vera.activity.service import list_agent_directories

ConfigFileOption = Annotated[
    str | None, make_option("--config", "FILE", "The policy's file. Default: the hook's defaults.")
]
InterfaceOption = Annotated[
    Literal["hook", "gate"] | None,
    make_option("--as", "hook|gate", "Whose defaults apply. Default: gate if it has [tools]."),
]

app = create_app()
policy_app = add_group(
    app,
    "policy",
    "Explain a policy's decisions, and report what it has stopped.",
    "vera policy check --command 'terraform destroy'",
    "vera policy report --since 7d",
)


@register_command(
    policy_app,
    "check",
    "vera policy check --command 'cd infra && terraform destroy'",
    "vera policy check --config policy.toml --input calls.ndjson --json",
)
def check_calls(
    context: CommandContext,
    *,
    config_file: ConfigFileOption = None,
    command: Annotated[str | None, make_option("--command", "TEXT", "A shell line.")] = None,
    input_file: Annotated[
        str | None,
        make_option("--input", "FILE", "Calls, as NDJSON of {tool, arguments, cwd}; - for stdin."),
    ] = None,
    interface: InterfaceOption = None,
) -> None:
    """Show what a policy decides for calls, and why. Nothing is run.

    The exit code is 0 whatever the decisions are.
    """
    policy = _load_policy(context, config_file, interface)
    protected_paths = [] if config_file is None else [config_file]
    if command is not None and input_file is None:
        call_context = build_call_context(protected_paths=protected_paths)
        calls = [ToolCall(SHELL_TOOL, {"command": command}, call_context)]
    elif command is None and input_file is not None:
        calls = list(_read_calls(context, input_file, protected_paths))
    else:
        raise InputError("give either --command or --input", kind="usage")
    results = [_explain_call(policy, call) for call in calls]
    lines = _format_result(results[0]) if command is not None else _format_results(results)
    context.print_result({"results": results}, lines)


def _load_policy(
    context: CommandContext, config_file: str | None, interface: str | None
) -> CallPolicy:
    for_hook = None if interface is None else interface == "hook"
    if config_file is not None:
        source = describe_source(config_file)
        return read_call_policy(context.read_text(config_file), source, for_hook=for_hook)
    own_file = context.resolve_directory() / "policy.toml"
    if own_file.exists():
        hint = f"for your own policy, add --config {own_file}"
        context.output.print_warning("this uses the built-in defaults", hint)
    return read_call_policy("[policy]", "the default policy", for_hook=for_hook)


def _read_calls(
    context: CommandContext, file_name: str, protected_paths: list[str]
) -> Iterator[ToolCall]:
    contexts_by_cwd = {}
    for number, line in enumerate(context.read_text(file_name).split("\n"), start=1):
        if not line.strip():
            continue
        source = f"line {number} of {describe_source(file_name)}"
        if "\N{REPLACEMENT CHARACTER}" in line:
            raise InputError(f"{source} is not valid UTF-8", "save it as UTF-8")
        value = ConfigValue(parse_strict_json(line.encode(), source), source)
        fields = value.read_table("tool", arguments={}, cwd=None)
        fields["arguments"].read_entries()
        cwd = fields["cwd"].read_optional_text(os.getcwd())
        if "\0" in cwd:
            fields["cwd"].raise_invalid("a path cannot contain a null character")
        if cwd not in contexts_by_cwd:
            contexts_by_cwd[cwd] = build_call_context(cwd, protected_paths=protected_paths)
        yield ToolCall(fields["tool"].read_text(), fields["arguments"].value, contexts_by_cwd[cwd])


def _explain_call(policy: CallPolicy, call: ToolCall) -> dict[str, Json]:
    operation_results = evaluate_operations(policy, call)
    decision = combine_results(operation_results, call)
    operations = [
        {
            "text": result.operation.format_summary(),
            "decision": result.decision.name,
            "rule": result.decision.policy_rule,
        }
        for result in operation_results
    ]
    return {
        "decision": decision.name,
        "rule": decision.policy_rule,
        "reason": decision.reason or "the table [tools] lists it",
        "council_rule": decision.council_rule if isinstance(decision, RequireApproval) else None,
        "operations": operations,
    }


def _format_result(result: dict[str, Json]) -> list[str]:
    rows = [("decision", result["decision"])]
    if result["council_rule"]:
        rows.append(("council rule", escape_untrusted(result["council_rule"])))
    rows.append(("policy rule", _format_rule(result["rule"])))
    rows.append(("reason", escape_untrusted(result["reason"])))
    lines = format_columns(rows)
    if len(result["operations"]) > 1:
        operation_rows = [
            (item["decision"], _format_rule(item["rule"]), item["text"])
            for item in result["operations"]
        ]
        lines += ["", *format_table(["DECISION", "RULE", "OPERATION"], operation_rows)]
    return lines


def _format_results(results: list[dict[str, Json]]) -> list[str]:
    rows = []
    for number, result in enumerate(results, start=1):
        is_allowed = result["decision"] == Allow.name
        detail = result["operations"][0]["text"] if is_allowed else result["reason"]
        rule = _format_rule(result["rule"])
        rows.append((number, result["decision"], rule, escape_untrusted(detail)))
    return format_table(["CALL", "DECISION", "RULE", "DETAIL"], rows)


def _format_rule(name: str | None) -> str:
    return "(unmatched)" if name is None else escape_untrusted(name)


@register_command(policy_app, "rules", "vera policy rules --config policy.toml")
def list_rules(
    context: CommandContext,
    *,
    config_file: ConfigFileOption = None,
    interface: InterfaceOption = None,
) -> None:
    """List a policy's rules, with the names by which the packs' rules can be changed."""
    decisions = [rule.decision for rule in _load_policy(context, config_file, interface).rules]
    rules = [
        {"rule": item.policy_rule, "decision": item.name, "reason": item.reason}
        for item in decisions
    ]
    rows = [
        (_format_rule(item.policy_rule), item.name, escape_untrusted(item.reason))
        for item in decisions
    ]
    context.print_result({"rules": rules}, format_table(["RULE", "DECISION", "REASON"], rows))


@register_command(policy_app, "report", "vera policy report", "vera policy report --since 24h")
def report_stopped_calls(
    context: CommandContext,
    *,
    period_ms: Annotated[
        int, make_duration_option("--since", "How far back to look. Default: 7d.")
    ] = 7 * limits.DAY_MS,
    limit: LimitOption = limits.DEFAULT_REPORTED_CALLS,
) -> None:
    """Show the calls that were stopped, or in observe mode would have been.

    It covers this node's gates, and the agents that it protects.
    """
    since_ms = get_time_ms() - period_ms
    calls = (
        _list_stopped_calls(context.get_node(), None, since_ms) if context.has_identity() else []
    )
    for directory in list_agent_directories(context.resolve_directory()):
        with Node(directory) as agent_node:
            calls += _list_stopped_calls(agent_node, directory.name, since_ms)
    calls.sort(key=lambda call: call["ts"], reverse=True)
    counts = Counter(map(itemgetter("rule", "decision", "enforced"), calls)).most_common()
    result = {
        "total": len(calls),
        "rules": [
            {"rule": rule, "decision": decision, "enforced": enforced, "count": count}
            for (rule, decision, enforced), count in counts
        ],
        "calls": calls[:limit],
    }
    count_rows = [
        (count, _format_rule(rule), decision, "enforced" if enforced else "observed")
        for (rule, decision, enforced), count in counts
    ]
    call_rows = [
        (
            format_timestamp(call["ts"]),
            *map(escape_untrusted, (call["agent"] or "-", call["reason"])),
        )
        for call in calls[:limit]
    ]
    lines = [f"The policy matched {format_count(len(calls), 'call')} that it does not allow."]
    if calls:
        lines += ["", *format_table(["CALLS", "RULE", "DECISION", "MODE"], count_rows)]
        lines += ["", *format_table(["TIME", "AGENT", "CALL"], call_rows)]
    context.print_result(result, lines)


def _list_stopped_calls(node: Node, name: str | None, since_ms: int) -> list[dict[str, Json]]:
    """Read the node's own record of calls, which needs neither a seat nor a relay."""
    query = replace(node.activity.build_query(since=since_ms), is_own_only=True)
    return [
        {
            "agent": name,
            "ts": call.ts,
            "tool": escape_untrusted(call.tool),
            "decision": call.policy_decision,
            "rule": call.rule,
            "reason": call.reason,
            "enforced": call.decision != "observed",
        }
        for call in node.activity.start_scan(query, offline=True)
        if call.policy_decision != Allow.name
    ]
