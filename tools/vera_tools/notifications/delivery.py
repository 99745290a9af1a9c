"""Sends one notice to one target. No error message contains a target's path or token."""

import asyncio
import logging
import os
import subprocess
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from vera import AsyncNode, InputError, VeraError, limits
from vera.sync.client.transport import Transport
from vera.system.process_groups import kill_process_group
from vera_tools.notifications.notice import Notice
from vera_tools.notifications.settings import Target, TargetKind

if TYPE_CHECKING:
    from apprise import Apprise


async def deliver_notice(node: AsyncNode, target: Target, notice: Notice) -> None:
    """Raise `VeraError` unless `target` accepts `notice`."""
    match target.kind:
        case TargetKind.COMMAND:
            await _run_command(target.arguments, notice)
        case TargetKind.WEBHOOK:
            await node.run(_post_webhook, target.arguments[0], notice)
        case TargetKind.APPRISE:
            await node.run(_send_with_apprise, target.arguments[0], notice)


def load_apprise_url(url: str) -> Apprise:
    """Raise `InputError` if apprise is not installed, or does not accept `url`."""
    try:
        from apprise import Apprise
    except ImportError:
        raise InputError(
            "a URL that is not http or https needs the package apprise",
            "install vera with the extra `notify`, or run `pipx inject vera-node apprise`",
            kind="missing_extra",
        ) from None
    # Its log records can quote a URL, and its results report every failure.
    apprise_logger = logging.getLogger("apprise")
    apprise_logger.propagate = False
    services = Apprise()
    if not services.add(url):
        hint = "see apprise's documentation for the form of that service's URL"
        raise InputError("apprise does not accept the URL", hint, kind="usage")
    return services


def _send_with_apprise(url: str, notice: Notice) -> None:
    services = load_apprise_url(url)
    if not services.notify(notice.text, title="vera", timeout=limits.MAX_RESPONSE_SECONDS):
        raise VeraError("the service was unreachable, or did not accept the notice")


async def _run_command(command: Sequence[str], notice: Notice) -> None:
    """Run `command` with the notice on stdin. Kill its group on timeout or cancellation."""
    try:
        # asyncio's own start can be cancelled, and then kills the command but not its children.
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            env=os.environ | {"VERA_NOTICE": notice.heading, "VERA_NOTICE_LINK": notice.links[0]},
        )
    except OSError as error:
        raise VeraError(f"it cannot start: {error.strerror}") from None
    try:
        async with asyncio.timeout(limits.MAX_RESPONSE_SECONDS):
            await asyncio.to_thread(process.communicate, notice.encode_json())
    except TimeoutError:
        raise VeraError(f"it did not exit within {limits.MAX_RESPONSE_SECONDS} s") from None
    finally:
        if process.returncode is None:
            kill_process_group(process.pid)
            process.wait()
    if process.returncode:
        raise VeraError(f"it exited with {process.returncode}")


def _post_webhook(url: str, notice: Notice) -> None:
    url_parts = urlsplit(url)
    path = url_parts.path or "/"
    if url_parts.query:
        path += f"?{url_parts.query}"
    headers = {"Content-Type": "application/json"}
    with closing(Transport(f"{url_parts.scheme}://{url_parts.netloc}")) as transport:
        try:
            response = transport.send_request(path, notice.encode_json(), headers)
        except VeraError as error:
            if error.kind != "redirect":
                raise
            # The transport's message quotes the new URL, which usually repeats the token.
            raise VeraError("it responded with a redirect, which vera does not follow") from None
    if response.status >= 400:
        raise VeraError(f"it responded with HTTP {response.status}")
