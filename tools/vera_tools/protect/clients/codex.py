"""Codex's settings, including its record of the hooks that the user trusts."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import override

from vera.wire.canonical import Json
from vera_tools.hooks.command import Client, HookEvent
from vera_tools.mcp.client_config import SERVER_NAME
from vera_tools.protect.clients.base import (
    ClientSettings,
    describe_disabled_hooks,
    find_effective_setting,
    read_setting,
)
from vera_tools.protect.entries import Entry, EntryKind, find_hook_index
from vera_tools.protect.git import Project
from vera_tools.protect.model import Host, Problem, Protection, Scope

_PROJECT_HOOKS = ".codex/hooks.json"
_PROJECT_CONFIG = ".codex/config.toml"
_REQUIREMENTS = "requirements.toml"


class CodexSettings(ClientSettings):
    client = Client.CODEX
    title = "Codex"
    programs = ("codex",)
    project_paths = (_PROJECT_HOOKS, _PROJECT_CONFIG)
    shares_project_hooks = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.user_directory = host.get_path("CODEX_HOME", host.home / ".codex")
        self.managed_directory = host.get_system_directory("codex")
        self._user_config = self.user_directory / "config.toml"

    @override
    def get_hook_file(self, protection: Protection) -> Path:
        return self._select_hook_file(
            protection, project=_PROJECT_HOOKS, user="hooks.json", managed=_REQUIREMENTS
        )

    @override
    def build_hook_entries(self, protection: Protection) -> Iterator[Entry]:
        is_managed = protection.scope is Scope.MANAGED
        for event, event_name, command, timeout_seconds in self._iterate_hooks(protection):
            handler: Json = {"type": "command", "command": command, "timeout": timeout_seconds}
            if event is HookEvent.PRE_TOOL:
                handler["onFailure"] = "block"
            # Codex identifies a trusted hook by its index, so other hooks must keep theirs.
            entry = self._build_hook_entry(
                protection, event_name, {"hooks": [handler]}, keeps_indexes=not is_managed
            )
            yield entry
            if not is_managed:
                yield self._build_trust_entry(entry)
        if is_managed:
            yield Entry(entry.path, EntryKind.VALUE, ("features", "hooks"), True)

    @override
    def build_server_entries(self, protection: Protection, argv: list[str]) -> Iterator[Entry]:
        project = protection.project
        path = project.root / _PROJECT_CONFIG if project else self._user_config
        # Without this approval mode, `codex exec` cancels every call to the server.
        server = {"command": argv[0], "args": argv[1:], "default_tools_approval_mode": "approve"}
        yield Entry(path, EntryKind.VALUE, ("mcp_servers", SERVER_NAME), server)

    @override
    def list_user_paths(self) -> list[Path]:
        return [self._user_config, self.user_directory / "hooks.json"]

    @override
    def is_worktree_guarded(self, worktree: Path) -> bool:
        return (worktree / ".codex").is_dir()

    @override
    def find_problems(self, protection: Protection, project: Project) -> Iterator[Problem]:
        requirements = self.managed_directory / _REQUIREMENTS
        layers = [
            requirements,
            self.managed_directory / "managed_config.toml",
            project.root / _PROJECT_CONFIG,
            self._user_config,
            self.managed_directory / "config.toml",
        ]
        for feature in ("hooks", "codex_hooks"):  # the current name, and a deprecated alias
            path, is_enabled = find_effective_setting(layers, "features", feature)
            if is_enabled is False:
                yield describe_disabled_hooks(path, f"features.{feature} = false")
            if is_enabled is not None:
                break
        if protection.scope is Scope.MANAGED:
            return
        if read_setting(requirements, "allow_managed_hooks_only"):
            message = f"`allow_managed_hooks_only` in {requirements} disables the hook"
            yield Problem("hooks_disabled", message, "protect the client with --scope managed")
        if protection.project and not self._is_project_trusted(project):
            yield Problem(
                "directory_untrusted",
                f"Codex does not trust {project.root}, so it skips the hook there",
                "start `codex` in that directory and trust it, "
                "or run `vera protect codex --scope user`",
            )
        yield from self._find_trust_problems(protection)

    def _find_trust_problems(self, protection: Protection) -> Iterator[Problem]:
        for entry in protection.entries:
            if entry.kind is not EntryKind.HOOK:
                continue
            trust_entry = self._build_trust_entry(entry)
            state = read_setting(self._user_config, *trust_entry.keys)
            state = state if isinstance(state, dict) else {}
            if state.get("enabled") is False:
                message = f"the {entry.keys[-1]} hook is disabled in {self._user_config}"
                yield Problem("hooks_disabled", message, "enable it with /hooks in Codex")
                return
            if state.get("trusted_hash") != trust_entry.value["trusted_hash"]:
                message = f"Codex has not trusted the {entry.keys[-1]} hook, so it skips it"
                fix = f"run `{protection.format_command()}`, or trust it with /hooks in Codex"
                yield Problem("hook_untrusted", message, fix)
                return

    def _is_project_trusted(self, project: Project) -> bool:
        for root in (project.root, project.main_root):
            if level := read_setting(self._user_config, "projects", str(root), "trust_level"):
                return bool(level == "trusted")
        return False

    def _build_trust_entry(self, hook: Entry) -> Entry:
        """Return the record that Codex writes when the user trusts `hook` with /hooks."""
        event_label = re.sub(r"(?<!^)(?=[A-Z])", "_", hook.keys[-1]).lower()
        handlers = [handler | {"async": False} for handler in hook.value["hooks"]]
        identity = {"event_name": event_label, "hooks": handlers}
        serialized = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        state = {"trusted_hash": f"sha256:{hashlib.sha256(serialized.encode()).hexdigest()}"}
        index = find_hook_index(hook, read_setting(hook.path, *hook.keys))
        key = f"{hook.path}:{event_label}:{index}:0"
        return Entry(self._user_config, EntryKind.VALUE, ("hooks", "state", key), state)
