"""Classifies envelopes as new, duplicate or fork, before any of them is written."""

from collections.abc import Callable, Sequence
from enum import Enum

from vera.log.entries import Entry
from vera.log.index import Index
from vera.transparency.chain import find_conflict
from vera.wire.envelope import Envelope
from vera.wire.tombstone import LogItem, Target, Tombstone, is_placeholder

# A sender can sign any number of envelopes with one seq, so comparisons with them need a limit.
MAX_COMPARED_BRANCHES = 4

# Returns the envelope or the tombstone of an index entry, or None if its line has changed.
type EnvelopeReader = Callable[[Entry], LogItem | None]


class Outcome(Enum):
    ACCEPTED = "accepted"
    DUPLICATE = "duplicate"
    FORK = "fork"


class Stage:
    """The envelopes of one append, each compared with the log and with those staged before it."""

    def __init__(self, index: Index, read_envelope: EnvelopeReader) -> None:
        self._index = index
        self._read_envelope = read_envelope
        self._chain_tips: dict[str, tuple[int, str]] = {}  # the last seq and link of each sender
        # Lookup tables of the first `_lookup_size` accepted envelopes. They are filled on demand,
        # because most batches need no lookup.
        self._staged_by_sender_and_seq: dict[tuple[str, int], list[LogItem]] = {}
        self._staged_digests: set[bytes] = set()
        self._staged_targets: set[Target] = set()  # of tombstones
        self._lookup_size = 0
        # Maps the sender and link of each rejected envelope to the envelope it conflicts with.
        self._conflicts_by_rejected_link: dict[tuple[str, str | None], LogItem] = {}
        # The accepted envelopes, in order.
        self.accepted_envelopes: list[LogItem] = []
        # Maps each envelope that creates a fork to the earlier envelope it conflicts with.
        self.conflicts: dict[LogItem, LogItem] = {}

    def stage_envelope(self, envelope: LogItem, max_branches: int | None = None) -> Outcome:
        """Classify `envelope`, and stage it if it is accepted.

        `max_branches` limits the envelopes of one sender at one seq. A value of 1 rejects every
        fork, and None accepts every fork.
        """
        sender = envelope.sender
        seq = envelope.seq
        last_seq, last_link = self._chain_tips.get(sender) or self._get_stored_tip(sender)
        # An envelope that extends its chain, which is the common case, needs no lookup.
        if seq != last_seq + 1 or envelope.prev not in (last_link, None):
            if self._is_duplicate(envelope):
                return Outcome.DUPLICATE
            conflicting_envelope = self._find_conflict(envelope)
            if conflicting_envelope:
                self.conflicts[envelope] = conflicting_envelope
                if self._is_at_branch_limit(envelope, max_branches):
                    self._conflicts_by_rejected_link[sender, envelope.link] = conflicting_envelope
                    return Outcome.FORK
        if seq > last_seq:
            self._chain_tips[sender] = (seq, envelope.link)
        self.accepted_envelopes.append(envelope)
        return Outcome.ACCEPTED

    def _get_stored_tip(self, sender_key: str) -> tuple[int, str]:
        sender = self._index.get_sender(sender_key)
        if sender is None:
            return 0, ""
        return sender.last_seq, sender.last_link

    def _is_duplicate(self, envelope: LogItem) -> bool:
        """Also updates the lookup tables, so it must run before `_list_branches`."""
        for staged_envelope in self.accepted_envelopes[self._lookup_size :]:
            lookup_key = (staged_envelope.sender, staged_envelope.seq)
            self._staged_by_sender_and_seq.setdefault(lookup_key, []).append(staged_envelope)
            if isinstance(staged_envelope, Tombstone):
                self._staged_targets.add(staged_envelope.target)
            else:
                self._staged_digests.add(staged_envelope.digest)
        self._lookup_size = len(self.accepted_envelopes)
        if envelope.digest in self._staged_digests or self._index.has_item_digest(envelope):
            return True
        return self._is_erased(envelope)

    def _is_erased(self, envelope: LogItem) -> bool:
        if isinstance(envelope, Envelope) and envelope.is_record:
            return False  # A false placeholder must not keep a record out.
        target = Target(envelope.digest, envelope.sender, envelope.seq, envelope.link)
        if target in self._staged_targets:
            return True
        return find_tombstone(self._index, self._read_envelope, target) is not None

    def _find_conflict(self, envelope: LogItem) -> LogItem | None:
        if is_placeholder(envelope):
            return None
        # The successor of a rejected envelope is part of the rejected branch. Compared only with
        # the log, it would appear to follow a gap.
        inherited_conflict = self._conflicts_by_rejected_link.get((envelope.sender, envelope.prev))
        if inherited_conflict:
            return inherited_conflict
        predecessors = self._list_branches(envelope.sender, envelope.seq - 1)
        siblings = self._list_branches(envelope.sender, envelope.seq)
        successors = self._list_branches(envelope.sender, envelope.seq + 1)
        return find_conflict(envelope, predecessors, siblings, successors)

    def _is_at_branch_limit(self, envelope: LogItem, max_branches: int | None) -> bool:
        if max_branches is None:
            return False
        if max_branches == 1:
            return True
        return len(self._list_branches(envelope.sender, envelope.seq)) >= max_branches

    def _list_branches(self, sender_key: str, seq: int) -> Sequence[LogItem]:
        """Return the stored and then the staged envelopes of `sender_key` at `seq`.

        A placeholder is another key's claim, so it is no evidence of a fork.
        """
        sender = self._index.get_sender(sender_key)
        entries = self._index.find_by_seq(sender, seq, MAX_COMPARED_BRANCHES) if sender else ()
        stored_envelopes = filter(None, map(self._read_envelope, entries))
        staged_envelopes = self._staged_by_sender_and_seq.get((sender_key, seq), [])
        branches = [*stored_envelopes, *staged_envelopes[:MAX_COMPARED_BRANCHES]]
        return [branch for branch in branches if not is_placeholder(branch)]


def find_tombstone(index: Index, read_item: EnvelopeReader, target: Target) -> Tombstone | None:
    for item in map(read_item, index.find_by_id(target.digest.hex(), erased=True)):
        if isinstance(item, Tombstone) and item.target == target:
            return item
    return None
