"""`BatchReader`: decrypts the batches of one query, and counts what it cannot read."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from vera.activity import batches
from vera.activity.batches import Batch
from vera.activity.entries import Entry
from vera.activity.model import ActivityQuery, ProblemKind
from vera.council.charter import Charter
from vera.directory.accepted_history import AcceptedHistory
from vera.directory.node_directory import NodeDirectory
from vera.errors import Invalid
from vera.governance.repository import Council
from vera.log.index import Index
from vera.trust.access_policy import AccessPolicy
from vera.trust.permits import PermitType
from vera.trust.resolution import PermitLedger
from vera.wire import keys
from vera.wire.envelope import Envelope, parse_records


class BatchReader:
    def __init__(
        self, node_directory: NodeDirectory, councils: list[Council], query: ActivityQuery
    ) -> None:
        self.problem_counts: Counter[tuple[ProblemKind, str]] = Counter()  # By kind and sender.
        self.held_count = 0
        self._node_directory = node_directory
        self._policy = node_directory.get_policy()
        self._own_keys = {node_directory.key, *node_directory.identity.retired_keys}
        self._store = node_directory.store
        self._history = AcceptedHistory(self._store, self._policy)
        self._query = query
        self._councils = {council.id: council for council in councils}
        self._senders = self._list_senders()
        # By sender and charter, then by commitment.
        self._batch_keys: dict[tuple[str, str], dict[str, bytes]] = {}

    def read_day(self, day_start_ms: int) -> Iterator[tuple[Batch, list[Entry]]]:
        """Yield the readable batches of one UTC day that overlap the query's period."""
        topic = batches.get_batch_topic(day_start_ms)
        locations = self._store.query_index(
            lambda index: index.records.list_records([topic], 0, self._senders)
        )
        all_locations = self._store.query_index(
            lambda index: index.records.list_records([topic], 0)
        )
        self.held_count += len(all_locations) - len(locations)
        # In each sender's own order, which a relay cannot change.
        locations.sort(key=lambda location: location.seq)
        read_count = 0
        for envelope in self._store.read_envelopes(locations):
            read_count += 1
            if self._is_disowned(envelope):
                self.held_count += 1
                continue
            try:
                batch = batches.parse_batch(envelope, envelope.fields)
                if self._is_selected(batch):
                    yield batch, self._decrypt_batch(batch)
            except Invalid:
                self.problem_counts[ProblemKind.INVALID, envelope.sender] += 1
        if read_count < len(locations):  # A line has been altered since it was indexed.
            self._count_damaged_lines(len(locations) - read_count)

    def count_missing_records(self) -> None:
        """Count the gaps in each sender's chain that can contain calls of the query's period."""
        if self._store.is_damaged():
            self._count_damaged_lines(max(1, self._store.extent.unreadable_count))
        for sender in self._store.query_index(partial(_list_irregular_senders, self._senders)):
            for missing_count, next_seq in self._store.query_index(partial(_list_gaps, sender)):
                # A batch is signed after its calls, so an earlier gap cannot contain one.
                if self._is_signed_in_period(sender, next_seq):
                    self.problem_counts[ProblemKind.MISSING, sender] += missing_count

    def _list_senders(self) -> list[str]:
        """A non-member's batches are held, unless the query names that key."""
        if self._query.is_own_only:
            return list(self._own_keys)
        if self._query.includes_held:
            return self._store.query_index(lambda index: [row.key for row in index.list_senders()])
        policy = self._policy
        known_keys = {*self._own_keys, self._query.agent, *policy.levels, *policy.trust.revoked}
        known_keys.update(
            _list_former_members(self._node_directory.trust_cache.get_ledger(), policy)
        )
        for council in self._councils.values():
            known_keys.update(*(charter.listed_keys for charter in council.charters))
        parties = {policy.get_current_key(key) for key in known_keys if key}
        successors = policy.successions.current_keys
        retired_keys = [key for key in successors if successors[key] in parties]
        return self._store.query_index(
            lambda index: [row.key for row in index.select_senders([*parties, *retired_keys])]
        )

    def _is_disowned(self, envelope: Envelope) -> bool:
        """Return whether a retired key signed `envelope` after what its successor accepts."""
        return not self._query.includes_held and self._history.get_author(envelope) is None

    def _is_selected(self, batch: Batch) -> bool:
        query = self._query
        if batch.last_ms < query.since_ms or batch.first_ms >= query.until_ms:
            return False
        is_own = batch.sender in self._own_keys and query.council_ids is None
        return is_own or batch.council in self._councils

    def _decrypt_batch(self, batch: Batch) -> list[Entry]:
        charter = self._find_charter(batch)
        seat = self._query.seat
        if seat is None or (charter is not None and seat in charter.electorate):
            if batch_key := self._load_batch_keys(batch).get(batch.commitment):
                return batches.decrypt_batch(batch, batch_key)
            if charter is not None and self._node_directory.key in charter.recipients:
                raise Invalid("undecryptable", "the sender has published no key for this reader")
        self.problem_counts[ProblemKind.UNREADABLE, batch.sender] += 1
        return []

    def _find_charter(self, batch: Batch) -> Charter | None:
        council = self._councils.get(batch.council)
        charters = reversed(council.charters) if council else ()
        return next((charter for charter in charters if charter.digest == batch.charter), None)

    def _load_batch_keys(self, batch: Batch) -> dict[str, bytes]:
        cache_key = (batch.sender, batch.charter)
        if cache_key not in self._batch_keys:
            topic = batches.get_key_topic(batch.charter)
            envelopes = self._store.read_topic_records([topic], 0, [batch.sender])
            batch_keys = {}
            for record in parse_records(envelopes, batches.parse_key_record):
                if signer := self._find_signer(record.readers):
                    with suppress(Invalid):
                        batch_key = batches.decrypt_batch_key(record, signer)
                        batch_keys[batches.compute_commitment(batch_key)] = batch_key
            self._batch_keys[cache_key] = batch_keys
        return self._batch_keys[cache_key]

    def _find_signer(self, readers: list[str]) -> keys.Signer | None:
        """Return this node's current or retired key in `readers`. It may request the passphrase."""
        if self._own_keys.isdisjoint(readers):
            return None
        self._node_directory.identity.load_signer()
        return self._node_directory.identity.get_reader(readers)

    def _count_damaged_lines(self, line_count: int) -> None:
        self.problem_counts[ProblemKind.DAMAGED, self._node_directory.key] += line_count

    def _is_signed_in_period(self, sender: str, seq: int) -> bool:
        location = self._store.query_index(lambda index: next(index.list_chain(sender, seq)))
        envelope = self._store.read_envelope(location)
        if envelope is None:
            return True
        # A client without `prev` is not a gate, and need not number its envelopes consecutively.
        return envelope.prev is not None and envelope.ts >= self._query.since_ms


