"""The command that an agent's client runs to check for new messages."""

from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.hooks.mail import format_counts

app = create_app()


@register_command(app, "hook", "vera hook --dir ./agent")
def print_waiting_counts(context: CommandContext) -> None:
    """Print one line of counts if messages or votes are waiting.

    It prints no peer's text. If it cannot sync, it says so and still exits with 0.
    """
    node = context.get_node()
    sync_error = node.sync_if_joined().pull_error
    counts = node.count_waiting()
    line = format_counts(counts, sync_error)
    context.print_result(counts._asdict() | {"synced": not sync_error}, [line] if line else [])
