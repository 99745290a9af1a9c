"""The Jinja environment, and the filters that templates use to display untrusted text."""

import json
import re
from functools import partial

import jinja2
from markupsafe import Markup

from vera import Node, limits
from vera.summary.model import ActionSummary, Section, Syntax, format_json
from vera.system.clock import get_time_ms
from vera.text.display import escape_line_for_display
from vera.text.escaping import escape_invisible
from vera.text.formatting import format_count, format_timestamp
from vera.wire import keys
from vera.wire.canonical import Json
from vera_tools.console.decision_card import format_tally
from vera_tools.console.highlighting import render_section, render_text
from vera_tools.hints import format_command_hint

_UNIT_DURATIONS_MS = {"day": 86_400_000, "hour": 3_600_000, "minute": 60_000, "second": 1_000}
_JUST_NOW_THRESHOLD_MS = 5_000
# Code and logs have tabs, indented lines, aligned columns or fences.
_PREFORMATTED_PATTERN = re.compile(r"\t|\n  |\S {3}|```")


def create_environment(node: Node) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vera_tools.console"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "abbreviate_key": keys.abbreviate_key,
        "encode_json": json.dumps,
        "escape_invisible": escape_invisible,
        "escape_line_for_display": escape_line_for_display,
        "format_command_hint": format_command_hint,
        "format_count": format_count,
        "format_relative_time": format_relative_time,
        "format_tally": format_tally,
        "format_timestamp": lambda timestamp_ms: format_timestamp(int(timestamp_ms)),
        "get_name": node.lookup.get_name,
        "render_code_line": _render_code_line,
        "render_json": _render_json,
        "render_section": render_section,
        "render_subject": _render_subject,
        "render_text": render_text,
    }
    environment.tests["preformatted"] = _PREFORMATTED_PATTERN.search
    environment.globals["timed_approval_minutes"] = limits.DEFAULT_TIMED_APPROVAL_MS // 60_000
    environment.globals["is_outbox_delivered"] = partial(_is_outbox_delivered, node)
    return environment


def _render_subject(summary: ActionSummary) -> Markup:
    return render_section(Section("", summary.subject, summary.subject_syntax))


def _render_code_line(text: str) -> Markup:
    return render_text(text.replace("\n", "\\n"), is_code=True)


def _render_json(value: Json) -> Markup:
    return render_section(Section("", format_json(value), Syntax.JSON))


def _is_outbox_delivered(node: Node) -> bool:
    """Return whether some relay has accepted everything that this key has signed."""
    return any(not relay.waiting and not relay.refused for relay in node.status().relays)


def format_relative_time(timestamp_ms: int) -> str:
    offset_ms = int(timestamp_ms) - get_time_ms()
    if offset_ms > 0:
        return f"in {_format_duration(offset_ms)}"
    if -offset_ms < _JUST_NOW_THRESHOLD_MS:
        return "just now"
    return f"{_format_duration(-offset_ms)} ago"


def _format_duration(duration_ms: int) -> str:
    """Format `duration_ms` in the largest unit that gives a count of at least 2."""
    for unit, unit_ms in _UNIT_DURATIONS_MS.items():
        if duration_ms >= 2 * unit_ms:
            return format_count(duration_ms // unit_ms, unit)
    return format_count(duration_ms // 1_000, "second")
