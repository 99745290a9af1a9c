"""The views that approve calls for a limited time, revoke that, and suspend or resume a council."""

from vera import InputError, Node
from vera.capability.suspension import is_statement
from vera.gate.suspensions import get_challenge
from vera.gate.timed_approvals import ApprovalScope
from vera.governance.repository import Council
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.console.responses import (
    Form,
    Response,
    redirect_after_publish,
    redirect_to,
)
from vera_tools.console.viewer import Viewer
from vera_tools.console.webauthn_options import request_assertion


def read_varying_names(scope: ApprovalScope, form: Form) -> list[str]:
    """Return the ticked arguments. A field has an index, to keep a peer's text out of the URL."""
    names = enumerate(scope.variable_names)
    return [name for index, name in names if form.get_optional(f"vary_{index}")]


def approve_similar_calls(node: Node, form: Form) -> Response:
    digest = form.get_digest("proposal")
    decision = node.councils.get_decision(digest)
    varying_names = read_varying_names(node.timed_approvals.require_scope(decision), form)
    if node.key in decision.charter.passkeys:
        # The node's key can only propose it. The passkey votes on its card.
        approval = node.timed_approvals.propose_approval(digest, vary=varying_names)
        return redirect_to("decision", id=approval.id, notice="proposed")
    approval, posted = node.timed_approvals.approve_similar_calls(digest, vary=varying_names)
    return redirect_after_publish(posted, "voted", "decision", id=approval.id)


def revoke_approval(node: Node, form: Form) -> Response:
    posted = node.timed_approvals.revoke_approval(form.get_required("proposal"))
    return redirect_after_publish(posted, "revoked", "./")


def suspend_calls(node: Node, form: Form) -> Response:
    council_id = form.get_required("council")
    posted = node.suspensions.suspend_calls(council_id, form.get_optional("reason"))
    return redirect_after_publish(posted, "changed", "./")


def resume_calls(node: Node, form: Form) -> Response:
    if form.get_optional("credential"):
        return publish_statement(node, form, Viewer(node.key))
    result = node.suspensions.resume_calls(form.get_required("council"))
    if result.proposals:
        return redirect_to("decision", id=result.proposals[0], notice="proposed")
    if result.posted is None:
        return redirect_to("./")
    return redirect_after_publish(result.posted, "changed", "./")


def prepare_suspension(node: Node, form: Form, viewer: Viewer) -> Response:
    council = _get_council(node, form.get_required("council"), viewer)
    reason = form.get_optional("reason")
    statement = node.suspensions.prepare_suspend(council.id, viewer.seat, reason)
    return _request_signature(form, council, statement)


def prepare_resumption(node: Node, form: Form, viewer: Viewer | None = None) -> Response:
    viewer = viewer or Viewer(node.key)
    council = _get_council(node, form.get_required("council"), viewer)
    statement = node.suspensions.prepare_resume(council.id, viewer.seat)
    return _request_signature(form, council, statement)


def publish_statement(node: Node, form: Form, viewer: Viewer) -> Response:
    """Carry a suspension or resumption that the viewer's passkey has signed."""
    statement = form.get_json("statement")
    credential = form.get_json("credential")
    # With `null` as the credential, the service would take the statement as the node's own.
    if credential is None or not is_statement(statement) or statement["member"] != viewer.seat:
        raise InputError("`statement` must be for your seat, and `credential` must sign it")
    _get_council(node, statement["council"], viewer)
    posted = node.suspensions.publish_statement(statement, credential)
    return redirect_after_publish(posted, "changed", "./")


def _get_council(node: Node, council_id: str, viewer: Viewer) -> Council:
    for council in viewer.list_councils(node):
        if council.id == council_id:
            return council
    raise InputError(f"you are not a member of the council {quote_untrusted(council_id)}")


def _request_signature(form: Form, council: Council, statement: Json) -> Response:
    passkeys = council.charter.passkeys.get(statement["member"], ())
    return request_assertion(form, statement, get_challenge(statement), passkeys)
