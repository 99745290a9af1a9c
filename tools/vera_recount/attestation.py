"""The checks of an attestation, and its report (spec/attestation.md, "Verifying")."""

from dataclasses import dataclass
from typing import Any

from vera_recount.ballot import parse_ballots
from vera_recount.charter import Charter, parse_charter
from vera_recount.checkpoint import VerifierKey, count_cosigners
from vera_recount.crypto import compute_digest, encode_canonical, is_signed_by
from vera_recount.errors import CheckError, Reason, override_reason, require
from vera_recount.inclusion import verify_inclusion
from vera_recount.proposal import Action, Proposal, parse_action, parse_proposal
from vera_recount.shapes import KEY, TIMESTAMP, JsonObject, ObjectShape, has_shape, require_shape
from vera_recount.tally import MAX_CLOCK_SKEW_MS, StalenessReason, Tally

# A member with the shape `object` is validated by a later check, which has its own reason.
_AMENDMENT_SHAPE: ObjectShape = {"proposal": object, "action": object, "ballots": list}
_ATTESTATION_SHAPE: ObjectShape = {
    "v": 1,
    "kind": "vera/attestation",
    "council": object,
    "charter": object,
    "amendments": list,
    "proposal": object,
    "action": object,
    "ballots": list,
    "result": object,
    "inclusion": object,
    "sealer": KEY,
    "sealed_at": TIMESTAMP,
    "sig": object,
}
_STALENESS_DESCRIPTIONS = {
    StalenessReason.PROPOSAL_EXPIRED: "the proposal has expired",
    StalenessReason.TOO_OLD: "its ballots are too old",
    StalenessReason.FUTURE_DATE: "its ballots are dated in the future",
}


@dataclass(frozen=True)
class VerificationOptions:
    """What the caller requires of an attestation. None means that any value is accepted."""

    council_id: str
    time_ms: int
    rule_name: str | None
    canonical_action_value: bytes | None
    min_epoch: int
    max_age_ms: int
    relay_key: str | None
    witnesses: list[VerifierKey]
    witness_quorum: int


@dataclass(frozen=True)
class Attestation:
    """An attestation that has passed every check. It may record a denial."""

    tally: Tally
    action: Action | None  # None if it is private and not disclosed
    sealer: str
    sealed_at: int


def verify_attestation(document: Any, options: VerificationOptions) -> Attestation:
    """Run the checks in the specification's order, and raise CheckError at the first failure."""
    require_shape(document, "the attestation", _ATTESTATION_SHAPE)
    sealer = document["sealer"]
    sealed_bytes = encode_canonical(document, exclude=("action", "sig"))
    require(
        is_signed_by(sealer, sealed_bytes, document["sig"]),
        f"the attestation's 'sig' is not a signature of its sealer, {sealer}",
        Reason.BAD_SEAL,
    )
    charter = _resolve_charter(document, options.council_id)
    with override_reason(Reason.BAD_PROPOSAL):
        proposal = parse_proposal(document["proposal"], options.council_id, charter)
    require(
        _is_authorized_sealer(sealer, charter, proposal, document["action"]),
        f"the sealer {sealer} is not listed in the charter",
        Reason.UNKNOWN_SEALER,
    )
    with override_reason(Reason.BAD_BALLOT):
        ballots = parse_ballots(document["ballots"], options.council_id, charter)
    with override_reason(Reason.BAD_ACTION):
        action = parse_action(document["action"], proposal, charter)
    tally = Tally(charter, proposal, ballots)
    _check_stated_result(document["result"], tally)
    _check_inclusion(document, options)
    _check_epoch_and_rule(tally, options)
    _check_action_value(action, options)
    sealed_at = document["sealed_at"]
    require(
        sealed_at <= options.time_ms + MAX_CLOCK_SKEW_MS,
        f"'sealed_at' is {sealed_at}, more than {MAX_CLOCK_SKEW_MS} ms after {options.time_ms}",
        Reason.FUTURE_DATE,
    )
    return Attestation(tally, action, sealer, sealed_at)


def _is_authorized_sealer(sealer: str, charter: Charter, proposal: Proposal, action: Any) -> bool:
    """`action` is not validated yet. A forged one fails the later check `bad_action`."""
    if sealer in charter.listed_keys:
        return True
    if not charter.has_wildcard:
        return False
    if sealer == proposal.proposer:
        return True
    if proposal.is_private or not isinstance(action, dict):
        return False
    value = action.get("value")
    return isinstance(value, dict) and value.get("gate") == sealer


def _resolve_charter(document: JsonObject, council_id: str) -> Charter:
    """Return the charter that results from the first charter and the amendments."""
    require(
        document["council"] == council_id and compute_digest(document["charter"]) == council_id,
        f"'council' or the digest of 'charter' is not the expected id {council_id}",
        Reason.WRONG_COUNCIL,
    )
    with override_reason(Reason.BAD_CHARTER):
        charter = parse_charter(document["charter"])
    with override_reason(Reason.BAD_AMENDMENT):
        for amendment in document["amendments"]:
            charter = _apply_amendment(amendment, council_id, charter)
    return charter


