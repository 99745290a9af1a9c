"""Reads passphrases from the terminal.

`typer.prompt` prints its prompt before it disables echo, so input sent right after the prompt
is displayed and then discarded. `getpass` does those two steps in the opposite order.
"""

lazy from getpass import getpass

import typer


def prompt_passphrase(label: str = "Passphrase") -> str:
    """Ask until the user enters a passphrase that is not empty."""
    while True:
        passphrase = getpass(f"{label}: ")
        if passphrase:
            return passphrase


def prompt_new_passphrase(*, allow_empty: bool = False) -> str:
    """Ask until the user enters the same passphrase twice, or with `allow_empty` none."""
    while True:
        label = "New passphrase"
        passphrase = getpass(f"{label}: ") if allow_empty else prompt_passphrase(label)
        if not passphrase or passphrase == prompt_passphrase("Repeat for confirmation"):
            return passphrase
        typer.echo("The two passphrases do not match.", err=True)