def _list_former_members(ledger: PermitLedger, policy: AccessPolicy) -> Iterator[str]:
    """Yield each key that an admin has ever admitted. Its calls outlast its grant."""
    for admin_key in policy.trust.list_admins():
        for permit in ledger.get_permits_by_issuer(admin_key):
            if permit.type == PermitType.GRANT:
                yield permit.subject
            elif permit.type == PermitType.INVITE:
                yield from ledger.get_redeemers(permit)


def _list_irregular_senders(sender_keys: list[str], index: Index) -> list[str]:
    """Return the senders whose chain may have a gap. A fork can hide one from the count."""
    forked_keys = index.list_first_forks()
    return [
        sender.key
        for sender in index.select_senders(sender_keys)
        if sender.envelope_count != sender.last_seq or sender.key in forked_keys
    ]


def _list_gaps(sender_key: str, index: Index) -> list[tuple[int, int]]:
    """Return the length of each gap in the sender's chain, and the `seq` that follows it."""
    sender = index.get_sender(sender_key)
    runs = index.messages.list_seq_runs(sender, 1, sender.last_seq) if sender else ()
    gaps = []
    expected_seq = 1
    for first_seq, last_seq, _ in runs:
        if first_seq > expected_seq:
            gaps.append((first_seq - expected_seq, first_seq))
        expected_seq = last_seq + 1
    return gaps
