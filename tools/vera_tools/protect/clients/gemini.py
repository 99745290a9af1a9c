"""Gemini CLI's settings."""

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

_SETTINGS = "settings.json"
_PROJECT_SETTINGS = ".gemini/settings.json"


class GeminiSettings(ClientSettings):
    client = Client.GEMINI
    title = "Gemini CLI"
    programs = ("gemini",)
    project_paths = (_PROJECT_SETTINGS, ".gemini/.env")
    accepts_comments = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.user_directory = host.get_path("GEMINI_CLI_HOME", host.home) / ".gemini"
        self.managed_directory = host.get_system_directory("gemini-cli", "GeminiCli")
        self._system_settings = host.get_path(
            "GEMINI_CLI_SYSTEM_SETTINGS_PATH", self.managed_directory / _SETTINGS
        )
        self._system_defaults = host.get_path(
            "GEMINI_CLI_SYSTEM_DEFAULTS_PATH",
            self._system_settings.with_name("system-defaults.json"),
        )
        self._trust_file = host.get_path(
            "GEMINI_CLI_TRUSTED_FOLDERS_PATH", self.user_directory / "trustedFolders.json"
        )

    @override
    def get_hook_file(self, protection: Protection) -> Path:
        return self._select_hook_file(
            protection,
            project=_PROJECT_SETTINGS,
            user=_SETTINGS,
            managed=str(self._system_settings),
        )

    @override
    def build_hook_entries(self, protection: Protection) -> Iterator[Entry]:
        # A handler without a name is identified by its command, so `hooksConfig.disabled` cannot
        # match it by accident.
        for _, event_name, command, timeout_seconds in self._iterate_hooks(protection):
            handler = {"type": "command", "command": command, "timeout": timeout_seconds * 1000}
            yield self._build_hook_entry(protection, event_name, {"hooks": [handler]})
        if protection.scope is Scope.MANAGED:
            yield Entry(self._system_settings, EntryKind.VALUE, ("hooksConfig", "enabled"), True)

    @override
    def build_server_entries(self, protection: Protection, argv: list[str]) -> Iterator[Entry]:
        project = protection.project
        path = project.root / _PROJECT_SETTINGS if project else self.user_directory / _SETTINGS
        yield build_server_entry(path, argv)

    @override
    def list_user_paths(self) -> list[Path]:
        user_files = [self.user_directory / name for name in (_SETTINGS, ".env")]
        return [*user_files, self._trust_file, self._system_settings, self._system_defaults]

    @override
    def find_problems(self, protection: Protection, project: Project) -> Iterator[Problem]:
        project_settings = project.root / _PROJECT_SETTINGS
        user_settings = self.user_directory / _SETTINGS
        layers = [self._system_settings, project_settings, user_settings, self._system_defaults]
        path, is_enabled = find_effective_setting(layers, "hooksConfig", "enabled")
        if is_enabled is False:
            yield describe_disabled_hooks(path, "hooksConfig.enabled")
        for path in layers:
            disabled_hooks = read_setting(path, "hooksConfig", "disabled")
            if isinstance(disabled_hooks, list) and protection.hook_command in disabled_hooks:
                yield describe_disabled_hooks(path, "hooksConfig.disabled")
        layers.remove(project_settings)
        _, is_trust_required = find_effective_setting(layers, "security", "folderTrust", "enabled")
        if is_trust_required is not False and not self._is_directory_trusted(project.root):
            yield Problem(
                "directory_untrusted",
                f"Gemini CLI does not trust {project.root}, so it runs no hook there",
                "start `gemini` in that directory and trust it",
            )

    def _is_directory_trusted(self, directory: Path) -> bool:
        if self.host.variables.get("GEMINI_CLI_TRUST_WORKSPACE") == "true":
            return True
        rules = read_setting(self._trust_file) or {}
        # The longest matching path decides.
        for path in sorted(rules, key=len, reverse=True):
            scope = Path(path).parent if rules[path] == "TRUST_PARENT" else Path(path)
            if directory.is_relative_to(scope.resolve()):
                return rules[path] in ("TRUST_FOLDER", "TRUST_PARENT")
        return False
