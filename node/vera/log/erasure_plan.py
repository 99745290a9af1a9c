"""Decides what the erasure records in a log require. A node or a relay performs the steps.

A record is closed only after its step has been performed, and each step can be repeated, so the
next process completes an erasure that a crash interrupted.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from vera.log.entries import Entry
from vera.log.erasure_index import ErasureState
from vera.log.index import Index
from vera.log.store import Store
from vera.log.tombstones import save_accepted_record
from vera.transparency.merkle import hash_leaf
from vera.trust.erasure import Authority, Erasure, parse_erasure
from vera.wire.envelope import Envelope
from vera.wire.tombstone import Target, Tombstone, build_tombstone

# Returns the position and the envelope of each record with one of the topics, in log order.
type RecordReader = Callable[[Sequence[str]], Sequence[tuple[int, Envelope]]]


class AuthoritySource(Protocol):
    def get_current_authority(self, eraser: str, author: str) -> Authority: ...

    def find_authority(self, erasure: Erasure, sufficient: Authority = ...) -> Authority:
        """Return the strongest authority that the signer has had since the record was logged."""


class Overwrite(NamedTuple):
    """A step that replaces the line of `entry`. Any other step is a placeholder to append."""

    entry: Entry
    envelope: Envelope
    tombstone: Tombstone


class ErasurePlanner:
    def __init__(self, store: Store, authority: AuthoritySource, *, is_published: bool) -> None:
        """If the log `is_published`, others check each tombstone's leaf against its record."""
        self._store = store
        self._authority = authority
        self._is_published = is_published

    def plan_steps(self, *, retry_deferred: bool) -> Iterator[Overwrite | Tombstone]:
        """Yield the steps. The caller must perform each before it requests the next."""
        states = [ErasureState.NEW]
        if retry_deferred or self._store.has_open_erasures(include_deferred=False):
            states += [ErasureState.UNAUTHORIZED, ErasureState.AWAITING_LINE]
        records = [(erasure, state) for state in states for erasure in self._read_records(state)]
        # A placeholder can create the gap for the one with the next seq.
        records.sort(key=lambda record: record[0].target.seq)
        for erasure, state in records:
            new_state = ErasureState.UNAUTHORIZED
            if self._is_authorized(erasure, state):
                if state is not ErasureState.AWAITING_LINE:
                    save_accepted_record(self._store.directory, erasure.envelope.digest)
                if placeholder := self.plan_placeholder(erasure.target):
                    yield placeholder
                if overwrite := self._plan_overwrite(erasure):
                    yield overwrite
                is_stored = self._is_stored(erasure.target)
                new_state = ErasureState.CLOSED if is_stored else ErasureState.AWAITING_LINE
            if new_state is not state:
                self._store.set_erasure_state(erasure.position, new_state)

    def plan_placeholder(self, target: Target) -> Tombstone | None:
        """Return a placeholder if the log lacks `target`, and its seq fills a gap or is the next.

        Nothing confirms a record's claims about an absent line, so they must not move a chain far.
        """

        def has_gap(index: Index) -> bool:
            sender = index.get_sender(target.sender)
            if sender is None:
                return target.seq == 1
            if target.seq > sender.last_seq + 1:
                return False
            return not any(index.find_by_seq(sender, target.seq, 1))

        if self._is_stored(target) or not self._store.query_index(has_gap):
            return None
        return build_tombstone(target)

    def _read_records(self, state: ErasureState) -> Iterator[Erasure]:
        for position in self._store.query_index(lambda index: index.erasures.list_positions(state)):
            envelope = self._store.read_at_position(position)
            if envelope and (erasure := parse_erasure(envelope, position)):
                yield erasure

    def _is_authorized(self, erasure: Erasure, state: ErasureState) -> bool:
        if state is ErasureState.NEW:
            return bool(self._authority.find_authority(erasure, Authority.UNKNOWN_AUTHOR))
        if state is ErasureState.UNAUTHORIZED:
            author = erasure.target.sender
            return bool(self._authority.get_current_authority(erasure.eraser, author))
        return True

    def _is_stored(self, target: Target) -> bool:
        has_line = self._store.query_index(lambda index: index.has_digest(target.digest))
        return has_line or self._store.find_tombstone(target) is not None

    def _plan_overwrite(self, erasure: Erasure) -> Overwrite | None:
        digest = erasure.target.digest.hex()
        entry = self._store.query_index(lambda index: next(index.find_by_id(digest), None))
        envelope = self._store.read_envelope(entry) if entry else None
        if entry is None or envelope is None or not erasure.is_true_of(envelope):
            return None
        leaf = hash_leaf(self._store.journal.read_bytes(entry.offset, entry.length))
        if self._is_published and leaf != erasure.leaf:
            return None
        tombstone = build_tombstone(erasure.target, leaf, entry.length)
        if len(tombstone.line) > entry.length:
            return None  # Only a line that spells a huge seq with an exponent is so short.
        return Overwrite(entry, envelope, tombstone)
