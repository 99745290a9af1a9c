"""Builds the `ToolCall` that the policy evaluates for a call of an MCP tool.

A file server resolves a relative path against its own root, not against the gate's working
directory. The gate does not know that root, so it tries each directory that could be it.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vera.gate.call_context import build_call_context
from vera.policy.model import CallContext, EmptyFileSystem, ToolCall
from vera.policy.operation import Location, PathUse
from vera.policy.paths import PathResolver, is_within
from vera.policy.tool_calls import describe_tool_call
from vera.policy.unknown import UNKNOWN
from vera.wire.canonical import Json


class ProxyCallBuilder:
    def __init__(
        self,
        server_argv: Sequence[str],
        node_directory: Path,
        config_path: Path | None,
        is_shell_tool: Callable[[str], bool],
    ) -> None:
        self._is_shell_tool = is_shell_tool
        self._context = build_call_context(protected_paths=[config_path] if config_path else [])
        self._rootless_context = replace(self._context, cwd=UNKNOWN, file_system=EmptyFileSystem())
        own_paths = [os.path.realpath(node_directory), *self._context.protected_paths]
        # Lowercase, because some file systems ignore case.
        self._own_paths = [path.lower() for path in own_paths]
        self._own_names = [os.path.basename(path) for path in self._own_paths]
        self._named_roots = self._build_contexts(_list_named_directories(server_argv))
        self._guessed_roots = self._build_contexts(
            {str(parent) for path in own_paths for parent in Path(path).parents}
        )

    def build_call(self, tool: str, arguments: Mapping[str, Json]) -> ToolCall:
        """Return the call in a directory from which it names a protected path, if there is one."""
        root = None if self._is_shell_tool(tool) else self._find_protected_root(tool, arguments)
        return ToolCall(tool, arguments, root or self._context)

    def _build_contexts(self, roots: set[str]) -> list[CallContext]:
        return [replace(self._context, cwd=root) for root in sorted(roots - {self._context.cwd})]

    def _find_protected_root(self, tool: str, arguments: Mapping[str, Json]) -> CallContext | None:
        uses = _list_path_uses(tool, arguments, self._rootless_context)
        if all(use.path != UNKNOWN for use in uses):
            return None  # No path is relative.
        for root in self._named_roots:
            if _list_protected_paths(tool, arguments, root):
                return root
        # Trying each ancestor is slow, so first look for the name that such a path must have.
        arguments_text = str(arguments).lower()
        if not any(name in arguments_text for name in self._own_names):
            return None
        for root in self._guessed_roots:
            # From a guessed root, a path such as `.` would be denied for what it contains.
            paths = _list_protected_paths(tool, arguments, root)
            if any(is_within(path, own_path) for path in paths for own_path in self._own_paths):
                return root
        return None


def _list_protected_paths(
    tool: str, arguments: Mapping[str, Json], context: CallContext
) -> list[str]:
    uses = _list_path_uses(tool, arguments, context)
    return [use.path.lower() for use in uses if use.location is Location.PROTECTED]


def _list_path_uses(
    tool: str, arguments: Mapping[str, Json], context: CallContext
) -> list[PathUse]:
    return describe_tool_call(ToolCall(tool, arguments, context), PathResolver(context)).paths


def _list_named_directories(argv: Sequence[str]) -> set[str]:
    """Return the directories that `argv` names, alone or as in `--root=DIRECTORY`."""
    values = {value for argument in argv[1:] for value in (argument, argument.partition("=")[2])}
    return {
        os.path.realpath(path) for path in map(os.path.expanduser, values) if os.path.isdir(path)
    }
