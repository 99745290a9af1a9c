"""Binds the standard input of a guarded command when that is a pipe or a terminal."""

import os
import select
import stat
import sys
from collections.abc import Iterator

from vera import limits
from vera.gate.file_binding import FileHasher
from vera.wire.canonical import Json

_READ_CHUNK_BYTES = 64 * limits.KIB


class PipedInput:
    """Buffers a pipe before the vote. The command's input must then come from `read_chunks`."""

    def __init__(self, hasher: FileHasher) -> None:
        self._hasher = hasher
        self.buffered = bytearray()
        self._is_described = False
        self._description: dict[str, Json] | None = None

    def describe_input(self) -> dict[str, Json] | None:
        """Return what voters see, or None if there is no input or it is a file.

        The first call reads the pipe.
        """
        if not self._is_described:
            self._description = self._read_and_describe()
            self._is_described = True
        return self._description

    def _read_and_describe(self) -> dict[str, Json] | None:
        try:
            mode = os.fstat(0).st_mode
        except OSError:
            return None
        if os.isatty(0):
            return {"not_bound": "standard input is a terminal"}
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            return None
        if sys.platform == "win32" or not self._read_to_end():
            return {"not_bound": "standard input is a pipe that has not ended"}
        if not self.buffered:
            return None
        return self._hasher.describe_content(bytes(self.buffered), is_secret=False)

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the buffered bytes, then the rest of the input if it is not bound."""
        yield bytes(self.buffered)
        description = self.describe_input()
        if description and "not_bound" in description:
            yield from iter(lambda: os.read(0, _READ_CHUNK_BYTES), b"")

    def _read_to_end(self) -> bool:
        # Many callers pass a pipe that they never write to or close, so this must not block.
        while len(self.buffered) <= limits.MAX_BOUND_STDIN_BYTES:
            is_readable, _, _ = select.select([0], [], [], limits.MAX_BOUND_STDIN_IDLE_SECONDS)
            if not is_readable:
                return False
            chunk = os.read(0, _READ_CHUNK_BYTES)
            if not chunk:
                return True
            self.buffered += chunk
        return False
