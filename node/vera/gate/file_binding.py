"""Computes the digests of the files and directories that a guarded command names."""

import hashlib
import hmac
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from vera import limits
from vera.wire.canonical import Json

_READ_CHUNK_BYTES = limits.MIB
_SECRET_FILE_NAME = re.compile(r"^\.env\b|\.env$|^\.(netrc|npmrc|pgpass|pypirc)$|credentials")
_IDENTITY_PREFIX_BYTES = 4 * limits.KIB

type _FileVersion = tuple[int, int, int, int, int]


class _NotBoundError(Exception):
    """The message tells the voters why a path has no digest."""


@dataclass
class _DirectoryListing:
    # The relative path, the target if it is a symbolic link, and the status of what it resolves to.
    entries: list[tuple[str, str, os.stat_result | None]] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)  # Describes each part that is not bound.
    total_bytes: int = 0


class FileHasher:
    """Describes paths. A file is read again only if its size or timestamps have changed."""

    def __init__(
        self, hmac_key: bytes, is_secret: Callable[[str], bool] = lambda path: False
    ) -> None:
        """`is_secret` selects more files whose text is withheld."""
        self._is_secret = is_secret
        self._hmac_key = hmac_key
        self._output_files = _find_output_files()
        self._digests: dict[_FileVersion, str] = {}
        self._file_descriptions: dict[tuple[str, _FileVersion], dict[str, Json]] = {}
        self._inspect_parent = cache(_inspect_directory)
        # For each directory that was described, the file in it that changed last.
        self.last_changed_files: dict[str, str] = {}

    def describe_path(self, path: str) -> dict[str, Json] | None:
        """Return the description of `path` for voters, or None if it does not exist."""
        try:
            status = os.stat(path)
        except OSError, ValueError:
            return None
        try:
            if stat.S_ISDIR(status.st_mode):
                return self._describe_directory(path)
            if not stat.S_ISREG(status.st_mode):
                raise _NotBoundError("it is a device, a pipe or a socket")
            key = path, _get_version(status)
            if key not in self._file_descriptions:
                self._file_descriptions[key] = self._describe_file(path, status)
            return dict(self._file_descriptions[key])
        except _NotBoundError as error:
            return {"not_bound": str(error)}
        except OSError as error:
            return {"not_bound": f"it cannot be read: {error.strerror}"}

    def _describe_file(self, path: str, status: os.stat_result) -> dict[str, Json]:
        _check_size(1, status.st_size)
        description: dict[str, Json] = {"size": status.st_size}
        is_behind_link, is_in_node_directory = self._inspect_parent(os.path.dirname(path))
        if is_behind_link or os.path.islink(path):
            resolved_path = os.path.realpath(path)
            description["resolves_to"] = to_display_text(resolved_path)
            is_in_node_directory = _is_node_directory(os.path.dirname(resolved_path))
        if status.st_size > limits.MAX_BOUND_TEXT_BYTES:
            description["sha256"] = self._hash_file(path, status)
            return description
        name = os.path.basename(path)
        is_owner_only = not status.st_mode & (stat.S_IRGRP | stat.S_IROTH)
        is_secret = is_in_node_directory or is_owner_only or bool(_SECRET_FILE_NAME.search(name))
        is_secret = is_secret or self._is_secret(path)
        content = b"".join(_read_chunks(path, status.st_size))
        return description | self.describe_content(content, is_secret=is_secret)

    def describe_content(self, content: bytes, *, is_secret: bool) -> dict[str, Json]:
        """Describe `content`. A secret gets a keyed digest, so a voter cannot brute-force it."""
        description: dict[str, Json] = {"size": len(content)}
        if is_secret or b"PRIVATE KEY-----" in content:
            digest = hmac.digest(self._hmac_key, b"vera/file/v1\n" + content, "sha256")
            return description | {"hmac": digest.hex(), "text_withheld": "it may hold a secret"}
        description["sha256"] = hashlib.sha256(content).hexdigest()
        if len(content) <= limits.MAX_BOUND_TEXT_BYTES and b"\0" not in content:
            with suppress(UnicodeDecodeError):
                description["text"] = content.decode()
        return description

    def _describe_directory(self, path: str) -> dict[str, Json]:
        is_behind_link, is_node_directory = _inspect_directory(path)
        if is_node_directory:
            raise _NotBoundError("it is a node directory")
        listing = _list_directory(path, self._output_files)
        hasher = hashlib.sha256()
        unreadable_count = 0
        last_change_ns = 0
        prefix = os.path.join(path, "")
        for relative_path, link_target, status in listing.entries:
            content = "other"
            if status is not None and stat.S_ISREG(status.st_mode):
                try:
                    content = self._hash_file(prefix + relative_path, status)
                except OSError:
                    content = "unreadable"
                    unreadable_count += 1
                if status.st_ctime_ns > last_change_ns:
                    last_change_ns = status.st_ctime_ns
                    self.last_changed_files[path] = relative_path
            mode = status.st_mode if status else 0
            hasher.update(os.fsencode(f"{relative_path}\0{link_target}\0{mode:o}\0{content}\0"))
        description: dict[str, Json] = {
            "sha256": hasher.hexdigest(),
            "size": listing.total_bytes,
            "entries": len(listing.entries),
        }
        if is_behind_link:
            description["resolves_to"] = to_display_text(os.path.realpath(path))
        omissions = [to_display_text(omission) for omission in listing.omissions]
        if unreadable_count:
            omissions.append(f"unreadable files: {unreadable_count:,}")
        if omissions:
            description["not_bound"] = "; ".join(omissions)
        return description

    def _hash_file(self, path: str, status: os.stat_result) -> str:
        version = _get_version(status)
        if version not in self._digests:
            hasher = hashlib.sha256()
            for chunk in _read_chunks(path, status.st_size):
                hasher.update(chunk)
            self._digests[version] = hasher.hexdigest()
        return self._digests[version]


