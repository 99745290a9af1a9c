"""Splits a JSON array into unparsed envelopes, so that an invalid one does not affect the rest."""

import json
import re
from collections.abc import Iterable, Iterator

from vera import limits
from vera.errors import Invalid
from vera.wire.canonical import Json

# A segment is everything up to and including the next bracket that is outside a string.
_SEGMENT_PATTERN = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+[\[\]{}]', re.DOTALL)
_MESSAGES_ARRAY_START_PATTERN = re.compile(rb'[{,]\s*"messages"\s*:\s*\[\Z')
_MESSAGES_LOOKBEHIND_BYTES = 200
_SEPARATORS = b", \t\r\n"


class BundleParser:
    """A streaming parser for a JSON array of envelopes, or an object with one in `messages`.

    Iteration yields the bytes of each array element.
    """

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks
        self._remainder = bytearray()  # The bytes that are outside the array's elements.

    def __iter__(self) -> Iterator[bytes]:
        depth = 0
        array_depth = None  # None while the parser is outside the envelope array.
        element = bytearray()
        for segment in self._split_segments():
            is_opening = segment[-1] in b"[{"
            if array_depth is None:
                self._remainder += segment
                _check_buffer_size(len(self._remainder))
                if self._is_at_array_start(depth):
                    array_depth = depth + 1
            elif depth == array_depth:
                # Scalars between elements are yielded too, so that the caller rejects them.
                scalar_text = segment[:-1].strip(_SEPARATORS)
                if scalar_text:
                    yield scalar_text
                bracket = segment[-1:]
                if is_opening:
                    element += bracket
                else:
                    self._remainder += bracket
                    array_depth = None
            else:
                # An oversized element is truncated. Its prefix is long enough to be rejected.
                if len(element) <= limits.MAX_WIRE_BYTES:
                    element += segment
                if not is_opening and depth - 1 == array_depth:
                    yield bytes(element)
                    element.clear()
            depth += 1 if is_opening else -1

    def parse_remainder(self) -> Json:
        """Return the document with its envelope array emptied. Call this after iteration.

        Raises `Invalid` if the input was not JSON.
        """
        try:
            return json.loads(self._remainder)
        except ValueError, RecursionError:
            raise Invalid("bad_json", "the input is not one complete JSON document") from None

    def _is_at_array_start(self, depth: int) -> bool:
        if not self._remainder.endswith(b"["):
            return False
        if depth == 0:
            return True
        tail = self._remainder[-_MESSAGES_LOOKBEHIND_BYTES:]
        return depth == 1 and _MESSAGES_ARRAY_START_PATTERN.search(tail) is not None

    def _split_segments(self) -> Iterator[bytes]:
        buffer = b""
        for chunk in self._chunks:
            buffer += chunk
            offset = 0
            while match := _SEGMENT_PATTERN.match(buffer, offset):
                offset = match.end()
                yield match[0]
            buffer = buffer[offset:]
            _check_buffer_size(len(buffer))
        self._remainder += buffer


def _check_buffer_size(size_bytes: int) -> None:
    if size_bytes > limits.MAX_SMALL_RESPONSE_BYTES:
        raise Invalid(
            "too_large", f"more than {limits.MAX_SMALL_RESPONSE_BYTES:,} bytes are not envelopes"
        )
