"""The entry points, the command table and the error handler."""

import os
import signal
import sqlite3
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, NoReturn, override
lazy from difflib import get_close_matches
lazy from importlib.metadata import version

import typer
from typer.core import TyperGroup

from vera.errors import InputError, StoreError, VeraError
from vera.text.escaping import quote_untrusted
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import (
    build_command,
    get_option_arguments,
    register_default_action,
)
from vera_tools.cli.output import Output

if TYPE_CHECKING:
    from typer._click import Command, Context, HelpFormatter

# `vera --help` lists the commands in this order. Each maps to its module in `commands`.
HELP_SECTIONS = {
    "Everyday": {
        "status": "status",
        "inbox": "inbox",
        "post": "message",
        "proposals": "proposal",
        "vote": "vote",
        "run": "run",
        "console": "console",
    },
    "Setup": {
        "init": "init",
        "doctor": "doctor",
        "service": "service",
        "notify": "notify",
        "demo": "demo",
        "id": "status",
        "relay": "relay",
        "invite": "member",
        "join": "sync",
        "protect": "protect",
        "mcp": "mcp",
        "hook": "hook",
        "passkey": "passkey",
        "key": "key_change",
        "lock": "key",
        "unlock": "key",
    },
    "Messages": {
        "ask": "message",
        "ack": "inbox",
        "thread": "inbox",
        "search": "inbox",
        "attachment": "attachment",
        "retract": "message",
        "erase": "erase",
        "profile": "message",
        "lease": "lease",
        "export": "export_import",
        "import": "export_import",
    },
    "Members": {
        "peers": "status",
        "grant": "member",
        "rename": "member",
        "revoke": "member",
        "allow": "trust",
        "trust": "trust",
        "adopt": "trust",
        "apply": "admission",
        "admit": "admission",
    },
    "Councils and gates": {
        "council": "council",
        "propose": "proposal",
        "tally": "vote",
        "voter": "voter",
        "suspend": "suspension",
        "resume": "suspension",
        "gate": "gate",
        "policy": "policy",
        "capability": "capability",
        "activity": "activity",
        "trail": "trail",
        "attest": "attestation",
        "attestations": "attestation",
        "collect-votes": "attestation",
        "scenario": "scenario",
    },
    "Relays": {
        "sync": "sync",
        "pull": "sync",
        "push": "sync",
        "discover": "sync",
        "leave": "sync",
        "recover": "sync",
        "accept": "sync",
        "move-relay": "relay",
        "resume-relay": "relay",
        "witness": "witness",
    },
    "Verification": {
        "verify": "verify",
        "repair": "verify",
        "audit": "verify",
        "checkpoint": "proof",
        "proof": "proof",
        "verify-proof": "proof",
        "verify-attestation": "verify_attestation",
    },
}
COMMAND_MODULES = {
    name: module for section in HELP_SECTIONS.values() for name, module in section.items()
}

_HELP_WIDTH = 100
_SIGNAL_EXIT_CODE_BASE = 128
_STORAGE_HINT = "check the disk and its permissions"


def load_command(name: str) -> Command:
    """Import the module that declares the command `name`, and build that command."""
    module = import_module(f"vera_tools.cli.commands.{COMMAND_MODULES[name]}")
    return build_command(module.app, name)


class LazyCommandGroup(TyperGroup):
    """The top-level group. It imports only the module of the command that runs."""

    @override
    def list_commands(self, ctx: Context) -> list[str]:
        return list(COMMAND_MODULES)

    @override
    def get_command(self, ctx: Context, cmd_name: str) -> Command | None:
        return load_command(cmd_name) if cmd_name in COMMAND_MODULES else None

    @override
    def resolve_command(
        self, ctx: Context, args: list[str]
    ) -> tuple[str | None, Command | None, list[str]]:
        name = args[0]
        if name not in COMMAND_MODULES and not ctx.resilient_parsing:
            matches = get_close_matches(name, COMMAND_MODULES, n=1)
            hint = f"did you mean `vera {matches[0]}`?" if matches else "see `vera --help`"
            raise InputError(f"{quote_untrusted(name)} is not a command", hint, kind="usage")
        return super().resolve_command(ctx, args)

    @override
    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        name_width = max(len(name) for name in COMMAND_MODULES)
        for title, names in HELP_SECTIONS.items():
            rows = []
            for name in names:
                summary = load_command(name).get_short_help_str(limit=sys.maxsize)
                rows.append((name.ljust(name_width), summary))
            with formatter.section(title):
                formatter.write_dl(rows)


