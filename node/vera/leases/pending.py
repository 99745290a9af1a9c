"""`PendingAcquisitions`: the `acquire` requests whose result no caller has received.

If a response is lost or a process is killed, the lease may exist. Its request is then still here,
so a later `acquire` can take it over. Deleting a file succeeds once, so one caller wins.
"""

import os
from contextlib import suppress
from pathlib import Path

from vera import limits
from vera.system.clock import get_time_ms

_DIRECTORY_NAME = "lease-requests"
_MAX_AGE_MS = 2 * limits.MAX_LEASE_MS


class PendingAcquisitions:
    """Nothing is synced to disk: without the file, a caller waits for the lease or renews it."""

    def __init__(self, node_path: Path) -> None:
        self._directory = node_path / _DIRECTORY_NAME

    def add_request(self, nonce: str) -> None:
        self._directory.mkdir(0o700, exist_ok=True)
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                if get_time_ms() - 1000 * path.stat().st_mtime > _MAX_AGE_MS:
                    path.unlink()
        (self._directory / nonce).touch(0o600)

    def remove_request(self, nonce: str) -> bool:
        """Return False if another caller has removed it, and so owns its lease."""
        try:
            os.unlink(self._directory / nonce)
        except FileNotFoundError:
            return False
        return True
