"""The views with which a seat on a team's console starts a time-limited approval.

The console's key cannot propose it. So the passkey's yes on the call asks the gate to do that.
"""

from vera import Node, limits
from vera.council.passkey_ballots import parse_statement
from vera.council.tally import YES
from vera.gate.timed_approvals import TimedApproval
from vera_tools.console.responses import Form, Response, redirect_to
from vera_tools.console.viewer import Viewer
from vera_tools.console.views import passkeys
from vera_tools.console.views.controls import read_varying_names


def prepare_request(node: Node, form: Form, viewer: Viewer) -> Response:
    """Prepare a yes on the approval that the form describes, or else the request for it."""
    service = node.timed_approvals
    call = viewer.get_decision(node, form.get_digest("proposal"))
    varying_names = read_varying_names(service.require_scope(call), form)
    scope = service.require_scope(call, vary=varying_names)
    fields = {"origin": form.get_required("origin"), "vote": YES}
    if approval := service.find_approval(scope):
        fields |= {"proposal": approval.id}
    else:
        reason = scope.format_request(limits.DEFAULT_TIMED_APPROVAL_MS)
        fields |= {"proposal": scope.call, "reason": reason}
    return passkeys.prepare_ballot(node, Form(fields), viewer)


def publish_request(node: Node, form: Form, viewer: Viewer) -> Response:
    """Carry the ballot. If it is a request, lead to the gate's proposal of exactly its scope."""
    response = passkeys.publish_ballot(node, form, viewer)
    statement = parse_statement(form.get_json("statement"))
    ballots = node.councils.get_decision(statement.proposal).latest.count.effective_ballots
    ballot = ballots.get(viewer.seat)
    scope = ballot and node.timed_approvals.read_requested_scope(statement.proposal, ballot)
    if scope is None:
        return response
    approval: TimedApproval | None = None

    def is_proposed(_: object) -> bool:
        nonlocal approval
        approval = node.timed_approvals.find_approval(scope)
        return approval is not None

    report = node.sync_until(is_proposed, limits.MAX_REQUESTED_APPROVAL_WAIT_SECONDS)
    if approval is not None:
        return redirect_to("decision", id=approval.id, notice="confirm")
    if report.error:
        return response  # It says whether a relay has the ballot.
    return redirect_to("decision", id=statement.proposal, notice="requested")
