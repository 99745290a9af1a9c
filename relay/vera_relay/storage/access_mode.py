"""The access mode that is stored with a relay. `postgres.Database` stores it for a shared log."""

import json
from pathlib import Path
from typing import Protocol

from vera.errors import StoreError
from vera.system import files
from vera.wire.canonical import encode_indented
from vera_relay.settings import AccessMode

FORMAT = 1
_STRICTEST_FIRST = (AccessMode.PRIVATE, AccessMode.PUBLIC, AccessMode.OPEN)


class AccessModeStore(Protocol):
    @property
    def access_mode(self) -> AccessMode: ...

    async def set_access_mode(self, mode: AccessMode) -> None:
        """Return once `mode` is on disk."""


class AccessModeFile:
    """`access.json` of an embedded relay. The caller holds the lock on the relay's log."""

    def __init__(self, relay_directory: Path) -> None:
        self._path = relay_directory / "access.json"
        self.access_mode = self._read_mode()

    async def set_access_mode(self, mode: AccessMode) -> None:
        if mode is not self.access_mode:
            files.replace_file(self._path, encode_indented({"v": FORMAT, "mode": mode.value}))
            self.access_mode = mode

    def _read_mode(self) -> AccessMode:
        try:
            document = json.loads(self._path.read_bytes())
            files.require_format(self._path, document["v"], FORMAT)
            return AccessMode(document["mode"])
        except FileNotFoundError:
            return AccessMode.PRIVATE
        except ValueError, KeyError, TypeError, RecursionError:
            raise StoreError(
                f"{self._path} does not contain a valid access mode",
                "delete it, which makes the relay private",
            ) from None


def get_stricter_mode(first: AccessMode, second: AccessMode) -> AccessMode:
    return min(first, second, key=_STRICTEST_FIRST.index)