def to_display_text(name: str) -> str:
    """Return a name from the operating system as valid Unicode."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _find_output_files() -> set[tuple[int, int]]:
    """Return the files that stdout and stderr are redirected to. Every run modifies them."""
    output_files = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode):
                output_files.add((status.st_dev, status.st_ino))
    return output_files


def _get_version(status: os.stat_result) -> _FileVersion:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _inspect_directory(path: str) -> tuple[bool, bool]:
    """Return whether `path` has a symbolic link in it, and whether it is a node directory."""
    return os.path.realpath(path) != os.path.abspath(path), _is_node_directory(path)


def _read_chunks(path: str, size: int) -> Iterator[bytes]:
    # Stopping at `size` avoids blocking on files under /proc, which report a size of 0.
    with open(path, "rb", buffering=0) as file:
        remaining_bytes = size
        while remaining_bytes > 0:
            chunk = file.read(min(remaining_bytes, _READ_CHUNK_BYTES))
            if not chunk:
                return
            remaining_bytes -= len(chunk)
            yield chunk


def _list_directory(root: str, output_files: set[tuple[int, int]]) -> _DirectoryListing:
    """List the tree under `root` in a fixed order, following symbolic links."""
    listing = _DirectoryListing()
    root_status = os.stat(root)
    visited = {(root_status.st_dev, root_status.st_ino)}
    unvisited_prefixes = [""]
    while unvisited_prefixes:
        prefix = unvisited_prefixes.pop()
        try:
            entries = _scan_sorted(os.path.join(root, prefix))
        except OSError:
            listing.omissions.append(f"unreadable directory {prefix or '.'}")
            continue
        for entry in entries:
            if entry.name == ".git":
                continue
            relative_path = prefix + entry.name
            link_target = os.readlink(entry) if entry.is_symlink() else ""
            try:
                status = os.stat(entry)
            except OSError:
                listing.entries.append((relative_path, link_target, None))  # a dangling link
                continue
            if (status.st_dev, status.st_ino) in output_files:
                listing.omissions.append(f"the command's output file {relative_path}")
                continue
            listing.entries.append((relative_path, link_target, status))
            if not stat.S_ISDIR(status.st_mode):
                listing.total_bytes += status.st_size
            elif _is_node_directory(entry.path):
                listing.omissions.append(f"node directory {relative_path}")
            elif (status.st_dev, status.st_ino) not in visited:
                visited.add((status.st_dev, status.st_ino))
                unvisited_prefixes.append(relative_path + "/")
        _check_size(len(listing.entries), listing.total_bytes)
    return listing


def _scan_sorted(directory: str) -> list[os.DirEntry[str]]:
    entries = []
    with os.scandir(directory) as iterator:
        for entry in iterator:
            entries.append(entry)
            _check_size(len(entries), 0)
    return sorted(entries, key=lambda entry: entry.name)


def _check_size(entry_count: int, total_bytes: int) -> None:
    if entry_count > limits.MAX_BOUND_PATH_ENTRIES:
        raise _NotBoundError(f"it has more than {limits.MAX_BOUND_PATH_ENTRIES:,} entries")
    if total_bytes > limits.MAX_BOUND_PATH_BYTES:
        raise _NotBoundError(f"it is larger than {limits.MAX_BOUND_PATH_BYTES:,} bytes")


def _is_node_directory(path: str) -> bool:
    if not os.path.isfile(os.path.join(path, "identity.json")):
        return False
    # Other programs have an identity.json too, and their directories must stay bound.
    try:
        with open(os.path.join(path, "identity.json"), "rb") as file:
            return b'"agentId"' in file.read(_IDENTITY_PREFIX_BYTES)
    except OSError:
        return False
