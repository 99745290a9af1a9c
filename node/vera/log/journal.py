"""`log.jsonl`: durable appends, and detection of changes that another program made to the file.

`Journal.append_lines` writes and syncs lines to disk. The caller of a method that
writes must hold the directory's write lock.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import FileIO
from pathlib import Path

from vera import limits
from vera.errors import Invalid, StoreError
from vera.log.head import Head, read_head, read_recorded_frontier, write_head, write_tree_hashes
from vera.log.line_reader import LineReader, read_chunks
from vera.log.tombstones import finish_overwrite, overwrite_line
from vera.system import files
from vera.transparency.merkle import EMPTY_ROOT, Frontier
from vera.wire.envelope import verify_envelope
from vera.wire.tombstone import TOMBSTONE_PREFIX, parse_tombstone

_EMPTY_HEAD = Head(size=0, root=EMPTY_ROOT.hex(), end=0, fingerprint="")
# No file has this fingerprint, not even a missing one, so the first use loads the recorded head.
_UNLOADED_HEAD = replace(_EMPTY_HEAD, fingerprint="unread")


class Journal:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / "log.jsonl"
        self.head = _UNLOADED_HEAD
        self._frontier = Frontier()
        # Set whenever the whole file is hashed. A tombstone changes no root, so only this count
        # shows that the index no longer describes the lines.
        self.scanned_tombstone_count: int | None = None

    @property
    def content_id(self) -> str:
        """An identifier of the log's current content, which `has_prefix` accepts later."""
        return self.head.damage_id or self.head.root

    def append_lines(self, lines: Sequence[bytes]) -> None:
        """Append `lines` and sync them to disk. If the write or sync fails, none is appended."""
        head = self.head
        frontier = self._frontier.copy()
        if head.damaged_at is None:
            write_tree_hashes(self.directory, head.size, frontier.extend(lines))
            head = replace(head, size=frontier.size, root=frontier.root.hex())
        content = b"\n".join([*lines, b""])
        with open(self.path, "r+b", buffering=0) as log_file:
            if files.compute_fingerprint(log_file.fileno()) != head.fingerprint:
                raise StoreError(f"{self.path} was modified during the write lock", "try again")
            file_size = log_file.seek(0, os.SEEK_END)
            if file_size > head.end:
                self._back_up_torn_tail()
                log_file.seek(head.end)
                log_file.truncate(head.end)
            try:
                _write_and_sync_to_disk(log_file, content)
            except OSError:
                self._roll_back_append(log_file)
                raise
        fingerprint = files.compute_fingerprint(self.path)
        self._update_head(replace(head, end=head.end + len(content), fingerprint=fingerprint))
        self._frontier = frontier

    @contextmanager
    def overwrite_line(self, position: int, offset: int, tombstone_line: bytes) -> Iterator[None]:
        """Replace a line durably. Until the block ends, the head does not match the file."""
        if not self.is_unchanged():
            raise StoreError(f"{self.path} was modified during the write lock", "try again")
        overwrite_line(self.path, position, offset, tombstone_line)
        yield
        self._update_head(replace(self.head, fingerprint=files.compute_fingerprint(self.path)))

    def is_unchanged(self) -> bool:
        return files.compute_fingerprint(self.path) == self.head.fingerprint

    def load_head(self) -> bool:
        """Load the recorded head if it matches the log file, and return whether it does."""
        head = read_head(self.directory)
        if head is None or head.fingerprint != files.compute_fingerprint(self.path):
            return False
        frontier = read_recorded_frontier(self.directory, head.size)
        if head.damaged_at is None and frontier.root.hex() != head.root:
            return False
        self.head = head
        self._frontier = frontier
        return True

    def reconcile_head(self) -> None:
        """Bring the head up to date with a log that a crash, a copy or an edit has changed.

        If the log starts with the recorded lines, the head advances to its end. Otherwise the
        head is marked as damaged.
        """
        if self.load_head():
            return
        recorded_head = read_head(self.directory)
        with open(self.path, "ab", opener=files.open_owner_only) as log_file:
            # A writer that crashed may have left unsynced lines, which the head will record.
            files.sync_file(log_file.fileno())
        if recorded_head is None:
            recorded_head = _EMPTY_HEAD
            write_head(self.directory, recorded_head, durable=True)
        finish_overwrite(self.path)
        self._terminate_last_envelope()

        fingerprint = files.compute_fingerprint(self.path)
        new_tree_path = self.directory / "log.tree.new"
        frontier, end = self._rebuild_tree(new_tree_path)
        prefix = read_recorded_frontier(self.directory, recorded_head.size, new_tree_path.name)
        if prefix.root.hex() == recorded_head.root:
            new_tree_path.replace(self.directory / "log.tree")
            head = Head(frontier.size, frontier.root.hex(), end, fingerprint)
        else:
            new_tree_path.unlink()
            damage_id = os.urandom(8).hex()
            head = replace(recorded_head, end=end, fingerprint=fingerprint, damage_id=damage_id)
            if head.damaged_at is None:
                head = replace(head, damaged_at=frontier.size)
        write_head(self.directory, head, durable=True)
        self.head = head
        self._frontier = frontier

    def compute_root_with(self, lines: Sequence[bytes]) -> bytes:
        """Return the Merkle root that the log would have after appending `lines`."""
        frontier = self._frontier.copy()
        frontier.extend(lines)
        return frontier.root

    def has_prefix(self, content_id: str, line_count: int, end_offset: int) -> bool:
        """Return whether the log still starts with the content that `content_id` identified."""
        if self.head.damage_id is not None:
            return content_id == self.head.damage_id and end_offset <= self.head.end
        if line_count > self.head.size:
            return False
        return read_recorded_frontier(self.directory, line_count).root.hex() == content_id

    def read_bytes(self, offset: int, length: int) -> bytes:
        with open(self.path, "rb", buffering=0) as log_file:
            log_file.seek(offset)
            return log_file.read(length)

    @contextmanager
    def open_lines(self, start_offset: int, end_offset: int) -> Iterator[LineReader]:
        with open(self.path, "rb") as log_file:
            log_file.seek(start_offset)
            yield LineReader(read_chunks(log_file, end_offset - start_offset))

    def _update_head(self, head: Head) -> None:
        write_head(self.directory, head)
        self.head = head

    def _roll_back_append(self, log_file: FileIO) -> None:
        # After a failed sync, any part of the data may be on disk. None of it was acknowledged.
        with suppress(OSError):
            log_file.truncate(self.head.end)
            fingerprint = files.compute_fingerprint(self.path)
            self._update_head(replace(self.head, fingerprint=fingerprint))

    def _rebuild_tree(self, tree_path: Path) -> tuple[Frontier, int]:
        """Hash all complete lines into `tree_path`. Return their frontier and end offset."""
        file_size = self.path.stat().st_size
        frontier = Frontier()
        tombstone_count = 0
        with (
            self.open_lines(0, file_size) as reader,
            open(tree_path, "wb", opener=files.open_owner_only) as tree_file,
        ):
            for batch in reader:
                tree_file.write(frontier.extend(batch))
                tombstone_count += sum(line.startswith(TOMBSTONE_PREFIX) for line in batch)
        self.scanned_tombstone_count = tombstone_count
        return frontier, file_size - reader.tail_length

    def _terminate_last_envelope(self) -> None:
        """Append the line feed if it is all that the last envelope lacks."""
        file_size = self.path.stat().st_size
        offset = max(0, file_size - limits.MAX_WIRE_BYTES - 1)
        _, _, last_line = self.read_bytes(offset, file_size - offset).rpartition(b"\n")
        try:
            verify_envelope(last_line)
        except Invalid:
            if parse_tombstone(last_line) is None:
                return
        with open(self.path, "ab", buffering=0) as log_file:
            _write_and_sync_to_disk(log_file, b"\n")

    def _back_up_torn_tail(self) -> None:
        """Copy the incomplete last line to its own file, before the log is truncated."""
        backup_path = self.directory / f"log.torn-{self.head.end}-{os.urandom(3).hex()}"
        with open(self.path, "rb") as log_file, files.open_atomic_writer(backup_path) as backup:
            log_file.seek(self.head.end)
            shutil.copyfileobj(log_file, backup)


def _write_and_sync_to_disk(log_file: FileIO, content: bytes) -> None:
    remaining = memoryview(content)
    while remaining:
        written_bytes = log_file.write(remaining)
        remaining = remaining[written_bytes:]
    files.sync_file(log_file.fileno())
