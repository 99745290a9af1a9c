"""A node's copies of the blobs that it has attached, each at `MESSAGE_ID/BLOB_DIGEST`.

Each message has its own copies, so deleting them affects no other message. Blobs that a node
downloads are never stored here.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import shutil

from vera import limits
from vera.errors import StoreError
from vera.system import files
from vera.wire.envelope import ID_PATTERN

# `attachments` alone would make the node's `.gitignore` hide a project's directory of that name.
DIRECTORY_NAME = "vera-attachments"


class BlobFiles:
    def __init__(self, node_path: Path) -> None:
        self.directory = node_path / DIRECTORY_NAME
        self._staging_directory = self.directory / "staging"

    def get_path(self, message_id: str, digest: str) -> Path:
        return self.directory / message_id / digest

    def list_message_ids(self) -> list[str]:
        try:
            return list(filter(ID_PATTERN.fullmatch, os.listdir(self.directory)))
        except FileNotFoundError:
            return []

    def delete_blobs(self, message_id: str) -> None:
        """Durably delete the blobs of `message_id`, if there are any."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self.directory / message_id)
            files.sync_directory(self.directory)

    @contextmanager
    def open_staging(self, timeout_seconds: float = limits.MAX_LOCK_WAIT_SECONDS) -> Iterator[Path]:
        """Lock and yield an empty directory for the blobs of a message that is not signed yet.

        Unless `commit_staging` is called, the directory is deleted on exit.
        """
        files.make_directory(self.directory)
        with files.acquire_file_lock(self.directory / "staging.lock", timeout_seconds):
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            self._staging_directory.mkdir(0o700)
            try:
                yield self._staging_directory
            finally:
                shutil.rmtree(self._staging_directory, ignore_errors=True)

    def commit_staging(self, message_id: str) -> None:
        """Make the staged files, which must be synced, the blobs of `message_id`."""
        files.sync_directory(self._staging_directory)
        self._staging_directory.rename(self.directory / message_id)
        files.sync_directory(self.directory)

    def discard_abandoned_staging(self) -> None:
        """Delete what a killed process has staged."""
        if self._staging_directory.exists():
            with suppress(StoreError), self.open_staging(timeout_seconds=0):
                pass

    def copy_blobs(self, source_id: str, target_id: str) -> None:
        """Give `target_id`, which replaces the message `source_id`, its own copies."""
        for source_path in self.directory.glob(f"{source_id}/*"):
            target_path = self.get_path(target_id, source_path.name)
            files.make_directory(target_path.parent)
            with open(source_path, "rb") as source, files.open_atomic_writer(target_path) as target:
                shutil.copyfileobj(source, target)
