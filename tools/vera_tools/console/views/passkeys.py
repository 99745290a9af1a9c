"""The two requests of a passkey's vote: for the statement to sign, and to carry its assertion."""

from vera import Node, Refused
from vera.council.passkey_ballots import parse_statement
from vera_tools.console.responses import Form, Response, redirect_after_publish
from vera_tools.console.viewer import Viewer
from vera_tools.console.views import decisions
from vera_tools.console.webauthn_options import request_assertion


def cast_owner_vote(node: Node, form: Form) -> Response:
    """Vote on the loopback console: by passkey if the form has an assertion, else by key."""
    if form.get_optional("credential"):
        return publish_ballot(node, form)
    return decisions.cast_vote(node, form)


def prepare_ballot(node: Node, form: Form, viewer: Viewer | None = None) -> Response:
    viewer = viewer or Viewer(node.key)
    digest = viewer.get_decision(node, form.get_digest("proposal")).proposal.digest
    vote, reason = form.get_required("vote"), form.get_optional("reason")
    request = node.councils.passkeys.prepare_ballot(digest, viewer.seat, vote, reason)
    statement = request.statement
    return request_assertion(form, statement.to_json(), statement.challenge, request.passkeys)


def publish_ballot(node: Node, form: Form, viewer: Viewer | None = None) -> Response:
    viewer = viewer or Viewer(node.key)
    statement = parse_statement(form.get_json("statement"))
    viewer.get_decision(node, statement.proposal)
    if statement.seat != viewer.seat:
        raise Refused("the ballot is for another seat than yours", kind="not_a_member")
    posted = node.councils.passkeys.publish_ballot(statement, form.get_json("credential"))
    return redirect_after_publish(posted, "voted", "decision", id=statement.proposal)
