"""Claude Code's settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import override

from vera.wire.canonical import Json
from vera_tools.hooks.command import Client, HookEvent
from vera_tools.mcp.client_config import SERVER_NAME
from vera_tools.protect.clients.base import (
    ClientSettings,
    build_server_entry,
    describe_disabled_hooks,
    find_effective_setting,
)
from vera_tools.protect.entries import Entry, EntryKind
from vera_tools.protect.git import Project
from vera_tools.protect.model import Host, Problem, Protection, Scope

_LOCAL_SETTINGS = ".claude/settings.local.json"
_SHARED_SETTINGS = ".claude/settings.json"
_MANAGED_SETTINGS = "managed-settings.json"
# A headless run (`claude -p`, or an SDK) does not exit while a background hook is waiting.
_EXIT_IF_HEADLESS = (
    'case "$CLAUDE_CODE_SESSION_ATTENDED,$CLAUDE_CODE_ENTRYPOINT" in 0,*|*,sdk*) exit 0;; esac'
)


class ClaudeCodeSettings(ClientSettings):
    client = Client.CLAUDE_CODE
    title = "Claude Code"
    programs = ("claude",)
    project_paths = (_LOCAL_SETTINGS, _SHARED_SETTINGS)
    shares_project_hooks = True
    accepts_byte_order_mark = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.user_directory = host.get_path("CLAUDE_CONFIG_DIR", host.home / ".claude")
        self.managed_directory = host.get_system_directory("claude-code", "ClaudeCode")
        self._state_file = host.get_path("CLAUDE_CONFIG_DIR", host.home) / ".claude.json"

    @override
    def get_hook_file(self, protection: Protection) -> Path:
        return self._select_hook_file(
            protection, project=_LOCAL_SETTINGS, user="settings.json", managed=_MANAGED_SETTINGS
        )

    @override
    def build_hook_entries(self, protection: Protection) -> Iterator[Entry]:
        for event, event_name, command, timeout_seconds in self._iterate_hooks(protection):
            handler: Json = {"type": "command", "command": command, "timeout": timeout_seconds}
            if event is HookEvent.PRE_TOOL:
                handler["onFailure"] = "block"
            if event is HookEvent.WAKE:
                handler |= {"command": f"{_EXIT_IF_HEADLESS}; {command}", "asyncRewake": True}
            yield self._build_hook_entry(protection, event_name, {"hooks": [handler]})

    @override
    def build_server_entries(self, protection: Protection, argv: list[str]) -> Iterator[Entry]:
        if protection.project is None:
            # `managed-mcp.json` would disable every other server.
            yield build_server_entry(self._state_file, argv, type="stdio")
            return
        # Claude Code's "local" scope is shared between worktrees, so it cannot separate keys.
        root = protection.project.root
        yield build_server_entry(root / ".mcp.json", argv, type="stdio")
        yield Entry(root / _LOCAL_SETTINGS, EntryKind.ITEM, ("enabledMcpjsonServers",), SERVER_NAME)

    @override
    def list_user_paths(self) -> list[Path]:
        names = ("settings.json", "settings.local.json", "remote-settings.json")
        return [self._state_file, *(self.user_directory / name for name in names)]

    @override
    def find_problems(self, protection: Protection, project: Project) -> Iterator[Problem]:
        # Both lists are in order of precedence.
        drop_in_files = (self.managed_directory / "managed-settings.d").glob("*.json")
        layers = [*sorted(drop_in_files, reverse=True), self.managed_directory / _MANAGED_SETTINGS]
        if protection.scope is not Scope.MANAGED:
            path, is_managed_only = find_effective_setting(layers, "allowManagedHooksOnly")
            if is_managed_only:
                message = f"`allowManagedHooksOnly` in {path} disables the hook"
                yield Problem("hooks_disabled", message, "protect the client with --scope managed")
            layers += [
                project.main_root / _LOCAL_SETTINGS,
                project.root / _LOCAL_SETTINGS,
                project.root / _SHARED_SETTINGS,
                self.user_directory / "settings.json",
            ]
        path, is_disabled = find_effective_setting(layers, "disableAllHooks")
        if is_disabled:
            yield describe_disabled_hooks(path, "disableAllHooks")
