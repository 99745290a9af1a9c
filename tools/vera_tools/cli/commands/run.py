"""`vera run`: runs one command only with a council's approval."""

from dataclasses import replace
from typing import Annotated

from vera.errors import Denied
from vera.policy.config import GateConfig
from vera_tools.cli.context import CommandContext, describe_source
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import make_argument, make_option, make_wait_option
lazy from vera_tools.gate.command import run_guarded

_MAX_CHANGES_PRINTED = 10

app = create_app()


@register_command(app, "run", "vera run --config gate.toml -- kubectl apply -f production.yaml")
def run_command(
    context: CommandContext,
    *,
    config_file: Annotated[str, make_option("--config", "FILE", "The gate's TOML file.")],
    wait_seconds: Annotated[
        float | None, make_wait_option("How long to wait for votes. Default: wait_seconds.")
    ] = None,
    argv: Annotated[tuple[str, ...], make_argument("-- COMMAND", "The command to run.")],
) -> None:
    """Run one exact command once a council has approved it.

    The exit code is the command's. The file's [policy] decides by the command's arguments.
    Under [tools], list the program's name, or `run` for any program.
    """
    output = context.output
    config = GateConfig.from_toml(context.read_text(config_file), describe_source(config_file))
    if wait_seconds is not None:
        config = replace(config, wait_seconds=wait_seconds)
    latest_changes: list[str] = []

    def report_changes(changes: list[str]) -> None:
        nonlocal latest_changes
        latest_changes = changes
        summary = ", ".join(changes[:_MAX_CHANGES_PRINTED])
        if len(changes) > _MAX_CHANGES_PRINTED:
            summary += f" and {len(changes) - _MAX_CHANGES_PRINTED:,} more"
        output.print_warning(f"this needs a new vote. Changed since the last proposal: {summary}")

    try:
        exit_code = run_guarded(
            context.get_node(),
            config,
            argv,
            protected_paths=[config_file],
            stdout_to_stderr=output.as_json,
            on_change=report_changes,
        )
    except Denied as error:
        output.failure_fields = {
            "ran": False,
            "proposal": error.proposal,
            "changed": latest_changes,
        }
        raise
    context.print_result({"ok": exit_code == 0, "ran": True, "exit_code": exit_code}, [])
    output.exit_code = exit_code
