"""The options that the subcommands of `vera gate` share, and their parsing."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, override

from typer.core import TyperGroup

from vera.errors import InputError
from vera_tools.cli.declaration import get_option_arguments
from vera_tools.cli.options import make_argument, make_option
from vera_tools.gate.remote_server import parse_remote_server
from vera_tools.gate.server_target import ServerTarget

if TYPE_CHECKING:
    from typer._click import Context

DEFAULT_LISTEN_ADDRESS = "127.0.0.1:8790"
_FLAGS = ("--json", "--help", "--yes")

ConfigFileOption = Annotated[str, make_option("--config", "FILE", "The gate's TOML file.")]
ServerArgument = Annotated[
    tuple[str, ...], make_argument("-- COMMAND", "The command that starts the MCP server.")
]
UpstreamOption = Annotated[
    str | None,
    make_option("--upstream", "URL", "A remote server's URL, instead of a command."),
]
BearerOption = Annotated[
    str | None,
    make_option("--bearer-env", "VARIABLE", "The variable with a bearer token for --upstream."),
]
SecretHeaderOption = Annotated[
    tuple[str, ...],
    make_option("--header-env", "NAME=VARIABLE", "A secret header for --upstream. Repeatable."),
]
HeaderOption = Annotated[
    tuple[str, ...],
    make_option("--header", "NAME=VALUE", "A header for --upstream that voters see. Repeatable."),
]


class GateGroup(TyperGroup):
    """Makes `serve` the default subcommand, and lets options come before a subcommand."""

    @override
    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        if args in ([], ["-h"], ["--help"]):
            return super().parse_args(ctx, args)
        subcommand = "serve"
        arguments = _expand_bare_listen(args)
        index = self._find_subcommand(arguments)
        if index is not None:
            subcommand = arguments.pop(index)
        return super().parse_args(ctx, [subcommand, *arguments])

    def _find_subcommand(self, arguments: list[str]) -> int | None:
        """Return the index of the first subcommand name that is not the value of an option."""
        expects_value = False
        for index, argument in enumerate(get_option_arguments(arguments)):
            if argument in self.commands and not expects_value:
                return index
            is_flag = argument in _FLAGS
            expects_value = argument.startswith("--") and "=" not in argument and not is_flag
        return None


def _expand_bare_listen(arguments: list[str]) -> list[str]:
    """Add the default address to a bare --listen. typer does not support optional values."""
    expanded_arguments = list(arguments)
    for index, argument in enumerate(get_option_arguments(arguments)):
        is_last = index == len(arguments) - 1
        if argument == "--listen" and (is_last or arguments[index + 1].startswith("-")):
            expanded_arguments[index] = f"--listen={DEFAULT_LISTEN_ADDRESS}"
    return expanded_arguments


def parse_target(
    argv: Sequence[str],
    url: str | None,
    headers: Sequence[str],
    header_variables: Sequence[str],
    bearer_variable: str | None,
) -> ServerTarget | None:
    if url is None:
        if headers or header_variables or bearer_variable is not None:
            raise InputError(
                "--header, --header-env and --bearer-env need --upstream", kind="usage"
            )
        return ServerTarget(argv) if argv else None
    if argv:
        raise InputError("--upstream conflicts with a server's command", kind="usage")
    remote = parse_remote_server(url, headers, header_variables, bearer_variable, os.environ)
    return ServerTarget(remote=remote)


def require_target(target: ServerTarget | None) -> ServerTarget:
    if target is None:
        raise InputError("no server was given", "add -- COMMAND, or --upstream URL", kind="usage")
    return target
