"""Parses query parameters."""

import re

from aiohttp import web

from vera_relay.errors import RequestError

_MAX_INTEGER_DIGITS = 18  # Such a value fits in a 64-bit SQLite integer.
_SECONDS_PATTERN = re.compile(r"[0-9]{1,9}(\.[0-9]{1,20})?")
_MESSAGE_ID_PATTERN = re.compile(r"[0-9a-f]{32}")


def parse_integer(request: web.BaseRequest, name: str, default: int) -> int:
    text = request.query.get(name)
    if text is None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_INTEGER_DIGITS):
        raise RequestError(400, "bad_query", f"`{name}` must be a non-negative integer")
    return int(text)


def parse_seconds(request: web.BaseRequest, name: str) -> float:
    text = request.query.get(name, "0")
    if not _SECONDS_PATTERN.fullmatch(text):
        raise RequestError(400, "bad_query", f"`{name}` must be a number of seconds")
    return float(text)


def is_message_id(text: str) -> bool:
    return _MESSAGE_ID_PATTERN.fullmatch(text) is not None
