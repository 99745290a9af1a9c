"""`LeaseService`, which is `node.leases`. No request passes through the outbox."""

import os
import threading
from dataclasses import dataclass, replace

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Invalid, Refused, Unreachable, VeraError
from vera.leases import records
from vera.leases.arbitration import LeaseTaken, find_conflict
from vera.leases.client import Arbiter, LeaseClient
from vera.leases.paths import resolve_resource
from vera.leases.pending import PendingAcquisitions
from vera.leases.records import Action, Lease, LeaseRecord, LeaseRequest
from vera.leases.resources import is_same_resource
from vera.leases.table import LeaseTable
from vera.remedies import Remedy
from vera.sync.credential_check import check_public_value
from vera.sync.relay_registry import Relay
from vera.sync.service import SyncService
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_timestamp
from vera.wire.canonical import Json, encode_canonical
from vera.wire.envelope import verify_envelope
lazy from vera.leases.watcher import LeaseWatcher

type _Directory = str | os.PathLike[str] | None

# After one of these, what the node knew of the arbiter's clock or key was out of date.
_STALE_ARBITER_REASONS = ("request_expired", "other_relay")
_HINTS_BY_REASON = {
    "lease_not_held": "stop the work that it covered, or acquire the resource again",
    "too_many_leases": "release some, or use a glob that covers several paths",
    "not_permitted": None,
    "revoked": Remedy.REPLACE_KEY,
    "retired": None,
}


@dataclass(frozen=True)
class LeaseListing:
    leases: list[Lease]
    error: VeraError | None  # If it is set, `leases` are those of the last sync.


