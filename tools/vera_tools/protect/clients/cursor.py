"""Cursor's settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import override

from vera_tools.hooks.command import Client, HookEvent
from vera_tools.protect.clients.base import ClientSettings, build_server_entry
from vera_tools.protect.entries import Entry, EntryKind
from vera_tools.protect.model import Host, Protection

_HOOKS = "hooks.json"
_PROJECT_HOOKS = ".cursor/hooks.json"


class CursorSettings(ClientSettings):
    client = Client.CURSOR
    title = "Cursor"
    programs = ("cursor", "cursor-agent")
    project_paths = (_PROJECT_HOOKS,)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.user_directory = host.home / ".cursor"
        self.managed_directory = host.get_system_directory("cursor", "Cursor")

    @override
    def get_hook_file(self, protection: Protection) -> Path:
        return self._select_hook_file(
            protection, project=_PROJECT_HOOKS, user=_HOOKS, managed=_HOOKS
        )

    @override
    def build_hook_entries(self, protection: Protection) -> Iterator[Entry]:
        yield Entry(self.get_hook_file(protection), EntryKind.VERSION, ("version",), 1)
        for event, event_name, command, timeout_seconds in self._iterate_hooks(protection):
            handler = {"command": command, "timeout": timeout_seconds}
            if event is HookEvent.PRE_TOOL:
                handler["failClosed"] = True
            yield self._build_hook_entry(protection, event_name, handler)

    @override
    def build_server_entries(self, protection: Protection, argv: list[str]) -> Iterator[Entry]:
        project = protection.project
        directory = project.root / ".cursor" if project else self.user_directory
        yield build_server_entry(directory / "mcp.json", argv, type="stdio")

    @override
    def list_user_paths(self) -> list[Path]:
        return [self.user_directory / _HOOKS]
