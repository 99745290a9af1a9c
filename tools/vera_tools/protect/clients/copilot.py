"""GitHub Copilot CLI's settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import override

from vera_tools.hooks.command import Client
from vera_tools.protect.clients.base import (
    ClientSettings,
    build_server_entry,
    describe_disabled_hooks,
    find_effective_setting,
    read_setting,
)
from vera_tools.protect.entries import Entry, EntryKind
from vera_tools.protect.git import Project
from vera_tools.protect.model import Host, Problem, Protection, Scope

_PROJECT_HOOKS = ".github/hooks/vera.json"
# In order of precedence. Copilot reads Claude Code's project settings too.
_PROJECT_SETTINGS = (
    ".github/copilot/settings.local.json",
    ".github/copilot/settings.json",
    ".claude/settings.local.json",
    ".claude/settings.json",
)


class CopilotSettings(ClientSettings):
    client = Client.COPILOT
    title = "Copilot CLI"
    programs = ("copilot",)
    # Another hook file could replace a call's arguments after vera has allowed it.
    project_paths = (".github/hooks", *_PROJECT_SETTINGS)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.user_directory = host.get_path("COPILOT_HOME", host.home / ".copilot")
        self.managed_directory = host.get_system_directory("github-copilot")

    @override
    def get_hook_file(self, protection: Protection) -> Path:
        return self._select_hook_file(
            protection, project=_PROJECT_HOOKS, user="hooks/vera.json", managed="policy.d/vera.json"
        )

    @override
    def build_hook_entries(self, protection: Protection) -> Iterator[Entry]:
        yield Entry(self.get_hook_file(protection), EntryKind.VERSION, ("version",), 1)
        for _, event_name, command, timeout_seconds in self._iterate_hooks(protection):
            handler = {"type": "command", "bash": command, "timeoutSec": timeout_seconds}
            yield self._build_hook_entry(protection, event_name, handler)

    @override
    def build_server_entries(self, protection: Protection, argv: list[str]) -> Iterator[Entry]:
        path = self.user_directory / "mcp-config.json"
        if protection.project:
            path = protection.project.root / ".github" / "mcp.json"
        yield build_server_entry(path, argv, type="stdio", tools=["*"])

    @override
    def list_user_paths(self) -> list[Path]:
        return [self.user_directory / name for name in ("hooks", "settings.json", "config.json")]

    @override
    def find_problems(self, protection: Protection, project: Project) -> Iterator[Problem]:
        if protection.scope is Scope.MANAGED:
            return
        hook_file = self.get_hook_file(protection)
        if read_setting(hook_file, "disableAllHooks"):
            yield describe_disabled_hooks(hook_file, "disableAllHooks")
        layers = [project.root / name for name in _PROJECT_SETTINGS]
        layers.append(self.user_directory / "settings.json")
        path, is_disabled = find_effective_setting(layers, "disableAllHooks")
        if is_disabled:
            yield describe_disabled_hooks(path, "disableAllHooks")
