"""Tracks which of a node's own envelopes each relay still lacks.

There is no separate queue: the outbox is computed from the log, so no crash can leave a signed
message that is never sent. An envelope is *settled* at a relay once the relay has acknowledged it
or permanently refused it. For each relay the state holds the *acknowledged seq*, up to which every
envelope is settled, and a row for each settled envelope above it.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from vera.directory.node_directory import NodeDirectory
from vera.errors import Refused
from vera.log.entries import Entry
from vera.log.index import Index
from vera.sync.relay_registry import Relay, RelayRegistry
from vera.sync.replacements import ReplacementTable
from vera.sync.settlements import SettlementTable
from vera.wire.envelope import Envelope
from vera.wire.tombstone import LogItem


class Outbox:
    def __init__(self, node_directory: NodeDirectory) -> None:
        self._own_key = node_directory.key
        self._store = node_directory.store
        self._state = node_directory.state
        self._registry = RelayRegistry(self._state, self._store)
        self._settlements = SettlementTable(self._state)
        self._replacements = ReplacementTable(self._state)

    def list_waiting(self, relay: Relay, limit: int | None = None) -> list[Entry]:
        """Return up to `limit` entries that are not settled at `relay`, in `seq` order."""

        def select_waiting(index: Index) -> list[Entry]:
            candidates = self._scan_above_acknowledged_seq(index, relay)
            waiting_entries = (entry for entry, is_settled in candidates if not is_settled)
            return list(islice(waiting_entries, limit))

        return self._store.query_index(select_waiting)

    def count_waiting(self, relay: Relay) -> int:
        if self.list_abandoned():
            return len(self.list_waiting(relay))
        acknowledged_seq = self._registry.get_acknowledged_seq(relay)
        later_count = self._store.query_index(
            lambda index: index.count_chain(self._own_key, acknowledged_seq + 1)
        )
        settled_digests = self._settlements.list_digests(relay.number, acknowledged_seq)
        return max(0, later_count - len(settled_digests))

    def is_acknowledged_by(self, relay: Relay, envelope: Envelope) -> bool:
        """Return whether `relay` has acknowledged `envelope`."""
        settlement = self._settlements.find_settlement(relay.number, envelope.digest)
        if settlement is not None:
            return settlement.refusal is None
        return envelope.seq <= self._registry.get_acknowledged_seq(relay)

    def list_refused(self, relay: Relay) -> dict[bytes, str]:
        """Return the reason for each digest that is permanently refused and not yet recovered."""
        refusals = self._settlements.list_refusals(relay.number)
        if refusals:
            for digest in self._replacements.list_replaced_digests():
                refusals.pop(digest, None)
        return refusals

    def list_abandoned(self) -> set[bytes]:
        """Return the digests on the local branches of recovered forks. They are never sent."""
        return self._replacements.list_abandoned_digests()

    def mark_settled(
        self, relay: Relay, envelopes: Sequence[LogItem], refusal: str | None = None
    ) -> None:
        """Record that `relay` acknowledged `envelopes`, or refused them with reason `refusal`."""
        if not envelopes:
            return
        with self._store.lock_for_writing(), self._state.begin_transaction():
            if refusal is None and self._are_all_acknowledged(relay, envelopes):
                return  # A pull returns what this node has pushed, and a commit costs an fsync.
            self._settlements.save_settlements(relay.number, envelopes, refusal)
            acknowledged_seq = self._store.query_index(
                lambda index: self._compute_acknowledged_seq(index, relay)
            )
            if not self._registry.save_acknowledged_seq(relay.number, acknowledged_seq):
                raise Refused(f"this directory left {relay.url} during the sync", kind="left")
            self._settlements.delete_acknowledgements(relay.number, acknowledged_seq)

    def reopen_from_seq(self, seq: int) -> None:
        """Cap each relay's acknowledged seq at `seq - 1`, before an envelope is appended at `seq`.

        Envelopes that are already in the log stay settled.
        """
        with self._store.lock_for_writing(), self._state.begin_transaction():
            for relay_number, acknowledged_seq in self._registry.list_acknowledged_seqs(seq):
                entries = self._store.query_index(
                    lambda index: list(index.list_chain(self._own_key, seq))
                )
                settled_entries = [entry for entry in entries if entry.seq <= acknowledged_seq]
                self._settlements.restore_acknowledgements(relay_number, settled_entries)
                self._registry.save_acknowledged_seq(relay_number, seq - 1)

    def _are_all_acknowledged(self, relay: Relay, envelopes: Sequence[LogItem]) -> bool:
        acknowledged_seq = self._registry.get_acknowledged_seq(relay)
        if any(envelope.seq > acknowledged_seq for envelope in envelopes):
            return False
        refusals = self._settlements.list_refusals(relay.number)
        return not any(envelope.digest in refusals for envelope in envelopes)

    def _compute_acknowledged_seq(self, index: Index, relay: Relay) -> int:
        acknowledged_seq = self._registry.get_acknowledged_seq(relay)
        # A seq that is missing from a damaged log may be unsent, and a repair may restore it.
        must_stop_at_gap = self._store.is_damaged()
        for entry, is_settled in self._scan_above_acknowledged_seq(index, relay):
            follows_gap = entry.seq > acknowledged_seq + 1
            if not is_settled or (follows_gap and must_stop_at_gap):
                return min(acknowledged_seq, entry.seq - 1)
            acknowledged_seq = entry.seq
        return acknowledged_seq

    def _scan_above_acknowledged_seq(
        self, index: Index, relay: Relay
    ) -> Iterator[tuple[Entry, bool]]:
        """Yield each entry that is not abandoned, and whether it is settled at `relay`."""
        acknowledged_seq = self._registry.get_acknowledged_seq(relay)
        settled_digests = self._settlements.list_digests(relay.number, acknowledged_seq)
        abandoned_digests = self.list_abandoned()
        for entry in index.list_chain(self._own_key, acknowledged_seq + 1):
            if entry.digest not in abandoned_digests:
                yield entry, entry.digest in settled_digests
