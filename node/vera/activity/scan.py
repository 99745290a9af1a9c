"""`ActivityScan`: yields the calls that match a query, with one day in memory at a time."""

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from vera import limits
from vera.activity.approvals import ApprovalVerifier
from vera.activity.entries import Entry, merge_entries
from vera.activity.model import (
    ActivityCall,
    ActivityProblem,
    ActivityQuery,
    CallDecision,
    ProblemKind,
)
from vera.activity.reader import BatchReader
from vera.directory.node_directory import NodeDirectory
from vera.sync.results import SyncReport

_DECISIONS_BY_POLICY = {
    "allow": CallDecision.ALLOWED,
    "deny": CallDecision.DENIED,
    "require_approval": CallDecision.PENDING,
}
_RECEIPT_DECISIONS = (None, CallDecision.APPROVED, CallDecision.UNVERIFIED)


class Source(NamedTuple):
    agent: str
    council: str


class ActivityScan:
    """Iterate once, newest call first. `list_problems` then covers the days that were read."""

    def __init__(
        self,
        node_directory: NodeDirectory,
        query: ActivityQuery,
        reader: BatchReader,
        verifier: ApprovalVerifier,
        spooled_entries: dict[Source, list[Entry]],
        sync_report: SyncReport,
    ) -> None:
        self.query = query
        self.sync = sync_report
        self._reader = reader
        self._verifier = verifier
        self._get_party = cache(node_directory.get_policy().get_current_key)
        self._get_name = cache(node_directory.lookup.get_name)
        self._spooled_entries: dict[int, dict[Source, list[Entry]]] = {}  # By day.
        for source, entries in spooled_entries.items():
            for entry in entries:
                day_entries = self._spooled_entries.setdefault(entry["ts"] // limits.DAY_MS, {})
                day_entries.setdefault(source, []).append(entry)
        reader.count_missing_records()

    def __iter__(self) -> Iterator[ActivityCall]:
        query = self.query
        first_day, last_day = query.since_ms // limits.DAY_MS, (query.until_ms - 1) // limits.DAY_MS
        for day in range(last_day, first_day - 1, -1):
            for source, entry in self._select_entries(day):
                if "receipt" in entry and query.decision not in _RECEIPT_DECISIONS:
                    continue  # This avoids counting its ballots.
                call = self._build_call(source, entry)
                if query.decision in (None, call.decision):
                    yield call

    def list_problems(self) -> list[ActivityProblem]:
        counts = sorted(self._reader.problem_counts.items())
        return [ActivityProblem(kind, agent, count) for (kind, agent), count in counts]

    @property
    def held_count(self) -> int:
        return self._reader.held_count

    def _select_entries(self, day: int) -> list[tuple[Source, Entry]]:
        entries_by_source: dict[Source, list[Entry]] = defaultdict(list)
        for batch, entries in self._reader.read_day(day * limits.DAY_MS):
            entries_by_source[Source(batch.sender, batch.council)] += entries
        for source, entries in self._spooled_entries.get(day, {}).items():
            entries_by_source[source] += [entry | {"spooled": True} for entry in entries]
        selected = []
        for source, entries in entries_by_source.items():
            for entry in merge_entries(entries):
                # A loss is dated when the disk works again, so a later one can be in the period.
                if "lost" in entry and entry["ts"] >= self.query.since_ms:
                    self._reader.problem_counts[ProblemKind.LOST, source.agent] += entry["lost"]
                elif "tool" in entry and self._matches_query(source, entry):
                    selected.append((source, entry))
        selected.sort(key=lambda item: (item[1]["ts"], item[0]))
        selected.reverse()  # Unlike a descending sort, this also reverses calls with equal keys.
        return selected

    def _matches_query(self, source: Source, entry: Entry) -> bool:
        query = self.query
        if not query.since_ms <= entry["ts"] < query.until_ms:
            return False
        if query.agent is not None:
            parties = map(self._get_party, (source.agent, entry.get("caller", source.agent)))
            if self._get_party(query.agent) not in parties:
                return False
        return query.tool is None or fnmatchcase(entry["tool"], query.tool)

    def _build_call(self, source: Source, entry: Entry) -> ActivityCall:
        if "denial" in entry:
            decision = CallDecision.DENIED
        elif entry.get("observed"):
            decision = CallDecision.OBSERVED
        else:
            decision = _DECISIONS_BY_POLICY[entry["policy"]]
        has_run = decision in (CallDecision.ALLOWED, CallDecision.OBSERVED)
        caller = entry.get("caller")
        call = ActivityCall(
            ts=entry["ts"],
            agent=source.agent,
            agent_name=self._get_name(source.agent),
            caller=caller,
            caller_name=self._get_name(caller) if caller else None,
            council=source.council,
            tool=entry["tool"],
            arguments=entry["arguments"],
            truncated=entry.get("truncated", False),
            cwd=entry.get("cwd"),
            decision=decision,
            policy_decision=entry["policy"],
            rule=entry.get("rule"),
            reason=entry.get("reason", ""),
            denial=entry.get("denial"),
            proposal=entry.get("proposal"),
            outcome=entry.get("outcome", "unknown") if has_run else "not_run",
            published="spooled" not in entry,
        )
        if "receipt" in entry:
            self._verifier.apply_receipt(call, entry["receipt"])
        return call
