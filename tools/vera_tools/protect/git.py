"""Finds a project's worktrees, and keeps machine-specific files out of its commits."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from vera.errors import InputError
from vera_tools.protect.entries import Entry, EntryKind

# These would make git use another repository than the one that contains the directory.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


@dataclass(frozen=True)
class Project:
    root: Path  # the top of a worktree, or a directory that is not in a repository
    main_root: Path  # the repository's main worktree; `root` if there is none

    @classmethod
    def from_directory(cls, directory: Path) -> Project:
        directory = directory.resolve()
        top_level = _query_git(directory, "rev-parse", "--show-toplevel")
        if not top_level:
            return cls(directory, directory)
        root = Path(top_level)
        common_directory = _find_common_directory(root)
        return cls(root, common_directory.parent if common_directory.name == ".git" else root)


def list_worktrees(root: Path) -> list[Path]:
    """Return the existing worktrees of the repository at `root`."""
    fields = _query_git(root, "worktree", "list", "--porcelain", "-z").split("\0")
    paths = [
        Path(field.removeprefix("worktree ")) for field in fields if field.startswith("worktree ")
    ]
    return [path.resolve() for path in paths if (path / ".git").exists()]


def build_exclude_entry(root: Path, path: Path) -> Entry | None:
    """Return the entry that makes git ignore `path`; None if `root` is not a worktree."""
    if not (root / ".git").exists() or not _query_git(root, "rev-parse", "--git-dir"):
        return None
    pattern = re.sub(r"[\\*?\[ ]", r"\\\g<0>", path.relative_to(root).as_posix())
    exclude_path = _find_common_directory(root) / "info" / "exclude"
    return Entry(exclude_path, EntryKind.LINE, (), f"/{pattern}")


def is_change_visible(path: Path) -> bool:
    """Return whether git tracks `path`, and would commit a change to it."""
    return _query_git(path.parent, "ls-files", "-t", "--", path.name).startswith("H ")


def set_skip_worktree(path: Path, *, is_skipped: bool) -> None:
    """Make git ignore, or notice again, the local changes to the tracked file `path`."""
    if not _query_git(path.parent, "ls-files", "--", path.name):
        return
    option = "--skip-worktree" if is_skipped else "--no-skip-worktree"
    process = _run_git(path.parent, "update-index", option, "--", path.name)
    if process.returncode:
        detail = os.fsdecode(process.stderr).partition("\n")[0]
        raise InputError(f"`git update-index {option}` failed for {path}: {detail}")


def _find_common_directory(root: Path) -> Path:
    return (root / _query_git(root, "rev-parse", "--git-common-dir")).resolve()


def _query_git(directory: Path, *arguments: str) -> str:
    """Return git's output, or an empty string if git fails or is not installed."""
    try:
        process = _run_git(directory, *arguments)
    except FileNotFoundError:
        return ""
    return "" if process.returncode else os.fsdecode(process.stdout).removesuffix("\n")


def _run_git(directory: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    environment = {
        name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES
    }
    argv = ["git", "--literal-pathspecs", "-C", str(directory), *arguments]
    return subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, env=environment)
