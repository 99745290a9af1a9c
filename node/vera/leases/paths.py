"""Converts paths on this machine to paths from a repository's root, which all worktrees share."""

import os
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path, PurePath

from vera.errors import InputError
from vera.leases.resources import (
    ANY_SEGMENTS,
    SUBTREE_SUFFIX,
    TASK_PREFIX,
    Pattern,
    check_resource,
    parse_glob,
    parse_path,
)
from vera.text.escaping import quote_untrusted
lazy from vera.policy.model import SHELL_TOOL, ToolCall
lazy from vera.policy.operation import Access, Operation
lazy from vera.policy.operations import list_operations
lazy from vera.policy.shell.programs import get_builtin_programs
lazy from vera.policy.unknown import SOME_NAME, UNKNOWN

# Given a directory that exists, these change nothing in it.
_CREATING_PROGRAMS = frozenset(("mkdir", "touch"))


def resolve_resource(text: str, cwd: str | os.PathLike[str] | None = None) -> str:
    """Return the resource that a caller in the directory `cwd` means by `text`.

    A path starts at the repository's root, unless it is absolute or starts with `./` or `../`.
    Symbolic links before the first wildcard are resolved, and a directory includes its content.
    """
    if text.lower().startswith(TASK_PREFIX):  # `Task: a` and `task:a` must not have two holders.
        text = TASK_PREFIX + text[len(TASK_PREFIX) :].lstrip(" ")
    if text.startswith(TASK_PREFIX) or not text or not text.isprintable():
        check_resource(text)
        return text
    directory = Path(os.path.realpath(cwd or os.curdir))
    parts = PurePath(os.path.expanduser(text)).parts
    literal_parts = list(takewhile(lambda part: "*" not in part and "?" not in part, parts))
    root = _find_repository(directory) or directory
    if text.partition("/")[0] in (".", "..", "~") or os.path.isabs(text):
        path = Path(os.path.realpath(directory.joinpath(*literal_parts)))
        root = _find_repository(path) or root
        if not path.is_relative_to(root):
            raise InputError(f"{quote_untrusted(text)} is not in a repository, or in {root}")
    else:
        path = Path(os.path.realpath(root.joinpath(*literal_parts)))
        if not os.path.lexists(path) and os.path.lexists(directory.joinpath(*literal_parts)):
            raise InputError(
                f"{quote_untrusted(text)} is in the current directory, and not in {root}",
                "start it with ./, or give it from the repository's root",
            )
        if not path.is_relative_to(root):  # A link leads outside, so only its name is shared.
            path = root.joinpath(*literal_parts)
    glob_parts = parts[len(literal_parts) :]
    resource = "/".join([*path.relative_to(root).parts, *glob_parts])
    if text.endswith("/") or (not glob_parts and os.path.isdir(path)):
        resource = (resource + SUBTREE_SUFFIX).removeprefix("/")
    check_resource(resource)
    return resource


def list_changed_patterns(call: ToolCall, is_shell_tool: bool) -> Iterator[tuple[str, Pattern]]:
    """Yield each path that the policy sees `call` write or delete, with a pattern for it."""
    workspace = Path(call.context.workspace)
    is_shell = is_shell_tool or call.tool == SHELL_TOOL
    for operation in list_operations(call, get_builtin_programs(), is_shell):
        for use in operation.paths:
            if use.access not in (Access.WRITE, Access.DELETE) or use.path == UNKNOWN:
                continue
            subtree = (ANY_SEGMENTS,) if os.path.isdir(use.path) else ()
            if subtree and _is_creating(operation):
                continue
            for path in {Path(use.path), Path(use.lexical_path)}:
                # A submodule or a nested worktree is a second root inside the workspace.
                for root in {workspace, _find_repository(path) or workspace}:
                    if path.is_relative_to(root):
                        relative_path = "/".join(path.relative_to(root).parts)
                        for pattern in _parse_changed_path(relative_path, is_shell):
                            yield relative_path or ".", pattern + subtree


def _is_creating(operation: Operation) -> bool:
    return bool(operation.command and _CREATING_PROGRAMS.intersection(operation.command.names))


def _parse_changed_path(path: str, is_shell: bool) -> frozenset[Pattern]:
    if not path:
        return frozenset([()])
    if not is_shell:
        return frozenset([parse_path(path)])
    segments = ["**" if segment == SOME_NAME else segment for segment in path.split("/")]
    return parse_glob("/".join(segments).replace(SOME_NAME, "*").replace(UNKNOWN, "*"))


def _find_repository(path: Path) -> Path | None:
    """Return the root of the nearest worktree that contains `path`."""
    for directory in (path, *path.parents):
        if os.path.lexists(f"{directory}/.git"):
            return directory
    return None
