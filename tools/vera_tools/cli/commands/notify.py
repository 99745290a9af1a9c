"""`vera notify`: where this node sends notices of waiting decisions."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Annotated
lazy import asyncio

from vera.errors import InputError, Refused, VeraError
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.wire.canonical import Json
from vera_tools.cli.context import STANDARD_STREAM, CommandContext
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import make_argument, make_option
from vera_tools.cli.output import configure_logging
from vera_tools.cli.tables import format_table
lazy from vera import AsyncNode
lazy from vera_relay.http.runner import run_service
lazy from vera_tools.notifications import Notifier, delivery, notice, settings
lazy from vera_tools.setup.service.state import ServiceFiles

_KEY_POLL_SECONDS = 1

app = create_app()
notify_app = add_group(
    app,
    "notify",
    "Get a notice of each decision that waits for you.",
    "vera notify add https://chat.example/hook",
    "vera notify test",
    "vera notify list",
)


@register_command(
    notify_app,
    "add",
    "vera notify add https://chat.example/hook",
    "vera notify add - < slack-url.txt",
    "vera notify add --command \"notify-send 'A decision waits'\"",
)
def add_target(
    context: CommandContext,
    *,
    url: Annotated[
        str | None, make_argument("URL", "A webhook, or a URL of apprise; - for stdin.")
    ] = None,
    command: Annotated[
        str | None, make_option("--command", "COMMAND", "Run it, without a shell.")
    ] = None,
) -> None:
    """Store a target, for `vera service` and `vera console` to send to."""
    if command is not None and url is None:
        target = settings.parse_command_target(command)
    elif url is not None and command is None:
        text = context.read_first_line(url) if url == STANDARD_STREAM else url
        target = settings.parse_url_target(text.strip())
    else:
        raise InputError("give either a URL or --command", kind="usage")
    if target.kind is settings.TargetKind.APPRISE:
        delivery.load_apprise_url(target.arguments[0])
    directory = context.get_node().directory
    with settings.edit_settings(directory) as stored:
        if target not in stored.targets:
            stored.targets.append(target)
    lines = [f"Added {target.id}: {escape_untrusted(target.label)}"]
    if not ServiceFiles(directory).is_running():
        start_command = context.format_command("service start")
        lines.append(f"To get notices with no console open, run `{start_command}`.")
    context.print_result(_serialize_target(target), lines)


@register_command(notify_app, "list", "vera notify list")
def list_targets(context: CommandContext) -> None:
    """List the stored targets, without their credentials."""
    stored = settings.read_settings(context.resolve_directory())
    rows = [(target.id, escape_untrusted(target.label)) for target in stored.targets]
    lines = format_table(("ID", "TARGET"), rows) or ["No targets. See `vera notify add --help`."]
    if stored.console_url:
        lines.append(f"Links start with {stored.console_url}")
    entries = list(map(_serialize_target, stored.targets))
    context.print_result({"targets": entries, "console_url": stored.console_url}, lines)


@register_command(notify_app, "remove", "vera notify remove 5c1e07d2a9b4")
def remove_target(
    context: CommandContext,
    *,
    target_id: Annotated[str, make_argument("ID", "From `vera notify list`.")],
) -> None:
    """Delete a stored target."""
    with settings.edit_settings(context.get_node().directory) as stored:
        remaining_targets = [target for target in stored.targets if target.id != target_id]
        if remaining_targets == stored.targets:
            message = f"no target has the id {quote_untrusted(target_id)}"
            raise InputError(message, "see `vera notify list`")
        stored.targets = remaining_targets
    context.print_result({"removed": target_id}, [f"Removed {target_id}"])


@register_command(notify_app, "link", "vera notify link https://approve.example.com")
def set_console_url(
    context: CommandContext,
    *,
    url: Annotated[str, make_argument("URL", 'The console\'s origin; "" for the default.')],
) -> None:
    """Set the console that a notice links to."""
    console_url = settings.parse_console_url(url) if url else None
    with settings.edit_settings(context.get_node().directory) as stored:
        stored.console_url = console_url
    line = f"Links start with {console_url or 'the address of the console'}"
    context.print_result({"console_url": console_url}, [line])


@register_command(notify_app, "test", "vera notify test")
def send_test_notice(context: CommandContext) -> None:
    """Send a test notice to each stored target, once."""
    stored = _read_required_settings(context)
    test_notice = notice.build_test_notice(stored.console_url or notice.DEFAULT_CONSOLE_URL)

    async def deliver_to_target(node: AsyncNode, target: settings.Target) -> dict[str, Json]:
        try:
            await delivery.deliver_notice(node, target, test_notice)
        except VeraError as error:
            return _serialize_target(target) | {"delivered": False, "error": error.message}
        return _serialize_target(target) | {"delivered": True, "error": None}

    async def deliver_to_all_targets() -> list[dict[str, Json]]:
        async with AsyncNode(context.directory) as node:
            return await asyncio.gather(*(deliver_to_target(node, item) for item in stored.targets))

    entries = asyncio.run(deliver_to_all_targets())
    lines = [f"{item['id']} {item['target']}: {item['error'] or 'delivered'}" for item in entries]
    error = None
    if not all(item["delivered"] for item in entries):
        error = Refused("a target did not accept the notice", kind="not_delivered")
    context.print_result({"targets": entries}, lines, error)


@register_command(notify_app, "run", "vera notify run")
def run_notifier(context: CommandContext) -> None:
    """Send notices until stopped, as `vera service` does. Needs no passphrase."""
    _read_required_settings(context)

    identity = context.get_node().identity

    async def stop_after_key_change(stop: Callable[[], None]) -> None:
        with suppress(VeraError, OSError):
            while True:
                await asyncio.sleep(_KEY_POLL_SECONDS)
                identity.check_unchanged()
        stop()

    @asynccontextmanager
    async def send_notices(stop: Callable[[], None]) -> AsyncIterator[None]:
        async with AsyncNode(context.directory) as node, Notifier().run_in_background(node):
            task = asyncio.create_task(stop_after_key_change(stop))
            yield
            task.cancel()

    configure_logging()
    run_service(
        send_notices, lambda _: context.print_result({"running": True}, ["Sending notices."])
    )
    # A retired key cannot read the relay. The service restarts this command with the successor.
    identity.check_unchanged()


def _read_required_settings(context: CommandContext) -> settings.NoticeSettings:
    stored = settings.read_settings(context.resolve_directory())
    if not stored.targets:
        raise InputError("no notice target is stored", "see `vera notify add --help`")
    return stored


def _serialize_target(target: settings.Target) -> dict[str, Json]:
    return {"id": target.id, "kind": target.kind.value, "target": escape_untrusted(target.label)}
