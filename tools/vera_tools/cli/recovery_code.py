"""Shows and reads recovery codes."""

import sys

from vera import Node
from vera.errors import InputError, VeraError
from vera_tools.cli.context import CommandContext
from vera_tools.cli.passphrase import prompt_passphrase


def format_recovery_code(code: str) -> list[str]:
    return [
        "Your recovery code is shown only now:",
        "",
        f"  {code}",
        "",
        "Keep it away from this machine. Whoever has it can take over your key.",
    ]


def offer_recovery_code(context: CommandContext, node: Node) -> None:
    """At a terminal, ask whether to create a recovery code. A failure is only a warning."""
    if not sys.stdin.isatty() or context.output.as_json or node.keys.has_recovery_code():
        return
    question = "Create a recovery code, with which you can replace this key if you lose it?"
    if not context.confirm_action(question):
        return

    def show_code(code: str) -> None:
        context.output.print_result(None, format_recovery_code(code))

    try:
        node.keys.create_recovery_code(show_code=show_code)
    except VeraError as error:
        hint = f"run `{context.format_command('key recovery-code')}` later"
        context.output.print_warning(f"no recovery code was created: {error.message}", hint)


def read_recovery_code(context: CommandContext, file_name: str | None) -> str:
    """Return the text of `file_name`, or else ask for the code at the terminal."""
    if file_name is not None:
        return context.read_text(file_name)
    if not sys.stdin.isatty():
        raise InputError(
            "cannot ask for the recovery code: standard input is not a terminal",
            "run it at a terminal, or give --code-file",
        )
    return prompt_passphrase("Recovery code")
