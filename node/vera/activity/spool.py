"""`activity-spool/`: the entries that are not yet in a batch, as one file for each council.

Writers take no lock. A publisher renames `COUNCIL.open` to a segment, and deletes the segment after
its batches are in the log. A crash can therefore repeat an entry, and cannot lose one.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from vera.activity.entries import Entry, is_entry
from vera.system import files
from vera.wire.validators import is_digest

_OPEN_SUFFIX = "open"


class Spool:
    def __init__(self, node_directory: Path) -> None:
        self._directory = node_directory / "activity-spool"

    def append_entry(self, council_id: str, entry: Entry) -> int:
        """Return the size of the file after the write. Raises `OSError`."""
        path = f"{self._directory}{os.sep}{council_id}.{_OPEN_SUFFIX}"
        # The leading newline ends a line that a crash has cut short.
        line = b"\n" + orjson.dumps(entry)
        while True:
            try:
                descriptor = files.open_owner_only(path, os.O_WRONLY | os.O_APPEND)
            except FileNotFoundError:
                self._directory.mkdir(0o700, exist_ok=True)
                continue
            try:
                if os.write(descriptor, line) != len(line):
                    raise OSError(f"the write to {path} was incomplete")
                status = os.fstat(descriptor)
                # If the file was renamed, a publisher may have read it before this write.
                with suppress(FileNotFoundError):
                    if os.path.samestat(status, os.stat(path)):
                        return status.st_size
            finally:
                os.close(descriptor)

    def list_councils(self) -> list[str]:
        """Return the ids of the councils that have entries."""
        council_ids = {path.name.partition(".")[0] for path in self._directory.glob("*.*")}
        return sorted(filter(is_digest, council_ids))

    def close_segments(self, council_id: str) -> list[Path]:
        """Turn the open file into a segment, and return all segments, oldest first."""
        segment_path = self._directory / f"{council_id}.{time.time_ns()}"
        with suppress(FileNotFoundError):
            segment_path.with_suffix(f".{_OPEN_SUFFIX}").rename(segment_path)
        return self._list_segments(council_id)

    def read_council_entries(self, council_id: str) -> list[Entry]:
        # The open file is read first, because a publisher may rename it at any time.
        newest_entries = list(read_entries(self._directory / f"{council_id}.{_OPEN_SUFFIX}"))
        segments = map(read_entries, self._list_segments(council_id))
        return [*(entry for segment in segments for entry in segment), *newest_entries]

    def _list_segments(self, council_id: str) -> list[Path]:
        return sorted(self._directory.glob(f"{council_id}.[0-9]*"))


def read_entries(path: Path) -> Iterator[Entry]:
    """Yield the entries of a spool file, with a `lost` entry for each damaged line."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        for line_index, line in enumerate(file):
            if line.isspace():
                continue
            try:
                value = orjson.loads(line)
                orjson.dumps([value])  # Deeper nesting than a batch allows would block the spool.
            except ValueError, orjson.JSONEncodeError:
                value = None
            if is_entry(value):
                yield value
            else:
                modified_ms = status.st_mtime_ns // 1_000_000
                yield {"id": f"{status.st_ino:x}-{line_index:x}", "ts": modified_ms, "lost": 1}
