"""Resolves key records to lineages: the keys that one party has had, and which of them is current.

The result depends neither on dates nor on the order of arrival. Of two conflicting records, one
that a known relay has checked takes precedence. If that does not decide, the lineage is contested,
and none of its keys is current.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256

from vera import limits
from vera.trust.key_records import AcceptedTip, CarriedKeyRecord, KeyRecord, KeyRecordType
from vera.wire import keys

_EMPTY_LINK = "0" * 64


@dataclass
class Lineage:
    first_key: str
    current_key: str  # If the lineage is contested, a placeholder whose secret nobody has.
    # Every key that the party or a thief has had. A permit for any of them applies to the party.
    all_keys: set[str] = field(default_factory=set)
    recovery_key: str | None = None
    recovery_count: int = 0
    roots: tuple[str, ...] = ()
    tips: dict[str, AcceptedTip] = field(default_factory=dict)
    # The key after the last record that `recovery_key` signed, and the rotations since then. A
    # recovery can overrule these rotations.
    confirmed_key: str | None = None
    unconfirmed_rotations: list[KeyRecord] = field(default_factory=list)
    is_contested: bool = False

    @classmethod
    def from_first_key(cls, key: str) -> Lineage:
        return cls(key, key, {key})

    def complete_tips(self, tips: Iterable[AcceptedTip]) -> tuple[AcceptedTip, ...]:
        """Return `tips` for a recovery, with an empty tip for each other unconfirmed key."""
        successors = [rotation.successor for rotation in self.unconfirmed_rotations]
        tips_by_key = {key: AcceptedTip(key, 0, _EMPTY_LINK) for key in successors}
        return tuple((tips_by_key | {tip.key: tip for tip in tips}).values())


class _ConflictError(Exception):
    """Two records conflict, and neither takes precedence."""


def resolve_lineages(
    carried_records: Iterable[CarriedKeyRecord], relay_keys: Container[str]
) -> dict[str, Lineage]:
    """Return the lineage of each first key that has a record."""
    records: set[KeyRecord] = set()
    checked_records: set[KeyRecord] = set()
    for record, carrier in carried_records:
        records.add(record)
        if carrier in relay_keys:
            checked_records.add(record)

    first_keys_by_key = _find_claimed_lineages(records) | _find_claimed_lineages(checked_records)
    records_by_first_key: defaultdict[str, list[KeyRecord]] = defaultdict(list)
    for record in records:
        if all(record.first_key in first_keys_by_key[key] for key in record.signing_keys):
            records_by_first_key[record.first_key].append(record)

    lineages = {}
    for first_key, lineage_records in records_by_first_key.items():
        # Anyone can name a first key in a record that only its own keys sign.
        if any(record.signer == first_key for record in lineage_records):
            resolver = _LineageResolver(first_key, lineage_records, checked_records)
            lineages[first_key] = resolver.resolve_lineage(first_keys_by_key)
    return lineages


def find_conflict_reason(lineage: Lineage, record: KeyRecord) -> str | None:
    """Return why `record` cannot be the next record of `lineage`, or None if it can."""
    if record.type == KeyRecordType.RECOVER:
        if record.signer != lineage.recovery_key:
            return "the recovery key is not the one in force"
        expected_counter = lineage.recovery_count + 1
    else:
        if record.signer != lineage.current_key:
            return "the key has been retired"
        if record.type == KeyRecordType.COMMIT and lineage.recovery_key:
            return "the key has a recovery key already"
        if record.type == KeyRecordType.ROTATE:
            if record.recovery_key != lineage.recovery_key:
                return "the rotation does not name the recovery key that is in force"
            if len(lineage.unconfirmed_rotations) >= limits.MAX_ROTATIONS:
                return (
                    f"the limit of {limits.MAX_ROTATIONS} rotations between recoveries is reached"
                )
        expected_counter = lineage.recovery_count
    if record.counter != expected_counter:
        return f"`counter` is {record.counter}, and must be {expected_counter}"
    return None


def _find_claimed_lineages(records: Iterable[KeyRecord]) -> dict[str, set[str]]:
    """Return, for each key, the first keys of the lineages for which it has signed."""
    first_keys_by_key: dict[str, set[str]] = {}
    for record in records:
        for key in record.signing_keys:
            first_keys_by_key.setdefault(key, set()).add(record.first_key)
    return first_keys_by_key


class _LineageResolver:
    def __init__(
        self, first_key: str, records: list[KeyRecord], checked_records: Container[KeyRecord]
    ) -> None:
        self._lineage = Lineage.from_first_key(first_key)
        self._checked_records = checked_records
        self._records_by_signer: defaultdict[str, list[KeyRecord]] = defaultdict(list)
        for record in records:
            self._records_by_signer[record.signer].append(record)
        self._recovery_keys: set[str] = set()

    def resolve_lineage(self, first_keys_by_key: Mapping[str, set[str]]) -> Lineage:
        lineage = self._lineage
        try:
            self._follow_until_commitment()
            if lineage.recovery_key:
                self._follow_recoveries()
                self._follow_unconfirmed_rotations()
        except _ConflictError:
            lineage.is_contested = True
        self._add_overruled_keys()
        if any(len(first_keys_by_key[key]) > 1 for key in lineage.all_keys):
            lineage.is_contested = True
        if lineage.is_contested:
            digest = sha256(f"vera/contested/v1\n{lineage.first_key}".encode()).digest()
            lineage.current_key = keys.encode_base64url(digest)
        return lineage

    def _follow_until_commitment(self) -> None:
        while self._lineage.recovery_key is None:
            key = self._lineage.current_key
            commitments = self._list_records(key, KeyRecordType.COMMIT)
            rotations = self._list_records(key, KeyRecordType.ROTATE)
            if commitments:
                # A rotation that names no recovery key denies every commitment. Without this, a
                # retired key could commit afterwards, and then overrule its own rotation.
                rotations = [rotation for rotation in rotations if not rotation.recovery_key]
            record = self._select_record([*commitments, *rotations])
            if record is None:
                return
            self._apply_record(record)

    def _follow_recoveries(self) -> None:
        lineage = self._lineage
        while True:
            recoveries = self._list_records(lineage.recovery_key, KeyRecordType.RECOVER)
            counter = lineage.recovery_count + 1
            try:
                record = self._select_record(
                    [item for item in recoveries if item.counter == counter]
                )
            except _ConflictError:
                lineage.recovery_key = None  # No later recovery could resolve this conflict.
                raise
            if record is None:
                return
            self._apply_record(record)

    def _follow_unconfirmed_rotations(self) -> None:
        while record := self._select_record(
            self._list_records(self._lineage.current_key, KeyRecordType.ROTATE)
        ):
            self._apply_record(record)

    def _apply_record(self, record: KeyRecord) -> None:
        lineage = self._lineage
        if record.type == KeyRecordType.ROTATE:
            if record.successor in lineage.all_keys:
                raise _ConflictError
            lineage.unconfirmed_rotations.append(record)
        else:
            lineage.recovery_key = record.recovery_key
            lineage.recovery_count = record.counter
            lineage.roots = record.roots
            lineage.confirmed_key = record.successor
            lineage.unconfirmed_rotations.clear()
            self._recovery_keys |= record.signing_keys - {record.successor}
        lineage.current_key = record.successor
        lineage.all_keys.add(record.successor)
        lineage.tips |= {tip.key: tip for tip in record.tips}

    def _add_overruled_keys(self) -> None:
        """Add the successors in the records that did not take effect.

        A relay must have checked such a record, or a recovery must name its successor. Otherwise
        a retired key could add a revoked key, and so get the party revoked.
        """
        lineage = self._lineage
        signers = [*lineage.all_keys, *self._recovery_keys]
        while signers:
            for record in self._records_by_signer[signers.pop()]:
                is_vouched = record in self._checked_records or record.successor in lineage.tips
                if is_vouched and record.successor not in lineage.all_keys:
                    lineage.all_keys.add(record.successor)
                    signers.append(record.successor)

    def _list_records(self, signer: str | None, record_type: KeyRecordType) -> list[KeyRecord]:
        records = self._records_by_signer[signer] if signer else []
        return [record for record in records if record.type == record_type]

    def _select_record(self, candidates: list[KeyRecord]) -> KeyRecord | None:
        """Return the one of `candidates` that takes effect. Raises `_ConflictError`."""
        checked_records = [item for item in candidates if item in self._checked_records]
        preferred_records = checked_records or candidates
        if len(preferred_records) > 1:
            raise _ConflictError
        return preferred_records[0] if preferred_records else None
