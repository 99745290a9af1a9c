"""The names that vera reserves in a node directory, and the check that protects them."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from vera.errors import InputError

# Each of these subdirectories has its own identity, and therefore its own `.gitignore`.
SERVER_DIRECTORIES = ("relay", "witness")
_DATABASE_NAMES = ("admission", "gate", "index", "notices", "search", "state", "witness")

# Every entry that a node, relay, witness or gate stores, as lowercase patterns that `fnmatch` and
# git both accept. They are specific because a node directory may also contain a project
# (`uv.lock`).
STORED_NAMES = (
    "identity.json",
    "read-key.json",
    "pending-key.json",
    "pending-code.json",
    "log.jsonl",
    "log.tree",
    "log.tree.new",
    "log.torn-*",
    "log.erasing",
    "erasures.txt",
    "head.json",
    "checkpoint",
    "allowlist.json",
    "permits.json",
    "trust.json",
    "trust.cache",
    "quarantine.jsonl",
    "lease-relays.json",
    "lease-requests",
    "activity-spool",
    "activity.lock",
    "notify.json",
    "notices-*.lock",
    "hook.json",
    "hook.lock",
    "hook.log",
    "hook.sock",
    "hook-calls",
    "challenge.json",
    "access.json",
    "in-database",
    "published-trust.json",
    "access-state.json",
    *(f"{name}.sqlite*" for name in _DATABASE_NAMES),  # with -wal, -shm and -journal
    "lock",
    *(
        f"{name}.lock"
        for name in (
            "council",
            "gate",
            "invite",
            "notices",
            "search",
            "signer",
            "timed-approval",
            "trust",
            "voter",
        )
    ),
    "attestations",
    "evidence",
    "gate-configs",
    "passkey-ballots",
    "protections",
    "provisional-tombstones",
    "served",
    "vera-attachments",
    "vera-service",
    "damaged-[0-9]*",
    "moved-[0-9]*",
    "replica-[0-9]*",
    ".*." + "[0-9a-f]" * 12,  # a temporary file of `files.open_atomic_writer`
)


def has_identity(directory: Path) -> bool:
    """Return whether `directory` has a key. Opening a node there would otherwise create one."""
    return (directory / "identity.json").exists()


def is_reserved_name(name: str) -> bool:
    # Some file systems ignore case. Windows also ignores trailing dots, spaces and `:stream`.
    file_name, _, _ = name.partition(":")
    normalized_name = file_name.rstrip(". ").casefold()
    patterns = (*STORED_NAMES, *SERVER_DIRECTORIES, ".gitignore")
    return any(fnmatchcase(normalized_name, pattern) for pattern in patterns)


def check_output_path(path: Path) -> None:
    """Raise `InputError` if writing `path` could replace or create a reserved entry of any node."""
    hint = "choose another name, or a path outside the node directory"
    visited: set[Path] = set()
    for candidate_path in (path.absolute(), Path(os.path.realpath(path))):
        for entry in _walk_components(candidate_path, visited):
            if is_reserved_name(entry.name) and _is_node_directory(entry.parent):
                message = f"{entry.name} is reserved in the node directory {entry.parent}"
                raise InputError(f"cannot write {path}: {message}", hint)
            if entry.name.casefold() == "identity.json":  # it would create a node directory
                raise InputError(f"cannot write {path}: identity.json is reserved for keys", hint)


def _is_node_directory(directory: Path) -> bool:
    # `head.json` identifies a node whose key file is missing.
    return any(os.path.lexists(directory / name) for name in ("identity.json", "head.json"))


def _walk_components(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield `path` and its ancestors, and recurse into the target of each symlink among them."""
    for component in (path, *path.parents):
        entry = Path(os.path.realpath(component.parent), component.name)
        if entry not in visited:
            visited.add(entry)
            yield entry
            if entry.is_symlink():
                yield from _walk_components(entry.parent / entry.readlink(), visited)
