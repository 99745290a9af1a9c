"""The records of this package: a machine, a protected client, and a problem with one."""

import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from vera.directory.node_directory import resolve_directory
from vera.wire.canonical import Json
from vera_tools.hooks.command import Client
from vera_tools.protect.entries import Entry
from vera_tools.protect.git import Project


class Scope(StrEnum):
    USER = "user"
    PROJECT = "project"
    MANAGED = "managed"


@dataclass(frozen=True)
class Host:
    """The machine whose clients are configured."""

    variables: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    system_root: Path = Path("/")  # the root of the managed settings' paths

    @property
    def home(self) -> Path:
        return Path(self.variables.get("HOME") or Path.home())

    def get_path(self, variable: str, default: Path) -> Path:
        """Return the path in the environment variable `variable`, or `default` if it is unset."""
        value = self.variables.get(variable)
        return Path(value).resolve() if value else default

    def get_system_directory(self, name: str, macos_name: str | None = None) -> Path:
        if macos_name and sys.platform == "darwin":
            return self.system_root / "Library" / "Application Support" / macos_name
        return self.system_root / "etc" / name


@dataclass(frozen=True)
class Protection:
    """One client in one scope, and the agent whose key it uses."""

    name: str
    requested_name: str | None  # `name` has a suffix if another worktree was using this one
    client: Client
    scope: Scope
    key: str
    directory: Path  # the agent's node directory
    project: Project | None  # None unless `scope` is PROJECT
    policy_path: Path
    wait_seconds: float
    # The directory of the agent whose hook guards this client's calls. It differs from `directory`
    # if the client would otherwise run two hooks, and ask for two approvals, for one call.
    hook_directory: Path
    hook_command: str = ""  # the shell line that the client runs before a tool call
    entries: tuple[Entry, ...] = ()

    @property
    def has_own_hook(self) -> bool:
        return self.hook_directory == self.directory

    @property
    def files(self) -> list[Path]:
        """The files that contain this protection's entries."""
        return list(dict.fromkeys(entry.path for entry in self.entries))

    def has_name(self, name: str) -> bool:
        return name in (self.name, self.requested_name)

    def format_command(self, *, in_project: bool = True) -> str:
        """Return the shell line that writes this protection's entries again."""
        argv = ["vera", "protect", self.client.value, "--name", self.name]
        if self.project is None:
            argv += ["--scope", self.scope.value]
        admin_directory = self.directory.parent.parent
        if admin_directory != resolve_directory(None):
            argv += ["--dir", str(admin_directory)]
        if in_project and self.project and Path.cwd() != self.project.root:
            return f"cd {shlex.quote(str(self.project.root))} && {shlex.join(argv)}"
        return shlex.join(argv)

    def find_worktree(self, path: Path) -> Path | None:
        """Return the root of the project's worktree that contains `path`, if there is one."""
        roots = [self.project.root, self.project.main_root] if self.project else []
        return next((root for root in roots if path.is_relative_to(root)), None)

    def to_json(self) -> dict[str, Json]:
        return {
            "name": self.name,
            "client": self.client.value,
            "scope": self.scope.value,
            "agentId": self.key,
            "dir": str(self.directory),
            "workspace": str(self.project.root) if self.project else None,
            "policy": str(self.policy_path),
            "wait_seconds": self.wait_seconds,
            "hook_dir": str(self.hook_directory),
            "hook_command": self.hook_command,
            "files": [str(path) for path in self.files],
        }


@dataclass(frozen=True)
class Problem:
    kind: str  # a stable identifier, such as `hook_untrusted`
    message: str
    fix: str

    def to_json(self) -> dict[str, Json]:
        return {"kind": self.kind, "message": self.message, "fix": self.fix}
