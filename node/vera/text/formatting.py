"""Formats counts, timestamps and JSON for display."""

import json
from datetime import datetime, timedelta

MAX_TIMESTAMP_MS = 253_402_300_799_999  # The last millisecond of the year 9999.

_UNIX_EPOCH = datetime(1970, 1, 1)
# Indentation multiplies the size of deeply nested JSON. Above this factor, it stays on one line.
_MAX_INDENTATION_FACTOR = 6


def format_timestamp(timestamp_ms: int) -> str:
    """Format `timestamp_ms` as ISO 8601 in UTC, clamped to the years 1970 to 9999."""
    clamped_ms = min(max(timestamp_ms, 0), MAX_TIMESTAMP_MS)
    return f"{(_UNIX_EPOCH + timedelta(0, clamped_ms // 1000)).isoformat()}Z"


def format_exact_duration(duration_ms: int) -> str:
    """Return, for example, `2 hours` or `90 minutes`: the largest unit that divides the value."""
    for unit, unit_ms in (("hour", 3_600_000), ("minute", 60_000), ("second", 1_000)):
        if duration_ms % unit_ms == 0:
            return format_count(duration_ms // unit_ms, unit)
    return format_count(duration_ms, "millisecond")


def format_count(count: int, noun: str) -> str:
    """Return, for example, `1 line` or `2,000 lines`."""
    plural_suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural_suffix}"


def indent_long_json(value: object, max_compact_chars: int) -> str:
    """Return `value` as JSON, indented unless it is short or very deeply nested."""
    compact_json = json.dumps(value, ensure_ascii=False)
    if len(compact_json) <= max_compact_chars:
        return compact_json
    indented_json = json.dumps(value, ensure_ascii=False, indent=2)
    is_too_large = len(indented_json) > _MAX_INDENTATION_FACTOR * len(compact_json)
    return compact_json if is_too_large else indented_json
