"""The view of the calls that gates and hooks have seen."""

from dataclasses import replace

from vera import InputError, Node, Refused
from vera.activity.model import ActivityQuery, CallDecision
from vera.activity.rendering import summarize_arguments
from vera_tools.console.responses import Form, Page, Response
from vera_tools.console.viewer import Viewer

_PAGE_SIZE = 50
# In the order of the parameters of `build_query`.
_FILTER_FIELDS = ("agent", "since", "until", "tool", "decision")


def list_activity(node: Node, form: Form, viewer: Viewer | None = None) -> Response:
    viewer = viewer or Viewer(node.key)
    filters = {name: text.strip() for name in _FILTER_FIELDS if (text := form.get_optional(name))}
    skip_count = form.get_integer("skip") or 0
    report = problem = None
    try:
        query = _build_query(node, viewer, filters)
        # The console's monitor syncs, and every page reports its failure.
        report = node.activity.run_query(query, _PAGE_SIZE, skip=skip_count, offline=True)
    except (InputError, Refused) as error:
        problem = error.message
    values = {
        "viewer": viewer,
        "report": report,
        "filters": filters,
        "problem": problem,
        "decisions": list(CallDecision),
        "next_skip": skip_count + _PAGE_SIZE,
        "summarize_arguments": summarize_arguments,
    }
    return Page("activity", values)


def _build_query(node: Node, viewer: Viewer, filters: dict[str, str]) -> ActivityQuery:
    query = node.activity.build_query(*map(filters.get, _FILTER_FIELDS))
    if viewer.owns_node:
        return query
    council_ids = frozenset(council.id for council in viewer.list_councils(node))
    return replace(query, seat=viewer.seat, council_ids=council_ids)
