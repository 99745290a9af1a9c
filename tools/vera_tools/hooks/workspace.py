"""Finds the workspace of a call, inside which the default policy allows changes."""

import os
from pathlib import Path

from vera_tools.hooks.settings import HookSettings

_GIT_DIRECTORY_PREFIX = "gitdir: "


def find_workspace(settings: HookSettings, session_directory: str, home: str | None) -> Path:
    """`session_directory` is where the client started, which can be a subdirectory."""
    if settings.workspace:
        return settings.workspace
    start = Path(os.path.realpath(session_directory))
    directories = (start, *start.parents)
    if repository := settings.repository:
        # An event can name any directory, so a project's hook accepts only its own worktrees.
        worktrees = (path for path in directories if _is_worktree_of(path, repository))
        return next(worktrees, repository)
    home_directory = Path(os.path.realpath(home or Path.home()))
    for directory in directories:
        if home_directory.is_relative_to(directory):
            break  # A repository of dotfiles must not make the home directory a workspace.
        if _is_own_repository(directory):
            return directory
    return start


def _is_worktree_of(directory: Path, repository: Path) -> bool:
    if directory == repository:
        return True
    try:
        link = os.fsdecode((directory / ".git").read_bytes()).rstrip("\r\n")
        git_directory = (directory / link.removeprefix(_GIT_DIRECTORY_PREFIX)).resolve()
    except OSError, ValueError:
        return False
    return git_directory.parent == (repository / ".git" / "worktrees").resolve()


def _is_own_repository(directory: Path) -> bool:
    """Like git, ignore a repository that belongs to another user."""
    try:
        return (directory / ".git").stat().st_uid == os.geteuid()
    except OSError:
        return False
