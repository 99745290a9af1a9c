"""The option `--code-file` of the commands that sign an amendment or a ballot."""

from typing import Annotated

from vera.errors import InputError
from vera.wire.keys import Signer
from vera_tools.cli.context import CommandContext
from vera_tools.cli.options import make_option
lazy from vera.trust.recovery_code import RecoveryCode

CodeFileOption = Annotated[
    str | None,
    make_option("--code-file", "FILE", "For an amendment: sign with this recovery code."),
]


def read_recovery_signer(
    context: CommandContext, code_file: str | None, *, push: bool = True
) -> Signer | None:
    if code_file is None:
        return None
    if not push:
        raise InputError("--code-file needs the relay, so it cannot be used with --no-push")
    return RecoveryCode.from_text(context.read_text(code_file)).derive_signer()
