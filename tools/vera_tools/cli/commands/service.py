"""`vera service`: keeps this directory's relay running in the background."""

from typing import Annotated

from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import ServicePortOption, make_argument, make_flag
from vera_tools.cli.tables import format_columns
lazy from vera_tools.setup.agents import update_relay_urls
lazy from vera_tools.setup.service import control

app = create_app()
service_app = add_group(
    app,
    "service",
    "Keep this directory's relay running in the background.",
    "vera service start",
    "vera service status",
    "vera service stop",
)


@register_command(
    service_app,
    "start",
    "vera service start",
    "vera service start --port 9000 -- --public-url https://relay.example",
)
def start_service(
    context: CommandContext,
    *,
    port: ServicePortOption = None,
    relay_options: Annotated[
        list[str] | None,
        make_argument("[-- OPTION...]", "Options of `vera relay`. They replace the stored ones."),
    ] = None,
    clear_options: Annotated[
        bool, make_flag("--clear-options", "Delete the stored options of `vera relay`.")
    ] = False,
) -> None:
    """Start the relay, restart it whenever it exits, and send this node's notices.

    For the default directory, systemd or launchd also starts it at each login.
    """
    node = context.get_node()
    status = control.start_service(
        node,
        port=port,
        relay_options=relay_options or ([] if clear_options else None),
        warn=context.output.print_warning,
    )
    update_relay_urls(node)
    context.print_result(status.to_json(), _format_status(status))


@register_command(service_app, "stop", "vera service stop")
def stop_service(context: CommandContext) -> None:
    """Stop the relay, also for later logins. Calls that need approval are then blocked."""
    directory = context.resolve_directory()
    was_running = control.stop_service(directory)
    summary = "The service is stopped." if was_running else "The service was not running."
    context.print_result(control.get_service_status(directory).to_json(), [summary])


@register_command(service_app, "status", "vera service status --json")
def show_service_status(context: CommandContext) -> None:
    """Show whether the relay is running."""
    status = control.get_service_status(context.resolve_directory())
    context.print_result(status.to_json(), _format_status(status))


def _format_status(status: control.ServiceStatus) -> list[str]:
    lines = [f"The service is {status.summary}"]
    if status.supervisor_pid is None:
        return lines
    rows = [
        ("process", str(status.supervisor_pid)),
        ("restarts", str(status.relay.restart_count)),
        ("notices", "sent" if status.is_sending_notices else "not sent; see `vera notify list`"),
        ("at login", f"started by {status.autostart}" if status.autostart else "not started"),
        ("log", str(status.log_path)),
    ]
    return lines + format_columns(rows)
