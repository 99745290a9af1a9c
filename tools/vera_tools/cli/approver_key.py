"""Locks the key of a member of the domain `human`, so that no agent can cast that vote."""

import sys

from vera.directory.identity import Identity
from vera.errors import Refused
from vera.governance.service import is_key_exposed
from vera_tools.cli.context import CommandContext
from vera_tools.cli.passphrase import prompt_new_passphrase


def lock_approver_key(context: CommandContext, identity: Identity) -> None:
    """Lock `identity`, which has or is about to have a seat in the domain `human`.

    Raises `Refused` if the key needs locking and no passphrase can be read.
    """
    if not is_key_exposed(identity):
        return
    reason = "this key votes for a person, and any program of this user could read it"
    if context.passphrase_file is not None:
        passphrase = context.read_first_line(context.passphrase_file)
    elif sys.stdin.isatty():
        context.output.print_notice(f"{reason.capitalize()}. Choose a passphrase to lock it.")
        passphrase = prompt_new_passphrase()
    else:
        lock_command = context.format_command("lock")
        hint = f"its owner must lock it, by running `{lock_command}` at a terminal"
        raise Refused(f"nothing was signed: {reason}", hint, kind="key_unlocked")
    identity.lock_key(passphrase)
    context.output.print_notice("The key is now locked. Signing asks for this passphrase.")
