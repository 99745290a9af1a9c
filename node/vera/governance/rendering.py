"""Renders a proposal as text for a voter. Every string that a peer chose is inside the frame."""

from collections.abc import Callable, Iterator

from vera.capability.call_notes import PolicyNote
from vera.council.decision import Decision
from vera.council.tally import Rule
from vera.framing.frames import build_frame
from vera.framing.tagging import CREDENTIAL_TAGS, detect_tags
from vera.summary.model import ActionSummary, Section, Syntax, encode_json
from vera.text.display import escape_for_display, escape_line_for_display
from vera.text.escaping import escape_frame_delimiters
from vera.text.formatting import format_timestamp
from vera.wire import keys

type GetName = Callable[[str], str | None]  # Returns a key's local or shared name.


def frame_proposal(decision: Decision, summary: ActionSummary, get_name: GetName) -> str:
    proposal = decision.proposal
    charter = decision.charter
    local_name = get_name(proposal.proposer)
    proposer = f"{local_name} ({proposal.proposer})" if local_name else proposal.proposer
    header_lines = [
        f"proposed by: {proposer}",
        f"in council {proposal.council[:16]}, epoch {charter.epoch}, "
        f"until {format_timestamp(proposal.expires)}",
    ]
    if not decision.is_proposer_admitted:
        header_lines.append("the proposer is not in the charter, and is revoked or unknown here")
    if not summary.is_readable:
        header_lines.append(
            "the action cannot be read: it is missing, private to others, or this key is locked"
        )
    elif proposal.is_amendment:
        header_lines.append(
            f"an amendment, in round {proposal.round}: a ballot on it is irrevocable"
        )
    if summary.masked_kinds:
        header_lines.append(f"masked credentials: {', '.join(summary.masked_kinds)}")

    who, what = format_headline(decision, summary, get_name)
    fields = [("who", who), ("what", what), *_list_summary_fields(summary)]
    fields += [("council", charter.name), ("rule", proposal.rule)]
    if proposal.proposer in charter.names:
        fields.append(("proposer", charter.names[proposal.proposer]))
    if not summary.is_title_shown:
        fields.append(("title", proposal.title))
    for key, ballot in decision.count.effective_ballots.items():
        if ballot.untrusted_reason:
            vote_text = f"{charter.names[key]}, {ballot.vote}: {ballot.untrusted_reason}"
            fields.append(("vote", vote_text))
    for section in summary.sections:
        if proposal.is_amendment:
            fields += [(section.label, line) for line in section.text.split("\n")]
        else:
            fields.append(_format_section(section))
    # The fields are escaped already, which would hide invisible characters from the detector.
    tags = detect_tags([summary.list_texts(), [value for _, value in fields]])
    if summary.masked_kinds:
        tags = [tag for tag in tags if tag not in CREDENTIAL_TAGS]
    return build_frame(proposal.digest[:32], header_lines, tags, fields)


def format_headline(
    decision: Decision, summary: ActionSummary, get_name: GetName
) -> tuple[str, str]:
    """Return who asks and what will happen, each as one escaped line."""
    requester = _format_key(decision, summary.requester, get_name, summary.claimed_name)
    proposer = decision.proposal.proposer
    if proposer != summary.requester:
        requester += f" via {_format_key(decision, proposer, get_name, None)}"
    request = summary.format_request(get_name(summary.requester))
    who = escape_line_for_display(f"{requester} {request}")
    what = escape_line_for_display(summary.subject, is_code=summary.subject_syntax is Syntax.SHELL)
    if summary.is_title_shown:
        what = f'"{what}"'
    if summary.omission:
        what += f" [{summary.omission}]"
    return escape_frame_delimiters(who), escape_frame_delimiters(what)


def format_policy_note(note: PolicyNote) -> str:
    if note.rule is None:
        return note.reason
    rule = f"policy rule {encode_json(note.rule)}"
    return f"{note.reason} ({rule})" if note.reason else rule


def _format_key(decision: Decision, key: str, get_name: GetName, claimed_name: str | None) -> str:
    """A name that a peer chose is quoted, so that it cannot imitate a trusted name."""
    if local_name := get_name(key):
        return local_name
    charter = decision.charter
    if decision.proposal.is_amendment and (seat := charter.find_recovered_seat(key)):
        return f"the recovery key of {encode_json(charter.names[seat])}"
    name = charter.names.get(key) or claimed_name
    short_key = keys.abbreviate_key(key)
    return f"{encode_json(name)} ({short_key})" if name else short_key


def _list_summary_fields(summary: ActionSummary) -> Iterator[tuple[str, str]]:
    if summary.policy:
        yield "stopped by", format_policy_note(summary.policy)
    if summary.previous_run:
        yield "repeat", summary.previous_run.format_summary()
    for detail in summary.details:
        yield detail.label, escape_line_for_display(detail.text, is_code=True)
    for file in summary.files:
        label = "bound file" if file.is_bound else "NOT BOUND"
        yield label, escape_line_for_display(f"{file.path} ({file.description})", is_code=True)


def _format_section(section: Section) -> tuple[str, str]:
    text = escape_for_display(section.text, is_code=section.is_code)
    # A line break first keeps the lines aligned.
    is_multiline = "\n" in text and section.syntax is not Syntax.JSON
    return section.label, f"\n{text.removesuffix('\n')}" if is_multiline else text


def format_rule(rule: Rule, electorate_size: int) -> str:
    required_approvals = rule.get_required_approvals(electorate_size)
    terms = [f"{required_approvals:,} of {electorate_size:,}"]
    if isinstance(rule.threshold, str):
        terms[0] += f" ({rule.threshold})"
    terms.extend(f"{minimum} from {domain}" for domain, minimum in rule.domain_minimums.items())
    if not rule.require_domain_assent:
        terms.extend(f"a member in {domain}" for domain in rule.required_domains)
    elif len(rule.required_domains) < 2:
        terms.append("and it can never pass")
    if not rule.proposer_votes:
        terms.append("not counting the proposer")
    return ", ".join(terms)