class LeaseService:
    """`ttl` is in seconds. `cwd` locates the repository. `url` names one of several relays."""

    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._client = LeaseClient(node_directory.path, sync_service)
        self._pending = PendingAcquisitions(node_directory.path)
        self._tables: dict[str, LeaseTable] = {}
        self._table_lock = threading.Lock()

    def acquire(
        self,
        resource: str,
        ttl: float | None = None,
        *,
        cwd: _Directory = None,
        url: str | None = None,
    ) -> Lease:
        """Lease a task name or a path glob. Raises `LeaseTaken` if it overlaps another's lease.

        It also does if this key holds the lease, unless no caller has received it yet.
        """
        check_public_value("the resource", resource)  # Normalizing it would hide a URL's password.
        resource = resolve_resource(resource, cwd)
        ttl_ms = _convert_ttl(ttl)
        relay = self._select_relay(url)
        nonce = records.generate_nonce()
        self._pending.add_request(nonce)
        try:
            record = self._send_request(relay, Action.ACQUIRE, resource, ttl_ms, None, nonce)
        except Refused:
            self._pending.remove_request(nonce)
            raise
        if record.request.nonce == nonce:
            return self._claim_lease(relay, record)
        self._pending.remove_request(nonce)
        lease, nonce = record.lease, record.request.nonce
        is_own = lease.holder == self._node_directory.key
        if not (is_own and is_same_resource(lease.resource, resource)):
            raise self._build_taken_error(lease)
        if not self._pending.remove_request(nonce):
            raise self._build_taken_error(lease)
        try:
            # The renewal keeps the nonce, so that a third call can recognize it too.
            ttl_ms = ttl_ms or limits.DEFAULT_LEASE_MS
            token = lease.fencing_token
            record = self._submit_request(relay, Action.RENEW, resource, ttl_ms, token, nonce)
            return self._confirm_lease(relay, record)
        except BaseException:
            self._pending.add_request(nonce)
            raise

    def renew(
        self,
        resource: str,
        ttl: float | None = None,
        *,
        fencing_token: int | None = None,
        cwd: _Directory = None,
        url: str | None = None,
    ) -> Lease:
        """Make an unexpired lease end `ttl` from now; by default, its previous TTL."""
        resource = resolve_resource(resource, cwd)
        ttl_ms = _convert_ttl(ttl)
        relay = self._select_relay(url)
        record = self._submit_request(relay, Action.RENEW, resource, ttl_ms, fencing_token)
        return self._confirm_lease(relay, record)

    def release(
        self,
        resource: str,
        *,
        fencing_token: int | None = None,
        force: bool = False,
        cwd: _Directory = None,
        url: str | None = None,
    ) -> Lease:
        """End this key's lease or, with `force` and as an admin, any key's.

        With `fencing_token`, only that lease ends, and `resource` may be exactly as it is listed.
        """
        known_leases = self.list_known_leases() if fencing_token else []
        resources_by_token = {lease.fencing_token: lease.resource for lease in known_leases}
        if resources_by_token.get(fencing_token or 0) != resource:
            resource = resolve_resource(resource, cwd)
        action = Action.FORCE_RELEASE if force else Action.RELEASE
        relay = self._select_relay(url)
        return self._submit_request(relay, action, resource, None, fencing_token).lease

    def list_leases(self, url: str | None = None) -> LeaseListing:
        """Sync, and return the leases of the relay at `url`, or of all joined relays."""
        relays = self._list_relays(url)
        errors_by_relay = {}
        for relay in relays:
            try:
                self._wait_for_record(relay, self._client.fetch_arbiter(relay).last_record_id)
            except VeraError as error:
                errors_by_relay[relay] = error
                if self._client.get_known_arbiter(relay).key != relay.key:
                    self._sync_service.sync_relays([relay], push=False)  # The mirror may be up.
        # A relay's failure does not matter if another relay with the same arbiter has responded.
        get_arbiter = self._client.get_known_arbiter
        synced_keys = {get_arbiter(relay).key for relay in relays if relay not in errors_by_relay}
        errors = (
            error
            for relay, error in errors_by_relay.items()
            if error.is_alarm or get_arbiter(relay).key not in synced_keys
        )
        return LeaseListing(self.list_known_leases(relays), next(errors, None))

    def list_known_leases(self, relays: list[Relay] | None = None) -> list[Lease]:
        """Return the unexpired leases in this node's log, without a request."""
        if relays is None:
            relays = self._sync_service.relays.list_relays()
        arbiters = map(self._client.get_known_arbiter, relays)
        unique_arbiters = {arbiter.key: arbiter for arbiter in arbiters}.values()
        return [lease for arbiter in unique_arbiters for lease in self._read_leases(arbiter)]

    def create_watcher(self) -> LeaseWatcher:
        return LeaseWatcher(self._node_directory, self._sync_service, self._client)

    def describe_holder(self, lease: Lease) -> str:
        """Return the holder and the expiry, with no text that a peer chose."""
        holder = self._node_directory.lookup.format_key(lease.holder)
        return f"{holder} until {format_timestamp(lease.expires)}"

    def _read_leases(self, arbiter: Arbiter) -> list[Lease]:
        policy = self._node_directory.get_policy()
        with self._table_lock:
            if arbiter.key not in self._tables:
                self._tables[arbiter.key] = LeaseTable(self._node_directory.store, arbiter.key)
            table = self._tables[arbiter.key]
            table.read_new_records()
            return table.list_leases(policy, arbiter.get_time_ms())

    def _list_relays(self, url: str | None) -> list[Relay]:
        relays = self._sync_service.relays.list_relays()
        if not relays:
            raise InputError("this directory has joined no relay", Remedy.JOIN_RELAY)
        if url:
            return [self._sync_service.get_relay(url)]
        return [relay for relay in relays if relay.native] or relays

    def _select_relay(self, url: str | None) -> Relay:
        """No relay takes an unreachable one's role, because each could then grant one resource."""
        relays = self._list_relays(url)
        reachable_relays, error = [], None
        for relay in relays:
            try:
                self._client.get_recent_arbiter(relay)
                reachable_relays.append(relay)
            except Unreachable as relay_error:
                error = relay_error
        arbiter_keys = {self._client.get_known_arbiter(relay).key for relay in relays}
        if len(arbiter_keys) > 1 or not reachable_relays:
            message = f"the {len(relays)} joined relays have separate leases"
            raise error or InputError(message, Remedy.NAME_RELAY)
        arbiters = (relay for relay in reachable_relays if relay.key in arbiter_keys)
        return next(arbiters, reachable_relays[0])

    def _claim_lease(self, relay: Relay, record: LeaseRecord) -> Lease:
        """Confirm the grant of a pending request, unless another caller takes it over first."""
        nonce = record.request.nonce
        try:
            lease = self._confirm_lease(relay, record)
        except VeraError:
            if self._pending.remove_request(nonce):
                resource, token = record.lease.resource, record.lease.fencing_token
                try:  # The caller will not use it, so others should not wait.
                    self._submit_request(relay, Action.RELEASE, resource, None, token)
                except VeraError:
                    self._pending.add_request(nonce)
            raise
        if not self._pending.remove_request(nonce):
            raise self._build_taken_error(lease)
        return lease

    def _submit_request(
        self,
        relay: Relay,
        action: Action,
        resource: str,
        ttl_ms: int | None,
        token: int | None,
        nonce: str | None = None,
    ) -> LeaseRecord:
        """Return the record that grants the request, or raise `Refused`."""
        nonce = nonce or records.generate_nonce()
        record = self._send_request(relay, action, resource, ttl_ms, token, nonce)
        if record.request.nonce != nonce:
            raise self._build_taken_error(record.lease)
        return record

    def _send_request(
        self,
        relay: Relay,
        action: Action,
        resource: str,
        ttl_ms: int | None,
        token: int | None,
        nonce: str,
    ) -> LeaseRecord:
        """Return the record that grants the request, or that of the conflicting lease."""
        if token is not None and not 0 < token < 2**53:
            raise InputError(f"the fencing token must be from 1 to 2^53 - 1, not {token}")
        signer = self._node_directory.identity.load_signer()

        def send_request(arbiter: Arbiter) -> tuple[LeaseRequest, dict[str, Json]]:
            deadline = arbiter.get_time_ms() + limits.LEASE_REQUEST_MS
            request = LeaseRequest(
                arbiter.key, signer.key, action, resource, ttl_ms, token, deadline, nonce
            )
            request = request.sign_with(signer)
            return request, self._client.send_request(relay, request.to_json())

        request, body = send_request(self._client.get_known_arbiter(relay))
        if body.get("reason") in _STALE_ARBITER_REASONS:
            request, body = send_request(self._client.fetch_arbiter(relay))
        reason = str(body.get("reason"))
        if body.get("ok") is not True and reason != LeaseTaken.kind:
            message = f"cannot {action} {quote_untrusted(resource)}"
            message += f": the relay says {quote_untrusted(body.get('detail'))}"
            kind = reason if reason in _HINTS_BY_REASON else None
            raise Refused(message, _HINTS_BY_REASON.get(reason), kind=kind)
        record = records.parse_record(verify_envelope(encode_canonical(body.get("record"))))
        is_conflict = record.envelope.sender == request.relay and reason == LeaseTaken.kind
        # A request that was sent again with a new deadline can conflict with its own first grant.
        first_request = replace(record.request, deadline=request.deadline, sig=request.sig)
        if first_request != request and (not is_conflict or first_request.nonce == nonce):
            raise Invalid("bad_reply", f"{relay.url} answered with another request's record")
        return record

    def _confirm_lease(self, relay: Relay, record: LeaseRecord) -> Lease:
        """Check the grant against the relay's verified log, so that its word is not enough."""
        self._wait_for_record(relay, record.envelope.id)
        lease = record.lease
        leases = self._read_leases(self._client.get_known_arbiter(relay))
        earlier_leases = [item for item in leases if item.fencing_token < lease.fencing_token]
        if conflict := find_conflict(earlier_leases, lease.holder, lease.resource):
            raise self._build_taken_error(conflict)
        if all(item.fencing_token != lease.fencing_token for item in leases):
            raise Refused("the lease ended before it was confirmed", kind="lease_not_held")
        return lease

    def _wait_for_record(self, relay: Relay, record_id: str | None) -> None:
        """Pull until the log has the record. A mirror receives it a moment after the arbiter."""

        def has_record() -> bool:
            return not record_id or self._node_directory.store.find_position(record_id) is not None

        report = self._sync_service.sync_relays([relay], push=False)
        if not report.pull_error and not has_record():
            report = self._sync_service.wait_until(
                lambda _: has_record(), limits.MAX_LEASE_CONFIRMATION_SECONDS
            )
        if report.pull_error:
            raise report.pull_error
        if not has_record():
            message = f"the log of {relay.url} does not have the lease record {record_id}"
            raise Unreachable(message, "if it is a mirror, it is behind; try again")

    def _build_taken_error(self, lease: Lease) -> LeaseTaken:
        holder = self._node_directory.get_policy().get_current_key(lease.holder)
        lease = replace(lease, holder=holder)
        hint = "work on something else, or ask the holder to release it"
        if holder == self._node_directory.key:
            hint = "an earlier call with this key acquired it; if that was yours, renew it"
        message = f"{quote_untrusted(lease.resource)} is leased to {self.describe_holder(lease)}"
        return LeaseTaken(message, lease, hint)


def _convert_ttl(ttl_seconds: float | None) -> int | None:
    if ttl_seconds is None:
        return None
    if not limits.MIN_LEASE_MS <= 1000 * ttl_seconds <= limits.MAX_LEASE_MS:
        raise InputError(
            f"the TTL must be from {limits.MIN_LEASE_MS // 1000} to "
            f"{limits.MAX_LEASE_MS // 1000:,} seconds, not {ttl_seconds:,.10g}"
        )
    return round(1000 * ttl_seconds)
