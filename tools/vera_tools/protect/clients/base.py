"""What vera must know about a client in order to configure it."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from vera.errors import InputError
from vera.wire.canonical import Json
from vera_tools.hooks.command import (
    CLIENT_EVENT_NAMES,
    Client,
    HookEvent,
    build_hook_command,
    compute_client_timeout,
)
from vera_tools.mcp.client_config import SERVER_NAME
from vera_tools.protect.documents import SettingsDocument
from vera_tools.protect.entries import Entry, EntryKind
from vera_tools.protect.git import Project
from vera_tools.protect.model import Host, Problem, Protection, Scope


class ClientSettings(ABC):
    """The settings files of one client on `host`."""

    client: ClassVar[Client]
    title: ClassVar[str]
    programs: ClassVar[tuple[str, ...]]
    # The files and directories in a project through which a hook can be disabled.
    project_paths: ClassVar[tuple[str, ...]]
    # Whether every worktree runs the project hooks of the repository's main worktree.
    shares_project_hooks: ClassVar[bool] = False
    accepts_comments: ClassVar[bool] = False
    accepts_byte_order_mark: ClassVar[bool] = False

    user_directory: Path
    managed_directory: Path

    def __init__(self, host: Host) -> None:
        self.host = host

    @abstractmethod
    def get_hook_file(self, protection: Protection) -> Path: ...

    @abstractmethod
    def build_hook_entries(self, protection: Protection) -> Iterable[Entry]: ...

    @abstractmethod
    def build_server_entries(self, protection: Protection, argv: list[str]) -> Iterable[Entry]:
        """Return the entries that register the MCP server, which `argv` starts."""

    @abstractmethod
    def list_user_paths(self) -> list[Path]:
        """Return the user's files and directories through which a hook can be disabled."""

    def find_problems(self, protection: Protection, project: Project) -> Iterable[Problem]:
        """Return the settings that stop the hook of `protection` from running in `project`."""
        return []

    def is_worktree_guarded(self, worktree: Path) -> bool:
        """Return whether `worktree` runs the project hook of another worktree."""
        return self.shares_project_hooks

    def get_hook_root(self, project: Project) -> Path:
        return project.main_root if self.shares_project_hooks else project.root

    def _select_hook_file(
        self, protection: Protection, *, project: str, user: str, managed: str
    ) -> Path:
        if protection.project:
            return self.get_hook_root(protection.project) / project
        if protection.scope is Scope.MANAGED:
            return self.managed_directory / managed
        return self.user_directory / user

    def _iterate_hooks(self, protection: Protection) -> Iterator[tuple[HookEvent, str, str, int]]:
        """Yield each event, the client's name for it, its command, and its timeout in seconds."""
        for event, event_names in CLIENT_EVENT_NAMES[self.client].items():
            command = build_hook_command(protection.directory, self.client, event)
            timeout_seconds = compute_client_timeout(protection.wait_seconds, event)
            for event_name in event_names:
                yield event, event_name, command, timeout_seconds

    def _build_hook_entry(
        self, protection: Protection, event_name: str, item: Json, *, keeps_indexes: bool = False
    ) -> Entry:
        # The directory of all this admin's agents, as it appears in a quoted shell argument.
        marker = shlex.quote(f" {protection.directory.parent}/")[2:-1]
        path = self.get_hook_file(protection)
        return Entry(path, EntryKind.HOOK, ("hooks", event_name), item, marker, keeps_indexes)


def build_server_entry(path: Path, argv: list[str], **options: Json) -> Entry:
    """Return an entry in the `mcpServers` format, which most clients use."""
    server = {**options, "command": argv[0], "args": argv[1:]}
    return Entry(path, EntryKind.VALUE, ("mcpServers", SERVER_NAME), server)


def read_setting(path: Path, *keys: str) -> Json:
    """Return a value from a settings file, or None if the file is missing or invalid."""
    try:
        return SettingsDocument.from_file(path).get_value(*keys)
    except InputError:
        return None


def find_effective_setting(paths: Iterable[Path], *keys: str) -> tuple[Path | None, Json]:
    """Return the first of `paths` that sets `keys`, and its value."""
    for path in paths:
        if (value := read_setting(path, *keys)) is not None:
            return path, value
    return None, None


def describe_disabled_hooks(path: Path | None, setting: str) -> Problem:
    message = f"`{setting}` in {path} disables the hook"
    return Problem("hooks_disabled", message, f"delete that setting from {path}")
