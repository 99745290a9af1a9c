"""`ActivityService`, which is `node.activity`: records, publishes and lists calls."""

from collections.abc import Collection
from itertools import islice
from pathlib import Path

from vera import limits
from vera.activity.entries import Entry
from vera.activity.recorder import ActivityRecorder
from vera.activity.spool import Spool
from vera.directory.identity import Identity
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError
from vera.sync.results import SyncReport
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.text.formatting import format_timestamp
lazy from vera.activity.approvals import ApprovalVerifier
lazy from vera.activity.model import (
    ActivityQuery,
    ActivityReport,
    parse_call_decision,
    parse_time_bound,
)
lazy from vera.activity.publisher import ActivityPublisher
lazy from vera.activity.reader import BatchReader
lazy from vera.activity.scan import ActivityScan, Source
lazy from vera.gate.capabilities import CapabilityService
lazy from vera.governance.service import CouncilService


class ActivityService:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self.recorder = ActivityRecorder(node_directory.path, self.publish_spool)

    def publish_spool(self) -> None:
        """Publish this node's recorded calls now. A process that records them does so by itself."""
        ActivityPublisher(self._node_directory, self._sync_service).publish_spool()

    def has_spooled_calls(self) -> bool:
        return bool(Spool(self._node_directory.path).list_councils())

    def list_calls(
        self,
        *,
        agent: str | None = None,
        since: str | int | None = None,
        until: str | int | None = None,
        tool: str | None = None,
        decision: str | None = None,
        limit: int | None = None,
        held: bool = False,
        offline: bool = False,
    ) -> ActivityReport:
        """Return the matching calls, newest first. Check `is_complete` of the result.

        `since` and `until` take a duration, a date, a time or milliseconds. `tool` is a glob.
        With `held`, the calls of keys that this node does not admit are included.
        """
        query = self.build_query(agent, since, until, tool, decision, held=held)
        return self.run_query(query, limit, offline=offline)

    def build_query(
        self,
        agent: str | None = None,
        since: str | int | None = None,
        until: str | int | None = None,
        tool: str | None = None,
        decision: str | None = None,
        *,
        held: bool = False,
    ) -> ActivityQuery:
        now_ms = get_time_ms()
        latest_ms = now_ms + limits.DAY_MS  # Another machine's clock may be ahead.
        until_ms = latest_ms if until is None else parse_time_bound(until, "until", now_ms)
        if since is None:
            since_ms = min(until_ms, now_ms) - limits.DEFAULT_ACTIVITY_PERIOD_MS
        else:
            since_ms = parse_time_bound(since, "since", now_ms)
        if since_ms >= until_ms:
            raise InputError(
                f"`since` ({format_timestamp(since_ms)}) must be before "
                f"`until` ({format_timestamp(until_ms)})"
            )
        lookup = self._node_directory.lookup
        return ActivityQuery(
            since_ms=max(since_ms, 0),
            until_ms=min(until_ms, latest_ms),
            agent=None if agent is None else lookup.find_key(agent, for_authority=False),
            tool=tool,
            decision=None if decision is None else parse_call_decision(decision),
            includes_held=held,
        )

    def run_query(
        self, query: ActivityQuery, limit: int | None, *, skip: int = 0, offline: bool = False
    ) -> ActivityReport:
        if limit is not None and limit < 1:
            raise InputError(f"`limit` must be 1 or more, not {limit}")
        scan = self.start_scan(query, offline=offline)
        calls = list(islice(scan, skip, None if limit is None else skip + limit + 1))
        has_more = limit is not None and len(calls) > limit
        problems = scan.list_problems()
        return ActivityReport(query, calls[:limit], has_more, problems, scan.held_count, scan.sync)

    def start_scan(self, query: ActivityQuery, *, offline: bool = False) -> ActivityScan:
        """Sync unless `offline`, and return an iterable that suits a result of any size."""
        node_directory, sync_service = self._node_directory, self._sync_service
        # The spools are read first, so that an entry that is being published is in one of the two.
        spooled_entries = self._read_local_spools(query) if query.seat is None else {}
        sync_report = SyncReport() if offline else sync_service.sync_relays(push=False)
        councils = CouncilService(node_directory, sync_service)
        selected_councils = [
            council
            for council in councils.list_councils()
            if query.council_ids is None or council.id in query.council_ids
        ]
        reader = BatchReader(node_directory, selected_councils, query)
        capabilities = CapabilityService(node_directory, sync_service, councils)
        verifier = ApprovalVerifier(node_directory, councils, capabilities)
        return ActivityScan(node_directory, query, reader, verifier, spooled_entries, sync_report)

    def _read_local_spools(self, query: ActivityQuery) -> dict[Source, list[Entry]]:
        entries = {}
        directory = self._node_directory.path
        agent_directories = () if query.is_own_only else list_agent_directories(directory)
        for path in (directory, *agent_directories):
            spool = Spool(path)
            for council_id in spool.list_councils():
                source = Source(Identity(path).key, council_id)
                entries[source] = spool.read_council_entries(council_id)
        return entries


def list_agent_directories(node_directory: Path) -> Collection[Path]:
    """Return the node directories of the agents that this node protects on this machine."""
    return sorted(path.parent for path in node_directory.glob("agents/*/identity.json"))
