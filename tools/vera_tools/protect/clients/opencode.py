"""OpenCode's settings. It has no command hooks, so a plugin runs the hook's commands."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import override

from vera_tools.hooks.command import Client
from vera_tools.mcp.client_config import SERVER_NAME
from vera_tools.protect.clients.base import ClientSettings
from vera_tools.protect.entries import GENERATED_FILE_HEADER, Entry, EntryKind
from vera_tools.protect.model import Host, Protection

_PLUGIN_SOURCE_PATH = Path(__file__).with_name("opencode_plugin.js")
_PLUGIN = "plugins/vera.js"
_CONFIG_NAMES = ("opencode.json", "opencode.jsonc")
# Any other plugin runs in the same process, and could disable this one.
_DIRECTORY_PATHS = ("plugins", "plugin", *_CONFIG_NAMES)


class OpenCodeSettings(ClientSettings):
    client = Client.OPENCODE
    title = "OpenCode"
    programs = ("opencode",)
    project_paths = (*_CONFIG_NAMES, *(f".opencode/{name}" for name in _DIRECTORY_PATHS))
    accepts_comments = True
    accepts_byte_order_mark = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.user_directory = host.get_path("XDG_CONFIG_HOME", host.home / ".config") / "opencode"
        self.managed_directory = host.get_system_directory("opencode", "opencode")

    @override
    def get_hook_file(self, protection: Protection) -> Path:
        return self._select_hook_file(
            protection, project=f".opencode/{_PLUGIN}", user=_PLUGIN, managed=_PLUGIN
        )

    @override
    def build_hook_entries(self, protection: Protection) -> Iterator[Entry]:
        hooks = {
            event_name: {"command": command, "timeoutSeconds": timeout_seconds}
            for _, event_name, command, timeout_seconds in self._iterate_hooks(protection)
        }
        declaration = f"const HOOKS = {json.dumps(hooks, indent=2)};"
        source = f"{GENERATED_FILE_HEADER}\n{declaration}\n\n{_PLUGIN_SOURCE_PATH.read_text()}"
        yield Entry(self.get_hook_file(protection), EntryKind.FILE, (), source)

    @override
    def build_server_entries(self, protection: Protection, argv: list[str]) -> Iterator[Entry]:
        project = protection.project
        directory = project.root / ".opencode" if project else self.user_directory
        paths = [directory / name for name in _CONFIG_NAMES]
        path = next(filter(Path.exists, paths), paths[0])
        yield Entry(path, EntryKind.VALUE, ("mcp", SERVER_NAME), {"type": "local", "command": argv})

    @override
    def list_user_paths(self) -> list[Path]:
        paths = [self.user_directory / name for name in (*_DIRECTORY_PATHS, "config.json")]
        for variable in ("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR"):
            paths.append(self.host.get_path(variable, paths[0]))
        return paths
