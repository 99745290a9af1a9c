"""The view of past decisions, with filters and look-up by id."""

from datetime import UTC, date, datetime, time

from vera import InputError, Node, limits
from vera.text.escaping import quote_untrusted
from vera_tools.console.history import ANY_RUN, HistoryFilter, HistoryPage, search_history
from vera_tools.console.outcomes import Outcome
from vera_tools.console.responses import Form, Page, Response, redirect_to
from vera_tools.console.viewer import Viewer

_PAGE_SIZE = 30
_FILTER_FIELDS = ("agent", "outcome", "since", "until")
_OUTCOME_LABELS = {
    ANY_RUN: "ran, with any result",
    **{outcome.value: outcome.label for outcome in Outcome},
    Outcome.SUCCEEDED.value: "ran and succeeded",
}


def list_history(node: Node, form: Form, viewer: Viewer | None = None) -> Response:
    viewer = viewer or Viewer(node.key)
    filters = {name: text.strip() for name in _FILTER_FIELDS if (text := form.get_optional(name))}
    proposal_id = form.get_optional("id")
    page = HistoryPage([], None)
    problem = None
    try:
        if proposal_id:
            decision = viewer.get_decision(node, proposal_id.strip())
            return redirect_to("decision", id=decision.proposal.digest)
        start_index = form.get_integer("skip") or 0
        page = search_history(node, viewer, _parse_filters(filters), start_index, _PAGE_SIZE)
    except InputError as error:
        problem = error.message
    values = {
        "viewer": viewer,
        "page": page,
        "filters": filters,
        "proposal_id": proposal_id or "",
        "problem": problem,
        "outcome_labels": _OUTCOME_LABELS,
    }
    # A filtered search may read many decisions, so it is not repeated after every change.
    return Page("history", values, auto_refresh=not filters and not proposal_id)


def _parse_filters(filters: dict[str, str]) -> HistoryFilter:
    outcome = filters.get("outcome")
    if outcome is not None and outcome not in _OUTCOME_LABELS:
        raise InputError(
            f"`outcome` must be one of {', '.join(_OUTCOME_LABELS)}, not {quote_untrusted(outcome)}"
        )
    since_ms = _parse_date_ms(filters, "since") if "since" in filters else 0
    until_ms = _parse_date_ms(filters, "until") + limits.DAY_MS if "until" in filters else None
    return HistoryFilter(filters.get("agent"), outcome, since_ms, until_ms)


def _parse_date_ms(filters: dict[str, str], name: str) -> int:
    try:
        day = date.fromisoformat(filters[name])
    except ValueError:
        message = f"`{name}` must be a date like 2027-01-31, not {quote_untrusted(filters[name])}"
        raise InputError(message) from None
    return int(datetime.combine(day, time(), UTC).timestamp()) * 1000
