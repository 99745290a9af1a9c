"""Reuses connections to joined relays, so that a long-lived node skips the handshake.

An HTTP library's pool would replace a closed socket transparently. This pool never does: each
`Connection` keeps the discovery document that it fetched, and a closed one is discarded together
with that document. `transport.py` documents the measured overhead of HTTP libraries.
"""

import threading
import time
from typing import NamedTuple

from vera import limits
from vera.directory.identity import Identity
from vera.sync.client.connection import BorrowedIdentity, Connection
from vera.sync.relay_registry import Relay

_MAX_IDLE_CONNECTIONS = 8


class _IdleConnection(NamedTuple):
    url: str
    token: str | None
    connection: Connection


class ConnectionPool:
    def __init__(self, identity: Identity | BorrowedIdentity) -> None:
        self._identity = identity
        self._lock = threading.Lock()
        self._idle_connections: list[_IdleConnection] = []

    def acquire_connection(self, relay: Relay) -> Connection:
        """Return an idle connection to `relay` if one is reusable, otherwise a new one."""
        with self._lock:
            for idle in self._idle_connections.copy():
                if idle.url != relay.url or idle.token != relay.token:
                    continue
                self._idle_connections.remove(idle)
                if _is_reusable(idle.connection):
                    return idle.connection
                idle.connection.close()
        return Connection(relay.url, self._identity, relay.token)

    def release_connection(self, relay: Relay, connection: Connection) -> None:
        with self._lock:
            self._idle_connections.append(_IdleConnection(relay.url, relay.token, connection))
            if len(self._idle_connections) > _MAX_IDLE_CONNECTIONS:
                oldest = self._idle_connections.pop(0)
                oldest.connection.close()

    def close(self) -> None:
        with self._lock:
            while self._idle_connections:
                self._idle_connections.pop().connection.close()


def _is_reusable(connection: Connection) -> bool:
    age_seconds = time.monotonic() - connection.opened_at
    return age_seconds < limits.MAX_CONNECTION_AGE_SECONDS and connection.transport.is_connected()
