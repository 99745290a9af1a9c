"""`summarize_action`: the one summary that the console, the command line and MCP show."""

import re
from collections.abc import Mapping

from vera import limits
from vera.capability import records as capability_records
from vera.capability.model import Capability
from vera.capability.sealed_limits import recover_limits
from vera.capability.suspension import parse_resume_action
from vera.council.charter import Charter, parse_charter
from vera.council.records import Proposal
from vera.summary.calls import quote_name, summarize_call
from vera.summary.charter_changes import compare_charters
from vera.summary.model import (
    ActionSummary,
    Detail,
    Section,
    SummaryBuilder,
    Syntax,
    encode_json,
    format_json,
    is_short,
)
from vera.text.formatting import format_count, format_timestamp
from vera.text.leaks import mask_leaks
from vera.wire.canonical import Json

_TITLE_CALLER = re.compile(r"Let (\S+) (?:call|run) ")
_PUBLIC_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,127}")
_LIMIT_PHRASES = {
    "equals": "is {}",
    "one_of": "is one of {}",
    "minimum": "is at least {}",
    "maximum": "is at most {}",
    "min_length": "has a length of at least {}",
    "max_length": "has a length of at most {}",
}
_FLAG_PHRASES = {"any": "has ANY value", "optional": "may be omitted"}


def summarize_action(
    proposal: Proposal,
    charter: Charter,
    action: Json,
    *,
    mask: bool = True,
    source_call: Json = None,
) -> ActionSummary:
    """`action` is the document with its salt, or None if it cannot be read.

    `source_call` is the action of the call from which a time-limited approval is derived.
    """
    builder = SummaryBuilder(proposal.proposer, mask=mask)
    value: Json = None if action is None else action["value"]
    capability = capability_records.parse_capability(proposal, value)
    if capability and value["kind"] == capability_records.CALL_ACTION_KIND:
        _summarize_single_call(builder, proposal, value)
    elif capability and capability_records.has_sealed_limits(value):
        _summarize_timed_approval(builder, proposal, value, source_call)
    elif capability:
        _summarize_standing_capability(builder, capability, value["arguments"])
    elif proposal.is_amendment and action is not None:
        _summarize_amendment(builder, charter, parse_charter(value))
    elif suspension_ids := parse_resume_action(value):
        builder.summary.request = "asks to resume guarded calls"
        builder.summary.subject = f"Lift {format_count(len(suspension_ids), 'suspension')}"
        builder.add_arguments(value)
    else:
        builder.summary.subject = proposal.title
        builder.summary.is_title_shown = True
        builder.summary.is_readable = action is not None
        if value is not None:
            text = format_json(builder.mask_value(value))
            builder.summary.sections.append(Section("action", text, Syntax.JSON, is_essential=True))
    return builder.summary


def build_call_title(caller_name: str, upstream: Json, tool: str) -> str:
    """Return the title of a call's proposal. It is public, so it has no path or command."""
    if upstream == capability_records.COMMAND_UPSTREAM:
        request = "run a command"
    else:
        request = f"call {tool}" if _PUBLIC_TOOL_NAME.fullmatch(tool) else "call a tool"
    return mask_leaks(f"Let {caller_name} {request}")[: limits.MAX_TITLE_CHARS]


def _summarize_single_call(builder: SummaryBuilder, proposal: Proposal, value: Json) -> None:
    summary = builder.summary
    summary.requester = value["caller"]
    title_match = _TITLE_CALLER.match(proposal.title)
    if title_match and not summary.requester.startswith(title_match[1]):
        summary.claimed_name = title_match[1][: limits.MAX_NAME_CHARS]
    notes = capability_records.read_call_notes(proposal, value)
    summary.previous_run = notes.previous_run
    if notes.policy:
        summary.policy = notes.policy._replace(reason=builder.mask_text(notes.policy.reason))
    summarize_call(builder, value["upstream"], value["tool"], value["arguments"])


def _summarize_timed_approval(
    builder: SummaryBuilder, proposal: Proposal, value: Json, source_call: Json
) -> None:
    """Show the call without the arguments that may vary, since their values are not binding."""
    summary = builder.summary
    summary.requester = value["holder"]
    salted_limits = recover_limits(value, source_call) if source_call else None
    if salted_limits is None:
        summary.subject = proposal.title
        summary.is_title_shown = True
        summary.is_readable = False
        return
    call = source_call["value"]
    varying_names = [name for name, terms in salted_limits["value"].items() if "any" in terms]
    arguments = {key: item for key, item in call["arguments"].items() if key not in varying_names}
    summarize_call(builder, call["upstream"], call["tool"], arguments)
    uses = format_count(int(value["uses"]), "time")
    summary.request += f", up to {uses}"
    if varying_names:
        summary.subject += f" [ANY {', '.join(map(quote_name, varying_names))}]"
    summary.details.insert(0, Detail("valid until", format_timestamp(value["expires"])))


def _summarize_standing_capability(
    builder: SummaryBuilder, capability: Capability, argument_limits: Mapping[str, Json]
) -> None:
    builder.summary.requester = capability.holder
    conditions = [
        _format_condition(builder, name, terms) for name, terms in argument_limits.items()
    ]
    scope = f"where {'; '.join(conditions)}" if conditions else "without arguments"
    request = f"asks to make up to {format_count(int(capability.uses), 'call')} of"
    builder.set_subject(request, f"{quote_name(capability.tool)} {scope}", Syntax.TEXT, "limits")
    builder.add_detail("valid until", format_timestamp(capability.expires))
    builder.add_detail("holder", f"{capability.holder}, who can delegate it")
    builder.add_detail("gate", capability.audience)
    builder.add_detail("bundle", str(capability.bundle))


def _format_condition(builder: SummaryBuilder, name: str, terms: Mapping[str, Json]) -> str:
    phrases = []
    for term, operand in terms.items():
        if term not in _FLAG_PHRASES:
            phrase = _LIMIT_PHRASES.get(term, term.replace("_", " ") + " {}")
            phrases.append(phrase.format(encode_json(builder.mask_value(operand, name))))
        elif operand:
            phrases.append(_FLAG_PHRASES[term])
    return f"{quote_name(name)} {' and '.join(phrases)}"


def _summarize_amendment(builder: SummaryBuilder, charter: Charter, successor: Charter) -> None:
    headline, diff = compare_charters(charter, successor)
    summary = builder.summary
    summary.request = "asks to amend the charter"
    summary.subject = headline
    if not is_short(headline):
        summary.subject = headline[: limits.MAX_SUMMARY_LINE_CHARS] + " …"
        summary.omission = "more changes below"
    if diff:
        summary.sections.append(Section("change", diff, Syntax.DIFF, is_essential=True))
