"""Commands that set and remove the passphrase of a node's key."""

import sys
from typing import Annotated

from vera.errors import InputError
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import make_option
from vera_tools.cli.passphrase import prompt_new_passphrase

app = create_app()


@register_command(app, "lock", "vera lock")
def lock_key(
    context: CommandContext,
    *,
    new_passphrase_file: Annotated[
        str | None,
        make_option("--new-passphrase-file", "FILE", "Use its first line instead of asking."),
    ] = None,
) -> None:
    """Encrypt the key with a passphrase, so that no agent can sign as you.

    On a locked key this changes the passphrase. Reading what is stored needs none.
    """
    identity = context.get_node().identity
    if not identity.is_locked:
        new_passphrase_file = new_passphrase_file or context.passphrase_file
    identity.load_signer()
    if new_passphrase_file is not None:
        passphrase = context.read_first_line(new_passphrase_file)
    elif sys.stdin.isatty():
        passphrase = prompt_new_passphrase()
    else:
        raise InputError(
            "cannot ask for a new passphrase: standard input is not a terminal",
            "run it at a terminal, or give --new-passphrase-file",
        )
    identity.lock_key(passphrase)
    summary = "The key is locked. Older backups still hold it in the clear."
    context.print_result({"locked": True}, [summary])


@register_command(app, "unlock", "vera unlock")
def unlock_key(context: CommandContext) -> None:
    """Remove the passphrase, and store the key unencrypted."""
    context.get_node().identity.unlock_key()
    context.print_result({"locked": False}, ["The key is no longer locked."])
