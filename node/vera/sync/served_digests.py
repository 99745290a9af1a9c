"""The digests of the envelopes that a relay has served to this node.

After the relay loses data, these are the only envelopes of other keys that the node may upload to
it. `served/N.v1` has 32 bytes for each position in the log of relay N: the envelope's digest, or
`NULL_DIGEST` if the line was invalid.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from vera.sync.relay_registry import Relay
from vera.system import files
from vera.transparency.merkle import HASH_BYTES

NULL_DIGEST = bytes(HASH_BYTES)


class ServedDigests:
    def __init__(self, directory: Path, relay: Relay) -> None:
        self._path = directory / "served" / f"{relay.number}.v1"

    def save_digests(self, first_position: int, digests: Sequence[bytes]) -> None:
        files.make_directory(self._path.parent)
        with open(self._path, "r+b", opener=files.open_owner_only) as file:
            file.seek(first_position * HASH_BYTES)
            file.write(b"".join(digests))
            file.flush()
            files.sync_file(file.fileno())

    def read_digests(self) -> Iterator[bytes]:
        return _read_digests(self._path)

    def archive_digests(self, now: int) -> None:
        """Rename the file before the relay's log is read again from position 0."""
        if self._path.exists():
            self._path.rename(self._path.with_name(f"{self._path.name}.before-{now}"))
            files.sync_directory(self._path.parent)

    def list_possibly_lost(self) -> Iterator[bytes]:
        """Yield, in order, each archived digest that is not served at the same position now."""
        for archive_path in self._list_archives():
            current_digests = _read_digests(self._path)
            for archived_digest in _read_digests(archive_path):
                current_digest = next(current_digests, None)
                if archived_digest not in (current_digest, NULL_DIGEST):
                    yield archived_digest

    def delete_archives(self) -> None:
        for archive_path in self._list_archives():
            archive_path.unlink()

    def _list_archives(self) -> list[Path]:
        return sorted(self._path.parent.glob(f"{self._path.name}.before-*"))


def _read_digests(path: Path) -> Iterator[bytes]:
    if not path.exists():
        return
    with open(path, "rb") as file:
        while digest := file.read(HASH_BYTES):
            yield digest
