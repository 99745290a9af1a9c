"""The `names` table: local names that the node's user assigned to keys. A peer cannot set one."""

import json
import re
from collections.abc import Callable

from vera import limits
from vera.directory.state import StateDatabase
from vera.errors import InputError
from vera.text.escaping import escape_invisible, quote_untrusted
from vera.trust.access_policy import AccessPolicy
from vera.trust.name_syntax import compute_skeleton
from vera.wire import keys

_NAME_PATTERN = re.compile(rf"\w[\w.@-]{{0,{limits.MAX_NAME_CHARS - 1}}}")
_RESERVED_NAMES = ("all", "you", "relay")


class KeyNames:
    """A name that was assigned to a retired key applies to its successor."""

    def __init__(self, state: StateDatabase, get_policy: Callable[[], AccessPolicy]) -> None:
        self._state = state
        self._get_policy = get_policy
        # The state of the database at which it was built, and the keys by skeleton.
        self._skeleton_index: tuple[object, dict[str, list[str]]] = (None, {})

    def get_name(self, key: str, policy: AccessPolicy | None = None) -> str | None:
        """Return the name of the latest key of the party of `key` that has one."""
        policy = policy or self._get_policy()
        query = """SELECT name FROM json_each(?) AS party JOIN names ON names.key = party.value
            ORDER BY party.key DESC LIMIT 1"""
        return self._fetch_value(query, json.dumps(policy.list_party_keys(key)))

    def list_names(self) -> dict[str, str]:
        """Return the name of each current key that has one."""
        policy = self._get_policy()
        rows = self._state.fetch_rows("SELECT key, name FROM names")
        return {policy.get_current_key(key): name for key, name in rows}

    def find_key(self, name: str) -> str | None:
        """Return the key that has `name`. The comparison ignores ASCII case."""
        if not _NAME_PATTERN.fullmatch(name):
            return None
        key = self._fetch_value("SELECT key FROM names WHERE name = ?", name)
        return self._get_policy().get_current_key(key) if key else None

    def find_similar_keys(self, name: str) -> list[str]:
        """Return the keys whose names a reader could mistake for `name`."""
        version = self._state.fetch_rows(
            "SELECT data_version, total_changes() FROM pragma_data_version"
        )
        indexed_version, keys_by_skeleton = self._skeleton_index
        if version != indexed_version:
            keys_by_skeleton = {}
            for key, local_name in self._state.fetch_rows("SELECT key, name FROM names"):
                keys_by_skeleton.setdefault(compute_skeleton(local_name), []).append(key)
            self._skeleton_index = version, keys_by_skeleton
        return keys_by_skeleton.get(compute_skeleton(name), [])

    def set_name(self, key: str, name: str) -> None:
        self.check_name(key, name)
        self._replace_name(key, name)

    def remove_name(self, key: str) -> None:
        self._replace_name(key, None)

    def check_name(self, key: str, name: str) -> None:
        """Raises `InputError` if `name` is invalid or belongs to another key."""
        if not _is_valid_name(name):
            raise InputError(
                f"{quote_untrusted(name)} cannot be a name",
                f"use up to {limits.MAX_NAME_CHARS} letters, digits and . _ @ -; "
                f"not {', '.join(_RESERVED_NAMES)}",
            )
        existing_key = self.find_key(name)
        if existing_key is not None and existing_key != key:
            raise InputError(
                f"the name {name} already belongs to {keys.abbreviate_key(existing_key)}",
                "choose another name, or rename that key first",
            )

    def _replace_name(self, key: str, name: str | None) -> None:
        rows = [(party_key,) for party_key in self._get_policy().list_party_keys(key)]
        with self._state.begin_transaction() as connection:
            connection.executemany("DELETE FROM names WHERE key = ?", rows)
            if name is not None:
                connection.execute("INSERT INTO names VALUES (?, ?)", (key, name))

    def _fetch_value(self, query: str, parameter: str) -> str | None:
        rows = self._state.fetch_rows(query, parameter)
        if not rows:
            return None
        [(value,)] = rows
        return str(value)


def _is_valid_name(name: str) -> bool:
    if not _NAME_PATTERN.fullmatch(name):
        return False
    return escape_invisible(name) == name and name.lower() not in _RESERVED_NAMES
