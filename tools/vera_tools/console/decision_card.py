"""What the console displays of one decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vera import Decision, Node
from vera.council.tally import NO, YES
from vera.framing.tagging import CREDENTIAL_TAGS, detect_tags
from vera.gate.timed_approvals import ApprovalScope, TimedApproval
from vera.governance.rendering import format_rule
from vera.summary.model import ActionSummary, Section, Syntax
from vera.system.clock import get_time_ms
from vera.text.formatting import format_count
from vera_tools.console.outcomes import Outcome, determine_outcome
from vera_tools.console.viewer import Viewer

# An action with more is displayed, and approved, only on the decision's own page.
_MAX_LISTED_CHARS = 40_000
_MAX_LISTED_ESSENTIAL_CHARS = 2_000
_MAX_LISTED_ESSENTIAL_LINES = 60
# A short diff, or a short text that is the only section, is unfolded above the buttons.
_MAX_OPEN_DIFF_LINES = 40
_MAX_OPEN_TEXT_LINES = 12
_AVERAGE_LINE_CHARS = 100
_MAX_SCOPE_CHOICES = 12


class ScopeChoice(NamedTuple):
    """A link that switches one argument of the offered scope between fixed and varying."""

    name: str
    is_varying: bool
    query: dict[str, str]


@dataclass(frozen=True)
class DecisionRow:
    decision: Decision
    summary: ActionSummary
    outcome: Outcome

    @property
    def approvers(self) -> list[str]:
        return self._list_voters(YES)

    @property
    def refusers(self) -> list[str]:
        return self._list_voters(NO)

    def _list_voters(self, vote: str) -> list[str]:
        ballots = self.decision.count.effective_ballots
        return [key for key, ballot in ballots.items() if ballot.vote == vote]


@dataclass(frozen=True)
class DecisionCard(DecisionRow):
    viewer: Viewer
    explanation: str
    rule_text: str
    own_vote: str | None
    can_vote: bool
    has_voted: bool  # This seat has a ballot, and the decision does not wait for a newer one.
    is_action_too_long: bool
    open_sections: list[Section]
    folded_sections: list[Section]
    tags: list[str]
    timed_approval: TimedApproval | None  # Set if the proposal is itself such an approval.
    offered_scope: ApprovalScope | None  # What approving calls like this one would cover.
    varying_names: Sequence[str]  # The arguments that the viewer has chosen to leave free.

    @property
    def scope_choices(self) -> list[ScopeChoice]:
        scope = self.offered_scope
        choices = []
        for name in scope.variable_names if scope else []:
            is_varying = name in self.varying_names
            if scope is None or ("any" in scope.limits[name] and not is_varying):
                continue  # The content of a file always varies.
            names = set(self.varying_names) ^ {name}
            query = {"id": scope.call}
            for index, other_name in enumerate(scope.variable_names):
                if other_name in names:
                    query[f"vary_{index}"] = "1"
            choices.append(ScopeChoice(name, is_varying, query))
        return choices[:_MAX_SCOPE_CHOICES]

    @property
    def is_action_readable(self) -> bool:
        return self.summary.is_readable


def build_row(node: Node, decision: Decision, *, mask: bool = True) -> DecisionRow:
    summary = node.councils.summarize_decision(decision, mask=mask)
    return DecisionRow(decision, summary, determine_outcome(node, decision, get_time_ms()))


def build_card(
    node: Node,
    decision: Decision,
    viewer: Viewer,
    *,
    show_long_action: bool,
    mask: bool = True,
    varying_names: Sequence[str] = (),
) -> DecisionCard:
    now = get_time_ms()
    row = build_row(node, decision, mask=mask)
    is_too_long = not show_long_action and _is_too_long_for_list(row.summary)
    sections = [] if is_too_long else row.summary.sections
    own_ballot = decision.latest.count.effective_ballots.get(viewer.seat)
    can_vote = not is_too_long and _can_vote(decision, viewer.seat, now)
    offered_scope = None
    if can_vote and row.summary.is_readable:
        offered_scope = node.timed_approvals.describe_scope(decision, vary=varying_names)
    tags = [] if is_too_long else _detect_tags(decision.proposal.title, *row.summary.list_texts())
    if row.summary.masked_kinds:
        tags = [tag for tag in tags if tag not in CREDENTIAL_TAGS]
    return DecisionCard(
        timed_approval=node.timed_approvals.get_approval(decision.proposal.digest),
        offered_scope=offered_scope,
        varying_names=varying_names,
        decision=decision,
        summary=row.summary,
        outcome=row.outcome,
        viewer=viewer,
        explanation=decision.explain_reason(decision.get_denial_reason(now) or decision.reason),
        rule_text=format_rule(decision.count.tally.rule, len(decision.charter.electorate)),
        own_vote=own_ballot.vote if own_ballot else None,
        can_vote=can_vote,
        has_voted=own_ballot is not None and not decision.is_waiting_for(viewer.seat, now),
        is_action_too_long=is_too_long,
        open_sections=[section for section in sections if _is_open(section, row.summary)],
        folded_sections=[section for section in sections if not _is_open(section, row.summary)],
        tags=tags,
    )


def format_tally(decision: Decision) -> str:
    """Return the number of approvals, and what is still missing."""
    tally = decision.count.tally
    if tally.approved:
        return f"Approved by {format_count(tally.approvals, 'member')}"
    if tally.missing_domains:
        shortfall = decision.explain_reason(tally.reason).removeprefix("it ")
        if tally.approvals >= tally.needed:
            return f"{format_count(tally.approvals, 'approval')}; still {shortfall}"
        return f"{tally.approvals:,} of {format_count(tally.needed, 'approval')}; {shortfall}"
    return f"{tally.approvals:,} of {format_count(tally.needed, 'approval')}"


@lru_cache(maxsize=64)  # Every refresh of a page would otherwise scan each card again.
def _detect_tags(*texts: str) -> list[str]:
    return detect_tags(list(texts))


def _is_open(section: Section, summary: ActionSummary) -> bool:
    if section.is_essential:
        return True
    if section.syntax is Syntax.DIFF:
        max_lines = _MAX_OPEN_DIFF_LINES
    else:
        max_lines = _MAX_OPEN_TEXT_LINES if len(summary.sections) == 1 else 0
    return section.line_count <= max_lines and len(section.text) <= max_lines * _AVERAGE_LINE_CHARS


def _is_too_long_for_list(summary: ActionSummary) -> bool:
    essential_text = "".join(section.text for section in summary.sections if section.is_essential)
    return (
        len(essential_text) > _MAX_LISTED_ESSENTIAL_CHARS
        or essential_text.count("\n") > _MAX_LISTED_ESSENTIAL_LINES
        or sum(map(len, summary.list_texts())) > _MAX_LISTED_CHARS
    )


def _can_vote(decision: Decision, key: str, now: int) -> bool:
    proposal = decision.proposal
    if (
        key not in decision.charter.electorate
        or now > proposal.expires
        or decision.latest.end_reason
    ):
        return False
    if proposal.is_amendment and key in decision.latest.count.effective_ballots:
        return False  # A ballot on an amendment is irrevocable.
    is_executed_private_action = decision.executed_at is not None and proposal.sealed is not None
    return not is_executed_private_action
