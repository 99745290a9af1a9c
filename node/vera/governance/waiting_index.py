"""`WaitingIndex`: the proposals that wait for a vote, updated from new records.

Only the first query of a process counts every unexpired proposal.
"""

import heapq
import threading
from collections.abc import Collection, Iterable

from vera import limits
from vera.council import records
from vera.council.decision import Decision
from vera.directory.lookup import parse_id_prefix
from vera.directory.node_directory import NodeDirectory
from vera.governance.councils import CouncilRegistry
from vera.governance.decisions import DecisionReader
from vera.governance.repository import Council
from vera.log.index import EMPTY_EXTENT
from vera.system.clock import get_time_ms
from vera.wire.envelope import parse_records
from vera.wire.validators import TOPIC_DIGEST_CHARS


class WaitingIndex:
    def __init__(
        self, node_directory: NodeDirectory, councils: CouncilRegistry, decisions: DecisionReader
    ) -> None:
        self._node_directory = node_directory
        self._councils = councils
        self._decisions = decisions
        self._lock = threading.Lock()
        self._cache_key: object = None  # Everything that affects more than one proposal.
        self._extent = EMPTY_EXTENT
        self._updated_at = 0
        self._open_decisions: dict[str, tuple[int, Decision]] = {}  # With their log positions.
        self._waiting_ids: set[str] = set()  # Those that wait for this key.
        self._live_ids: dict[str, str] = {}  # By the prefix that ends its records' topics.
        self._amendment_ids: set[str] = set()
        self._recount_times: list[tuple[int, str]] = []  # A heap.

    def count_waiting(self) -> int:
        with self._lock:
            self._update_index()
            return len(self._waiting_ids)

    def list_waiting_ids(self) -> set[str]:
        with self._lock:
            self._update_index()
            return set(self._waiting_ids)

    def list_open_decisions(self) -> list[Decision]:
        """Return those of the councils in which this key is a member or a viewer, newest first."""
        with self._lock:
            self._update_index()
            newest_first = sorted(self._open_decisions.values(), key=lambda item: -item[0])
        return [decision for _, decision in newest_first]

    def list_waiting_decisions(
        self, exclude: Collection[str] = (), *, seat: str | None = None
    ) -> list[Decision]:
        """Return the proposals that need the vote of `seat`, except the ids or prefixes `exclude`.

        `seat` is this key by default. The result is a part of `list_open_decisions`.
        """
        excluded_prefixes = tuple(parse_id_prefix(item, "a proposal's") for item in exclude)
        key = seat or self._node_directory.key
        now = get_time_ms()
        return [
            decision
            for decision in self.list_open_decisions()
            if not decision.proposal.digest.startswith(excluded_prefixes)
            and decision.is_waiting_for(key, now)
        ]

    def _update_index(self) -> None:
        directory = self._node_directory
        extent = directory.store.extent
        now = get_time_ms()
        councils = [
            council
            for council in self._councils.list_councils()
            if directory.key in council.charter.recipients
        ]
        charters = [(council.charter.digest, council.is_frozen) for council in councils]
        policy = directory.get_policy()
        cache_key = (charters, policy, directory.identity.is_signer_loaded)
        is_current = (
            cache_key == self._cache_key
            and now >= self._updated_at
            and directory.store.has_prefix(*self._extent.prefix)
        )
        self._cache_key = None  # After an exception, the next query rebuilds the index.
        if is_current:
            self._apply_changes(councils, now)
        else:
            self._open_decisions, self._waiting_ids, self._live_ids = {}, set(), {}
            self._amendment_ids, self._recount_times = set(), []
            for council in councils:
                self._store_decisions(self._councils.repository.list_decisions(council, now), now)
        self._cache_key, self._extent, self._updated_at = cache_key, extent, now

    def _apply_changes(self, councils: list[Council], now: int) -> None:
        store = self._node_directory.store
        repository = self._councils.repository
        start = self._extent.line_count
        changed_ids = set()
        entries = store.query_index(lambda index: index.records.list_all_records(start))
        for envelope in store.read_records(entries):
            topic = envelope.topic or ""
            if digest := self._live_ids.get(topic[-TOPIC_DIGEST_CHARS:]):
                changed_ids.add(digest)
            elif topic.startswith(("vera/proposal/", "vera/amendment/")):
                for proposal in parse_records([envelope], records.parse_proposal):
                    changed_ids.add(proposal.digest)
        if changed_ids:  # A ballot on one amendment can block another.
            changed_ids |= self._amendment_ids
        while self._recount_times and self._recount_times[0][0] <= now:
            changed_ids.add(heapq.heappop(self._recount_times)[1])
        for digest in changed_ids:
            for proposal in repository.find_proposals(digest):
                decisions = (repository.get_decision(council, proposal) for council in councils)
                self._store_decisions(filter(None, decisions), now)

    def _store_decisions(self, decisions: Iterable[Decision], now: int) -> None:
        for decision in decisions:
            proposal = decision.proposal
            digest = proposal.digest
            self._open_decisions.pop(digest, None)
            self._waiting_ids.discard(digest)
            if now > proposal.expires:
                self._live_ids.pop(digest[:TOPIC_DIGEST_CHARS], None)
                self._amendment_ids.discard(digest)
                continue
            self._live_ids[digest[:TOPIC_DIGEST_CHARS]] = digest
            if proposal.is_amendment:
                self._amendment_ids.add(digest)
            if self._decisions.is_open(decision, now):
                position = self._node_directory.store.find_position(digest) or 0
                self._open_decisions[digest] = position, decision
                if decision.is_waiting_for(self._node_directory.key, now):
                    self._waiting_ids.add(digest)
            heapq.heappush(self._recount_times, (_get_next_change_time(decision, now), digest))


def _get_next_change_time(decision: Decision, now: int) -> int:
    """Return the first time after `now` at which the state can change without a new record."""
    change_times = [decision.proposal.expires + 1]
    for ballot in decision.count.effective_ballots.values():
        change_times.append(ballot.ts - limits.MAX_CLOCK_SKEW_MS)
        change_times.append(ballot.ts + limits.MAX_BALLOT_AGE_MS + 1)
    return min(change_time for change_time in change_times if change_time > now)
