"""Crash-safe writes, file locks, and bounded reads of files that users provide."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from vera import limits
from vera.errors import InputError, StoreError
from vera.text.escaping import quote_untrusted

# Only Windows uses filelock, because importing it would slow every command that writes.
if sys.platform == "win32":
    lazy import filelock
else:
    import fcntl

_LOCK_POLL_INTERVAL_SECONDS = 0.002
_LOCK_FILE_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)


def sync_file(descriptor: int) -> None:
    """Block until the data written to `descriptor` is on disk."""
    if sys.platform == "darwin":
        # On macOS, fsync does not flush the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def write_with_writeback(file: IO[bytes], chunk: bytes) -> None:
    """Append `chunk` and start writing it to disk, so that a later `sync_file` has little to do."""
    file.write(chunk)
    file.flush()
    if sys.platform == "linux":
        # For dirty pages, this advice starts the write and leaves them in the cache.
        offset = file.tell() - len(chunk)
        os.posix_fadvise(file.fileno(), offset, len(chunk), os.POSIX_FADV_DONTNEED)


def sync_directory(directory: Path) -> None:
    """Block until the entries of `directory` are on disk. Windows has no such operation."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_owner_only(path: str, flags: int) -> int:
    """An `opener` for `open` that creates a missing file with mode 0600."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def make_directory(directory: Path) -> None:
    """Durably create `directory` with mode 0700, unless it exists."""
    if not directory.is_dir():
        directory.mkdir(0o700, parents=True, exist_ok=True)
        sync_directory(directory.parent)


@contextmanager
def open_atomic_writer(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path`, unless the block raises."""
    temporary_path = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with open(temporary_path, "xb", opener=open_owner_only) as file:
            yield file
            file.flush()
            if durable:
                sync_file(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    if durable:
        sync_directory(path.parent)


def replace_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically and durably."""
    with open_atomic_writer(path) as file:
        file.write(content)


@contextmanager
def acquire_file_lock(
    path: Path, timeout_seconds: float = limits.MAX_LOCK_WAIT_SECONDS
) -> Iterator[None]:
    """Lock the file `path`, excluding all other processes and threads.

    Raises `StoreError` with kind `locked` if the lock is not free after `timeout_seconds`.
    """
    try:
        descriptor = os.open(path, _LOCK_FILE_FLAGS, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, _LOCK_FILE_FLAGS, 0o666)
    try:
        deadline = time.monotonic() + timeout_seconds
        while not _try_lock(descriptor):
            if time.monotonic() >= deadline:
                message = f"another process is using {path.parent}"
                raise StoreError(message, "let it finish, or stop it", kind="locked")
            time.sleep(_LOCK_POLL_INTERVAL_SECONDS)
        try:
            yield
        finally:
            _unlock(descriptor)  # Closing is not enough if a forked child has the descriptor.
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    if sys.platform == "win32":
        return filelock.lock_descriptor(descriptor, blocking=False)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:  # Some file systems report contention as EACCES.
        return False
    return True


def _unlock(descriptor: int) -> None:
    if sys.platform == "win32":
        filelock.unlock_descriptor(descriptor)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def read_user_file(file: BinaryIO, name: str) -> bytes:
    """Return the content of `file`. Raises `InputError`, which cites `name`, if it is too large."""
    content = file.read(limits.MAX_USER_FILE_BYTES + 1)
    if len(content) > limits.MAX_USER_FILE_BYTES:
        raise InputError(f"{name} is larger than {limits.MAX_USER_FILE_BYTES:,} bytes")
    return content


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, as editors and shells write it, and convert CRLF to LF."""
    text = content.decode(json.detect_encoding(content), "replace")
    return text.replace("\r\n", "\n")


def compute_fingerprint(file: Path | int) -> str:
    """Return a value that changes when `file` is written, replaced or copied.

    `file` is a path or a descriptor. The fingerprint of a missing file is the empty string.
    """
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return ""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def require_format(path: Path, version: object, expected_version: int) -> None:
    """Raise `StoreError` unless `version`, which was read from `path`, is `expected_version`."""
    if version != expected_version:
        raise StoreError(
            f"{path} has format version {quote_untrusted(version)}, "
            f"and this release reads version {expected_version}",
            "upgrade vera",
            kind="unknown_format",
        )
