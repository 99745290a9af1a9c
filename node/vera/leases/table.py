"""`LeaseTable`: one relay's current leases, computed from a log by that relay and by nodes."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from vera.errors import Invalid
from vera.leases import records
from vera.leases.records import Action, Lease, LeaseRecord, LeaseRequest
from vera.trust.access_policy import AccessPolicy
from vera.wire.envelope import Draft, Envelope

# A snapshot follows this many records, or one for each lease if that is more. So a reader's work
# depends on the number of leases, and not on their history.
_MIN_SNAPSHOT_INTERVAL = 32


class LeaseSource(Protocol):
    """The operations that the table needs of a node's log or a relay's."""

    def read_newest_records(
        self, topics: Iterable[str], senders: Collection[str], unexpired_at: int | None = None, /
    ) -> Iterator[Envelope]:
        """Yield at least the matching record that is last in the log, and that one first."""

    def find_position(self, message_id: str, /) -> int | None: ...

    def read_at_position(self, position: int, /) -> Envelope | None: ...


class LeaseTable:
    """It is not thread-safe. `history_ms` is how long `find_granted_request` must remember."""

    def __init__(self, log: LeaseSource, relay_key: str, history_ms: int = 0) -> None:
        self._log = log
        self._relay_key = relay_key
        self._history_ms = history_ms
        self.last_record: LeaseRecord | None = None
        self._records_by_token: dict[int, LeaseRecord] = {}
        self._records_by_signature: dict[str, LeaseRecord] = {}
        self._records_since_snapshot = math.inf

    def read_new_records(self) -> None:
        """Follow `previous` from the newest record back to a known one or to a snapshot."""
        newest = self._find_newest_record()
        if newest is None:
            return
        last_id = self.last_record.envelope.id if self.last_record else None
        history_start = newest.envelope.ts - self._history_ms
        chain = [newest]
        while (oldest := chain[-1]).previous != last_id:
            is_start = oldest.held is not None and oldest.envelope.ts <= history_start
            previous = None if is_start else self._read_record(oldest.previous)
            if previous is None:
                self._load_snapshot(oldest.held or [])
                break
            chain.append(previous)
        for record in reversed(chain):
            self._apply_record(record)
        self._remove_expired(newest.envelope.ts)

    def list_leases(self, policy: AccessPolicy, now: int) -> list[Lease]:
        """A retired key's lease belongs to its successor. A revoked key's lease has ended."""
        leases = []
        for _, record in sorted(self._records_by_token.items()):
            lease = record.lease
            holder = policy.get_current_key(lease.holder)
            if lease.expires > now and not policy.is_revoked(holder):
                leases.append(lease if holder == lease.holder else replace(lease, holder=holder))
        return leases

    def get_record(self, lease: Lease) -> LeaseRecord:
        return self._records_by_token[lease.fencing_token]

    def find_granted_request(self, request: LeaseRequest) -> LeaseRecord | None:
        return self._records_by_signature.get(request.sig)

    def get_next_serial(self, now: int) -> int:
        """The clock is the minimum, so that serials grow even if the log's end is lost."""
        return max(now, self.last_record.serial + 1 if self.last_record else 0)

    def build_draft(self, request: LeaseRequest, lease: Lease, now: int) -> Draft:
        held = None
        if self._records_since_snapshot >= max(_MIN_SNAPSHOT_INTERVAL, len(self._records_by_token)):
            current_records = self._records_by_token.values()
            held = [item.envelope.id for item in current_records if item.lease.expires > now]
        previous = self.last_record.envelope.id if self.last_record else None
        return records.build_record_draft(request, lease, self.get_next_serial(now), previous, held)

    def _find_newest_record(self) -> LeaseRecord | None:
        """Return the record with the greatest serial, unless that is `last_record`.

        It need not be the last in the log: nodes upload what a restored relay has lost.
        """
        newest = self.last_record
        while True:
            min_expiry = records.get_record_expiry(newest.serial + 1) if newest else None
            topics, senders = [records.LEASE_TOPIC], [self._relay_key]
            envelope = next(self._log.read_newest_records(topics, senders, min_expiry), None)
            if envelope is None:
                return None if newest is self.last_record else newest
            newest = records.parse_record(envelope)

    def _read_record(self, record_id: str | None) -> LeaseRecord | None:
        position = self._log.find_position(record_id) if record_id else None
        envelope = None if position is None else self._log.read_at_position(position)
        if envelope is None:
            return None
        if envelope.sender != self._relay_key:
            raise Invalid("ill_formed", f"the lease record {record_id} is another relay's")
        return records.parse_record(envelope)

    def _load_snapshot(self, record_ids: list[str]) -> None:
        known = {record.envelope.id: record for record in self._records_by_token.values()}
        held = (known.get(record_id) or self._read_record(record_id) for record_id in record_ids)
        self._records_by_token = {item.lease.fencing_token: item for item in held if item}
        self._records_since_snapshot = math.inf

    def _apply_record(self, record: LeaseRecord) -> None:
        if record.held is None:
            self._records_since_snapshot += 1
        else:
            self._records_since_snapshot = 0
        token = record.lease.fencing_token
        if record.request.action in (Action.ACQUIRE, Action.RENEW):
            self._records_by_token[token] = record
        else:
            self._records_by_token.pop(token, None)
        if self._history_ms:
            self._records_by_signature[record.request.sig] = record
        self.last_record = record

    def _remove_expired(self, now: int) -> None:
        for token, record in list(self._records_by_token.items()):
            if record.lease.expires <= now:
                del self._records_by_token[token]
        # The oldest entry is first, so this stops without visiting the others.
        while self._records_by_signature:
            signature, record = next(iter(self._records_by_signature.items()))
            if record.request.deadline >= now:
                break
            del self._records_by_signature[signature]
