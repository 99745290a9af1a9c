"""Reads JSON with comments and trailing commas, and edits it without changing other text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from vera.wire.canonical import Json

_TRIVIA = re.compile(r"(?:[ \t\r\n]+|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_INDENTATION = re.compile(r"[ \t]*")
_DEFAULT_INDENT = "  "
_SCALAR_DECODER = json.JSONDecoder()


@dataclass
class _Node:
    """A value and its offsets in the text. `member_start` includes the key of a member."""

    member_start: int
    start: int
    end: int = 0
    value: Json = None
    comma: int | None = None  # the offset of the comma that follows the value
    children: dict[str | int, _Node] = field(default_factory=dict)


def parse_text(text: str) -> Json:
    """Raises `json.JSONDecodeError` for a syntax error or a duplicate key."""
    return _find_node(text, ()).value


def set_value(text: str, keys: Sequence[str | int], value: Json) -> str:
    """Replace the value at `keys`, or add it at the end of its parent, which must exist."""
    parent = _find_node(text, keys[:-1])
    key = keys[-1]
    indent = _detect_indent(text)
    serialized = json.dumps(value, indent=indent, ensure_ascii=False)
    if existing := parent.children.get(key):
        line_start = "\n" + _get_indentation(text, existing.member_start)
        return text[: existing.start] + serialized.replace("\n", line_start) + text[existing.end :]

    if isinstance(key, str):
        serialized = f"{json.dumps(key, ensure_ascii=False)}: {serialized}"
    parent_line_start = "\n" + _get_indentation(text, parent.member_start)
    line_start = parent_line_start + indent
    member = line_start + serialized.replace("\n", line_start)
    # The member follows any comment, so that the comment stays beside the value that it describes.
    offset = len(text[: parent.end - 1].rstrip(" \t\r\n"))
    head, tail = text[:offset], text[offset:]
    if not parent.children:
        if "\n" not in text[offset : parent.end]:
            member += parent_line_start
        return head + member + tail
    last = next(reversed(parent.children.values()))
    if last.comma is not None:
        return f"{head}{member},{tail}"
    return f"{head[: last.end]},{head[last.end :]}{member}{tail}"


def delete_value(text: str, keys: Sequence[str | int]) -> str:
    parent = _find_node(text, keys[:-1])
    node = parent.children[keys[-1]]
    siblings = [child for child in parent.children.values() if child is not node]
    head = text[: node.member_start]
    if node.comma is not None:
        tail = text[node.end : node.comma] + text[node.comma + 1 :]
    else:
        tail = text[node.end :]
        if siblings and (comma := siblings[-1].comma) is not None:
            head = head[:comma] + head[comma + 1 :]
    # If the value had its lines to itself, delete the line break too. Otherwise that break may
    # terminate a line comment.
    if tail.lstrip(" \t").startswith(("\n", "\r\n")):
        head = head.rstrip(" \t").removesuffix("\n")
    elif "//" not in head.rstrip().rpartition("\n")[2]:
        head = head.rstrip()
    return head + tail


def _find_node(text: str, keys: Sequence[str | int]) -> _Node:
    start = _skip_trivia(text, 0)
    node = _parse_node(text, start, start)
    end = _skip_trivia(text, node.end)
    if end != len(text):
        _raise_syntax_error("Extra data", text, end)
    for key in keys:
        node = node.children[key]
    return node


def _parse_node(text: str, member_start: int, start: int) -> _Node:
    node = _Node(member_start, start)
    if not text.startswith(("{", "["), start):
        node.value, node.end = _SCALAR_DECODER.raw_decode(text, start)
        return node
    is_object = text[start] == "{"
    closing_bracket = "}" if is_object else "]"
    offset = _skip_trivia(text, start + 1)
    while not text.startswith(closing_bracket, offset):
        key, value_start = _parse_key(text, offset) if is_object else (len(node.children), offset)
        if key in node.children:
            _raise_syntax_error("Duplicate key", text, offset)
        child = node.children[key] = _parse_node(text, offset, value_start)
        offset = _skip_trivia(text, child.end)
        if text.startswith(",", offset):
            child.comma = offset
            offset = _skip_trivia(text, offset + 1)
        elif not text.startswith(closing_bracket, offset):
            _raise_syntax_error(f"Expecting ',' or '{closing_bracket}'", text, offset)
    values = {key: child.value for key, child in node.children.items()}
    node.value = values if is_object else list(values.values())
    node.end = offset + 1
    return node


def _parse_key(text: str, start: int) -> tuple[str | int, int]:
    """Return the key at `start`, and the offset of its value."""
    if not text.startswith('"', start):
        _raise_syntax_error("Expecting a key in double quotes", text, start)
    key, end = _SCALAR_DECODER.raw_decode(text, start)
    colon = _skip_trivia(text, end)
    if not text.startswith(":", colon):
        _raise_syntax_error("Expecting ':'", text, colon)
    return key, _skip_trivia(text, colon + 1)


def _skip_trivia(text: str, offset: int) -> int:
    match = _TRIVIA.match(text, offset)
    return match.end() if match else offset


def _raise_syntax_error(message: str, text: str, offset: int) -> NoReturn:
    raise json.JSONDecodeError(message, text, offset)


def _get_indentation(text: str, offset: int) -> str:
    """Return the leading whitespace of the line that contains `offset`."""
    match = _INDENTATION.match(text, text.rfind("\n", 0, offset) + 1)
    return match.group() if match else ""


def _detect_indent(text: str) -> str:
    match = re.search(r'^([ \t]+)"', text, re.MULTILINE)
    return match.group(1) if match else _DEFAULT_INDENT
