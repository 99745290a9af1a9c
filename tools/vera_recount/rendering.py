"""Reports as text for a terminal."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from vera_recount.shapes import JsonObject

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def is_valid_trail_report(report: JsonObject) -> bool:
    return "executed" in report


def format_report(report: JsonObject) -> str:
    if is_valid_trail_report(report):
        lines = _format_trail_lines(report)
    else:
        lines = _format_attestation_lines(report)
    return "\n".join(escape_untrusted(line) for line in lines)


def escape_untrusted(text: str) -> str:
    """Escape all but printable ASCII, so that `text` cannot control a terminal or forge a line."""
    return json.dumps(text).removeprefix('"').removesuffix('"')


def _format_attestation_lines(report: JsonObject) -> Iterator[str]:
    yield _format_status(report)
    yield report["detail"]
    if report["valid"]:
        for name in ("proposal", "rule", "epoch"):
            yield f"{name}: {report[name]}"


def _format_status(report: JsonObject) -> str:
    reason = report["reason"]
    if not report["valid"]:
        return f"NOT VALID ({reason})"
    if report["approved"]:
        return f"EXPIRED ({reason})" if report["expired"] else "APPROVED"
    flags = [flag for flag in ("final", "expired") if report[flag]]
    return f"DENIED ({', '.join([reason, *flags])})"


def _format_trail_lines(report: JsonObject) -> Iterator[str]:
    yield "PROPOSED"
    for name, value in report["proposed"].items():
        yield f"  {name}: {value}"
    yield ""
    yield "APPROVED" if report["approved"] else "NOT APPROVED"
    yield f"  {report['detail']}"
    yield ""
    yield "EXECUTED"
    for run in report["executed"]:
        start_time = _format_timestamp(run["at"])
        arguments = "checked" if run["arguments_checked"] else "not disclosed"
        yield f"  {start_time}  {run['outcome']}  caller {run['caller']}, arguments {arguments}"
    if not report["executed"]:
        yield "  nothing"
    if report["denials"]:
        yield f"  calls denied: {report['denials']}"
    for revocation in report["revocations"]:
        capability_id = revocation["capability"]
        claimed_time = _format_timestamp(revocation["at"])
        yield f"  revoked: {capability_id} by {revocation['by']}, who dates it {claimed_time}"


def _format_timestamp(time_ms: int) -> str:
    return (UNIX_EPOCH + timedelta(milliseconds=time_ms)).isoformat(timespec="milliseconds")
