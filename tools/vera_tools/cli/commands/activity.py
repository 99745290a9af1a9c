"""`vera activity`: lists the calls that gates and hooks have seen."""

import io
import sys
from collections.abc import Iterator
from itertools import batched, islice
from typing import Annotated, Literal

from vera import Node, VeraError, limits
from vera.activity.model import ActivityCall, ActivityProblem
from vera.activity.rendering import format_agent, format_csv_lines, summarize_arguments
from vera.errors import InputError
from vera.sync.results import SyncReport
from vera.text.escaping import escape_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import OfflineOption, make_flag, make_option
from vera_tools.cli.tables import format_table

_TIME_FORMS = "24h, 2027-01-31 or 2027-01-31T12:00:00Z"
_CSV_LINES_PER_WRITE = 1_000

app = create_app()


@register_command(
    app,
    "activity",
    "vera activity --agent coder --since 24h",
    "vera activity --since 2027-01-01 --until 2027-01-31 --format csv",
)
def list_activity(
    context: CommandContext,
    *,
    agent: Annotated[
        str | None, make_option("--agent", "KEY", "A name, a key or a prefix.")
    ] = None,
    since: Annotated[
        str | None, make_option("--since", "TIME", f"{_TIME_FORMS}. Default: 7d before the end.")
    ] = None,
    until: Annotated[
        str | None, make_option("--until", "TIME", "Likewise. A date includes its day, in UTC.")
    ] = None,
    tool: Annotated[str | None, make_option("--tool", "GLOB", "The tool's name.")] = None,
    decision: Annotated[
        str | None,
        make_option(
            "--decision", "NAME", "allowed, observed, approved, pending, denied or unverified."
        ),
    ] = None,
    output_format: Annotated[
        Literal["table", "csv"], make_option("--format", "FORMAT", "table or csv.")
    ] = "table",
    limit: Annotated[
        int | None,
        make_option("--limit", "N", "The most to list. Default: 50 in a table, else all.", min=1),
    ] = None,
    held: Annotated[bool, make_flag("--held", "Include keys that are not admitted.")] = False,
    offline: OfflineOption = False,
) -> None:
    """List the calls that gates and hooks have seen, newest first.

    It exits with 1 if calls may be missing, and says why.
    """
    node = context.get_node()
    query = node.activity.build_query(agent, since, until, tool, decision, held=held)
    if output_format == "csv" and context.output.as_json:
        raise InputError("--format csv and --json exclude each other", kind="usage")
    scan = node.activity.start_scan(query, offline=offline)
    calls = iter(scan)
    table_calls = []
    if context.output.as_json:
        context.output.stream_json_array("calls", islice(calls, limit))
    elif output_format == "csv":
        _write_csv(format_csv_lines(islice(calls, limit)))
    else:
        table_calls = list(islice(calls, limit or limits.DEFAULT_REPORTED_CALLS))
    has_more = next(calls, None) is not None
    problems = scan.list_problems()
    error = _build_error(node, problems, scan.sync)
    result = {
        "more": has_more,
        "complete": error is None,
        "held": scan.held_count,
        "problems": [problem.to_json() for problem in problems],
    }
    _warn_of_held_batches(context, scan.held_count)
    lines = _format_table(table_calls, has_more, query.since_ms) if output_format == "table" else ()
    context.print_result(result, lines, error)


def _warn_of_held_batches(context: CommandContext, held_count: int) -> None:
    if held_count:
        message = f"batches from keys that are not admitted were not read: {held_count:,}"
        context.output.print_warning(message, "to list their calls too, add --held")


def _write_csv(lines: Iterator[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    for chunk in batched(lines, _CSV_LINES_PER_WRITE, strict=False):
        sys.stdout.write("".join(chunk))


def _format_table(calls: list[ActivityCall], has_more: bool, since_ms: int) -> Iterator[str]:
    rows = []
    for call in calls:
        decision = "capability" if call.approval == "capability" else call.decision
        approvers = f" ({', '.join(call.approvers)})" if call.approvers else ""
        cells = (
            *(format_timestamp(call.ts), format_agent(call), call.tool[: limits.MAX_NAME_CHARS]),
            *(decision + approvers, call.outcome, summarize_arguments(call)),
        )
        rows.append([escape_untrusted(cell) for cell in cells])
    yield from format_table(["TIME", "AGENT", "TOOL", "DECISION", "OUTCOME", "CALL"], rows)
    count = format_count(len(calls), "call")
    if has_more:
        yield f"These are the newest {count}. For more, use --limit or --format csv."
    else:
        yield f"{count} since {format_timestamp(since_ms)}."


def _build_error(node: Node, problems: list[ActivityProblem], sync: SyncReport) -> VeraError | None:
    if not problems:
        return sync.pull_error
    causes = [f"{node.lookup.format_key(item.agent)}: {item.description}" for item in problems]
    if sync.pull_error:
        causes.append(sync.pull_error.message)
    return VeraError(f"calls may be missing. {'; '.join(causes)}", kind="activity_incomplete")
