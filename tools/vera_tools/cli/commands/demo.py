"""The command that runs the demo."""

import sys

import typer

from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
lazy from vera_tools.demo import run_demo
lazy from vera_tools.setup.demo_step import show_protected_agent

app = create_app()


@register_command(app, "demo", "vera demo")
def show_demo(context: CommandContext) -> None:
    """Run real relays, agents and a hook in a temporary directory."""

    def print_line(line: str) -> None:
        if not context.output.as_json:
            typer.echo(line)

    first_step = None if sys.platform == "win32" else show_protected_agent  # Hooks need POSIX.
    context.print_result({"steps": run_demo(print_line, first_step)}, [])