def _apply_amendment(amendment: Any, council_id: str, charter: Charter) -> Charter:
    description = f"the amendment of epoch {charter.epoch}"
    require_shape(amendment, description, _AMENDMENT_SHAPE)
    proposal = parse_proposal(amendment["proposal"], council_id, charter)
    require(proposal.is_amendment, f"{description} has a 'rule' other than 'amend'")
    action = parse_action(amendment["action"], proposal, charter)
    assert action is not None  # `parse_proposal` rejects a private amendment.
    ballots = parse_ballots(amendment["ballots"], council_id, charter)
    result = Tally(charter, proposal, ballots).result
    require(result.is_approved, f"{description} is not approved ({result.reason})")
    return parse_charter(action.value, parent=charter)


def _check_stated_result(stated_result: Any, tally: Tally) -> None:
    expected_result = build_result_fields(tally) | {"reason": tally.result.reason.value}
    require(
        has_shape(stated_result, expected_result),
        f"'result' differs from the recount, which gives {tally.result.reason} "
        f"with {tally.result.approval_count} approvals of {tally.electorate_size}",
        Reason.RESULT_MISMATCH,
    )


def _check_inclusion(document: JsonObject, options: VerificationOptions) -> None:
    if document["inclusion"] is None:
        if options.relay_key is not None or options.witnesses:
            raise CheckError("the attestation has no inclusion proofs", Reason.NOT_LOGGED)
        return
    with override_reason(Reason.BAD_INCLUSION):
        envelopes = [document["proposal"], *document["ballots"]]
        checkpoint = verify_inclusion(document["inclusion"], envelopes)
        cosigner_count = count_cosigners(checkpoint, options.witnesses)
    require(
        options.relay_key is None or checkpoint.relay_key == options.relay_key,
        f"the checkpoint's relay is {checkpoint.relay_key}; expected {options.relay_key}",
        Reason.NOT_LOGGED,
    )
    require(
        cosigner_count >= options.witness_quorum,
        f"{cosigner_count} witnesses have cosigned; the quorum is {options.witness_quorum}",
        Reason.NOT_WITNESSED,
    )


def _check_epoch_and_rule(tally: Tally, options: VerificationOptions) -> None:
    charter = tally.charter
    require(
        charter.epoch >= options.min_epoch,
        f"the charter's epoch is {charter.epoch}; the minimum is {options.min_epoch}",
        Reason.OLD_EPOCH,
    )
    expected_rule_name = options.rule_name
    if expected_rule_name is None:
        require(
            len(charter.rules) == 1,
            f"the charter has {len(charter.rules)} rules; name one with --rule",
            Reason.RULE_REQUIRED,
        )
        [expected_rule_name] = charter.rules
    require(
        tally.proposal.rule_name == expected_rule_name,
        "the proposal's 'rule' is not the expected rule",
        Reason.WRONG_RULE,
    )


def _check_action_value(action: Action | None, options: VerificationOptions) -> None:
    if options.canonical_action_value is None:
        return
    if action is None:
        raise CheckError("the action is private and not disclosed", Reason.ACTION_UNDISCLOSED)
    require(
        encode_canonical(action.value) == options.canonical_action_value,
        "the action's 'value' is not the expected value",
        Reason.WRONG_ACTION,
    )


def build_result_fields(tally: Tally) -> JsonObject:
    return {
        "approved": tally.result.is_approved,
        "approvals": tally.result.approval_count,
        "electorate_size": tally.electorate_size,
    }


def build_proposal_fields(tally: Tally) -> JsonObject:
    return {
        "proposal": tally.proposal.digest,
        "rule": tally.proposal.rule_name,
        "epoch": tally.charter.epoch,
    }


def format_result(tally: Tally) -> str:
    """Return a sentence that describes the result, without a final period."""
    result = tally.result
    approvals = f"with approvals from {result.approval_count} of {tally.electorate_size} members"
    if result.is_approved:
        return f"Approved {approvals}"
    return f"Not approved ({result.reason}), {approvals}"


def build_attestation_report(attestation: Attestation, options: VerificationOptions) -> JsonObject:
    tally = attestation.tally
    reason = tally.result.reason.value
    detail = format_result(tally)
    if tally.result.is_approved:
        staleness_reason = tally.get_staleness_reason(options.time_ms, options.max_age_ms)
        is_expired = staleness_reason is not None
        if staleness_reason is not None:
            reason = staleness_reason.value
            detail += f", but {_STALENESS_DESCRIPTIONS[staleness_reason]}"
    else:
        is_seal_too_old = attestation.sealed_at < options.time_ms - options.max_age_ms
        is_expired = is_seal_too_old or options.time_ms > tally.proposal.expires_at
    return {
        "valid": True,
        "expired": is_expired,
        "final": tally.is_final,
        "reason": reason,
        "detail": f"{detail}.",
        **build_proposal_fields(tally),
        **build_result_fields(tally),
    }
