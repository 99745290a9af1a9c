"""The command that serves the console."""

import shlex
import sys
from typing import Annotated
from urllib.parse import urlsplit

from vera import limits
from vera.errors import InputError
from vera.wire.url import normalize_relay_url
from vera_tools.cli.approver_key import lock_approver_key
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import TrustedProxiesOption, make_duration_option, make_option
from vera_tools.cli.origins import parse_origin
from vera_tools.cli.output import configure_logging
lazy from vera import AsyncNode
lazy from vera_relay.http.runner import run_service
lazy from vera_tools.console.localhost import (
    DEFAULT_CONSOLE_PORT,
    get_origin_port,
    is_localhost_origin,
    list_pinned_ports,
)
lazy from vera_tools.console.server import serve_console
lazy from vera_tools.console.team_server import TeamSettings, serve_team_console
lazy from vera_tools.console.team_viewer import check_viewer_key
lazy from vera_tools.notifications import Notifier

app = create_app()


@register_command(
    app,
    "console",
    "vera console",
    "vera console --notify-url https://chat.example/hook",
    "vera console --origin https://approve.example --trusted-proxy 127.0.0.1",
)
def run_console(
    context: CommandContext,
    *,
    port: Annotated[
        int | None,
        make_option(
            "--port",
            "PORT",
            "The port to bind; 0 picks a free one. Default: your passkey's, else 8789.",
            min=0,
            max=65535,
        ),
    ] = None,
    origin: Annotated[
        str | None,
        make_option("--origin", "URL", "Serve a team at this address, behind passkey sign-in."),
    ] = None,
    host: Annotated[
        str | None,
        make_option("--host", "ADDRESS", "With --origin: the address to bind. Default: 127.0.0.1."),
    ] = None,
    trusted_proxies: TrustedProxiesOption = (),
    session_ms: Annotated[
        int | None,
        make_duration_option("--session", "With --origin: how long a sign-in lasts. Default: 12h."),
    ] = None,
    notify_command: Annotated[
        str | None,
        make_option("--notify-command", "COMMAND", "Run it, without a shell, for a new decision."),
    ] = None,
    notify_url: Annotated[
        str | None,
        make_option(
            "--notify-url", "URL", "POST to it for a new decision.", envvar="VERA_NOTIFY_URL"
        ),
    ] = None,
) -> None:
    """Serve a local web page for voting, reading and administration."""
    notifier = _create_notifier(notify_command, notify_url)
    if origin is not None:
        settings = _build_team_settings(origin, host, port, trusted_proxies, session_ms)
        _run_team_console(context, settings, notifier)
    elif host is not None or trusted_proxies or session_ms is not None:
        raise InputError("--host, --trusted-proxy and --session need --origin", kind="usage")
    else:
        _run_loopback_console(context, port, notifier)


def _run_loopback_console(context: CommandContext, port: int | None, notifier: Notifier) -> None:
    async_node = AsyncNode(context.directory, passphrase=context.read_passphrase)
    node = async_node.blocking
    if node.councils.has_human_seat():
        lock_approver_key(context, node.identity)
    node.identity.load_signer()
    pinned_ports = list_pinned_ports(node)
    if port is None:
        port = pinned_ports[0] if pinned_ports else DEFAULT_CONSOLE_PORT
    elif pinned_ports and port not in pinned_ports:
        message = f"your passkey works only on port {pinned_ports[0]}, so it cannot vote here"
        context.output.print_warning(message, "omit --port")

    def print_link(link: str) -> None:
        lines = [
            f"The console is at {link}",
            "Whoever has this link can sign as you until you stop it.",
        ]
        if pinned_ports and not node.councils.has_human_seat():
            lines[-1] = "Whoever has this link can use your key. A vote needs your passkey."
        context.print_result({"url": link}, lines)

    configure_logging()
    server = serve_console(async_node, port, notifier, uses_passkey=bool(pinned_ports))
    run_service(lambda stop_event: server, print_link)


def _build_team_settings(
    origin: str,
    host: str | None,
    port: int | None,
    trusted_proxies: tuple[str, ...],
    session_ms: int | None,
) -> TeamSettings:
    origin = parse_origin(origin)
    if port is None:
        port = get_origin_port(origin) if is_localhost_origin(origin) else DEFAULT_CONSOLE_PORT
    session_ms = session_ms or limits.DEFAULT_SESSION_MS
    if session_ms > limits.MAX_SESSION_MS:
        raise InputError(f"--session must be at most {limits.MAX_SESSION_MS // limits.DAY_MS}d")
    return TeamSettings(origin, host or "127.0.0.1", port, frozenset(trusted_proxies), session_ms)


def _run_team_console(context: CommandContext, settings: TeamSettings, notifier: Notifier) -> None:
    async_node = AsyncNode(context.directory, passphrase=context.read_passphrase)
    node = async_node.blocking
    node.identity.load_signer()
    if sync_error := node.sync_if_joined(push=False).pull_error:
        context.output.print_warning(sync_error.message, sync_error.hint)
    check_viewer_key(node)
    if not settings.trusted_proxies and not is_localhost_origin(settings.origin):
        context.output.print_warning(
            "all visitors behind the proxy share one rate limit, so one can delay every sign-in",
            "give the proxy's address with --trusted-proxy",
        )

    def print_addresses(listen_url: str) -> None:
        lines = [f"The console is at {settings.origin}/", f"It listens on {listen_url}."]
        context.print_result({"url": f"{settings.origin}/", "listen_url": listen_url}, lines)

    configure_logging()
    server = serve_team_console(async_node, settings, notifier)
    run_service(lambda stop_event: server, print_addresses)


def _create_notifier(command: str | None, url: str | None) -> Notifier:
    try:
        argv = shlex.split(command or "", posix=sys.platform != "win32")
        if url:
            # Only the origin is validated, since a webhook may have any path and query.
            url_parts = urlsplit(url)
            normalize_relay_url(f"{url_parts.scheme}://{url_parts.netloc}")
    except ValueError as error:
        raise InputError(f"a --notify option cannot be read: {error}", kind="usage") from None
    return Notifier(argv, url)
