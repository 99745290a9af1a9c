"""The view that gives a verdict on an uploaded attestation or trail."""

from vera import InputError, Node, VeraError
from vera.council.attestation import VerificationPolicy
from vera.summary.actions import summarize_action
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.wire import keys
from vera.wire.canonical import Json
from vera.wire.strict_json import parse_strict_json
from vera_tools.console.outcomes import Outcome
from vera_tools.console.responses import Form, Page, Response
lazy from vera_recount import recount

_TRAIL_KIND = "vera/trail"
_UNKNOWN_FILE_MESSAGE = "the file is not an attestation or a trail"


def verify_file(node: Node, form: Form) -> Response:
    """Verify a file of a trusted council. The user checks its rule, its action and its gate."""
    try:
        document = parse_strict_json(form.upload, "the file")
    except VeraError as error:
        raise InputError(_UNKNOWN_FILE_MESSAGE, error.message) from None
    is_trail = isinstance(document, dict) and document.get("kind") == _TRAIL_KIND
    attestation = document.get("attestation") if is_trail else document
    policy = _read_policy(node, attestation)
    verification = node.attestations.verify_document(attestation, policy)
    values: dict[str, object] = {"verification": verification, "summary": None, "trail": None}
    if is_trail:
        values["trail"] = _recount_trail(form.upload, attestation)
        values["outcome_labels"] = {outcome.value: outcome.label for outcome in Outcome}
    decision = verification.decision
    if verification.valid and decision is not None:
        action = attestation["action"]
        values["summary"] = summarize_action(
            decision.proposal, decision.charter, action, mask=not form.get_optional("reveal")
        )
    return Page("verification", values)


def _read_policy(node: Node, attestation: Json) -> VerificationPolicy:
    try:
        council_id = attestation["council"]
        rule = attestation["proposal"]["body"]["rule"]
    except TypeError, KeyError:
        raise InputError(_UNKNOWN_FILE_MESSAGE) from None
    if not isinstance(rule, str) or not isinstance(council_id, str):
        raise InputError(_UNKNOWN_FILE_MESSAGE)
    if council_id not in node.councils.list_trusted_ids():
        raise InputError(
            f"the file is from council {quote_untrusted(council_id)}, which you do not trust",
            "anyone can create a council; if it is yours, run `vera council trust ID`",
        )
    return VerificationPolicy(council_id, rule)


def _recount_trail(content: bytes, attestation: Json) -> Json:
    """Verify the trail against the gate that its approved action names."""
    match attestation:
        case {"action": {"value": {"gate": gate}}} if keys.is_key(gate):
            rule = attestation["proposal"]["body"]["rule"]
            council_id = attestation["council"]
            return recount(content, council_id, at=get_time_ms(), rule=rule, gate=gate)
    return {"valid": False, "detail": "Its action names no gate."}
