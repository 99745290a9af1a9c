"""The values that options take. Each parser raises `ValueError` for invalid text."""

import re
from datetime import datetime
from typing import Literal
lazy from ipaddress import ip_address

from vera.limits import DAY_MS, MINUTE_MS

HOUR_MS = 60 * MINUTE_MS

LevelName = Literal["observer", "poster", "moderator", "admin"]
NonAdminLevelName = Literal["observer", "poster", "moderator"]

_UNIT_MS = {"s": 1000, "m": MINUTE_MS, "h": HOUR_MS, "d": DAY_MS, "w": 7 * DAY_MS}
# A shorter number is before March 1973, so it is probably in seconds.
_MIN_TIMESTAMP_DIGITS = 12


def parse_duration_ms(text: str) -> int:
    """Return a duration such as `90s`, `15m` or `7d` in milliseconds."""
    match = re.fullmatch(r"([1-9][0-9]{0,4}) ?([smhdw])", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a number and a unit, such as 90s, 15m, 12h or 7d")
    count, unit = match.groups()
    return int(count) * _UNIT_MS[unit]


def parse_ip_address(text: str) -> str:
    return str(ip_address(text))


def parse_seconds(text: str) -> float:
    """Return a number of seconds, given as a bare number or as a duration."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,8}(\.[0-9]+)?", text):
        return float(text)
    return parse_duration_ms(text) / 1000


def parse_timestamp_ms(text: str) -> int:
    """Return milliseconds since 1970, given as that number or as ISO 8601 with a time zone."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,15}", text):
        if len(text) < _MIN_TIMESTAMP_DIGITS:
            raise ValueError(f"{text} is too small to be a time in milliseconds since 1970")
        return int(text)
    try:
        parsed_time = datetime.fromisoformat(text)
        if parsed_time.tzinfo:
            return int(parsed_time.timestamp() * 1000)
    except ValueError, OverflowError:
        pass
    raise ValueError(f"{text!r} is not a time with its zone, such as 2027-01-04T12:00:00Z")
