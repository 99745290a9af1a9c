"""`vera gate init` and `vera gate confirm`: write a gate's file, and confirm changes to it."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated
lazy import asyncio
lazy from difflib import unified_diff

import typer

from vera.directory.node_directory import resolve_directory
from vera.errors import InputError, Refused
from vera.policy.config import TOOL_NAME_RULE, GateConfig, is_tool_name
from vera.policy.proxy_settings import ToolPin
from vera.system import files
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.text.formatting import format_count
from vera.wire.canonical import Json
from vera_tools.cli.context import STANDARD_STREAM, CommandContext
from vera_tools.cli.gate_options import (
    BearerOption,
    ConfigFileOption,
    HeaderOption,
    SecretHeaderOption,
    ServerArgument,
    UpstreamOption,
    parse_target,
    require_target,
)
from vera_tools.cli.options import (
    CouncilOption,
    make_flag,
    make_option,
)
from vera_tools.cli.output import configure_logging
from vera_tools.gate.rule_selection import select_rule
from vera_tools.gate.server_target import ServerTarget
lazy from vera_tools.gate import catalog
lazy from vera_tools.gate.config_file import format_config, replace_config, update_pins
lazy from vera_tools.gate.confirmed_config import ConfirmedConfig


def create_config(
    context: CommandContext,
    *,
    council_id_or_name: CouncilOption = None,
    rule: Annotated[
        str | None,
        make_option("--rule", "NAME", "The rule for every tool. Needed if there are several."),
    ] = None,
    output_file: Annotated[
        str,
        typer.Option(
            "--out", "--output", "--config", metavar="FILE", description="The file to write."
        ),
    ] = "gate.toml",
    is_confirmed: Annotated[
        bool, make_flag("--yes", "Allow the tools that the server marks read-only, without asking.")
    ] = False,
    url: UpstreamOption = None,
    bearer_variable: BearerOption = None,
    header_variables: SecretHeaderOption = (),
    headers: HeaderOption = (),
    argv: ServerArgument = (),
) -> None:
    """Write a configuration that guards each tool of a server.

    It offers to allow the tools that the server marks read-only, and pins their definitions.
    Without a server, it guards every command of `vera run`.
    """
    target = parse_target(argv, url, headers, header_variables, bearer_variable)
    if output_file != STANDARD_STREAM and os.path.lexists(output_file):
        raise InputError(f"{output_file} exists", "choose another --out")
    node = context.get_node()
    node.sync_if_joined(push=False)
    council = node.councils.find_council(council_id_or_name)
    rule = select_rule(council.charter, rule)
    tools = _fetch_tools(context, target) if target else {"run": {}}
    tool_names = sorted(tools)
    read_only_names = [name for name in tool_names if catalog.is_read_only(tools[name])]
    if read_only_names and not is_confirmed and sys.stdin.isatty():
        context.output.print_notice("The server marks these tools read-only. Only it says so.")
        for name in read_only_names:
            summary = quote_untrusted(tools[name].get("description", ""))
            context.output.print_notice(f"  {escape_untrusted(name)}: {summary}")
        is_confirmed = context.confirm_action("Allow them without a vote?")
    allowed_names = read_only_names if is_confirmed else []
    pins = {
        name: ToolPin(catalog.compute_definition_digest(tools[name]), rule)
        for name in read_only_names
    }
    config_toml = format_config(council.id, rule, tool_names, allowed_names, pins)
    GateConfig.from_toml(config_toml, "the server's list of tools")
    if output_file == STANDARD_STREAM:
        typer.echo(config_toml, nl=False)
        return
    files.replace_file(Path(output_file).absolute(), config_toml.encode())
    if not council.charter.can_propose(node.key):
        context.output.print_warning(
            "the charter does not list this gate's key", f'add proposers = ["{node.key}"]'
        )
    guarded_tools = format_count(len(tool_names) - len(allowed_names), "tool")
    lines = [f"Wrote {output_file}, which guards {guarded_tools}."]
    if allowed_names:
        lines.append(f"It allows {format_count(len(allowed_names), 'read-only tool')}.")
    elif read_only_names:
        lines.append('Its comments mark the read-only tools, which you can change to "allow".')
    result = {
        "out": output_file,
        "tools": tool_names,
        "read_only": read_only_names,
        "allowed": allowed_names,
    }
    context.print_result(result, lines)


def confirm_changes(
    context: CommandContext,
    *,
    config_file: ConfigFileOption,
    tool_names: Annotated[
        tuple[str, ...],
        make_option("--tool", "NAME", "Confirm only this tool. Repeatable."),
    ] = (),
    rule: Annotated[
        str | None,
        make_option("--rule", "NAME", "The rule for a newly pinned tool, should it change."),
    ] = None,
    is_confirmed: Annotated[bool, make_flag("--yes", "Confirm without asking.")] = False,
    url: UpstreamOption = None,
    bearer_variable: BearerOption = None,
    header_variables: SecretHeaderOption = (),
    headers: HeaderOption = (),
    argv: ServerArgument = (),
) -> None:
    """Show the changes to a gate's file, and apply them to the running gate.

    With a server, also pin the definitions of allowed tools that have changed or have no pin.
    """
    target = parse_target(argv, url, headers, header_variables, bearer_variable)
    if tool_names:
        require_target(target)
    if not os.path.isfile(config_file):
        raise InputError(f"{config_file} is not a file that can be rewritten")
    config_toml = context.read_text(config_file)
    config = GateConfig.from_toml(config_toml, config_file)
    node_directory = resolve_directory(context.directory)
    confirmed = ConfirmedConfig(node_directory, Path(config_file))
    confirmed_toml = confirmed.read_text()
    if confirmed_toml is None:
        message = f"no gate of {node_directory} has loaded {confirmed.config_path}"
        hint = "to change a running gate, give its --dir and --config"
        if target is None:
            raise InputError(message, hint)
        context.output.print_warning(message, hint)
    diff_lines = _format_diff(confirmed_toml or config_toml, config_toml)
    tools = _fetch_tools(context, target) if target else {}
    pins = _build_changed_pins(context, config, tools, tool_names, rule)
    result = {"pinned": list(pins), "changed": bool(diff_lines)}
    if not diff_lines and not pins:
        context.print_result(result, ["There is no change to confirm."])
        return

    for line in diff_lines + _format_definitions(tools[name] for name in pins):
        context.output.print_notice(line)
    question = "Apply these changes?" if diff_lines else "Pin these definitions?"
    if not is_confirmed and not context.confirm_action(question):
        raise Refused("nothing was confirmed", kind="declined")
    if context.read_text(config_file) != config_toml:
        raise InputError(f"{config_file} has changed meanwhile", "run the command again")
    lines = [f"Confirmed the changes to {config_file}."] if diff_lines else []
    if pins:
        config_toml = update_pins(config_toml, pins)
        GateConfig.from_toml(config_toml, config_file)
        replace_config(Path(config_file), config_toml)
        lines.append(f"Pinned {format_count(len(pins), 'definition')} in {config_file}.")
    if confirmed_toml is not None:
        confirmed.write_text(config_toml)
    context.print_result(result, lines)


def _build_changed_pins(
    context: CommandContext,
    config: GateConfig,
    tools: Mapping[str, Json],
    tool_names: Collection[str],
    rule: str | None,
) -> dict[str, ToolPin]:
    """Return a pin for each of `tool_names`, or each allowed tool, that matches no pin."""
    if absent_names := sorted(set(tool_names) - set(tools)):
        raise InputError(f"the server has no tool {quote_untrusted(absent_names[0])}")
    pins = config.proxy.pins
    allowed_names = [name for name, council_rule in config.tools.items() if council_rule is None]
    candidates = set(tool_names or [*allowed_names, *pins]) & set(tools)
    if not candidates <= pins.keys():
        node = context.get_node()
        node.sync_if_joined(push=False)
        rule = select_rule(node.councils.find_council(config.council).charter, rule)
    current_pins = {
        name: ToolPin(
            catalog.compute_definition_digest(tools[name]),
            pins[name].council_rule if name in pins else rule or "",
        )
        for name in sorted(candidates)
    }
    return {name: pin for name, pin in current_pins.items() if pin != pins.get(name)}


def _format_diff(old_text: str, new_text: str) -> list[str]:
    old_lines, new_lines = old_text.split("\n"), new_text.split("\n")
    diff = unified_diff(old_lines, new_lines, "in force", "in the file", lineterm="")
    return list(map(escape_untrusted, diff))


def _fetch_tools(context: CommandContext, target: ServerTarget) -> dict[str, Json]:
    """Return the server's definitions, without those whose names a configuration cannot hold."""
    configure_logging()
    tools = asyncio.run(target.fetch_tools())
    for name in [name for name in tools if not is_tool_name(name)]:
        context.output.print_warning(f"omitted the tool {quote_untrusted(name)}: {TOOL_NAME_RULE}")
        del tools[name]
    return tools


def _format_definitions(tools: Iterable[Mapping[str, Json]]) -> list[str]:
    lines = []
    for tool in tools:
        definition = {name: tool[name] for name in catalog.PINNED_FIELDS if name in tool}
        lines += json.dumps(definition, indent=2, ensure_ascii=False).split("\n")
    return list(map(escape_untrusted, lines))
