"""The tombstones that a node has accepted on a relay's word. See `spec/erasure.md`.

Such a tombstone's record is signed by a key that the relay could have made, and this node never had
the line. The line could thus be a ballot, a revocation, a suspension or a receipt.
"""

from pathlib import Path

from vera.directory.node_directory import NodeDirectory
from vera.system import files
from vera.trust.erasure import Authority
from vera.wire.tombstone import Tombstone, parse_tombstone
lazy from vera.sync.erasures import create_authority

_DIRECTORY_NAME = "provisional-tombstones"


def save_provisional(node_directory: NodeDirectory, tombstone: Tombstone) -> None:
    if tombstone.leaf is None:
        return  # A placeholder has replaced no line.
    directory = node_directory.path / _DIRECTORY_NAME
    files.make_directory(directory)
    files.replace_file(directory / f"{tombstone.id}-{tombstone.leaf.hex()}", tombstone.line)


def find_provisional(node_directory: NodeDirectory) -> Path | None:
    """Return the file of a tombstone that is still provisional, and delete the confirmed ones."""
    for path in (node_directory.path / _DIRECTORY_NAME).glob("[!.]*"):
        try:
            tombstone = parse_tombstone(path.read_bytes())
        except FileNotFoundError:
            continue  # Another process has confirmed it.
        if tombstone is None or not has_member_record(node_directory, tombstone):
            return path
        path.unlink(missing_ok=True)
    return None


def has_member_record(node_directory: NodeDirectory, tombstone: Tombstone) -> bool:
    authority = create_authority(node_directory)
    return any(
        erasure.covers_tombstone(tombstone)
        and authority.find_authority(erasure) is Authority.MEMBER
        for erasure in node_directory.store.read_erasures(tombstone.target)
    )
