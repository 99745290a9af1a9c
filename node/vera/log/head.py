"""`head.json` and `log.tree`: the size and the Merkle tree of the log after its last write."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import orjson

from vera.errors import Invalid, StoreError
from vera.remedies import Remedy
from vera.system import files
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint
from vera.wire.canonical import Json

FORMAT_VERSION = 1
_FIELD_NAMES = frozenset(("v", "size", "root", "end", "fingerprint", "damaged_at", "damage_id"))
# The head is overwritten in place within one disk sector, so that the write is atomic in a crash.
_SECTOR_BYTES = 512


@dataclass(frozen=True, slots=True)
class Head:
    size: int  # the number of recorded lines
    root: str  # their Merkle root, in hex
    end: int  # the byte offset that follows the log's last complete line
    fingerprint: str  # of the log file, which need not be read again while this matches
    # The log's line count when it first failed to match `root`. From then on, `size` and `root`
    # are not updated, because they are the evidence of the damage.
    damaged_at: int | None = None
    # Identifies the content of a damaged log to the index, as `root` does for an intact log.
    damage_id: str | None = None


def read_head(directory: Path) -> Head | None:
    """Return the recorded head, or None if there is none. Raises `StoreError` if it is invalid."""
    path = directory / "head.json"
    try:
        content = _read_until_stable(path)
    except FileNotFoundError:
        return None
    try:
        fields = json.loads(content)
        files.require_format(path, fields["v"], FORMAT_VERSION)
        return _parse_head(fields)
    except ValueError, TypeError, KeyError, AttributeError:
        raise _build_malformed_error(path) from None


def write_head(directory: Path, head: Head, *, durable: bool = False) -> None:
    """Overwrite the head in place or, if `durable`, replace the file atomically and sync it.

    An append does not need a durable head: its lines are already synced, and
    `Journal.reconcile_head` advances a head that is behind the log.
    """
    fields = {
        "v": FORMAT_VERSION,
        "size": head.size,
        "root": head.root,
        "end": head.end,
        "fingerprint": head.fingerprint,
        "damaged_at": head.damaged_at,
        "damage_id": head.damage_id,
    }
    content = orjson.dumps(fields).ljust(_SECTOR_BYTES - 1) + b"\n"
    if durable:
        files.replace_file(directory / "head.json", content)
    else:
        with open(directory / "head.json", "r+b", buffering=0) as file:
            file.write(content)


def read_last_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the signed checkpoint that a relay stores. It reveals damage even without a head."""
    path = directory / "checkpoint"
    try:
        return Checkpoint.parse_unverified(files.decode_text(path.read_bytes()))
    except FileNotFoundError:
        return None
    except Invalid:
        raise _build_malformed_error(path) from None


@contextmanager
def open_stored_hashes(directory: Path, name: str = "log.tree") -> Iterator[merkle.HashReader]:
    """Yield a reader of the tree file `name`. It returns empty bytes for a missing hash."""
    path = directory / name
    if not path.exists():
        yield lambda hash_index: b""
        return
    with open(path, "rb", buffering=0) as file:

        def read_hash(hash_index: int) -> bytes:
            file.seek(hash_index * merkle.HASH_BYTES)
            return file.read(merkle.HASH_BYTES)

        yield read_hash


def write_tree_hashes(directory: Path, leaf_count: int, hashes: bytes) -> None:
    """Write `hashes` to `log.tree`, after the hashes of a tree with `leaf_count` leaves."""
    with open(directory / "log.tree", "r+b", opener=files.open_owner_only) as file:
        file.seek(merkle.count_stored_hashes(leaf_count) * merkle.HASH_BYTES)
        file.write(hashes)


def read_recorded_frontier(
    directory: Path, leaf_count: int, name: str = "log.tree"
) -> merkle.Frontier:
    with open_stored_hashes(directory, name) as read_hash:
        return merkle.Frontier.from_storage(read_hash, 0, leaf_count)


def _read_until_stable(path: Path) -> bytes:
    """Read `path` until two reads agree, because another process may be overwriting it."""
    previous_content = path.read_bytes()
    while True:
        content = path.read_bytes()
        if content == previous_content:
            return content
        previous_content = content


def _parse_head(fields: dict[str, Json]) -> Head:
    if not fields.keys() <= _FIELD_NAMES:
        raise ValueError("the head has an unknown field")
    for name in ("size", "end"):
        if type(fields[name]) is not int or fields[name] < 0:
            raise ValueError(f"`{name}` is not a non-negative integer")
    bytes.fromhex(fields["root"])  # raises unless it is hex
    return Head(
        size=fields["size"],
        root=fields["root"],
        end=fields["end"],
        fingerprint=fields["fingerprint"],
        damaged_at=fields.get("damaged_at"),
        damage_id=fields.get("damage_id"),
    )


def _build_malformed_error(path: Path) -> StoreError:
    return StoreError(f"{path} is malformed", Remedy.REPAIR_LOG, kind="bad_head")
