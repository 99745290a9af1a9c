"""Carries changes of the trust files to the database, and its access state to each replica.

Nothing is copied into a node's own allow-list, because a node does not trust the database.
"""

import json
from pathlib import Path

from vera.directory.trust_files import TrustFiles
from vera.errors import StoreError
from vera.system import files
from vera.wire.canonical import Json, encode_indented
from vera_relay.settings import AccessMode
from vera_relay.storage.postgres import AccessState, Database
from vera_relay.storage.trust_entries import (
    TrustEntries,
    merge_entries,
    read_entries,
    write_entries,
)

_FORMAT = 1
_PUBLISHED_NAME = "published-trust.json"
_STATE_NAME = "access-state.json"


class TrustPublisher:
    """Publishes the edits of the trust files that are in the parent of `relay_directory`."""

    def __init__(self, relay_directory: Path, database: Database, relay_key: str) -> None:
        self._trust_files = TrustFiles(relay_directory.parent)
        self._path = relay_directory / _PUBLISHED_NAME
        self._database = database
        self._relay_key = relay_key
        self._fingerprints: list[str] = []

    def read_published_entries(self) -> TrustEntries | None:
        document = _read_document(self._path, self._relay_key)
        return None if document is None else dict(document["entries"])

    async def publish_changes(self) -> None:
        """Do nothing while the database is fenced. Raises `StoreError` if a file is invalid."""
        trust_files = self._trust_files
        paths = (trust_files.allowlist.path, trust_files.anchors.path, trust_files.permits.path)
        fingerprints = [files.compute_fingerprint(path) for path in paths]
        if fingerprints == self._fingerprints:
            return
        published = self.read_published_entries()
        local = read_entries(trust_files, published or {})
        if local != published:
            if not await self._database.update_trust(
                lambda shared: merge_entries(shared, local, published)
            ):
                return
            _write_document(self._path, self._relay_key, {"entries": local})
        self._fingerprints = fingerprints

    def clear_published_entries(self) -> None:
        self._path.unlink(missing_ok=True)


def save_access_state(replica_directory: Path, relay_key: str, state: AccessState) -> None:
    """Write the trust files that the process enforces, and `state` for use after a failover."""
    write_entries(TrustFiles(replica_directory), state.trust)
    fields = {"version": state.version, "mode": state.mode.value, "entries": state.trust}
    _write_document(replica_directory / _STATE_NAME, relay_key, fields)


def load_access_state(replica_directory: Path, relay_key: str) -> AccessState | None:
    document = _read_document(replica_directory / _STATE_NAME, relay_key)
    if document is None:
        return None
    return AccessState(document["version"], AccessMode(document["mode"]), document["entries"])


def _write_document(path: Path, relay_key: str, fields: dict[str, Json]) -> None:
    files.replace_file(path, encode_indented({"v": _FORMAT, "relay": relay_key, **fields}))


def _read_document(path: Path, relay_key: str) -> Json:
    """Return None if `path` is missing, or was written for another relay than `relay_key`."""
    try:
        document = json.loads(path.read_bytes())
        files.require_format(path, document["v"], _FORMAT)
        return document if document["relay"] == relay_key else None
    except FileNotFoundError:
        return None
    except ValueError, KeyError, TypeError:
        raise StoreError(f"{path} is damaged", "delete it") from None
