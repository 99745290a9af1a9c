"""Declares commands to typer.

A command is a function that takes a `CommandContext`, then its own parameters. The decorators here
pass that context, and add the global options, such as --dir, at every level of the command line.
"""

import inspect
from collections.abc import Callable, Iterable
from copy import copy
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from vera.errors import InputError
from vera_tools.cli.context import CommandContext
from vera_tools.cli.conversion import defer_conversion

if TYPE_CHECKING:
    from typer._click import Command

type CommandFunction = Callable[..., None]
type CommandDecorator = Callable[[CommandFunction], CommandFunction]

_DirectoryOption = Annotated[
    str | None,
    typer.Option(
        "--dir",
        metavar="DIRECTORY",
        description="The node's directory. Default: $VERA_DIR, else your user data directory.",
    ),
]
_JsonOption = Annotated[
    bool, typer.Option("--json", description="Print one JSON value, on failure too.")
]
_PassphraseFileOption = Annotated[
    str | None,
    typer.Option(
        "--passphrase-file",
        metavar="FILE",
        description="Opens a locked key without a terminal; - for stdin.",
    ),
]
# It is hidden because most commands sign nothing. The error that it overrides names it.
_AllowCredentialsOption = Annotated[bool, typer.Option("--allow-credentials", hidden=True)]


def _print_help(invocation: typer.Context, is_requested: bool) -> None:
    if is_requested and not invocation.resilient_parsing:
        typer.echo(invocation.get_help())
        raise typer.Exit


# This replaces typer's own --help, which imports pydantic even when it is not given.
_HelpOption = Annotated[
    bool,
    typer.Option(
        "-h", "--help", callback=_print_help, is_eager=True, description="Show this help."
    ),
]


def create_app() -> typer.Typer:
    # Plain help keeps each example on one line, and does not parse brackets as markup.
    return typer.Typer(add_completion=False, rich_markup_mode=None)


def register_command(app: typer.Typer, name: str, *examples: str) -> CommandDecorator:
    """Return a decorator that adds the command `name` to `app`, with `examples` in its help."""

    def register(function: CommandFunction) -> CommandFunction:
        app.command(name, epilog=_format_examples(examples))(_create_callback(function))
        return function

    return register


def add_group(
    app: typer.Typer,
    name: str,
    description: str,
    *examples: str,
    group_class: type[TyperGroup] = TyperGroup,
) -> typer.Typer:
    """Add the command `name` to `app`, and return the app on which to register its subcommands."""
    group_app = create_app()
    register_default_action(group_app)(_require_subcommand)
    epilog = _format_examples(examples)
    app.add_typer(group_app, name=name, cls=group_class, description=description, epilog=epilog)
    return group_app


def register_default_action(group_app: typer.Typer) -> CommandDecorator:
    """Return a decorator for the function that runs when no subcommand is given."""

    def register(function: CommandFunction) -> CommandFunction:
        group_app.callback(invoke_without_command=True)(_create_callback(function))
        return function

    return register


def build_command(app: typer.Typer, name: str | None = None) -> Command:
    """Build the command `name` of `app`, or all of `app` if `name` is None."""
    if name is None:
        command = typer.main.get_command(app)
    else:
        # Building a command takes about a millisecond, so skip the module's other commands.
        selection = copy(app)
        selection.registered_commands = [
            command for command in app.registered_commands if command.name == name
        ]
        selection.registered_groups = [
            group for group in app.registered_groups if group.name == name
        ]
        command = typer.main.get_group(selection).commands[name]
    defer_conversion(command)
    return command


def get_option_arguments(arguments: list[str]) -> list[str]:
    """Return the `arguments` before `--`. Those after it are never options."""
    if "--" in arguments:
        return arguments[: arguments.index("--")]
    return arguments


def _require_subcommand(context: CommandContext) -> None:
    hint = f"see `{context.invocation.command_path} --help`"
    raise InputError("no command was given", hint, kind="usage")


def _format_examples(examples: Iterable[str]) -> str:
    # A paragraph that starts with \b is not rewrapped.
    return "\b\nExamples:\n" + "\n".join(f"  {example}" for example in examples)


def _create_callback(function: CommandFunction) -> CommandFunction:
    """Wrap `function` in a callback whose signature has its parameters and the global options."""

    def callback(
        *,
        invocation: typer.Context,
        directory: _DirectoryOption = None,
        as_json: _JsonOption = False,
        passphrase_file: _PassphraseFileOption = None,
        allow_credentials: _AllowCredentialsOption = False,
        show_help: _HelpOption = False,
        **arguments: Any,
    ) -> None:
        context: CommandContext = invocation.obj
        context.invocation = invocation
        if directory is not None:
            context.directory = directory
        if passphrase_file is not None:
            context.passphrase_file = passphrase_file
        if as_json:
            context.output.as_json = True
        if allow_credentials:
            context.allows_credentials = True
        if invocation.invoked_subcommand is None:
            if context.allows_credentials:
                context.disable_credential_check()
            function(context, **arguments)

    _context, *own_parameters = inspect.signature(function).parameters.values()
    *global_parameters, _arguments = inspect.signature(callback).parameters.values()
    callback.__signature__ = inspect.Signature(own_parameters + global_parameters)  # type: ignore[attr-defined]
    callback.__doc__ = function.__doc__
    return callback
