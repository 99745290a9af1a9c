"""Summarizes one call. Each step removes the arguments that it shows, and the rest are listed."""

import re
import shlex
from collections.abc import Mapping

from vera import limits
from vera.capability.records import COMMAND_UPSTREAM
from vera.summary.diffs import format_diff, pop_edit_diff
from vera.summary.model import (
    BoundFile,
    Section,
    SummaryBuilder,
    Syntax,
    encode_json,
    is_short,
)
from vera.text.credentials import MASK
from vera.text.formatting import format_count
from vera.wire.canonical import Json
from vera.wire.validators import is_digest

_HOOK_REQUESTS = {
    "read": "asks to read",
    "search": "asks to search",
    "write": "asks to write",
    "edit": "asks to edit",
    "delete": "asks to delete",
    "fetch": "asks to fetch",
}
_HOOK_TARGET_NAMES = ("path", "paths", "url", "urls")
_PATH_NAMES = ("path", "file_path", "filePath")
_CONTENT_NAMES = ("content", "contents", "file_text")
# Arguments with these words in their names come first in a tool's subject.
_TARGET_NAME = re.compile(
    r"path|file|source|destination|target|ur[il]|database|db|table|cluster|context|namespace"
    r"|env|host|bucket|repo|branch|service|account|name|^to$|id$",
    re.IGNORECASE,
)
_PLAIN_NAME = re.compile(r"[\w.:/-]+")
_DIGEST_PREFIX_CHARS = 12


def summarize_call(
    builder: SummaryBuilder, upstream: Mapping[str, Json], tool: str, call_arguments: Json
) -> None:
    arguments = dict(call_arguments)
    file_name = _get_file_name(arguments)
    if upstream == COMMAND_UPSTREAM and _is_argv(arguments.get("argv")):
        _summarize_argv(builder, arguments.pop("argv"))
    elif not (upstream.keys() == {"hook"} and _summarize_hook_call(builder, tool, arguments)):
        _summarize_tool_call(builder, upstream, tool, arguments)
        return
    if isinstance(arguments.get("cwd"), str):
        builder.summary.location = builder.mask_text(arguments.pop("cwd"))
        builder.add_detail("directory", builder.summary.location)
    if upstream == COMMAND_UPSTREAM and isinstance(arguments.get("program"), str):
        builder.add_detail("program", builder.mask_text(arguments.pop("program")))
    files = arguments.pop("files") if _is_file_table(arguments.get("files")) else {}
    variables = arguments.pop("environment") if _is_digest_table(arguments, "environment") else {}
    builder.add_arguments(arguments, file_name)
    for path, description in files.items():
        _add_bound_file(builder, path, description)
    if variables:
        # The digests are salted, so a voter cannot check them.
        builder.add_detail("bound variables", " ".join(map(quote_name, sorted(variables))))


def quote_name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else encode_json(name)


def _summarize_argv(builder: SummaryBuilder, argv: list[str]) -> None:
    masked_argv = _mask_argv(builder, argv)
    builder.set_subject("asks to run", _join_argv(masked_argv), Syntax.SHELL, "whole command")
    for index, argument in enumerate(masked_argv):
        if "\n" in argument:
            builder.summary.sections.append(Section(f"argument {index}", argument, Syntax.SHELL))


def _summarize_hook_call(builder: SummaryBuilder, tool: str, arguments: dict[str, Json]) -> bool:
    """Return False, with `arguments` unchanged, unless the call is to a client's built-in tool."""
    if tool == "shell" and isinstance(arguments.get("command"), str):
        command = builder.mask_text(arguments.pop("command"))
        builder.set_subject("asks to run", command, Syntax.SHELL, "whole command")
        return True
    names = [name for name in _HOOK_TARGET_NAMES if name in arguments]
    if tool not in _HOOK_REQUESTS or len(names) != 1:
        return False
    value = arguments[names[0]]
    targets = [value] if isinstance(value, str) else value
    if not _is_argv(targets):
        return False
    file_name = _get_file_name(arguments)
    del arguments[names[0]]
    subject = _join_argv(_mask_argv(builder, targets))
    builder.set_subject(_HOOK_REQUESTS[tool], subject, Syntax.SHELL, names[0])
    diff = pop_edit_diff(arguments, builder.mask_text)
    if diff is None and tool == "write":
        diff = _pop_overwrite_diff(builder, targets[0], arguments)
    if diff is None and isinstance(arguments.get("patch"), str):
        diff = builder.mask_text(arguments.pop("patch"))
    if diff is not None:
        builder.summary.sections.append(Section("diff", diff, Syntax.DIFF, file_name))
    return True


def _pop_overwrite_diff(
    builder: SummaryBuilder, path: str, arguments: dict[str, Json]
) -> str | None:
    """Compare the new content with the bound text of the file, if the call has both."""
    files = arguments.get("files")
    old_text = files.get(path, {}).get("text") if files and _is_file_table(files) else None
    for name in _CONTENT_NAMES:
        if isinstance(old_text, str) and isinstance(arguments.get(name), str):
            return format_diff(old_text, arguments.pop(name), builder.mask_text, is_whole_file=True)
    return None


