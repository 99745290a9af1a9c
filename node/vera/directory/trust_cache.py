"""Provides the access policy of a node or relay, and resolves trust only after a change.

`trust.cache` persists the result across processes. An unusable cache file is rebuilt.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched, chain, islice
from pathlib import Path
from typing import Protocol
lazy from concurrent.futures import ThreadPoolExecutor

from vera.directory.key_record_set import KeyRecordSet
from vera.directory.trust_cache_file import (
    CacheContent,
    Resolution,
    append_records,
    decode_records,
    read_cache_file,
    write_cache_file,
)
from vera.directory.trust_files import TrustFiles
from vera.log.index import EMPTY_EXTENT, PrefixSource
from vera.system import files
from vera.trust import permits
from vera.trust.access_policy import AccessPolicy
from vera.trust.key_lineage import Lineage
from vera.trust.key_records import KEY_TOPIC, CarriedKeyRecord, read_key_record
from vera.trust.permits import InviteReceipt, Permit
from vera.trust.resolution import PermitLedger, find_next_expiry, resolve_trust
from vera.trust.shared_names import SharedNames, resolve_names
from vera.trust.succession import Successions
from vera.wire.envelope import Envelope

# No file has this fingerprint, not even a missing one, so the first use reads `permits.json`.
_UNREAD_FINGERPRINT = "unread"
# No cache file can be read from this directory, or written to it.
NO_CACHE_DIRECTORY = Path(os.devnull)
_ENVELOPES_PER_BATCH = 8
# About a quarter of the work holds the GIL, so further threads would only wait for it.
_MAX_VERIFYING_THREADS = 4

type _VerifiedRecords = tuple[list[CarriedKeyRecord], list[Permit | InviteReceipt]]


class RecordSource(PrefixSource, Protocol):
    """The operations of a log that trust resolution needs."""

    def read_topic_records(self, topics: Sequence[str], start: int, /) -> Iterable[Envelope]: ...


class TrustCache:
    def __init__(
        self,
        trust_files: TrustFiles,
        own_key: str,
        log: RecordSource,
        directory: Path,
        list_relay_keys: Callable[[], list[str]],
        log_lock: threading.RLock | None = None,
    ) -> None:
        """Pass the `log_lock` that guards `log`, if any, so that its holder can call this cache.

        `list_relay_keys` returns the relays whose check of a key record decides a conflict.
        """
        self._list_relay_keys = list_relay_keys
        self._trust_files = trust_files
        self._own_key = own_key
        self._log = log
        self._path = directory / "trust.cache"
        self._lock = log_lock or threading.RLock()
        self._is_loaded = False
        self._is_dirty = False
        self._policy: AccessPolicy | None = None
        self._resolution: Resolution | None = None
        self._successions: Successions | None = None
        self._current_ledger: PermitLedger | None = None  # the ledger in terms of current keys
        self._relay_keys: list[str] = []
        self._root_override: frozenset[str] | None = None
        # Together these two have every record, so that a save encodes only the new ones.
        self._encoded_records = b""
        self._unencoded_records: list[Permit | InviteReceipt] = []
        self._reset_records(_UNREAD_FINGERPRINT)

    def create_view(self, log: RecordSource, roots: frozenset[str]) -> TrustCache:
        """Return a cache in memory with the same trust files, but for `log` and `roots`."""
        view = TrustCache(
            self._trust_files, self._own_key, log, NO_CACHE_DIRECTORY, self._list_relay_keys
        )
        view._root_override = roots
        return view

    def get_roots(self) -> frozenset[str]:
        """Return the current key of each pinned root."""
        with self._lock:
            self._refresh_inputs()
            return frozenset(map(self._get_successions().get_current_key, self.get_pinned_roots()))

    def get_pinned_roots(self) -> frozenset[str]:
        """Return the configured roots of trust. A node that has none is its own root."""
        if self._root_override is not None:
            return self._root_override
        return self._trust_files.anchors.read().roots or frozenset([self._own_key])

    def get_policy(self, now: int) -> AccessPolicy:
        """Return the policy at `now`. It is the same object until one of its inputs changes."""
        with self._lock:
            resolution = self._get_resolution(now)
            trust = resolution.trust
            allowlist = self._trust_files.allowlist.read()
            policy = self._policy
            if policy is None or policy.trust is not trust or policy.allow_list is not allowlist:
                policy = AccessPolicy(trust, allowlist, resolution.successions)
                self._policy = policy
            return policy

    def get_names(self, now: int) -> SharedNames:
        with self._lock:
            resolution = self._get_resolution(now)
            names = resolution.names
            if names is None:
                names = resolve_names(self._get_current_ledger(), resolution.trust)
                self._resolution = replace(resolution, names=names)
                self._is_dirty = True
            return names

    def get_ledger(self) -> PermitLedger:
        """Return the permits and receipts in terms of current keys."""
        with self._lock:
            self._refresh_inputs()
            return self._get_current_ledger()

    def list_signed_permits(self, issuer: str) -> list[Permit]:
        """Return the permits of `issuer` as it signed them, in order of `seq`."""
        with self._lock:
            self._refresh_inputs()
            issued_permits = self._load_ledger().get_permits_by_issuer(issuer)
            return sorted(issued_permits, key=lambda permit: permit.seq)

    def get_lineages(self) -> dict[str, Lineage]:
        """Return the lineage of each first key that has a key record."""
        with self._lock:
            self._refresh_inputs()
            return self._key_records.get_lineages(self._relay_keys)

    def list_key_records(self) -> list[CarriedKeyRecord]:
        with self._lock:
            self._refresh_inputs()
            return self._key_records.list_records()

    def save_cache(self) -> None:
        """Write `trust.cache` if it is out of date. A failure to write is ignored."""
        with self._lock:
            if not self._is_dirty or self._resolution is None:
                return
            self._is_dirty = False
            self._encoded_records = append_records(self._encoded_records, self._unencoded_records)
            self._unencoded_records = []
            if not self._encoded_records and not self._key_records:
                return
            content = CacheContent(
                self._extent,
                self._permits_fingerprint,
                self._resolution,
                self._encoded_records,
                self._key_records.encode_records(),
            )
            with suppress(OSError):
                write_cache_file(self._path, content)

    def _reset_records(self, permits_fingerprint: str) -> None:
        self._permits_fingerprint = permits_fingerprint
        self._extent = EMPTY_EXTENT  # the prefix of the log that has been read
        self._ledger = PermitLedger()
        self._is_ledger_loaded = True  # whether the ledger includes `_encoded_records`
        self._encoded_records = b""
        self._unencoded_records = []
        self._key_records = KeyRecordSet()
        self._discard_resolution()

    def _discard_resolution(self) -> None:
        self._resolution = None
        self._successions = None
        self._current_ledger = None

    def _get_resolution(self, now: int) -> Resolution:
        roots = sorted(self.get_pinned_roots())
        self._refresh_inputs()
        resolution = self._resolution
        if (
            resolution is None
            or roots != resolution.roots
            or now < resolution.resolved_at
            or (resolution.expires_at and now > resolution.expires_at)
        ):
            return self._update_resolution(roots, now)
        return resolution

    def _update_resolution(self, roots: list[str], now: int) -> Resolution:
        ledger = self._get_current_ledger()
        successions = self._get_successions()
        trust = resolve_trust(ledger, set(map(successions.get_current_key, roots)), now)
        expires_at = find_next_expiry(ledger, trust, now)
        self._resolution = Resolution(trust, roots, now, expires_at, successions, self._relay_keys)
        self._is_dirty = True
        return self._resolution

    def _refresh_inputs(self) -> None:
        if not self._is_loaded:
            self._load_cache_file()
        self._read_new_records()
        if self._key_records and (relay_keys := self._list_relay_keys()) != self._relay_keys:
            self._relay_keys = relay_keys
            self._discard_resolution()

    def _read_new_records(self) -> None:
        """Add the records that arrived since the last call."""
        extent = self._log.extent
        permits_fingerprint = files.compute_fingerprint(self._trust_files.permits.path)
        if extent == self._extent and permits_fingerprint == self._permits_fingerprint:
            return

        if self._is_log_rewritten() or permits_fingerprint != self._permits_fingerprint:
            adopted_permits = list(permits.filter_valid_permits(self._trust_files.permits.read()))
            self._reset_records(permits_fingerprint)
            self._add_records(adopted_permits)
        topics = (*permits.TOPICS, KEY_TOPIC)
        envelopes = self._log.read_topic_records(topics, self._extent.line_count)
        for key_records, records in _verify_in_batches(envelopes):
            self._is_dirty = True
            if key_records:
                self._key_records.add_records(key_records)
                self._discard_resolution()
            if records:
                self._add_records(records)
        self._extent = extent

    def _add_records(self, records: Iterable[Permit | InviteReceipt]) -> None:
        ledger = self._load_ledger()
        # Anyone can publish a signed permit again, which must not enlarge the cache file.
        records = [record for record in dict.fromkeys(records) if record not in ledger]
        ledger.extend(records)
        self._unencoded_records += records
        if self._current_ledger is not None and self._current_ledger is not ledger:
            self._current_ledger.extend(self._get_successions().rewrite_records(records))
        resolution = self._resolution
        if resolution and any(self._can_affect_trust(item, resolution) for item in records):
            self._resolution = None

    def _is_log_rewritten(self) -> bool:
        """Return whether the log no longer starts with the prefix that has been read."""
        extent = self._extent
        if extent == EMPTY_EXTENT:
            return False
        return not self._log.has_prefix(extent.content_id, extent.line_count, extent.end_offset)

    def _can_affect_trust(self, record: Permit | InviteReceipt, resolution: Resolution) -> bool:
        grants = resolution.trust.effective_grants
        if isinstance(record, Permit):
            return resolution.successions.get_current_key(record.issuer) in grants
        invites = self._ledger.invites.get((record.relay, record.invite), ())
        return any(invite.issuer in grants for invite in invites)

    def _load_ledger(self) -> PermitLedger:
        """Return the ledger. The cached records are decoded on the first call."""
        if not self._is_ledger_loaded:
            self._ledger.extend(decode_records(self._encoded_records))
            self._is_ledger_loaded = True
        return self._ledger

    def _get_successions(self) -> Successions:
        if self._successions is None:
            lineages = self._key_records.get_lineages(self._relay_keys)
            self._successions = Successions.from_lineages(lineages)
        return self._successions

    def _get_current_ledger(self) -> PermitLedger:
        if self._current_ledger is None:
            successions = self._get_successions()
            self._current_ledger = self._load_ledger()
            if successions.current_keys:
                self._current_ledger = PermitLedger(successions.rewrite_records(self._ledger))
        return self._current_ledger

    def _load_cache_file(self) -> None:
        self._is_loaded = True
        content = read_cache_file(self._path)
        if content is None:
            return
        self._extent = content.extent
        self._permits_fingerprint = content.permits_fingerprint
        self._resolution = content.resolution
        self._successions = content.resolution.successions
        self._encoded_records = content.encoded_records
        self._is_ledger_loaded = False
        self._key_records = KeyRecordSet(content.encoded_key_records)
        self._relay_keys = content.resolution.relay_keys


def _verify_in_batches(envelopes: Iterable[Envelope]) -> Iterator[_VerifiedRecords]:
    """Verify several batches on threads. libsodium releases the GIL."""
    batches = batched(envelopes, _ENVELOPES_PER_BATCH, strict=False)
    first_batches = list(islice(batches, 2))
    if len(first_batches) < 2:
        yield from map(_verify_batch, first_batches)
        return
    thread_count = min(_MAX_VERIFYING_THREADS, os.process_cpu_count() or 1)
    with ThreadPoolExecutor(thread_count, "vera-trust") as executor:
        all_batches = chain(first_batches, batches)
        yield from executor.map(_verify_batch, all_batches, buffersize=2 * thread_count)


def _verify_batch(envelopes: Iterable[Envelope]) -> _VerifiedRecords:
    key_records: list[CarriedKeyRecord] = []
    records: list[Permit | InviteReceipt] = []
    for envelope in envelopes:
        if envelope.topic == KEY_TOPIC:
            key_records += read_key_record(envelope)
        else:
            records += permits.read_permit_records(envelope)
    return key_records, records
