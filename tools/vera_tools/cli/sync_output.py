"""Reports what a node has exchanged with its relays."""

from collections.abc import Iterator

from vera.errors import VeraError
from vera.sync.results import Posted, ReceiveCounts, SyncReport
from vera.text.formatting import format_count, format_timestamp
from vera.transparency.checkpoint import WitnessStatus
from vera.wire.canonical import Json
from vera_tools.cli.context import CommandContext


def refresh_node(context: CommandContext, *, offline: bool) -> SyncReport:
    """Sync unless `offline`, and print the warnings. The caller reports `pull_error`."""
    report = SyncReport() if offline else context.get_node().sync_if_joined()
    print_sync_warnings(context, report, report.pull_error)
    return report


def print_published_result(
    context: CommandContext,
    posted: Posted,
    result: dict[str, Json],
    heading: str,
    *detail_lines: str,
) -> None:
    """Print the result of a command that signed `posted`, and whether a relay has stored it."""
    if posted.published:
        status = "published"
    elif context.get_node().relays.list_relays():
        status = "kept, not yet published"
    else:
        status = "stored; it is published after `vera join`"
    error = posted.sync.error or posted.attachment_error
    print_sync_warnings(context, posted.sync, error)
    lines = [f"{heading}: {status}", *detail_lines]
    context.print_result(result | {"published": posted.published}, lines, error)


def print_sync_warnings(
    context: CommandContext, report: SyncReport, reported_error: VeraError | None
) -> None:
    """Warn of each problem in `report` except `reported_error`, which the caller prints."""
    output = context.output
    for relay_result in report.relay_results:
        relay = relay_result.relay
        for error in (relay_result.error, *relay_result.attachment_errors.values()):
            if error and error is not reported_error:
                output.print_warning(error.message, error.hint)
        if relay_result.pulled and relay.out_of_reach:
            output.print_warning(
                f"history of {relay.url} is out of reach: {relay.out_of_reach}",
                "a peer that has it can give you a file from `vera export`",
            )
    if report.received.rejected:
        hint = f"see {context.get_node().quarantine_path}"
        output.print_warning(format_rejections(report.received), hint)


def format_relay_results(report: SyncReport, *, pull: bool, push: bool) -> Iterator[str]:
    """Yield one line for each relay, with the counts that apply to `pull` and `push`."""
    for relay_result in report.relay_results:
        parts = []
        if pull and (relay_result.pulled or relay_result.received.read):
            parts.append(format_receive_counts(relay_result.received))
        if push and (relay_result.pushed or not relay_result.error):
            parts.append(f"{relay_result.pushed:,} sent")
        if relay_result.waiting:
            parts.append(f"{relay_result.waiting:,} in the outbox")
        if relay_result.witnessed and relay_result.checkpoint:
            log_size = relay_result.checkpoint.size
            parts.append(format_witness_status(relay_result.witnessed, log_size))
        if parts:
            yield f"{relay_result.relay.url}: {', '.join(parts)}"


def format_receive_counts(counts: ReceiveCounts) -> str:
    parts = [format_count(counts.accepted, "new message")]
    if counts.duplicates:
        parts.append(f"{counts.duplicates:,} already here")
    if counts.rejected:
        parts.append(f"{counts.rejected:,} rejected")
    return ", ".join(parts)


def format_rejections(counts: ReceiveCounts) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.reasons.most_common())
    return f"{format_count(counts.rejected, 'envelope')} failed verification ({reasons})"


def format_witness_status(status: WitnessStatus, log_size: int) -> str:
    extent = "all"
    if log_size > status.size:
        extent = f"all but the last {format_count(log_size - status.size, 'line')}"
    return f"{extent} witnessed, as of {format_timestamp(status.witnessed_at_ms)}"
