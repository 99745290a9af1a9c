"""The paths through which an agent could disable its hook."""

import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from vera_tools.protect.clients.base import ClientSettings
from vera_tools.protect.git import list_worktrees
from vera_tools.protect.model import Protection

_PACKAGE_NAMES = ("vera", "vera_relay", "vera_tools")
# `uv tool install` and `pipx install` write these in an environment that holds one application.
_TOOL_ENVIRONMENT_MARKERS = ("uv-receipt.toml", "pipx_metadata.json")


def list_protected_paths(settings: ClientSettings, protection: Protection) -> tuple[Path, ...]:
    """Return the client's settings in every scope, the policy and vera's code, existing or not."""
    worktrees = []
    if project := protection.project:
        worktrees = [project.root, project.main_root, *list_worktrees(project.root)]
    paths = [
        protection.policy_path,
        settings.managed_directory,
        *settings.list_user_paths(),
        *(worktree / name for worktree in worktrees for name in settings.project_paths),
        *_list_code_paths(worktrees),
    ]
    return tuple(sorted(set(paths)))


def _list_code_paths(worktrees: list[Path]) -> list[Path]:
    paths = []
    # In any other environment, the project may need the libraries that are installed beside vera.
    if any(Path(sys.prefix, name).exists() for name in _TOOL_ENVIRONMENT_MARKERS):
        paths.append(Path(sysconfig.get_path("purelib")))
    for spec in map(find_spec, _PACKAGE_NAMES):
        if spec and spec.origin:
            directory = Path(spec.origin).resolve().parent
            is_in_workspace = any(directory.is_relative_to(worktree) for worktree in worktrees)
            if not is_in_workspace or "site-packages" in directory.parts:
                paths.append(directory)
    return paths
