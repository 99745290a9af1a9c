"""Finds the paths, URLs and SQL in the arguments of a tool that is not a shell."""

import re
from collections.abc import Iterator

from vera.policy.model import ToolCall
from vera.policy.operation import Access, Operation, Query
from vera.policy.paths import LOCAL_HOST, PathResolver
from vera.wire.canonical import Json

_PATH_WORDS = ("path", "paths", "file", "files", "filename", "directory", "dir", "source")
_DESTINATION_WORDS = ("destination", "dest", "target")
_ACCESS_BY_VERB = {
    **dict.fromkeys(("read", "get", "search", "grep", "view", "upload", "copy"), Access.READ),
    **dict.fromkeys(("write", "edit", "multiedit", "replace", "create", "append"), Access.WRITE),
    **dict.fromkeys(("patch", "save", "update", "insert", "push", "put"), Access.WRITE),
    **dict.fromkeys(("delete", "remove", "move", "rename"), Access.DELETE),
}
_DATABASE_TOOL = re.compile(
    r"(?:sql|postgres|database|db|snowflake|bigquery|clickhouse).*(?:query|sql|execute)", re.I
)
_WORD = re.compile(r"[A-Z]?[a-z]+")


def describe_tool_call(call: ToolCall, resolver: PathResolver) -> Operation:
    operation = Operation(source=[call.tool])
    tool_access = _get_tool_access(call.tool)
    paths = []
    for name, text in _list_named_strings("", dict(call.arguments)):
        words = _split_words(name) or [""]
        if words[-1] in ("url", "urls", "uri"):
            operation.urls.append(text)
            if text.startswith("file://"):
                paths.append((text.removeprefix("file://"), Access.READ))
        elif words[-1] in _PATH_WORDS:
            paths.append((text, tool_access))
        elif name in _DESTINATION_WORDS and "file" in call.tool.lower():
            paths.append((text, Access.WRITE))
        elif words[0] == "sql" or (words[-1] in ("query", "statement") and _is_database(call.tool)):
            operation.queries.append(Query(text))
    for path, access in paths:
        operation.paths += resolver.locate_path(call.context.cwd, path, access, LOCAL_HOST)
    return operation


def describe_argument(text: str, call: ToolCall, is_path: bool) -> Operation:
    """Return an operation in which `text` is the SQL, the URL and, if `is_path`, the path."""
    operation = Operation(urls=[text], queries=[Query(text)])
    if is_path:
        access = _get_tool_access(call.tool)
        if access is Access.REFERENCE:
            access = Access.WRITE
        resolver = PathResolver(call.context)
        operation.paths = resolver.locate_path(call.context.cwd, text, access, LOCAL_HOST)
    return operation


def _is_database(tool: str) -> bool:
    return bool(_DATABASE_TOOL.search(tool))


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _get_tool_access(tool: str) -> Access:
    """Return what a tool does to its paths, judged by the first verb in its name."""
    for word in _split_words(tool.rpartition("__")[2]):
        if word in _ACCESS_BY_VERB:
            return _ACCESS_BY_VERB[word]
    return Access.REFERENCE


def _list_named_strings(name: str, value: Json) -> Iterator[tuple[str, str]]:
    """Yield each non-empty string in `value`, with the name of the field that holds it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _list_named_strings(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _list_named_strings(name, item)
    elif isinstance(value, str) and value:
        yield name, value
