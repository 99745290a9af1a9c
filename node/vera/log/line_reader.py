"""Reads lines in batches, with bounded memory for any input."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import BinaryIO

from vera import limits

# A callback that receives the completed amount of work and the total amount.
ProgressCallback = Callable[[int, int], None]


def ignore_progress(completed: int, total: int) -> None:
    pass


def read_chunks(
    file: BinaryIO, length: int, chunk_bytes: int = limits.MAX_BATCH_BYTES
) -> Iterator[bytes]:
    """Yield the next `length` bytes of `file`, or as many as it has."""
    remaining_bytes = length
    while remaining_bytes > 0:
        chunk = file.read(min(chunk_bytes, remaining_bytes))
        if not chunk:
            return
        remaining_bytes -= len(chunk)
        yield chunk


class LineReader:
    """Iterates over batches of the lines in `chunks` that end with a line feed.

    A line that is too long for an envelope is truncated to `MAX_WIRE_BYTES + 1` bytes. `lengths`
    has the untruncated length of each line in the latest batch. After the iteration, `tail` has
    the bytes that follow the last line feed, truncated in the same way.
    """

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks
        self._truncated_tail_bytes = 0
        self.tail = b""
        self.lengths: list[int] = []

    def __iter__(self) -> Iterator[list[bytes]]:
        for chunk in self._chunks:
            remainder = chunk
            while remainder:
                *lines, remainder = remainder.split(b"\n", limits.MAX_BATCH_LINES)
                if lines:
                    lines[0] = self.tail + lines[0]
                    self.lengths = list(map(len, lines))
                    self.lengths[0] += self._truncated_tail_bytes
                    self.tail = b""
                    self._truncated_tail_bytes = 0
                    if max(self.lengths) > limits.MAX_WIRE_BYTES:
                        lines = [line[: limits.MAX_WIRE_BYTES + 1] for line in lines]
                    yield lines
                if len(lines) < limits.MAX_BATCH_LINES:
                    # The split stopped below its limit, so `remainder` has no line feed.
                    self._extend_tail(remainder)
                    break

    @property
    def tail_length(self) -> int:
        """The untruncated length of `tail`."""
        return len(self.tail) + self._truncated_tail_bytes

    def _extend_tail(self, partial_line: bytes) -> None:
        extended_tail = self.tail + partial_line
        self.tail = extended_tail[: limits.MAX_WIRE_BYTES + 1]
        self._truncated_tail_bytes += len(extended_tail) - len(self.tail)


def compute_offsets(start_offset: int, lengths: list[int]) -> Iterator[int]:
    """Return the offsets of consecutive lines. `lengths` excludes each line feed."""
    return accumulate([length + 1 for length in lengths], initial=start_offset)


def batch_lines(
    lines: Iterable[bytes], max_bytes: int = limits.MAX_BATCH_BYTES
) -> Iterator[list[bytes]]:
    """Group `lines` into batches that end at `max_bytes` or `MAX_BATCH_LINES`."""
    batch: list[bytes] = []
    batch_bytes = 0
    for line in lines:
        batch.append(line)
        batch_bytes += len(line)
        if batch_bytes >= max_bytes or len(batch) >= limits.MAX_BATCH_LINES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch
