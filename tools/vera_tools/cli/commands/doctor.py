"""`vera doctor`: checks the set-up, and names the fix for each problem."""

from collections.abc import Iterator
from typing import Annotated

from vera.errors import Refused
from vera.text.escaping import escape_invisible
from vera.text.formatting import format_count
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import make_flag
from vera_tools.cli.tables import format_columns
lazy from vera_tools.protect.model import Host
lazy from vera_tools.setup.checks import Check, CheckStatus
lazy from vera_tools.setup.doctor import run_checks

app = create_app()


@register_command(app, "doctor", "vera doctor", "vera doctor --json")
def check_setup(
    context: CommandContext,
    *,
    test_approval: Annotated[
        bool,
        make_flag(
            "--test-approval",
            "Only print a line. The default policy holds it, so an agent can use it as a test.",
        ),
    ] = False,
) -> None:
    """Check the key, relay, council, policy and each agent's hook.

    It sends each hook an allowed and a denied call. Nothing is executed or proposed.
    """
    if test_approval:
        summary = "The test command ran. If an agent ran it without a vote, run `vera doctor`."
        context.print_result({"checks": []}, [summary])
        return
    checks = list(run_checks(context.resolve_directory(), Host()))
    failure_count = sum(check.status is CheckStatus.FAILED for check in checks)
    error = None
    if failure_count:
        error = Refused(f"{format_count(failure_count, 'check')} failed", kind="checks_failed")
    result = {"checks": [check.to_json() for check in checks]}
    context.print_result(result, format_columns(_build_rows(checks)), error)


def _build_rows(checks: list[Check]) -> Iterator[tuple[str, str, str]]:
    for check in checks:
        status = check.status.upper() if check.status is CheckStatus.FAILED else check.status
        subject = f"{check.name} {check.agent}" if check.agent else check.name
        yield status, subject, escape_invisible(check.message)
        if check.fix:
            yield "", "", f"fix: {escape_invisible(check.fix)}"
