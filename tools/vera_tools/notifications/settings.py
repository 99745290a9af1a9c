"""`notify.json`: where a node's notices go. A target's URL is usually a secret."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from urllib.parse import urlsplit

from vera import limits
from vera.errors import InputError, StoreError
from vera.system import files
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import encode_indented
from vera.wire.strict_json import parse_strict_json
from vera.wire.url import normalize_relay_url
from vera.wire.validators import compute_digest

SETTINGS_FILE_NAME = "notify.json"
_FORMAT_VERSION = 1
_TARGET_ID_CHARS = 12


class TargetKind(StrEnum):
    WEBHOOK = "webhook"
    COMMAND = "command"
    APPRISE = "apprise"


@dataclass(frozen=True)
class Target:
    kind: TargetKind
    arguments: tuple[str, ...] = field(repr=False)  # A command line, or one URL.

    @property
    def id(self) -> str:
        return compute_digest([self.kind.value, list(self.arguments)])[:_TARGET_ID_CHARS]

    @property
    def label(self) -> str:
        """A description without credentials. In an apprise URL, even the host can be a token."""
        if self.kind is TargetKind.COMMAND:
            return f"command {Path(self.arguments[0]).name}"
        if self.kind is TargetKind.WEBHOOK:
            return f"webhook {urlsplit(self.arguments[0]).netloc}"
        return f"apprise {self.arguments[0].partition('://')[0]}"


@dataclass
class NoticeSettings:
    targets: list[Target] = field(default_factory=list)
    console_url: str | None = None  # The origin of the links in a notice.


def parse_command_target(command: str) -> Target:
    try:
        argv = shlex.split(command, posix=sys.platform != "win32")
    except ValueError as error:
        raise InputError(f"the command cannot be read: {error}", kind="usage") from None
    if not argv:
        raise InputError("the command is empty", kind="usage")
    # The service has another working directory and `PATH`.
    program = shutil.which(argv[0])
    if program is None:
        raise InputError(f"cannot find the program {quote_untrusted(argv[0])}", kind="usage")
    return Target(TargetKind.COMMAND, (os.path.abspath(program), *argv[1:]))


def parse_url_target(url: str) -> Target:
    """An `http` or `https` URL is a webhook. Every other scheme is one of apprise."""
    scheme, separator, _ = url.partition("://")
    if not separator or not scheme.isalnum():
        raise InputError("the URL must start with a scheme, such as https://", kind="usage")
    if scheme.lower() not in ("http", "https"):
        return Target(TargetKind.APPRISE, (url,))
    if not url.isascii() or not url.isprintable() or " " in url:
        raise InputError("a webhook's URL must be ASCII without spaces", kind="usage")
    _parse_origin(url)  # A webhook may have any path and query.
    return Target(TargetKind.WEBHOOK, (url,))


def parse_console_url(url: str) -> str:
    """Refuse a path, because the path of a loopback console's link is its secret."""
    origin = _parse_origin(url)
    url_parts = urlsplit(url)
    if url_parts.path.strip("/") or url_parts.query or url_parts.fragment:
        raise InputError("the console's URL must have no path", f"use {origin}", kind="usage")
    return origin


def read_settings(directory: Path) -> NoticeSettings:
    path = directory / SETTINGS_FILE_NAME
    try:
        fields = parse_strict_json(path.read_bytes(), str(path))
    except FileNotFoundError:
        return NoticeSettings()
    except InputError as error:
        raise StoreError(error.message, error.hint) from None
    try:
        files.require_format(path, fields["v"], _FORMAT_VERSION)
        targets = [_read_target(item["kind"], item["arguments"]) for item in fields["targets"]]
        console_url = fields["console_url"]
        return NoticeSettings(targets, parse_console_url(console_url) if console_url else None)
    except ValueError, LookupError, TypeError, AttributeError, InputError:
        message = f"{path} does not contain valid notice settings"
        raise StoreError(message, "correct it, or delete it and run `vera notify add`") from None


def has_notice_targets(directory: Path) -> bool:
    try:
        return bool(read_settings(directory).targets)
    except StoreError, OSError:
        return True  # The sending process reports the error.


@contextmanager
def edit_settings(directory: Path) -> Iterator[NoticeSettings]:
    """Yield the settings, and then store them in a file that only its owner can read."""
    with files.acquire_file_lock(directory / "notices.lock"):
        settings = read_settings(directory)
        yield settings
        if len(settings.targets) > limits.MAX_NOTICE_TARGETS:
            raise InputError(f"a node can have at most {limits.MAX_NOTICE_TARGETS} notice targets")
        targets = [
            {"kind": target.kind.value, "arguments": list(target.arguments)}
            for target in settings.targets
        ]
        document = {"v": _FORMAT_VERSION, "console_url": settings.console_url, "targets": targets}
        files.replace_file(directory / SETTINGS_FILE_NAME, encode_indented(document))


def _read_target(kind: str, arguments: list[str]) -> Target:
    if TargetKind(kind) is not TargetKind.COMMAND:
        [url] = arguments
        return parse_url_target(url)
    is_string_list = type(arguments) is list and all(type(item) is str for item in arguments)
    if not is_string_list or not arguments:
        raise ValueError("`arguments` is not a list of strings")
    return Target(TargetKind.COMMAND, tuple(arguments))


def _parse_origin(url: str) -> str:
    try:
        url_parts = urlsplit(url)
        return normalize_relay_url(f"{url_parts.scheme}://{url_parts.netloc}")
    except ValueError, InputError:
        # The messages of those errors are about relays, and can quote a token.
        message = "the URL must start with http:// or https:// and a host, and have no login"
        raise InputError(message, kind="usage") from None
