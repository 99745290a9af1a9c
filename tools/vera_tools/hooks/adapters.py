"""Converts a client's tool call to the tools and arguments of the call policy."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from vera.errors import InputError
from vera.policy.model import SHELL_TOOL
from vera.policy.shell.patches import list_patch_arguments
from vera.policy.shell.programs import Role
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.hooks.command import Client
from vera_tools.hooks.events import ToolEvent
from vera_tools.hooks.tool_names import BUILTIN_TOOLS, PATCH, SHELL_INPUT, normalize_tool_name

_COMMAND_ARGUMENTS = ("command", "cmd")
_INPUT_ARGUMENTS = ("input", "chars")
_DIRECTORY_ARGUMENTS = ("workdir", "working_directory", "dir_path", "directory", "cwd")
_PATH_ARGUMENTS = (
    *("path", "paths", "file_path", "filePath", "absolute_path"),
    *("notebook_path", "target_file", "dir_path", "target_directory"),
)
_FILTER_ARGUMENTS = ("glob", "include", "include_pattern")
_PATCH_ARGUMENTS = ("command", "input", "patch", "patchText")
# A model words or chooses these anew when it repeats a call, and they do not change its effect.
_VOLATILE_ARGUMENTS = frozenset(
    {
        *("description", "explanation", "instruction", "justification", "prefix_rule"),
        *("timeout", "timeout_ms", "yield_time_ms", "initial_wait", "delay", "delay_ms"),
        *("block_until_ms", "max_output_tokens", "wait_for_previous", "sessionId", "shellId"),
        *("run_in_background", "is_background", "background", "mode"),
    }
)
_URL = re.compile(r"\w+://\S+")
_WILDCARD = re.compile(r"[*?\[{]")


@dataclass(frozen=True)
class HookCall:
    tool: str
    arguments: dict[str, Json]
    cwd: str
    is_builtin: bool = True  # If False, `arguments` are exactly those that the model gave.
    # Other pairs of a tool and its arguments that describe effects of the call.
    implied_calls: list[tuple[str, dict[str, Json]]] = field(default_factory=list)


def adapt_call(event: ToolEvent) -> HookCall:
    """Raises `InputError` if a known tool has arguments of an unknown shape."""
    is_mcp = "mcp_context" in event.fields or "mcp_server_name" in event.fields
    kind = None if is_mcp else BUILTIN_TOOLS[event.client].get(event.tool)
    tool_input = event.tool_input
    if kind is None:
        return _adapt_other_tool(event)
    if isinstance(tool_input, str) and kind in (PATCH, "edit"):
        tool_input = {"patch": tool_input}
    if not isinstance(tool_input, dict):
        _raise_unknown_shape(event, "an object of arguments")
    arguments = {
        name: value
        for name, value in tool_input.items()
        if name not in _VOLATILE_ARGUMENTS and value is not None and value is not False
    }
    if event.tool == "Monitor" and "ws" in arguments and "command" not in arguments:
        return _adapt_other_tool(event)
    if kind in (SHELL_TOOL, SHELL_INPUT):
        return _adapt_shell(event, arguments, is_input=kind == SHELL_INPUT)
    if kind == "fetch":
        return _adapt_fetch(event, arguments)
    # Copilot reports its `apply_patch` as `Edit` in Claude Code's format.
    if kind == PATCH or (kind == "edit" and arguments.keys().isdisjoint(_PATH_ARGUMENTS)):
        return _adapt_patch(event, arguments)
    return _adapt_file_tool(event, kind, arguments)


def _adapt_other_tool(event: ToolEvent) -> HookCall:
    arguments = event.tool_input
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {"input": arguments}
    if event.client is Client.GEMINI:  # It adds this argument to every tool.
        arguments = {key: value for key, value in arguments.items() if key != "wait_for_previous"}
    tool = normalize_tool_name(event.client, event.tool, event.fields)
    return HookCall(tool, arguments, event.cwd, is_builtin=False)


def _adapt_shell(event: ToolEvent, arguments: dict[str, Json], *, is_input: bool) -> HookCall:
    match _pop_values(arguments, _INPUT_ARGUMENTS if is_input else _COMMAND_ARGUMENTS):
        case [str(command)]:
            pass
        case [list(argv)] if argv and all(isinstance(word, str) for word in argv):
            command = shlex.join(argv)
        case [] if is_input:
            command = ""
        case _:
            _raise_unknown_shape(event, "one `command` that is a string")
    match _pop_values(arguments, _DIRECTORY_ARGUMENTS):
        case []:
            cwd = event.cwd
        case [str(directory), *others] if all(other == directory for other in others):
            cwd = os.path.join(event.cwd, directory)
        case _:
            _raise_unknown_shape(event, "one working directory that is a string")
    return HookCall(SHELL_TOOL, arguments | {"command": command}, cwd)


def _adapt_patch(event: ToolEvent, arguments: dict[str, Json]) -> HookCall:
    match _pop_values(arguments, _PATCH_ARGUMENTS):
        case [str(patch)] | [["apply_patch", str(patch)]]:
            pass
        case _:
            _raise_unknown_shape(event, "a path or a patch that is a string")
    changes = list_patch_arguments(patch)
    if not changes:
        raise InputError("the patch names no file")
    # Each file is a call of its own, so that a rule on the argument `path` applies to a patch.
    implied_calls: list[tuple[str, dict[str, Json]]] = [
        ("delete" if role is Role.DELETE else "edit", {"path": os.path.join(event.cwd, path)})
        for role, path in changes
    ]
    arguments |= _describe_paths([path for _, path in changes], event.cwd) | {"patch": patch}
    return HookCall("edit", arguments, event.cwd, implied_calls=implied_calls)


def _adapt_file_tool(event: ToolEvent, tool: str, arguments: dict[str, Json]) -> HookCall:
    names = (*_PATH_ARGUMENTS, "include") if tool == "read" else _PATH_ARGUMENTS
    paths = []
    for value in _pop_values(arguments, names):
        paths += value if isinstance(value, list) else [value]
    if tool == "search":
        paths = [path for path in paths if path != ""] or [event.cwd]
    if not paths or not all(isinstance(path, str) and path for path in paths):
        _raise_unknown_shape(event, "a path that is a string")
    if event.tool == "str_replace_editor" and arguments.get("command") == "view":
        tool = "read"
    implied_calls: list[tuple[str, dict[str, Json]]] = []
    if tool == "search":
        # A filter without a wildcard makes a search read one file.
        for name in map(arguments.get, _FILTER_ARGUMENTS):
            if isinstance(name, str) and not _WILDCARD.search(name):
                implied_calls += [(tool, {"path": os.path.join(path, name)}) for path in paths]
    arguments |= _describe_paths(paths, event.cwd)
    return HookCall(tool, arguments, event.cwd, implied_calls=implied_calls)


def _adapt_fetch(event: ToolEvent, arguments: dict[str, Json]) -> HookCall:
    prompt = arguments.pop("prompt", None)
    match arguments.pop("url", None):
        case str(url):
            urls = [url]
        case None if event.client is Client.GEMINI and isinstance(prompt, str):
            urls = _URL.findall(prompt) or [""]
        case _:
            _raise_unknown_shape(event, "a `url` that is a string")
    if len(urls) == 1:
        return HookCall("fetch", arguments | {"url": urls[0]}, event.cwd)
    implied_calls: list[tuple[str, dict[str, Json]]] = [("fetch", {"url": url}) for url in urls]
    return HookCall("fetch", arguments | {"urls": urls}, event.cwd, implied_calls=implied_calls)


def _describe_paths(paths: list[str], cwd: str) -> dict[str, Json]:
    # The policy resolves `~`, `..` and symbolic links.
    absolute_paths = [path if path.startswith("~") else os.path.join(cwd, path) for path in paths]
    unique_paths = list(dict.fromkeys(absolute_paths))
    return {"path": unique_paths[0]} if len(unique_paths) == 1 else {"paths": unique_paths}


def _pop_values(arguments: dict[str, Json], names: tuple[str, ...]) -> list[Json]:
    return [arguments.pop(name) for name in names if name in arguments]


def _raise_unknown_shape(event: ToolEvent, expected: str) -> NoReturn:
    tool_input = event.tool_input
    names = ", ".join(tool_input) if isinstance(tool_input, Mapping) else type(tool_input).__name__
    raise InputError(
        f"the tool {quote_untrusted(event.tool)} must have {expected}, "
        f"and it has {quote_untrusted(names)}",
        "if the client has changed this tool, upgrade vera",
    )
