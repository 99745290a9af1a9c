"""A client's JSON or TOML settings in memory, with edits that preserve all other text."""

import copy
import tomllib
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

lazy import tomlkit

from vera import limits
from vera.errors import InputError
from vera.wire.canonical import Json
from vera_tools.protect import jsonc

type Keys = Sequence[str | int]

_BYTE_ORDER_MARK = "\ufeff"
_EMPTY_JSON = "{}\n"
_REPAIR_HINT = "correct the file, and try again. It was not changed"


def read_settings_text(path: Path) -> str | None:
    """Return the exact text of `path`, or None if it does not exist."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.MAX_CLIENT_SETTINGS_BYTES + 1)
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > limits.MAX_CLIENT_SETTINGS_BYTES:
        raise InputError(f"{path} is larger than {limits.MAX_CLIENT_SETTINGS_BYTES:,} bytes")
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8", _REPAIR_HINT, kind="bad_settings") from None


def get_nested_value(data: Json, keys: Keys) -> Json:
    """Return the value at `keys` in `data`, or None if there is none."""
    for key in keys:
        if isinstance(data, dict):
            data = data.get(key)
        elif isinstance(data, list) and isinstance(key, int) and key < len(data):
            data = data[key]
        else:
            return None
    return data


class SettingsDocument:
    """Raises `InputError` if `text` cannot be parsed. A `text` of None is a missing file."""

    def __init__(self, path: Path, text: str | None) -> None:
        self.path = path
        self._is_toml = path.suffix == ".toml"
        text = text or ""
        self._prefix = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
        self._uses_crlf = text.count("\r\n") == text.count("\n") > 0
        self._body = text.removeprefix(_BYTE_ORDER_MARK)
        if self._uses_crlf:
            self._body = self._body.replace("\r\n", "\n")
        if not self._is_toml and not self._body.strip():
            self._body = _EMPTY_JSON
        self.data = self._parse_body(self._body)

    @classmethod
    def from_file(cls, path: Path) -> SettingsDocument:
        return cls(path, read_settings_text(path))

    @property
    def text(self) -> str:
        body = self._body.replace("\n", "\r\n") if self._uses_crlf else self._body
        return self._prefix + body

    @property
    def is_empty(self) -> bool:
        """Whether the document has neither values nor comments."""
        return "".join(self._body.split()) in ("", "{}")

    def get_value(self, *keys: str | int) -> Json:
        return get_nested_value(self.data, keys)

    def set_value(self, keys: Keys, value: Json) -> None:
        """Set the value at `keys`, and create missing parents. The next free index appends."""
        while self.get_value(*keys[:-1]) is None:
            value = {keys[-1]: value} if isinstance(keys[-1], str) else [value]
            keys = keys[:-1]
        expected_data = copy.deepcopy(self.data)
        parent = get_nested_value(expected_data, keys[:-1])
        key = keys[-1]
        if not isinstance(parent, dict if isinstance(key, str) else list):
            name = ".".join(map(str, keys[:-1]))
            expected_type = "an object" if isinstance(key, str) else "an array"
            message = f"`{name}` in {self.path} must be {expected_type}"
            raise InputError(message, _REPAIR_HINT, kind="bad_settings")
        _assign_child(parent, key, value)
        if not self._is_toml:
            self._replace_body(jsonc.set_value(self._body, keys, value), expected_data)
            return
        try:
            self._replace_body(_set_toml_value(self._body, keys, value), expected_data)
        except InputError:
            # tomlkit misplaces a new table whose parent is defined by dotted keys.
            self._replace_body(_append_toml_table(self._body, keys, value), expected_data)

    def delete_value(self, keys: Keys) -> None:
        """Delete the value at `keys`, and each parent that has no other child."""
        while len(keys) > 1 and len(self.get_value(*keys[:-1])) == 1:
            keys = keys[:-1]
        expected_data = copy.deepcopy(self.data)
        del get_nested_value(expected_data, keys[:-1])[keys[-1]]
        edit = _delete_toml_value if self._is_toml else jsonc.delete_value
        self._replace_body(edit(self._body, keys), expected_data)

    def _parse_body(self, body: str) -> dict[str, Json]:
        try:
            data = tomllib.loads(body) if self._is_toml else jsonc.parse_text(body)
        except (ValueError, RecursionError) as error:
            message = f"cannot parse {self.path}: {error}"
            raise InputError(message, _REPAIR_HINT, kind="bad_settings") from None
        if not isinstance(data, dict):
            message = f"{self.path} must contain a JSON object"
            raise InputError(message, _REPAIR_HINT, kind="bad_settings")
        if _exceeds_depth(data, limits.MAX_NESTING_DEPTH):
            message = f"{self.path} is nested more than {limits.MAX_NESTING_DEPTH} deep"
            raise InputError(message, _REPAIR_HINT, kind="bad_settings")
        return data

    def _replace_body(self, body: str, expected_data: dict[str, Json]) -> None:
        """Accept the edited text only if it parses to `expected_data`."""
        try:
            is_correct = self._parse_body(body) == expected_data
        except InputError:
            is_correct = False
        if not is_correct:
            raise InputError(
                f"cannot edit {self.path} without changing its other settings",
                "replace its inline tables and dotted keys with [table] headers",
                kind="bad_settings",
            )
        self._body = body
        self.data = expected_data


def _exceeds_depth(value: Json, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)


def _assign_child(parent: Any, key: str | int, value: Json) -> None:
    if key == len(parent):
        parent.append(value)
    else:
        parent[key] = value


def _find_toml_parent(document: Any, keys: Keys) -> Any:
    for key in keys[:-1]:
        document = document[key]
    return document


def _set_toml_value(text: str, keys: Keys, value: Json) -> str:
    document = tomlkit.parse(text)
    _assign_child(_find_toml_parent(document, keys), keys[-1], value)
    return document.as_string()


def _append_toml_table(text: str, keys: Keys, value: Json) -> str:
    for key in reversed(keys):
        value = {key: value} if isinstance(key, str) else [value]
    return f"{text}\n{tomlkit.dumps(value)}"


def _delete_toml_value(text: str, keys: Keys) -> str:
    document = tomlkit.parse(text)
    del _find_toml_parent(document, keys)[keys[-1]]
    edited_text = document.as_string()
    # tomlkit deletes the comments that follow a table together with it, although they usually
    # describe the next table.
    lines = edited_text.splitlines(keepends=True)
    original_lines = text.splitlines(keepends=True)
    for operation, start, end, index, _ in reversed(
        SequenceMatcher(None, original_lines, lines, autojunk=False).get_opcodes()
    ):
        if operation in ("delete", "replace"):
            lines[index:index] = [
                line for line in original_lines[start:end] if line.lstrip().startswith("#")
            ]
    return "".join(lines)
