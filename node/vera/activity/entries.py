"""An entry: a call, an update to a call, or a count of lost entries. This module does no IO."""

from collections.abc import Iterable
from typing import TypeGuard

from vera.text.formatting import MAX_TIMESTAMP_MS
from vera.wire import keys
from vera.wire.canonical import Json
from vera.wire.validators import is_digest

# Entries stay dictionaries, because a query filters many more of them than it returns.
type Entry = dict[str, Json]

_UPDATE_FIELD_TYPES = {"denial": str, "proposal": str, "receipt": str, "outcome": str}
_COMMON_FIELD_TYPES = {"id": str, "ts": int}
_CALL_FIELD_TYPES = {
    **_COMMON_FIELD_TYPES,
    **_UPDATE_FIELD_TYPES,
    "tool": str,
    "arguments": dict,
    "truncated": bool,
    "cwd": str,
    "caller": str,
    "policy": str,
    "observed": bool,
    "rule": str,
    "reason": str,
}
_OTHER_FIELD_TYPES = {**_COMMON_FIELD_TYPES, **_UPDATE_FIELD_TYPES, "lost": int}
_POLICY_DECISIONS = ("allow", "deny", "require_approval")
_OUTCOMES = (None, "succeeded", "failed", "not_run")


def is_entry(value: Json) -> TypeGuard[Entry]:
    if type(value) is not dict:
        return False
    is_call = "tool" in value
    field_types = _CALL_FIELD_TYPES if is_call else _OTHER_FIELD_TYPES
    for name, field in value.items():
        if type(field) is not field_types.get(name):
            return False
    if is_call and ("arguments" not in value or value.get("policy") not in _POLICY_DECISIONS):
        return False
    return (
        "id" in value
        and 0 <= value.get("ts", -1) <= MAX_TIMESTAMP_MS
        and value.get("outcome") in _OUTCOMES
        and value.get("lost", 1) > 0
        and ("caller" not in value or keys.is_key(value["caller"]))
        and ("proposal" not in value or is_digest(value["proposal"]))
        and ("receipt" not in value or is_digest(value["receipt"]))
    )


def merge_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Combine the entries of each call. A later entry can add a result, and can change nothing."""
    merged: dict[tuple[str, int], Entry] = {}
    for entry in entries:
        first = merged.setdefault((entry["id"], entry["ts"]), entry)
        if first is not entry:
            for name in _UPDATE_FIELD_TYPES.keys() & entry.keys():
                first.setdefault(name, entry[name])
    return list(merged.values())
