"""Validates each step of an application against the steps before it. See `spec/admission.md`."""

from vera import limits
from vera.errors import Invalid
from vera.trust import admission_records
from vera.wire import keys
from vera.wire.canonical import encode_canonical, to_safe_integer
from vera.wire.signed_documents import is_signed_statement
from vera_relay.errors import RequestError
from vera_relay.storage.applications import Step, StepFields, Steps, get_challenge_deadline

_SECRET_CHALLENGE_KEYS = (b'"salt"', b'"expected"', b'"answers"')
_VERDICT_FIELDS = ("decision", "by", "sig", "keySig")


def validate_step(step: Step, body: StepFields, steps: Steps, now: int) -> StepFields:
    """Return the fields of `body` to store for `step`, or raise `RequestError`."""
    match step:
        case Step.REQUEST:
            return _validate_request(body, steps)
        case Step.CHALLENGE:
            return _validate_challenge(body, steps)
        case Step.BIND:
            return _validate_bind(body, steps)
        case Step.ANSWERS:
            return _validate_answers(body, steps, now)
        case Step.INTERVIEW:
            return _validate_interview(body, steps)
        case Step.VERDICT:
            return _validate_verdict(body, steps)


def _validate_request(body: StepFields, steps: Steps) -> StepFields:
    if not keys.is_key(body.get("joinKey")):
        raise RequestError(400, "bad_join_key", "`joinKey` must be a key")
    if steps:
        raise RequestError(409, "request_exists", "an application has this `requestId` already")
    note = body.get("note")
    note = note[: limits.MAX_NOTE_CHARS] if isinstance(note, str) else None
    return {"joinKey": body["joinKey"], "note": note}


def _validate_challenge(body: StepFields, steps: Steps) -> StepFields:
    challenge = body.get("challenge")
    window_ms = to_safe_integer(challenge.get("windowMs")) if isinstance(challenge, dict) else None
    if window_ms is None or window_ms <= 0:
        raise RequestError(400, "bad_challenge", "`challenge.windowMs` must be a positive integer")
    encoded_challenge = encode_canonical(challenge)
    if any(key in encoded_challenge for key in _SECRET_CHALLENGE_KEYS):
        detail = "`challenge` must not contain `salt`, `expected` or `answers`"
        raise RequestError(400, "challenge_carries_secret", detail)
    _require_application(steps)
    if Step.CHALLENGE not in steps:
        return {"challenge": challenge}
    if steps[Step.CHALLENGE]["challenge"] != challenge:
        raise RequestError(409, "already_challenged", "the application has a different challenge")
    return steps[Step.CHALLENGE]  # A retry keeps the original timestamp.


def _validate_bind(body: StepFields, steps: Steps) -> StepFields:
    if Step.VERDICT in steps:
        raise RequestError(409, "already_decided", "the application already has a verdict")
    message = admission_records.encode_bind(body["requestId"], body.get("agentId"))
    return _verify_applicant_signature(body, steps, message)


def _validate_answers(body: StepFields, steps: Steps, now: int) -> StepFields:
    answers = body.get("answers")
    if not isinstance(answers, list) or not all(isinstance(label, str) for label in answers):
        raise RequestError(400, "bad_answers", "`answers` must be a list of strings")
    _require_challenge(steps)
    if Step.ANSWERS in steps:
        raise RequestError(409, "already_answered", "the application already has answers")
    if now > get_challenge_deadline(steps):
        raise RequestError(409, "challenge_expired", "the challenge's `windowMs` has elapsed")
    return {"answers": answers}


def _validate_interview(body: StepFields, steps: Steps) -> StepFields:
    statement = body.get("statement")
    if not isinstance(statement, str) or not statement.strip():
        raise RequestError(400, "empty_statement", "`statement` must be a non-empty string")
    if len(statement) > limits.MAX_STATEMENT_CHARS:
        detail = f"`statement` exceeds {limits.MAX_STATEMENT_CHARS:,} characters"
        raise RequestError(400, "statement_too_long", detail)
    answers = body.get("answers")
    if answers and not isinstance(answers, dict):
        raise RequestError(400, "bad_answers_shape", "`answers` must be an object")
    message = admission_records.encode_interview(body["requestId"], body.get("agentId"), statement)
    signature_fields = _verify_applicant_signature(body, steps, message)
    return signature_fields | {"statement": statement, "answers": answers}


def _validate_verdict(body: StepFields, steps: Steps) -> StepFields:
    try:
        decision, _ = admission_records.verify_verdict(body, body["requestId"])
    except Invalid as error:
        raise RequestError(400, error.kind, error.message) from None
    _require_application(steps)
    if decision != "refused" and Step.BIND not in steps:
        raise RequestError(409, "no_binding_yet", "the applicant has not bound its key yet")
    fields = {name: body[name] for name in _VERDICT_FIELDS if name in body}
    return fields | {"agentId": steps[Step.REQUEST]["joinKey"]}


def _verify_applicant_signature(body: StepFields, steps: Steps, message: bytes) -> StepFields:
    """Check that the application's `joinKey` signed `message`. Return the key and signature."""
    key = body.get("agentId")
    signature = body.get("sig")
    if not keys.is_key(key):
        raise RequestError(400, "bad_agent_id", "`agentId` must be a key")
    if not is_signed_statement(key, message, signature):
        raise RequestError(400, "not_signed", "`sig` is not a valid signature by `agentId`")
    _require_challenge(steps)
    if key != steps[Step.REQUEST]["joinKey"]:
        raise RequestError(400, "bad_agent_id", "`agentId` is not the application's `joinKey`")
    return {"agentId": key, "sig": signature}


def _require_application(steps: Steps) -> None:
    if not steps:
        raise RequestError(409, "no_such_request", "no application has this `requestId`")


def _require_challenge(steps: Steps) -> None:
    if Step.CHALLENGE not in steps:
        raise RequestError(409, "no_challenge_yet", "the application has no challenge yet")
