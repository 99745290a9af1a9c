"""Receipts: the signed record of each enforcement result. See `spec/gate.md`, Receipts."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass

from vera import limits
from vera.capability.enforcer import OUTCOMES, EnforcementResult, ReceiptEvent
from vera.council.records import (
    describe_counted_ballots,
    generate_nonce,
    has_valid_ballot_digests,
    is_nonce,
    parse_record_body,
)
from vera.council.tally import BallotCount
from vera.text.escaping import escape_invisible
from vera.text.leaks import mask_leaks
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical
from vera.wire.envelope import Draft, Envelope
from vera.wire.validators import build_record_topic, compute_digest, is_digest, raise_ill_formed

NO_CAPABILITY = "0" * 64

_REQUIRED_FIELDS = {"event", "reason", "caller", "tool", "arguments", "bundle", "chain", "use"}
_STARTED_ONLY_FIELDS = {"nonce", "ballots"}
_EVENTS = tuple(ReceiptEvent)


@dataclass(frozen=True)
class Receipt:
    digest: str
    enforcer: str
    ts: int
    line: bytes
    event: ReceiptEvent
    reason: str
    caller: str | None
    tool: str
    arguments: str  # The digest of the salted arguments.
    bundle: str
    chain: list[str]
    use: str | None  # In an outcome, the digest of the `started` receipt.
    nonce: str | None
    ballots: list[str] | None  # The digests of the ballots that the gate counted.


def get_receipt_topic(root: str) -> str:
    return build_record_topic("receipt", root)


def salt_arguments(arguments: Json, signer: keys.Signer) -> dict[str, Json]:
    """Add a salt that only `signer` can compute, so the logged digest cannot be brute-forced."""
    salt = hmac.digest(signer.seed, b"vera/arguments/v1\n" + encode_canonical(arguments), "sha256")
    return {"salt": keys.encode_base64url(salt), "value": arguments}


def build_receipt_draft(
    result: EnforcementResult, bundle: str, salted_arguments: Json, count: BallotCount | None = None
) -> Draft:
    request = result.request
    # A denied call's tool is any text that its caller chose. A started one must equal its approval.
    tool = request.tool if result.event == ReceiptEvent.STARTED else mask_leaks(request.tool)
    body: dict[str, Json] = {
        "event": str(result.event),
        "reason": str(result.reason),
        "caller": request.caller,
        "tool": escape_invisible(tool)[: limits.MAX_TOOL_NAME_CHARS],
        "arguments": compute_digest(salted_arguments),
        "bundle": bundle,
        "chain": result.chain,
        "use": result.started_receipt,
    }
    if result.event == ReceiptEvent.STARTED:
        # Without a nonce, two copies of a gate could sign identical receipts, and each would
        # treat the single logged receipt as its own.
        body["nonce"] = generate_nonce()
        if count is not None:
            body |= describe_counted_ballots(count)
    return Draft("announce", _get_chain_topic(result.chain), body)


def build_outcome_draft(started: Receipt, outcome: ReceiptEvent, reason: str) -> Draft:
    body: dict[str, Json] = {
        "event": str(outcome),
        "reason": str(reason),
        "caller": started.caller,
        "tool": started.tool,
        "arguments": started.arguments,
        "bundle": started.bundle,
        "chain": started.chain,
        "use": started.digest,
    }
    return Draft("announce", _get_chain_topic(started.chain), body)


def parse_receipt(envelope: Envelope, fields: Json) -> Receipt:
    body = parse_record_body(
        envelope, fields, _REQUIRED_FIELDS, "a receipt", optional=_STARTED_ONLY_FIELDS
    )
    if not _is_valid_body(body) or envelope.topic != _get_chain_topic(body["chain"]):
        raise_ill_formed("a receipt")
    return Receipt(
        digest=envelope.digest.hex(),
        enforcer=envelope.sender,
        ts=envelope.ts,
        line=envelope.line,
        event=ReceiptEvent(body["event"]),
        reason=body["reason"],
        caller=body["caller"],
        tool=body["tool"],
        arguments=body["arguments"],
        bundle=body["bundle"],
        chain=body["chain"],
        use=body["use"],
        nonce=body.get("nonce"),
        ballots=body.get("ballots"),
    )


def _get_chain_topic(chain: Sequence[str]) -> str:
    return get_receipt_topic(chain[-1] if chain else NO_CAPABILITY)


def _is_valid_body(body: Json) -> bool:
    event = body["event"]
    if event not in _EVENTS:
        return False
    if type(body["reason"]) is not str or type(body["tool"]) is not str:
        return False
    if body["caller"] is not None and not keys.is_key(body["caller"]):
        return False
    if not is_digest(body["arguments"]) or not is_digest(body["bundle"]):
        return False
    if type(body["chain"]) is not list or not all(map(is_digest, body["chain"])):
        return False
    has_valid_use = is_digest(body["use"]) if event in OUTCOMES else body["use"] is None
    if not has_valid_use:
        return False
    if event != ReceiptEvent.STARTED and not _STARTED_ONLY_FIELDS.isdisjoint(body):
        return False
    if "nonce" in body and not is_nonce(body["nonce"]):
        return False
    return has_valid_ballot_digests(body)
