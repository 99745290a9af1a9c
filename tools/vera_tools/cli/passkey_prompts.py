"""The terminal's part of an enrollment: showing the link, comparing the code, and a first vote."""

import io
import os
import sys
import threading
lazy import asyncio
lazy import webbrowser

lazy import segno

from vera import limits
from vera.council.passkeys import Passkey
from vera.errors import Refused
from vera_tools.cli.context import CommandContext
lazy from vera import AsyncNode
lazy from vera_tools.console.enrollment import SeatDescription, register_on_localhost
lazy from vera_tools.console.localhost import get_origin_port
lazy from vera_tools.console.server import serve_console
lazy from vera_tools.console.viewer import build_card_path
lazy from vera_tools.notifications import Notifier

_CODE_GROUP_CHARS = 4
# A camera needs dark modules on a light background, whatever the terminal's theme.
_WHITE_ON_BLACK = "\x1b[97;40m"
_RESET_COLORS = "\x1b[0m"
_VALIDITY = f"It works once, for {limits.MAX_ENROLLMENT_MS // limits.MINUTE_MS} minutes."


def register_local_passkey(context: CommandContext, seat: SeatDescription, port: int) -> Passkey:
    def show_link(link: str) -> None:
        context.output.print_notice(f"Create the passkey at this link. {_VALIDITY}\n  {link}")
        # Without a display, `webbrowser` would start a text browser on this terminal.
        has_display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
        if has_display and sys.stdin.isatty():
            threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()

    return asyncio.run(register_on_localhost(seat, port, show_link))


def serve_card_until_enter(context: CommandContext, proposal_digest: str, passkey: Passkey) -> None:
    """Run the console at the origin of `passkey`, and link to the card of `proposal_digest`."""

    async def serve_card() -> None:
        node = AsyncNode(context.directory, passphrase=context.read_passphrase)
        port = get_origin_port(passkey.origin)
        async with serve_console(node, port, Notifier(), uses_passkey=True) as console_link:
            link = console_link + build_card_path(proposal_digest)
            # No browser is started: other users could read the link's secret in its arguments.
            context.output.print_notice(f"It is stopped. Vote here, then press Enter.\n  {link}")
            await _wait_for_line()

    asyncio.run(serve_card())


def show_qr_code(context: CommandContext, link: str) -> None:
    if sys.stderr.isatty():
        drawing = io.StringIO()
        segno.make_qr(link).terminal(drawing, compact=True)
        for line in drawing.getvalue().splitlines():
            context.output.print_notice(f"{_WHITE_ON_BLACK}{line}{_RESET_COLORS}")
    context.output.print_notice(f"Open this link on the phone. {_VALIDITY}\n  {link}")


def confirm_code(context: CommandContext, passkey: Passkey) -> None:
    """Raise `Refused` if the person sees another code: whoever opens the link first can use it."""
    code = passkey.fingerprint
    starts = range(0, len(code), _CODE_GROUP_CHARS)
    groups = " ".join(code[start : start + _CODE_GROUP_CHARS] for start in starts)
    context.output.print_notice(f"\nA passkey was created. Its code is\n  {groups}")
    if not context.confirm_action("Does the owner's browser show the same code?"):
        raise Refused(
            "the passkey was discarded, because someone else may have used the link",
            "run the command again for a new link",
            kind="declined",
        )


async def _wait_for_line() -> None:
    """Unlike `input` on a thread, this does not delay the exit after Ctrl+C."""
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(sys.stdin, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(sys.stdin)
    sys.stdin.readline()