def _summarize_tool_call(
    builder: SummaryBuilder, upstream: Mapping[str, Json], tool: str, arguments: dict[str, Json]
) -> None:
    file_name = _get_file_name(arguments)
    diff = pop_edit_diff(arguments, builder.mask_text)
    if diff is not None:
        builder.summary.sections.append(Section("diff", diff, Syntax.DIFF, file_name))
    masked_arguments = builder.mask_value(arguments)
    subject = quote_name(tool)
    other_arguments = {}
    for name in sorted(arguments, key=lambda name: not _TARGET_NAME.search(name)):
        extended_subject = f"{subject} {quote_name(name)}={encode_json(masked_arguments[name])}"
        # The first target is always included, because it distinguishes similar calls.
        is_first_target = subject == quote_name(tool) and _TARGET_NAME.search(name)
        if is_short(extended_subject) or (is_first_target and _is_path_sized(arguments[name])):
            subject = extended_subject
        else:
            other_arguments[name] = arguments[name]
    builder.set_subject("asks to call", subject, Syntax.SHELL, "call")
    if other_arguments and not builder.summary.omission:
        builder.summary.omission = f"and {format_count(len(other_arguments), 'more argument')}"
    _add_upstream(builder, upstream)
    builder.add_arguments(other_arguments, file_name)


def _get_file_name(arguments: Mapping[str, Json]) -> str:
    """Return the path of the file that the call changes, which selects a language, or else ""."""
    paths = (arguments.get(name) for name in _PATH_NAMES)
    return next((path for path in paths if isinstance(path, str)), "")


def _add_upstream(builder: SummaryBuilder, upstream: Mapping[str, Json]) -> None:
    match upstream:
        case {"hook": _, **others} if not others:
            return
        case {"server": argv, "cwd": str(directory), **others} if _is_argv(argv) and not others:
            location = _join_argv(_mask_argv(builder, argv))
            builder.add_detail("server", location)
            builder.add_detail("directory", builder.mask_text(directory))
        case {"url": str(url), **others} if not others:
            location = builder.mask_text(url)
            builder.add_detail("server", location)
        case {"function": str(name), **others} if not others:
            location = builder.mask_text(name)
            builder.add_detail("function", location)
        case _:
            location = encode_json(builder.mask_value(dict(upstream)))
            builder.add_detail("server", location, Syntax.JSON)
    builder.summary.location = location


def _add_bound_file(builder: SummaryBuilder, path: str, description: Mapping[str, Json]) -> None:
    fields = dict(description)
    masked_path = builder.mask_text(path)
    if isinstance(fields.get("text"), str):
        text = builder.mask_text(fields.pop("text"))
        label = f"current content of {quote_name(masked_path)}"
        if text:
            builder.summary.sections.append(Section(label, text, file_name=path))
    terms: list[str] = []
    for name, value in fields.items():
        match name, value:
            case "size", int():
                terms.insert(0, format_count(value, "byte"))
            case "entries", int():
                terms.append(f"a directory of {format_count(value, 'item')}")
            case "sha256" | "hmac", str() if is_digest(value):
                terms.append(f"{name} {value[:_DIGEST_PREFIX_CHARS]}…")
            case _:
                text = value if isinstance(value, str) else encode_json(value)
                terms.append(f"{name.replace('_', ' ')}: {builder.mask_text(text)}")
    is_bound = "not_bound" not in fields
    builder.summary.files.append(BoundFile(masked_path, ", ".join(terms), is_bound))


def _mask_argv(builder: SummaryBuilder, argv: list[str]) -> list[str]:
    # They are masked together, because an option identifies the next argument as a credential.
    return builder.mask_text("\0".join(argv)).split("\0")


def _join_argv(argv: list[str]) -> str:
    return " ".join(map(_quote_argument, argv))


def _quote_argument(argument: str) -> str:
    """Quote as bash would read it, on one line, so that one argument never looks like two."""
    if "\n" in argument or "\t" in argument:
        escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\t": "\\t"}
        return f"$'{argument.translate(str.maketrans(escapes))}'"
    is_plain = _PLAIN_NAME.fullmatch(re.sub(f"{MASK}|[=@,+%]", "_", argument))
    return argument if is_plain else shlex.quote(argument)


def _is_argv(value: Json) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, str) and "\0" not in item for item in value)


def _is_path_sized(value: Json) -> bool:
    return isinstance(value, str) and len(value) <= 4 * limits.KIB and "\n" not in value


def _is_file_table(value: Json) -> bool:
    return isinstance(value, dict) and all(isinstance(item, dict) for item in value.values())


def _is_digest_table(arguments: Mapping[str, Json], name: str) -> bool:
    value = arguments.get(name)
    return isinstance(value, dict) and all(map(is_digest, value.values()))
