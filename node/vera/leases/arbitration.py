"""Decides a lease request from the current leases. It does no IO."""

from collections.abc import Sequence
from dataclasses import replace

from vera import limits
from vera.errors import Refused
from vera.leases.records import Action, Lease, LeaseRequest
from vera.leases.resources import is_same_resource, resources_overlap
from vera.leases.table import LeaseTable
from vera.trust.access_policy import AccessPolicy
from vera.trust.levels import Level


class LeaseTaken(Refused):
    """The resource is not available. `lease` is the conflicting lease."""

    kind = "lease_taken"

    def __init__(self, message: str, lease: Lease, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.lease = lease


def find_conflict(leases: Sequence[Lease], key: str, resource: str) -> Lease | None:
    """Return a lease that keeps `key` from acquiring `resource`.

    A key's own leases may overlap. It cannot acquire one resource twice, so that of two processes
    that share a key, only one receives the grant.
    """
    for lease in leases:
        is_conflict = is_same_resource if lease.holder == key else resources_overlap
        if is_conflict(lease.resource, resource):
            return lease
    return None


def decide_request(
    request: LeaseRequest, table: LeaseTable, policy: AccessPolicy, now: int
) -> Lease:
    """Return the lease as it is after `request`, or raise `Refused`."""
    leases = table.list_leases(policy, now)
    if request.action == Action.ACQUIRE:
        if conflict := find_conflict(leases, request.key, request.resource):
            raise LeaseTaken("the resource is leased", conflict)
        _check_lease_counts(leases, request.key)
        expires = now + (request.ttl or limits.DEFAULT_LEASE_MS)
        return Lease(request.resource, request.key, expires, table.get_next_serial(now))

    is_forced = request.action == Action.FORCE_RELEASE
    if is_forced and policy.get_level(request.key) is not Level.ADMIN:
        raise Refused("only an admin can release another key's lease", kind="not_permitted")
    lease = next(
        (item for item in leases if is_same_resource(item.resource, request.resource)), None
    )
    if lease is None or request.fencing_token not in (None, lease.fencing_token):
        raise Refused("there is no such lease; it may have expired", kind="lease_not_held")
    if lease.holder != request.key and not is_forced:
        raise LeaseTaken("another key holds the lease", lease)
    if request.action == Action.RENEW:
        previous_ttl_ms = lease.expires - table.get_record(lease).envelope.ts
        return replace(lease, expires=now + (request.ttl or previous_ttl_ms))
    return replace(lease, expires=now)


def _check_lease_counts(leases: Sequence[Lease], key: str) -> None:
    if len(leases) >= limits.MAX_LEASES:
        message = f"the relay has its limit of {limits.MAX_LEASES:,} leases"
        raise Refused(message, kind="too_many_leases")
    if sum(lease.holder == key for lease in leases) >= limits.MAX_LEASES_PER_KEY:
        message = f"this key has its limit of {limits.MAX_LEASES_PER_KEY} leases"
        raise Refused(message, kind="too_many_leases")
