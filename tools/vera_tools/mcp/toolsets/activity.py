"""The tool that lists recorded calls."""

from typing import TypedDict

from vera import Node, limits
from vera_tools.mcp.declarations import declare_tool
from vera_tools.mcp.results import format_error, truncate_to_fit
lazy from vera.activity.rendering import frame_call

_MAX_REPORTED_PROBLEMS = 5


class ActivityResult(TypedDict, total=False):
    calls: list[str]
    problem: str


class ActivityTools:
    def __init__(self, node: Node) -> None:
        self._node = node

    @declare_tool(
        "activity",
        arguments=["agent", "since", "until", "tool", "decision"],
        description="Gated calls, newest first. Times: 24h or ISO.",
        read_only=True,
    )
    def list_calls(
        self,
        agent: str | None = None,
        since: str | None = None,
        until: str | None = None,
        tool: str | None = None,
        decision: str | None = None,
    ) -> ActivityResult:
        activity = self._node.activity
        query = activity.build_query(agent, since, until, tool, decision)
        report = activity.run_query(query, limits.DEFAULT_REPORTED_CALLS)
        frames = truncate_to_fit(map(frame_call, report.calls))
        notes = [
            f"calls of {problem.agent} may be missing: {problem.description}"
            for problem in report.problems[:_MAX_REPORTED_PROBLEMS]
        ]
        if report.has_more or len(frames) < len(report.calls):
            # The next page repeats the last millisecond, unless that would never advance.
            oldest_ms = report.calls[len(frames) - 1].ts
            until_ms = min(oldest_ms + 1, query.until_ms - 1)
            notes.append(f'for older calls, pass since="{query.since_ms}" and until="{until_ms}"')
        if report.held_count:
            notes.append(f"unread batches of keys that are not admitted: {report.held_count}")
        if report.sync.pull_error:
            notes.append(format_error(report.sync.pull_error))
        result: ActivityResult = {"calls": frames}
        if notes:
            result["problem"] = "\n".join(notes)
        return result
