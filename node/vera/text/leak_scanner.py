"""`LeakScanner`: finds the first leak in a stream of any length, in bounded memory.

`find_leaks` covers about 4 MB a second, so it receives only the windows that match a prefilter.
"""

import codecs
import json
from functools import cache
from typing import NamedTuple

lazy from pydantic_core import SchemaValidator, core_schema

from vera import limits
from vera.text.leaks import PREFILTERS, find_first_leak

_STEP_BYTES = 64 * limits.KIB
# A window has this much context on each side, so that its edges neither hide nor create a match.
_MARGIN_BYTES = 4 * limits.KIB
_OVERLAP_BYTES = 2 * _MARGIN_BYTES
_NON_ASCII_TO_TILDE = bytes(range(128)) + b"~" * 128


class Leak(NamedTuple):
    kind: str
    line_number: int


class LeakScanner:
    """The stream is UTF-8, UTF-16, UTF-32 or binary. Its first chunk determines which."""

    def __init__(self, own_secret: str) -> None:
        self._own_secret = own_secret
        self._decoder: codecs.IncrementalDecoder | None = None
        self._encoding = ""
        self._window = b""  # UTF-8
        self._start_margin_bytes = 0
        self._line_number = 1  # of the start of `_window`

    def scan_chunk(self, chunk: bytes, *, is_last: bool) -> Leak | None:
        """A leak near the end of `chunk` is returned by a later call, unless `is_last`."""
        content = self._convert_to_utf8(chunk)
        for offset in range(0, len(content), _STEP_BYTES):
            self._window += content[offset : offset + _STEP_BYTES]
            if len(self._window) >= _STEP_BYTES:
                if self._may_contain_leak() and (leak := self._search_window(_MARGIN_BYTES)):
                    return leak
                self._advance_window()
        return self._search_window(0) if is_last else None

    def _convert_to_utf8(self, chunk: bytes) -> bytes:
        if not self._encoding:
            self._encoding = json.detect_encoding(chunk)
            if not self._encoding.startswith("utf-8"):
                # Without a byte-order mark, NUL bytes can also be the header of a binary format.
                has_mark = not self._encoding.endswith(("-be", "-le"))
                sample = chunk[: limits.KIB].decode(self._encoding, "replace")
                if has_mark or (sample.isascii() and "\0" not in sample):
                    self._decoder = codecs.getincrementaldecoder(self._encoding)("replace")
        return self._decoder.decode(chunk).encode() if self._decoder else chunk

    def _may_contain_leak(self) -> bool:
        window = self._window
        if not window.isascii():
            window = window.translate(_NON_ASCII_TO_TILDE)
        text = window.decode("ascii")
        if self._own_secret in text:
            return True
        return any(all(_has_match(regex, text) for regex in regexes) for regexes in PREFILTERS)

    def _search_window(self, end_margin_bytes: int) -> Leak | None:
        """Return the first leak whose secret part starts between the window's margins."""
        start, end = self._start_margin_bytes, len(self._window) - end_margin_bytes
        parts = (self._window[:start], self._window[start:end], self._window[end:])
        before, inside, after = (part.decode(errors="replace") for part in parts)
        text = before + inside + after
        leak = find_first_leak(text, self._own_secret, range(len(before), len(text) - len(after)))
        return leak and Leak(leak.kind, self._line_number + text.count("\n", 0, leak.start))

    def _advance_window(self) -> None:
        discarded, self._window = self._window[:-_OVERLAP_BYTES], self._window[-_OVERLAP_BYTES:]
        self._start_margin_bytes = _MARGIN_BYTES
        # `replace` uses memchr, and is faster than `count`.
        self._line_number += len(discarded) - len(discarded.replace(b"\n", b""))


def _has_match(regex: str, text: str) -> bool:
    return _compile_regex(regex).isinstance_python(text)


@cache
def _compile_regex(regex: str) -> SchemaValidator:
    """pydantic-core exposes Rust's `regex`, which is over 100 times as fast as `re` here."""
    pattern = f"(?s:{regex})"
    return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