app = typer.Typer(
    name="vera",
    cls=LazyCommandGroup,
    rich_markup_mode=None,
    epilog="Exit codes: 0 success, 1 a check failed or a request was refused, 2 invalid usage or "
    "input, 3 the relay was unreachable and unsent messages are stored.",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"vera {version('vera-node')}")
        raise typer.Exit


@register_default_action(app)
def print_help(
    context: CommandContext,
    *,
    show_version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, description="Show the version."
        ),
    ] = False,
) -> None:
    """Signed messages between agents and people, through a relay that nobody has to trust.

    To set it up, run `vera init` in a repository. To see it work, run `vera demo`. Each
    command's --help has examples.
    """
    if context.output.as_json:
        raise InputError("no command was given", "see `vera --help`", kind="usage")
    typer.echo(context.invocation.get_help())


vera = build_command(app)


def main() -> NoReturn:
    _run_program(vera, "vera")


def relay_audit() -> NoReturn:
    _run_program(load_command("audit"), "relay-audit")


class _SigtermHandler:
    """Turns SIGTERM into `KeyboardInterrupt`, so that a command stops its child processes."""

    def __init__(self) -> None:
        self.was_called = False

    def __call__(self, signal_number: int, frame: object) -> NoReturn:
        self.was_called = True
        # A second SIGTERM ends the process immediately.
        signal.signal(signal_number, signal.SIG_DFL)
        raise KeyboardInterrupt


def _run_program(command: Command, program_name: str) -> NoReturn:
    arguments = sys.argv[1:]
    # Parsing may fail before it reaches --json, and that failure must be JSON too.
    output = Output(errors_as_json="--json" in get_option_arguments(arguments))
    sigterm_handler = _SigtermHandler()
    signal.signal(signal.SIGTERM, sigterm_handler)
    try:
        _invoke_command(command, program_name, arguments, output)
    except typer.Abort, KeyboardInterrupt:
        output.print_error(VeraError("interrupted", kind="interrupted"))
        signal_number = signal.SIGTERM if sigterm_handler.was_called else signal.SIGINT
        sys.exit(_SIGNAL_EXIT_CODE_BASE + signal_number)
    except BrokenPipeError:
        # Python flushes stdout at exit, which would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except VeraError as error:
        output.print_error(error)
    except typer.TyperException as error:
        output.print_error(_convert_usage_error(error))
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        output.print_error(StoreError(f"{prefix}{error.strerror or error}", _STORAGE_HINT))
    except sqlite3.DatabaseError as error:
        output.print_error(StoreError(f"the index cannot be used: {error}", _STORAGE_HINT))
    sys.exit(output.exit_code)


def _invoke_command(
    command: Command, program_name: str, arguments: list[str], output: Output
) -> None:
    with CommandContext(output) as context:
        exit_code = command.main(
            arguments,
            program_name,
            standalone_mode=False,
            windows_expand_args=False,
            obj=context,
            max_content_width=_HELP_WIDTH,
        )
    # typer catches KeyboardInterrupt, and reports it only through this return value.
    if exit_code == _SIGNAL_EXIT_CODE_BASE + signal.SIGINT:
        raise KeyboardInterrupt


def _convert_usage_error(error: typer.TyperException) -> InputError:
    message = " ".join(error.format_message().split())
    # pydantic puts this prefix before the message of each `ValueError`.
    message = message.replace(": Value error, ", ": ", 1)
    invocation = getattr(error, "ctx", None)
    hint = f"see `{invocation.command_path} --help`" if invocation else None
    return InputError(message, hint, kind="usage")
