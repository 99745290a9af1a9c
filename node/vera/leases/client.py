"""Requests to a relay's `/leases`, and a node's stored state of the relay that decides."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vera.errors import Refused
from vera.leases.records import LEASES_PATH
from vera.sync.relay_registry import Relay
from vera.sync.service import SyncService
from vera.system import files
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.wire import keys
from vera.wire.canonical import Json, encode_indented
from vera.wire.envelope import ID_PATTERN
from vera.wire.validators import is_timestamp

_FILE_NAME = "lease-relays.json"
_MAX_ARBITER_AGE_SECONDS = 60


class Arbiter(NamedTuple):
    """The relay that decides leases: a joined relay, or the one that it forwards them to."""

    key: str
    clock_offset_ms: int = 0  # its clock minus this machine's
    last_record_id: str | None = None
    fetched_at: float | None = None  # a value of `time.monotonic()`

    def get_time_ms(self) -> int:
        return get_time_ms() + self.clock_offset_ms


class LeaseClient:
    def __init__(self, directory: Path, sync_service: SyncService) -> None:
        self._path = directory / _FILE_NAME
        self._sync_service = sync_service
        self._arbiters: dict[str | None, Arbiter] = {}

    def get_known_arbiter(self, relay: Relay) -> Arbiter:
        """Return what was last learned of the arbiter of `relay`, without a request."""
        if relay.key not in self._arbiters:
            key, clock_offset_ms = self._read_file().get(relay.key or "", (relay.key or "", 0))
            self._arbiters[relay.key] = Arbiter(key, clock_offset_ms)
        return self._arbiters[relay.key]

    def get_recent_arbiter(self, relay: Relay) -> Arbiter:
        arbiter = self.get_known_arbiter(relay)
        fetched_at = arbiter.fetched_at
        if fetched_at is None or time.monotonic() - fetched_at > _MAX_ARBITER_AGE_SECONDS:
            return self.fetch_arbiter(relay)
        return arbiter

    def fetch_arbiter(self, relay: Relay) -> Arbiter:
        with self._sync_service.borrow_connection(relay) as connection:
            if not relay.native or not connection.fetch_discovery().has_endpoint("leases"):
                hint = "ask its operator to upgrade it"
                raise Refused(f"{relay.url} has no leases", hint, kind="leases_unsupported")
            response = connection.send_get(LEASES_PATH)
            body = response.parse_json()
            if body.get("reason") == "no_lease_relay":
                message = f"{relay.url} says {quote_untrusted(body.get('detail'))}"
                raise Refused(message, kind="leases_unsupported")
            key, now, last_id = body.get("relay"), body.get("now"), body.get("last")
            has_valid_id = last_id is None or ID_PATTERN.fullmatch(str(last_id))
            if not (keys.is_key(key) and is_timestamp(now) and has_valid_id):
                raise connection.build_response_error(response, "the state of its leases")
        arbiter = Arbiter(key, int(body["now"]) - get_time_ms(), last_id, time.monotonic())
        known = self.get_known_arbiter(relay)
        self._arbiters[relay.key] = arbiter
        if key != known.key or abs(arbiter.clock_offset_ms - known.clock_offset_ms) > 1000:
            entries = self._read_file() | {relay.key: (key, arbiter.clock_offset_ms)}
            files.replace_file(self._path, encode_indented(entries))
        return arbiter

    def send_request(self, relay: Relay, request: dict[str, Json]) -> dict[str, Json]:
        """Return the response's body, if it is a grant or a refusal by the arbiter."""
        with self._sync_service.borrow_connection(relay) as connection:
            response = connection.send_post(LEASES_PATH, request)
            if response.status not in (200, 409):
                raise connection.build_response_error(response, "a decision on a lease")
            return response.parse_json()

    def _read_file(self) -> dict[str, tuple[str, int]]:
        """The file is a cache, for a hook that starts while the relay is unreachable."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            entries = json.loads(self._path.read_bytes())
            return {name: (str(key), int(offset)) for name, (key, offset) in entries.items()}
        return {}
