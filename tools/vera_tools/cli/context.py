"""The state that every command receives: its node, its input files and its passphrase."""

import shlex
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

import typer

from vera import Node, allow_credentials
from vera.directory.node_directory import resolve_directory
from vera.directory.paths import has_identity
from vera.errors import InputError, VeraError
from vera.system import files
from vera.wire.canonical import Json
from vera.wire.strict_json import parse_strict_json
from vera_tools.cli.output import Output
from vera_tools.cli.passphrase import prompt_passphrase

# The file name that stands for standard input or standard output.
STANDARD_STREAM = "-"
# Any other command that creates a key was probably given the wrong directory.
_SETUP_COMMANDS = ("id", "join", "relay", "apply", "import", "recover")


class CommandContext:
    """A context manager that closes the node and the files that the command has opened."""

    invocation: typer.Context  # of the innermost command that has been parsed

    def __init__(self, output: Output) -> None:
        self.output = output
        self.directory: str | None = None  # the value of --dir
        self.passphrase_file: str | None = None
        self.allows_credentials = False  # the value of --allow-credentials
        self._node: Node | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.output.stop_progress()
        self._resources.close()

    def get_node(self) -> Node:
        """Return the node. The first call opens it, and creates its directory and key if needed."""
        if self._node is None:
            node = Node(
                self.directory, progress=self.output.show_progress, passphrase=self.read_passphrase
            )
            self._node = self._resources.enter_context(node)
        return self._node

    def disable_credential_check(self) -> None:
        """Apply --allow-credentials until the command ends."""
        # These commands sign what a model or a browser sends later, which no flag may exempt.
        if not {"mcp", "console"}.isdisjoint(self.invocation.command_path.split()[1:]):
            message = f"--allow-credentials does not apply to {self.invocation.command_path}"
            raise InputError(message, kind="usage")
        self._resources.enter_context(allow_credentials())

    def resolve_directory(self) -> Path:
        """Return the path of the node's directory, without creating it."""
        return resolve_directory(self.directory)

    def has_identity(self) -> bool:
        return has_identity(self.resolve_directory())

    def print_result(
        self, result: Json, lines: Iterable[str], error: VeraError | None = None
    ) -> None:
        """Call `Output.print_result`, then warn if the command has created a key unexpectedly."""
        self.output.print_result(result, lines, error)
        if error or self._node is None or not self._node.identity.is_new:
            return
        if self.invocation.command.name not in _SETUP_COMMANDS:
            self.output.print_warning(
                f"{self._node.directory} had no key, so it has a new one",
                "if you meant an existing node, check --dir and $VERA_DIR",
            )

    def format_command(self, arguments: str) -> str:
        """Return a command line that runs `vera` with `arguments` on the current node."""
        if self.directory is None:
            return f"vera {arguments}"
        return f"vera {arguments} --dir {_quote_argument(self.directory)}"

    def confirm_action(self, question: str) -> bool:
        """Prompt with `question`. Raises `InputError` if standard input is not a terminal."""
        if not sys.stdin.isatty():
            raise InputError(
                "this needs a person's confirmation", "run it at a terminal, or add --yes"
            )
        self.output.stop_progress()
        return typer.confirm(question, err=True)

    def prompt_text(self, label: str) -> str:
        self.output.stop_progress()
        return str(typer.prompt(label, err=True))

    def read_passphrase(self) -> str | None:
        """Return the passphrase from --passphrase-file or the terminal; None without either."""
        if self.passphrase_file is not None:
            return self.read_first_line(self.passphrase_file)
        if not sys.stdin.isatty():
            return None
        self.output.stop_progress()
        return prompt_passphrase()

    def unlock_for_reading(self, unlock: bool) -> None:
        """Decrypt a locked key only if `unlock` is true or --passphrase-file is given."""
        if unlock or self.passphrase_file:
            self.get_node().identity.load_signer()

    def read_first_line(self, file_name: str) -> str:
        line, _, _ = self.read_text(file_name).partition("\n")
        if not line:
            raise InputError(f"the first line of {describe_source(file_name)} is empty")
        return line

    def read_text(self, file_name: str) -> str:
        return files.decode_text(self.read_bytes(file_name))

    def read_json(self, file_name: str) -> Json:
        return parse_strict_json(self.read_bytes(file_name), describe_source(file_name))

    def read_bytes(self, file_name: str) -> bytes:
        return files.read_user_file(self.open_input(file_name), describe_source(file_name))

    def open_input(self, file_name: str) -> BinaryIO:
        """Open `file_name`, or standard input for `-`. It stays open until the command ends."""
        if file_name == STANDARD_STREAM:
            return sys.stdin.buffer
        try:
            return self._resources.enter_context(open(file_name, "rb"))
        except OSError as error:
            raise InputError(f"cannot read {file_name}: {error.strerror}") from None


def describe_source(file_name: str) -> str:
    """Return the name by which error messages refer to the input file `file_name`."""
    return "standard input" if file_name == STANDARD_STREAM else file_name


def _quote_argument(argument: str) -> str:
    if sys.platform == "win32":
        return f'"{argument}"' if " " in argument else argument
    return shlex.quote(argument)
