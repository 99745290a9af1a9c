"""Formats calls for a terminal, a spreadsheet and a model. Their text is a peer's."""

import json
import shlex
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import sha256

import orjson

from vera import limits
from vera.activity.arguments import ELLIPSIS
from vera.activity.model import ActivityCall
from vera.framing.frames import build_frame
from vera.text.escaping import escape_invisible
from vera.text.formatting import format_timestamp
from vera.wire import keys

CSV_COLUMNS = (
    *("time", "agent", "agent_name", "caller", "caller_name", "tool", "arguments", "truncated"),
    *("cwd", "decision", "rule", "reason", "denial", "approval", "approvers", "proposal"),
    *("outcome", "council"),
)
# A spreadsheet trims leading spaces, and some treat a full-width sign as the ASCII one.
_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_SUBJECT_ARGUMENTS = ("command", "path", "url")
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def format_agent(call: ActivityCall) -> str:
    """Return who made `call`. A caller is only the signer's claim, so the signer comes first."""
    agent = call.agent_name or keys.abbreviate_key(call.agent)
    if call.caller is None:
        return agent
    return f"{agent} for {call.caller_name or keys.abbreviate_key(call.caller)}"


def summarize_arguments(call: ActivityCall) -> str:
    """Return the main argument of `call`, or else all of them, in one line that is not escaped."""
    argv = call.arguments.get("argv")
    subjects = map(call.arguments.get, _SUBJECT_ARGUMENTS)
    if isinstance(argv, list) and all(isinstance(word, str) for word in argv):
        text = shlex.join(argv)
    else:
        text = next((item for item in subjects if isinstance(item, str)), "")
    return _truncate_text(text or _encode_json(call.arguments), limits.MAX_SUMMARY_LINE_CHARS)


def format_csv_lines(calls: Iterable[ActivityCall]) -> Iterator[str]:
    """Yield the header and one line for each call, each with its CRLF."""
    yield _join_cells(*CSV_COLUMNS) + "\r\n"
    for call in calls:
        source = _join_cells(call.agent, call.agent_name, call.caller, call.caller_name, call.tool)
        arguments = _quote_cell(orjson.dumps(call.arguments).decode())
        result = _join_cells(
            *("yes" if call.truncated else "no", call.cwd, call.decision, call.rule, call.reason),
            *(call.denial, call.approval, ", ".join(call.approvers), call.proposal, call.outcome),
            call.council,
        )
        yield f'"{format_timestamp(call.ts)}",{source},{arguments},{result}\r\n'


@lru_cache(maxsize=256)  # Rows differ mostly in their time and their arguments.
def _join_cells(*cells: str | None) -> str:
    return ",".join(map(_quote_cell, cells))


def _quote_cell(cell: str | None) -> str:
    """Quote every cell, which keeps it whole where a spreadsheet expects `;` as the separator."""
    text = escape_invisible(cell or "").replace('"', '""')
    prefix = "'" if text.lstrip().startswith(_FORMULA_PREFIXES) else ""
    return f'"{prefix}{text}"'


def frame_call(call: ActivityCall) -> str:
    """Return `call` for a model, with everything that its signer chose inside the frame."""
    header_lines = [
        f"{format_timestamp(call.ts)} {call.decision}, outcome {call.outcome}",
        f"agent: {call.agent}" + (f", for {call.caller}" if call.caller else ""),
    ]
    fields = {
        "name": call.agent_name,
        "tool": call.tool,
        "arguments": _encode_json(call.arguments),
        "reason": call.reason,
        "approvers": ", ".join(call.approvers),
    }
    untrusted_fields = [
        (label, _truncate_text(escape_invisible(text), limits.MAX_REASON_CHARS))
        for label, text in fields.items()
        if text
    ]
    frame_id = sha256(_encode_json(untrusted_fields).encode()).hexdigest()[:32]
    return build_frame(frame_id, header_lines, [], untrusted_fields)


def _truncate_text(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else text[:max_chars] + ELLIPSIS
