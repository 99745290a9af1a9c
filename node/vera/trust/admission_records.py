"""The signed records of an admission, and the rule by which a node adopts a verdict.

A bind proves that the applicant of a request holds a key. A verdict is an operator's decision on a
request: its `sig` covers the request id, and its `keySig` also covers the applicant's key.
"""

import re
from collections.abc import Collection
from enum import StrEnum
from hashlib import sha256
from typing import NamedTuple, TypeGuard

from vera import limits
from vera.errors import Invalid
from vera.wire import keys, proof_of_work
from vera.wire.canonical import Json, encode_canonical
from vera.wire.signed_documents import encode_statement, is_signed_statement, sign_statement

_REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9_-]{16,64}")
_UNSTAMPED_FIELDS = ("sig", "pow", "id")


class AdmissionDecision(StrEnum):
    GRANTED = "granted"
    REFUSED = "refused"


class VerifiedVerdict(NamedTuple):
    """A verdict with a valid signature. Its operator is not necessarily trusted."""

    decision: AdmissionDecision
    operator_key: str


class AdoptedVerdict(NamedTuple):
    """A trusted operator's decision, and the key that it applies to."""

    decision: AdmissionDecision
    applicant_key: str


def is_request_id(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and _REQUEST_ID_PATTERN.fullmatch(value) is not None


def add_stamp(body: dict[str, Json]) -> dict[str, Json]:
    """Return a copy of `body` with a proof of work in `pow`."""
    return body | {"pow": proof_of_work.compute_stamp(_encode_stamped_fields(body))}


def has_stamp(body: dict[str, Json]) -> bool:
    stamp = body.get("pow")
    if not isinstance(stamp, str) or len(stamp) > limits.MAX_STAMP_CHARS:
        return False
    return proof_of_work.is_stamped(_encode_stamped_fields(body), stamp)


def encode_bind(request_id: str, applicant_key: object) -> bytes:
    return encode_statement("agent-commons/relay-bind/v1", request_id, applicant_key)


def encode_interview(request_id: str, applicant_key: object, text: str) -> bytes:
    digest = sha256(text.encode()).hexdigest()
    return encode_statement("agent-commons/relay-interview/v1", request_id, applicant_key, digest)


def sign_bind(signer: keys.Signer, request_id: str) -> dict[str, Json]:
    signature = sign_statement(signer, encode_bind(request_id, signer.key))
    return {"requestId": request_id, "agentId": signer.key, "sig": signature}


def verify_bind(bind: Json, request_id: str) -> str:
    """Return the applicant key that `bind` binds to `request_id`. Raises `Invalid`."""
    if not isinstance(bind, dict):
        raise Invalid("no_bind", "no key is bound to the request")
    if bind.get("requestId") != request_id:
        raise Invalid("bind_request_mismatch", "the bind's `requestId` is that of another request")
    applicant_key = bind.get("agentId")
    statement = encode_bind(request_id, applicant_key)
    if not is_signed_statement(applicant_key, statement, bind.get("sig")):
        raise Invalid("bind_bad_signature", "the bind is not signed by the key in its `agentId`")
    return str(applicant_key)


def sign_verdict(
    signer: keys.Signer, request_id: str, decision: str, applicant_key: str
) -> dict[str, Json]:
    verdict = {"by": signer.key, "decision": decision, "requestId": request_id}
    return verdict | {
        "agentId": applicant_key,
        "sig": sign_statement(signer, _encode_verdict(verdict)),
        "keySig": sign_statement(signer, _encode_verdict(verdict, applicant_key)),
    }


def verify_verdict(verdict: Json, request_id: str) -> VerifiedVerdict:
    """Verify that `verdict` is for `request_id` and has a valid `sig`. Raises `Invalid`."""
    if not isinstance(verdict, dict) or verdict.get("requestId") != request_id:
        raise Invalid("no_verdict", "there is no verdict on this request")
    decision = verdict.get("decision")
    if not isinstance(decision, str) or decision not in AdmissionDecision:
        raise Invalid("unknown_decision", "the verdict's `decision` is neither granted nor refused")
    operator_key = verdict.get("by")
    if not keys.is_key(operator_key) or not is_signed_statement(
        operator_key, _encode_verdict(verdict), verdict.get("sig")
    ):
        raise Invalid("verdict_bad_signature", "the verdict is not signed by the key in its `by`")
    return VerifiedVerdict(AdmissionDecision(decision), operator_key)


def is_verdict_for_key(verdict: dict[str, Json], applicant_key: str) -> bool:
    """Return whether `keySig` covers `applicant_key`. `verdict` must pass `verify_verdict`."""
    statement = _encode_verdict(verdict, applicant_key)
    return is_signed_statement(verdict["by"], statement, verdict.get("keySig"))


def adopt_verdict(
    request_id: str,
    verdict: Json,
    bind: Json,
    operator_keys: Collection[str],
    legacy_operator_keys: Collection[str],
) -> AdoptedVerdict:
    """Verify that a trusted operator decided on the key in `bind`. Raises `Invalid`.

    A verdict by one of `legacy_operator_keys` may omit `keySig`.
    """
    decision, operator_key = verify_verdict(verdict, request_id)
    is_legacy_operator = operator_key in legacy_operator_keys
    if operator_key not in operator_keys and not is_legacy_operator:
        raise Invalid(
            "operator_not_trusted", f"the verdict is by {operator_key}, not a trusted operator"
        )
    applicant_key = verify_bind(bind, request_id)
    must_cover_key = "keySig" in verdict or not is_legacy_operator
    if must_cover_key and not is_verdict_for_key(verdict, applicant_key):
        raise Invalid(
            "verdict_key_mismatch", f"the verdict was not given for the key {applicant_key}"
        )
    return AdoptedVerdict(decision, applicant_key)


def _encode_verdict(verdict: dict[str, Json], applicant_key: str | None = None) -> bytes:
    """Return the bytes that `sig` covers or, with `applicant_key`, those that `keySig` covers."""
    signed_fields = {name: verdict[name] for name in ("by", "decision", "requestId")}
    if applicant_key is not None:
        signed_fields["agentId"] = applicant_key
    return encode_canonical(signed_fields)


def _encode_stamped_fields(body: dict[str, Json]) -> bytes:
    stamped_fields = {name: value for name, value in body.items() if name not in _UNSTAMPED_FIELDS}
    return encode_canonical(stamped_fields)
