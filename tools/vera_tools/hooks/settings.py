"""`hook.json`: the settings of the hook that uses an agent's node directory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from vera import limits
from vera.errors import InputError, StoreError
from vera.system.files import decode_text, replace_file, require_format
from vera_tools.hooks.command import Client

SETTINGS_FILE_NAME: Final = "hook.json"
DEFAULT_WAIT_SECONDS: Final = 120
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class HookSettings:
    """Every `Path` is absolute."""

    client: Client
    name: str  # The agent's name.
    policy_file: Path
    workspace: Path | None = None  # If None, the workspace is derived from each call.
    wait_seconds: float = DEFAULT_WAIT_SECONDS  # How long a call waits for the council.
    protected_paths: tuple[Path, ...] = ()  # `policy_file` is always protected.
    repository: Path | None = None  # The main worktree, if all its worktrees run this hook.
    # The client's settings, relative to a workspace that is derived from the call.
    project_paths: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.wait_seconds <= limits.MAX_GATE_SECONDS:
            raise InputError(
                f"the wait must be from 0 to {limits.MAX_GATE_SECONDS:,} seconds, "
                f"not {self.wait_seconds:g}"
            )
        for path in (self.policy_file, self.workspace, self.repository, *self.protected_paths):
            if path is not None and not path.is_absolute():
                raise InputError(f"a hook's settings require absolute paths, not {path}")


def read_hook_settings(agent_directory: Path) -> HookSettings | None:
    """Return the settings in `agent_directory`, or None if it has none."""
    path = agent_directory / SETTINGS_FILE_NAME
    try:
        fields = json.loads(decode_text(path.read_bytes()))
        require_format(path, fields["format"], _FORMAT_VERSION)
        return HookSettings(
            client=Client(fields["client"]),
            name=fields["name"],
            policy_file=Path(fields["policy_file"]),
            workspace=None if fields["workspace"] is None else Path(fields["workspace"]),
            wait_seconds=fields["wait_seconds"],
            protected_paths=tuple(map(Path, fields["protected_paths"])),
            repository=Path(fields["repository"]) if fields.get("repository") else None,
            project_paths=tuple(fields.get("project_paths", ())),
        )
    except FileNotFoundError:
        return None
    except KeyError as error:
        raise StoreError(f"{path} has no field {error}") from None
    except (ValueError, TypeError, InputError) as error:
        raise StoreError(f"{path} is invalid: {error}") from None


def write_hook_settings(agent_directory: Path, settings: HookSettings) -> None:
    """Store `settings`. A running daemon applies them to its next call."""
    fields = {
        "format": _FORMAT_VERSION,
        "client": settings.client,
        "name": settings.name,
        "policy_file": str(settings.policy_file),
        "workspace": None if settings.workspace is None else str(settings.workspace),
        "wait_seconds": settings.wait_seconds,
        "protected_paths": list(map(str, settings.protected_paths)),
        "repository": None if settings.repository is None else str(settings.repository),
        "project_paths": list(settings.project_paths),
    }
    replace_file(agent_directory / SETTINGS_FILE_NAME, f"{json.dumps(fields, indent=2)}\n".encode())
