"""Selects past decisions by agent, outcome and date."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import islice
from typing import NamedTuple

from vera import InputError, Node, limits
from vera.council.records import Proposal
from vera_tools.console.decision_card import DecisionRow, build_row
from vera_tools.console.outcomes import Outcome
from vera_tools.console.viewer import Viewer

_RUN_OUTCOMES = (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.UNKNOWN)
ANY_RUN = "ran"  # An outcome filter that matches each of `_RUN_OUTCOMES`.


@dataclass(frozen=True)
class HistoryFilter:
    agent: str | None = None  # A name, or the beginning of a key.
    outcome: str | None = None
    since_ms: int = 0
    until_ms: int | None = None  # exclusive
    excluded_digests: frozenset[str] = frozenset()

    def includes_time(self, time_ms: int) -> bool:
        return self.since_ms <= time_ms and (self.until_ms is None or time_ms < self.until_ms)


class HistoryPage(NamedTuple):
    rows: list[DecisionRow]
    next_index: int | None  # The `start_index` that continues the search, if decisions remain.


def search_history(
    node: Node, viewer: Viewer, criteria: HistoryFilter, start_index: int, page_size: int
) -> HistoryPage:
    rows: list[DecisionRow] = []
    scanned_count = 0
    proposals = islice(_list_newest_proposals(node, viewer), start_index, None)
    for index, proposal in enumerate(proposals, start=start_index):
        if proposal.digest in criteria.excluded_digests or not criteria.includes_time(proposal.ts):
            continue
        if len(rows) == page_size or scanned_count == limits.MAX_HISTORY_SCAN_DECISIONS:
            return HistoryPage(rows, index)
        # Counting is the expensive step, so only it is limited.
        scanned_count += 1
        try:
            decision = viewer.get_decision(node, proposal.digest)
        except InputError:
            continue  # It is valid under no charter, or it predates the viewer's seat.
        row = build_row(node, decision)
        if _has_outcome(row, criteria.outcome) and _has_agent(node, row, criteria.agent):
            rows.append(row)
    return HistoryPage(rows, None)


def _list_newest_proposals(node: Node, viewer: Viewer) -> Iterator[Proposal]:
    councils = node.councils.list_councils() if viewer.owns_node else viewer.list_councils(node)
    listings = [node.councils.repository.list_proposals(council, None) for council in councils]
    yield from merge(*listings, key=lambda proposal: -proposal.ts)


def _has_outcome(row: DecisionRow, outcome: str | None) -> bool:
    return row.outcome in _RUN_OUTCOMES if outcome == ANY_RUN else outcome in (None, row.outcome)


def _has_agent(node: Node, row: DecisionRow, agent: str | None) -> bool:
    if agent is None:
        return True
    names = [row.summary.claimed_name]
    for key in (row.summary.requester, row.decision.proposal.proposer):
        if key.startswith(agent):
            return True
        names += [node.lookup.get_name(key), row.decision.charter.names.get(key)]
    return any(name and name.casefold() == agent.casefold() for name in names)
