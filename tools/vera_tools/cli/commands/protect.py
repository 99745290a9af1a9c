"""`vera protect`: guard a coding agent's own tools."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from vera.errors import InputError
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    CouncilOption,
    make_argument,
    make_flag,
    make_option,
    make_wait_option,
)
from vera_tools.hooks.command import Client
from vera_tools.hooks.settings import DEFAULT_WAIT_SECONDS
from vera_tools.protect.model import Host, Scope
lazy from vera_tools.protect.inspection import inspect_protection
lazy from vera_tools.protect.privileges import act_as_owner
lazy from vera_tools.protect.service import (
    ProtectResult,
    list_protections,
    protect_client,
    remove_protection,
)

app = create_app()


@register_command(
    app,
    "protect",
    "vera protect claude-code",
    "vera protect codex --name reviewer --scope user --wait 5m",
    "vera protect gemini --remove",
)
def configure_protection(
    context: CommandContext,
    *,
    client: Annotated[Client, make_argument("CLIENT", "The program that runs the agent.")],
    name: Annotated[
        str | None, make_option("--name", "NAME", "The agent's name. Default: CLIENT.")
    ] = None,
    scope: Annotated[
        Scope,
        make_option("--scope", "SCOPE", "Whose settings to change: project, user or managed."),
    ] = Scope.PROJECT,
    wait_seconds: Annotated[
        float | None,
        make_wait_option(f"How long a call waits for votes. Default: {DEFAULT_WAIT_SECONDS}."),
    ] = None,
    config_file: Annotated[
        str | None, make_option("--config", "FILE", "The policy. Default: DIR/policy.toml.")
    ] = None,
    council: CouncilOption = None,
    rule: Annotated[
        str | None,
        make_option("--rule", "NAME", "A new policy's rule. Default: deploy, or the only one."),
    ] = None,
    remove: Annotated[bool, make_flag("--remove", "Restore the client's settings.")] = False,
) -> None:
    """Make a coding agent's high-impact calls wait for a council.

    Run it in an admin's directory. It gives the agent a key, and adds vera's hook and MCP server to
    the client's settings.
    """
    directory = context.resolve_directory()
    if not context.has_identity():
        raise InputError(f"{directory} has no key", "run `vera init`, or check --dir")
    with act_as_owner(directory) as variables:
        host = Host(variables)
        if remove:
            removal = remove_protection(directory, client, name=name, scope=scope, host=host)
            _print_removal(context, client, removal)
            if removal is None:
                _warn_of_other_protections(context, directory, client)
            return
        result = protect_client(
            context.get_node(),
            client,
            name=name,
            scope=scope,
            wait_seconds=wait_seconds,
            policy_path=Path(config_file) if config_file else None,
            council=council,
            rule=rule,
            host=host,
        )
        problems = inspect_protection(result.protection, host=host)
    fields = {
        "changed": [str(path) for path in result.changed_paths],
        "problems": [problem.to_json() for problem in problems],
    }
    context.print_result(result.protection.to_json() | fields, _format_protection(result))
    for path in result.skipped_paths:
        context.output.print_warning(
            f"{path} is tracked and now has this machine's paths, so git ignores changes to it",
            "to change it in git, run this with --remove first; or use --scope user",
        )
    for problem in problems:
        context.output.print_warning(problem.message, problem.fix)


def _format_protection(result: ProtectResult) -> Iterator[str]:
    protection = result.protection
    location = protection.project.root if protection.project else f"the {protection.scope} scope"
    yield f"Protected {protection.client} in {location}, as the agent {protection.name}."
    if not protection.has_own_hook:
        yield f"Its calls use the hook of {protection.hook_directory.name}."
    yield f"Policy: {protection.policy_path}"
    yield from _format_changes(result)


def _print_removal(context: CommandContext, client: Client, result: ProtectResult | None) -> None:
    if result is None:
        summary = f"Nothing to remove: no protection of {client} matches this name and scope."
        context.print_result({"removed": False, "files": [], "changed": []}, [summary])
        return
    protection = result.protection
    fields = {"removed": True, "changed": [str(path) for path in result.changed_paths]}
    summary = f"Removed the protection of {client}. The key of {protection.name} is still a member."
    context.print_result(protection.to_json() | fields, [summary, *_format_changes(result)])


def _warn_of_other_protections(context: CommandContext, directory: Path, client: Client) -> None:
    for protection in list_protections(directory):
        if protection.client is client:
            project = protection.project
            location = project.root if project else f"the {protection.scope} scope"
            context.output.print_warning(
                f"{client} is still protected in {location}",
                f"to remove that, run `{protection.format_command(in_project=False)} --remove`",
            )


def _format_changes(result: ProtectResult) -> Iterator[str]:
    if result.has_new_key:
        yield "The agent has a new key. Restart the client."
    if not result.changed_paths:
        yield "The client's settings needed no change."
        return
    yield "Changed:"
    yield from (f"  {path}" for path in result.changed_paths)
    yield "Restart the client if it is running."
