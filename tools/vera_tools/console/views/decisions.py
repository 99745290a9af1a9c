"""The views for voting and for one decision's record."""

from contextlib import suppress

from vera import Decision, Node, VeraError, limits
from vera.gate.trail import list_runs
from vera.remedies import Remedy
from vera.summary.model import Section, Syntax, format_json
from vera.wire.canonical import encode_indented
from vera_tools.console.decision_card import DecisionCard, build_card
from vera_tools.console.history import HistoryFilter, search_history
from vera_tools.console.responses import Download, Form, Page, Response, redirect_after_publish
from vera_tools.console.viewer import Viewer
from vera_tools.console.views.controls import read_varying_names

_MAX_CARDS = 20
_MAX_SHOWN_CARDS = 40
_MAX_RECENT_ROWS = 10
_MAX_RECEIPTS = 100


def list_decisions(node: Node, form: Form, viewer: Viewer | None = None) -> Response:
    """The field `shown` has the id prefixes of the cards on an open page, to update them all."""
    viewer = viewer or Viewer(node.key)
    # Oldest first, so that a new card never moves a button that is under the pointer.
    waiting_decisions = viewer.list_waiting_decisions(node)[::-1]
    shown_prefixes = tuple((form.get_optional("shown") or "").split()[-_MAX_SHOWN_CARDS:])
    cards = [
        build_card(node, decision, viewer, show_long_action=False)
        for index, decision in enumerate(waiting_decisions)
        if index < _MAX_CARDS or decision.proposal.digest.startswith(shown_prefixes)
    ]
    waiting_digests = frozenset(decision.proposal.digest for decision in waiting_decisions)
    settled_cards = [
        build_card(node, decision, viewer, show_long_action=False)
        for decision in _find_settled_decisions(node, shown_prefixes, waiting_digests)
        if viewer.can_read(decision)
    ]
    criteria = HistoryFilter(excluded_digests=waiting_digests)
    values = {
        "cards": cards,
        "settled_cards": settled_cards,
        "unlisted_count": len(waiting_decisions) - len(cards),
        "recent": search_history(node, viewer, criteria, 0, _MAX_RECENT_ROWS),
        "active_approvals": [
            (approval, node.councils.summarize_decision(approval.decision))
            for approval in node.timed_approvals.list_approvals()
            if approval.state == "active" and viewer.can_read(approval.decision)
        ],
        "councils": [
            (council, node.suspensions.list_suspensions(council.id))
            for council in viewer.list_councils(node)
        ],
        "viewer": viewer,
        "has_council": bool(node.councils.list_trusted_ids()),
        "max_file_bytes": limits.MAX_USER_FILE_BYTES,
    }
    return Page("decisions", values, auto_refresh=True)


def show_decision(node: Node, form: Form, viewer: Viewer | None = None) -> Response:
    viewer = viewer or Viewer(node.key)
    decision = viewer.get_decision(node, form.get_required("id"))
    should_mask = not form.get_optional("reveal")
    scope = node.timed_approvals.describe_scope(decision)
    varying_names = read_varying_names(scope, form) if scope else []
    card = build_card(
        node, decision, viewer, show_long_action=True, mask=should_mask, varying_names=varying_names
    )
    history = node.capabilities.get_history(decision.proposal.digest)
    receipts = list(history.read_receipts()) if history else []
    values = {
        "card": card,
        "viewer": viewer,
        "is_revealed": not should_mask,
        "exact_action": _format_action(node, card),
        "is_gated": history is not None,
        "runs": list_runs(receipts)[-_MAX_RECEIPTS:],
        "receipts": receipts[-_MAX_RECEIPTS:],
        "can_seal": viewer.owns_node and node.attestations.can_seal(decision),
    }
    return Page("decision", values, auto_refresh=True)


def cast_vote(node: Node, form: Form) -> Response:
    digest = form.get_digest("proposal")
    posted = node.vote(digest, form.get_required("vote"), form.get_optional("reason"))
    return redirect_after_publish(posted, "voted", "decision", id=digest)


def download_attestation(node: Node, form: Form) -> Response:
    proposal = form.get_required("proposal")
    disclose = form.get_optional("disclose") or ""
    try:
        result = node.attestations.create_attestation(
            proposal,
            disclose=bool(disclose),
            announce=False,
            offline=bool(form.get_optional("offline")),
        )
    except VeraError as error:
        if error.hint != Remedy.SEAL_OFFLINE:
            raise
        values = {"proposal": proposal, "disclose": disclose, "cause": error.message}
        return Page("offline_attestation", values, status=409)
    file_name = f"{result.decision.proposal.digest[:16]}.attestation.json"
    return Download(file_name, encode_indented(result.document))


def download_trail(node: Node, form: Form) -> Response:
    digest = node.tally(form.get_required("proposal")).proposal.digest
    return Download(f"{digest[:16]}.trail.json", encode_indented(node.trails.export_trail(digest)))


def _find_settled_decisions(
    node: Node, shown_prefixes: tuple[str, ...], waiting_digests: frozenset[str]
) -> list[Decision]:
    decisions = []
    for prefix in shown_prefixes:
        if not any(digest.startswith(prefix) for digest in waiting_digests):
            with suppress(VeraError):  # The script disables a card that is not in the response.
                decisions.append(node.councils.get_decision(prefix))
    return decisions


def _format_action(node: Node, card: DecisionCard) -> Section | None:
    """Return the action as signed, unless the card shows it already or masks a part of it."""
    action = node.councils.action(card.decision)
    if action is None or card.summary.is_title_shown or card.summary.masked_kinds:
        return None
    return Section("the exact action, as JSON", format_json(action["value"]), Syntax.JSON)
