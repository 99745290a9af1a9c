"""Builds the `CallContext` of a call that is made on this machine."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from vera.directory.paths import is_reserved_name
from vera.policy.model import CallContext

_BRANCH_PREFIX = "ref: refs/heads/"
_NODE_FILES = ("lock", "log.jsonl", "head.json")
_WORKTREE_PREFIX = "gitdir: "


class LocalFileSystem:
    # `os.access` is used where it can be, because it raises no exception for a missing file.
    def exists(self, path: str) -> bool:
        return "\0" not in path and os.access(_encode_path(path), os.F_OK, follow_symlinks=False)

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def read_link(self, path: str) -> str | None:
        if os.path.islink(path):
            with suppress(OSError):
                return os.readlink(path)
        return None

    def list_directory(self, path: str, limit: int) -> Sequence[str]:
        with suppress(OSError, ValueError), os.scandir(path) as entries:
            return [entry.name for entry in islice(entries, limit)]
        return ()

    def is_node_directory(self, path: str) -> bool:
        # A project can have an `identity.json` of its own, so that file alone is not enough.
        if not self.exists(f"{path}/identity.json"):
            return False
        return any(self.exists(f"{path}/{name}") for name in _NODE_FILES)

    def is_node_entry(self, directory: str, name: str) -> bool:
        return self.is_node_directory(directory) and (name == "agents" or is_reserved_name(name))

    def get_git_branch(self, path: str) -> str | None:
        for directory in (Path(path), *Path(path).parents):
            git_path = directory / ".git"
            with suppress(OSError, ValueError):
                if git_path.is_file():
                    link_text = git_path.read_text().strip()
                    git_path = directory / link_text.removeprefix(_WORKTREE_PREFIX)
                _, is_branch, branch = (git_path / "HEAD").read_text().partition(_BRANCH_PREFIX)
                return branch.strip() if is_branch else None
        return None


def _encode_path(path: str) -> bytes:
    return path.encode(errors="surrogatepass")


def build_call_context(
    cwd: str | None = None,
    *,
    workspace: str | None = None,
    protected_paths: Iterable[str | os.PathLike[str]] = (),
    variables: Mapping[str, str] = os.environ,
) -> CallContext:
    """`cwd` defaults to this process's, and `workspace` defaults to `cwd`."""
    cwd = os.path.realpath(cwd or os.getcwd())
    temporary_directories = {"/tmp", "/var/tmp", variables.get("TMPDIR") or tempfile.gettempdir()}
    return CallContext(
        cwd=cwd,
        workspace=os.path.realpath(workspace) if workspace else cwd,
        home=os.path.realpath(variables.get("HOME") or Path.home()),
        temporary_directories=tuple(map(os.path.realpath, temporary_directories)),
        protected_paths=tuple(map(os.path.realpath, protected_paths)),
        variables=variables,
        file_system=LocalFileSystem(),
    )
