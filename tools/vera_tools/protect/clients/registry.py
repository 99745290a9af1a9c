"""Finds the settings class of a client, and the clients that are installed."""

import shutil

from vera_tools.hooks.command import Client
from vera_tools.protect.clients.base import ClientSettings
from vera_tools.protect.clients.claude_code import ClaudeCodeSettings
from vera_tools.protect.clients.codex import CodexSettings
from vera_tools.protect.clients.copilot import CopilotSettings
from vera_tools.protect.clients.cursor import CursorSettings
from vera_tools.protect.clients.gemini import GeminiSettings
from vera_tools.protect.clients.opencode import OpenCodeSettings
from vera_tools.protect.model import Host

_SETTINGS_CLASSES: dict[Client, type[ClientSettings]] = {
    Client.CLAUDE_CODE: ClaudeCodeSettings,
    Client.CODEX: CodexSettings,
    Client.GEMINI: GeminiSettings,
    Client.CURSOR: CursorSettings,
    Client.COPILOT: CopilotSettings,
    Client.OPENCODE: OpenCodeSettings,
}


def get_client_settings(client: Client, host: Host | None = None) -> ClientSettings:
    return _SETTINGS_CLASSES[client](host or Host())


def detect_clients(host: Host | None = None) -> list[Client]:
    """Return the clients that have a program on `PATH`, or a directory of user settings."""
    return [client for client in Client if _is_installed(get_client_settings(client, host))]


def _is_installed(settings: ClientSettings) -> bool:
    search_path = settings.host.variables.get("PATH", "")
    has_program = any(shutil.which(program, path=search_path) for program in settings.programs)
    # An editor's extension puts no program on PATH.
    return has_program or settings.user_directory.is_dir()
