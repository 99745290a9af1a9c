"""Detects a call that reaches two hooks, since Copilot and Cursor also run Claude Code's."""

import glob
import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vera.errors import VeraError
from vera.system.files import decode_text
from vera_tools.hooks.command import THIN_CLIENT_PATH, Client, HookEvent
from vera_tools.hooks.configuration import DecidedCall
from vera_tools.hooks.settings import read_hook_settings

# No call may change these files, so an agent cannot pretend to have a second hook.
_SETTINGS_PATTERNS = {
    Client.COPILOT: (
        "{project}/.github/hooks/*.json",
        "{copilot}/hooks/*.json",
        "/etc/github-copilot/policy.d/*.json",
    ),
    Client.CURSOR: (
        "{project}/.cursor/hooks.json",
        "{home}/.cursor/hooks.json",
        "/etc/cursor/hooks.json",
    ),
}


def has_own_hook(decided: DecidedCall) -> bool:
    """Return whether the sender also runs a hook of its own that enforces the same policy."""
    sender, context = decided.event.client, decided.policy_calls[0].context
    if sender is decided.settings.client or context is None:
        return False
    # The sender loads hooks from where its session started, which can differ from the workspace.
    project_directory = decided.settings.workspace or decided.event.project_directory
    directories = {
        "project": glob.escape(str(project_directory)),
        "home": glob.escape(context.home),
        "copilot": glob.escape(context.variables.get("COPILOT_HOME") or f"{context.home}/.copilot"),
    }
    for pattern in _SETTINGS_PATTERNS.get(sender, ()):
        for path in glob.glob(pattern.format(**directories)):
            # If a file cannot be read, both hooks ask for approval.
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, VeraError):
                for directory in _list_hook_directories(Path(path), sender):
                    settings = read_hook_settings(directory)
                    if settings and settings.policy_file == decided.settings.policy_file:
                        return True
    return False


def _list_hook_directories(path: Path, client: Client) -> Iterator[Path]:
    document = json.loads(decode_text(path.read_bytes()))
    if document.get("disableAllHooks"):
        return
    for entry in document["hooks"]["preToolUse"]:
        if entry.get("matcher"):
            continue
        match shlex.split(entry.get("bash") or entry.get("command") or ""):
            case [_, "-IS", script, directory, name, HookEvent.PRE_TOOL, *_]:
                if Path(script).name == THIN_CLIENT_PATH.name and name == client:
                    yield Path(directory)
