"""Masks the credentials in a call's arguments, and bounds their size. This module does no IO."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

from vera import limits
from vera.text.credentials import MASK, find_credentials, is_password_name, mask_credentials
from vera.wire.canonical import MAX_SAFE_INTEGER, Json

ELLIPSIS = "…"

# The search continues past the end of the excerpt, to recognize a credential that crosses it.
_LOOKAHEAD_CHARS = 4096
_MAX_CONTEXT_CHARS = 64
_MAX_UNSEARCHED_NAME_CHARS = 16
_VALUE_OVERHEAD_CHARS = 8  # charged for each value, which bounds their count
_MAX_VALUES = limits.MAX_ACTIVITY_ARGUMENT_CHARS // _VALUE_OVERHEAD_CHARS


def redact_arguments(arguments: Mapping[str, Json]) -> tuple[dict[str, Json], bool]:
    """Return a masked copy of `arguments` within the limits, and whether it omits anything."""
    redactor = _Redactor()
    return redactor.redact_object(arguments, 1), redactor.is_truncated


def redact_text(text: str, max_chars: int, context: str = "") -> str:
    """Mask `text`, and truncate it to `max_chars`. `context` is the text that precedes it."""
    end = len(context) + max_chars
    searched_text = context + text[: max_chars + _LOOKAHEAD_CHARS]
    credentials = [
        item._replace(start=max(item.start - len(context), 0), end=item.end - len(context))
        for item in find_credentials(searched_text)
        if item.start < end and item.end > len(context)
    ]
    excerpt = mask_credentials(text[:max_chars], credentials)
    if not excerpt.isascii():
        excerpt = excerpt.encode(errors="replace").decode()  # JSON cannot carry a lone surrogate.
    return excerpt + ELLIPSIS if len(text) > max_chars else excerpt


class _Redactor:
    def __init__(self) -> None:
        self.is_truncated = False
        self._remaining_chars = limits.MAX_ACTIVITY_ARGUMENT_CHARS

    def redact_object(self, members: Mapping[str, Json], depth: int) -> dict[str, Json]:
        result = {}
        # Short values come first, so that a file's content cannot displace its path.
        for name, value in sorted(islice(members.items(), _MAX_VALUES), key=_estimate_size):
            if self._remaining_chars <= 0:
                break
            if len(name) <= _MAX_UNSEARCHED_NAME_CHARS and name.isascii():
                redacted_name = name
                self._remaining_chars -= len(name)
            else:
                redacted_name = self._redact_string(name, "")
            if is_password_name(name) and type(value) in (str, int):
                value = MASK
            context = f'{name[-_MAX_CONTEXT_CHARS:]}: "'
            result[redacted_name] = self._redact_value(value, context, depth)
        self.is_truncated |= len(result) < len(members)
        return result

    def _redact_array(self, items: Sequence[Json], context: str, depth: int) -> list[Json]:
        result = []
        for item in items:
            if self._remaining_chars <= 0:
                self.is_truncated = True
                break
            result.append(self._redact_value(item, context, depth))
            if isinstance(item, str):
                # In an argv, an option identifies the next item as a credential.
                context = f"{item[-_MAX_CONTEXT_CHARS:]}\0"
        return result

    def _redact_value(self, value: Json, context: str, depth: int) -> Json:
        self._remaining_chars -= _VALUE_OVERHEAD_CHARS
        if isinstance(value, str):
            return self._redact_string(value, context)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, int):
            if abs(value) <= MAX_SAFE_INTEGER:
                return int(value)
            if value.bit_length() <= limits.MAX_ACTIVITY_STRING_CHARS:
                return self._redact_string(str(value), context)
        elif depth < limits.MAX_ACTIVITY_NESTING_DEPTH:
            if isinstance(value, Mapping):
                return self.redact_object(value, depth + 1)
            if isinstance(value, list | tuple):
                return self._redact_array(value, context, depth + 1)
        self.is_truncated = True
        return ELLIPSIS

    def _redact_string(self, text: str, context: str) -> str:
        max_chars = max(0, min(self._remaining_chars, limits.MAX_ACTIVITY_STRING_CHARS))
        self.is_truncated |= len(text) > max_chars
        redacted_text = redact_text(text, max_chars, context)
        self._remaining_chars -= len(redacted_text)
        return redacted_text


def _estimate_size(member: tuple[str, Json]) -> int:
    _, value = member
    if isinstance(value, str):
        return len(value)
    return limits.MAX_ACTIVITY_STRING_CHARS if isinstance(value, dict | list | tuple) else 0
