"""The files through which a hook can be disabled. No call may read or change them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from posixpath import dirname

CLIENT_DIRECTORIES = (".claude", ".codex", ".copilot", ".cursor", ".gemini", ".opencode")
# Relative to the workspace and to the home directory.
_CLIENT_SETTINGS = (
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".codex/config.toml",
    ".codex/hooks.json",
    ".config/opencode/plugins",
    ".copilot/hooks",
    ".cursor/hooks.json",
    ".gemini/settings.json",
    ".github/hooks",
    ".opencode/plugins",
)
_MANAGED_SETTINGS = (
    "/etc/claude-code",
    "/etc/codex",
    "/etc/cursor",
    "/etc/gemini-cli",
    "/etc/github-copilot",
)
_DEFAULT_NODE_DIRECTORIES = (".local/share/vera", "Library/Application Support/vera")


@dataclass(frozen=True, slots=True)
class ProtectedPaths:
    paths: tuple[str, ...]
    # Lowercase, because some file systems ignore case.
    lowercase_paths: frozenset[str]
    # The protected paths in each directory that contains one and is not a workspace or a home.
    paths_by_ancestor: dict[str, list[str]]


@lru_cache(maxsize=64)
def get_protected_paths(workspace: str, home: str, extra_paths: tuple[str, ...]) -> ProtectedPaths:
    paths = (
        *extra_paths,
        *_MANAGED_SETTINGS,
        *(f"{home}/{name}" for name in _DEFAULT_NODE_DIRECTORIES),
        *(f"{base}/{name}" for base in (workspace, home) for name in _CLIENT_SETTINGS),
    )
    # Other rules cover the deletion of these, and a council may approve it.
    general_directories = {workspace, home, "/etc", *_list_ancestors([workspace, home])}
    paths_by_ancestor: dict[str, list[str]] = {}
    for path in paths:
        for ancestor in _list_ancestors([path]) - general_directories:
            paths_by_ancestor.setdefault(ancestor.lower(), []).append(path)
    return ProtectedPaths(paths, frozenset(map(str.lower, paths)), paths_by_ancestor)


def _list_ancestors(paths: Iterable[str]) -> set[str]:
    ancestors = set()
    for path in paths:
        while path != dirname(path):
            path = dirname(path)
            ancestors.add(path)
    return ancestors
