"""Encodes and decodes JSON-RPC messages without changing any number.

The gate forwards only what it has encoded itself. A duplicate key therefore cannot have one value
for the policy and another for the server.
"""

import json
from typing import Self

import orjson

from vera.wire.canonical import Json

type Message = dict[str, Json]

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CLIENT_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

# orjson rounds long numbers. A double holds every number of fewer than 16 digits.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789.", b"0000000000")
_LONG_NUMBER = b"0" * 16


class RpcError(Exception):
    """An error response. The gate sends it to the client whose request it is handling."""

    def __init__(self, code: int, message: str, data: Json = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data

    def build_response(self, request_id: Json) -> Message:
        error = {"code": self.code, "message": str(self)}
        if self.data is not None:
            error["data"] = self.data
        return {"jsonrpc": "2.0", "id": request_id, "error": error}


class NotSentError(RpcError):
    """The server did not accept the request, so the request had no effect."""

    def __init__(self, cause: str) -> None:
        super().__init__(INTERNAL_ERROR, f"not_run: the server is unavailable: {cause}")
        self.cause = cause


class NoResponseError(RpcError):
    """The server may have acted on the request, but the gate read no valid response."""

    def __init__(self, cause: str) -> None:
        super().__init__(INTERNAL_ERROR, f"outcome_unknown: the gate read no result: {cause}")
        self.cause = cause


class _ExactFloat(float):
    """A float that is encoded as the literal from which it was parsed."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number


def decode_payload(payload: bytes) -> Json:
    """Return the JSON value in `payload`, or raise `RpcError`."""
    if _LONG_NUMBER not in payload.translate(_DIGITS_TO_ZERO):
        try:
            return orjson.loads(payload)
        except orjson.JSONDecodeError:
            pass  # The standard parser also accepts a lone surrogate, NaN and 1e999.
    try:
        text = payload.decode("utf-8-sig", "surrogateescape")
        return json.loads(text, parse_float=_ExactFloat, parse_constant=_ExactFloat)
    except ValueError, RecursionError:
        raise RpcError(PARSE_ERROR, "the message is not JSON") from None


def encode_payload(value: Json) -> bytes:
    """Encode `value` on one line. A lone surrogate becomes U+FFFD."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return _encode_iteratively(value)


def _encode_iteratively(root: Json) -> bytes:
    parts = []
    stack = [root]  # A `bytes` item is already encoded.
    while stack:
        value = stack.pop()
        if isinstance(value, bytes):
            parts.append(value)
        elif isinstance(value, dict) and value:
            stack.append(b"}")
            for key, item in reversed(value.items()):
                stack += (item, b":", key, b",")
            stack[-1] = b"{"
        elif isinstance(value, list) and value:
            stack.append(b"]")
            for item in reversed(value):
                stack += (item, b",")
            stack[-1] = b"["
        elif isinstance(value, _ExactFloat):
            parts.append(value.literal.encode())
        elif isinstance(value, str):
            valid_text = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            parts.append(orjson.dumps(valid_text))
        else:
            parts.append(json.dumps(value).encode())
    return b"".join(parts)


def require_portable(value: Json) -> None:
    """Raise `RpcError` if `value` has a string or a number on which JSON parsers disagree."""
    try:
        orjson.dumps(value)
    except orjson.JSONEncodeError:
        try:
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except ValueError, RecursionError:
            message = "the request has invalid Unicode, NaN or an infinite number"
            raise RpcError(INVALID_PARAMS, message) from None


def is_request_id(value: Json) -> bool:
    return type(value) in (str, int)


def get_object(parent: Json, key: str) -> Message:
    """Return `parent[key]` if it is an object, and otherwise a new empty one."""
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}


def build_notification(method: str, params: Message | None = None) -> Message:
    if params is None:
        return {"jsonrpc": "2.0", "method": method}
    return {"jsonrpc": "2.0", "method": method, "params": params}


def get_result(response: Message) -> Message:
    """Return the result of a validated `response`, or raise its error."""
    if "error" in response:
        error = response["error"]
        raise RpcError(error["code"], error["message"], error.get("data"))
    result: Message = response["result"]
    return result


class LineSplitter:
    """Splits a byte stream into lines, and buffers at most `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._is_discarding = False

    def split_chunk(self, chunk: bytes) -> list[bytes | None]:
        """Return the lines that `chunk` completes. A line that exceeds the limit is None."""
        *line_ends, remainder = chunk.split(b"\n")
        lines: list[bytes | None] = []
        for line in line_ends:
            if self._buffer:
                line = bytes(self._buffer) + line
                self._buffer.clear()
            lines.append(None if self._is_discarding or len(line) > self._max_bytes else line)
            self._is_discarding = False
        self._buffer += remainder
        if len(self._buffer) > self._max_bytes:
            self._buffer.clear()
            self._is_discarding = True
        return lines
