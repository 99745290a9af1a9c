"""The library's entry point: validate the caller's options, then verify the file."""

from collections.abc import Sequence
from typing import Any

from vera_recount.attestation import (
    VerificationOptions,
    build_attestation_report,
    verify_attestation,
)
from vera_recount.checkpoint import VerifierKey, parse_witness_key
from vera_recount.crypto import encode_canonical
from vera_recount.errors import CheckError, OptionError, Reason
from vera_recount.shapes import DIGEST, KEY, TIMESTAMP, JsonObject, has_shape
from vera_recount.strict_json import parse_json
from vera_recount.trail import TRAIL_KIND, build_trail_report, verify_trail

DEFAULT_MAX_AGE_MS = 86_400_000


def recount(
    content: bytes,
    council: str,
    *,
    at: int,
    rule: str | None = None,
    action: bytes | None = None,
    min_epoch: int = 0,
    max_age: int = DEFAULT_MAX_AGE_MS,
    relay: str | None = None,
    witnesses: Sequence[str] = (),
    quorum: int | None = None,
    gate: str | None = None,
) -> JsonObject:
    """Verify `content` as an attestation, or as a trail if `gate` is given, and return the report.

    The parameters are the inputs of spec/attestation.md. `at` and `max_age` are in milliseconds,
    and `action` is the JSON text of the expected value.

    Raises OptionError if an argument other than `content` is invalid. Invalid `content` gives a
    report whose `valid` is false.
    """
    if not has_shape(council, DIGEST):
        raise OptionError(f"the council id must be 64 lower-case hex digits, got {council!r}")
    if not has_shape(at, TIMESTAMP):
        raise OptionError(
            f"the time 'at' must be milliseconds from 0 to {TIMESTAMP[-1]}, got {at!r}"
        )
    for name, number in (("min_epoch", min_epoch), ("max_age", max_age)):
        if number < 0:
            raise OptionError(f"'{name}' must not be negative, got {number}")
    for name, key in (("relay", relay), ("gate", gate)):
        if key is not None and not has_shape(key, KEY):
            raise OptionError(f"the {name} key must be 32 bytes in base64url, got {key!r}")
    witness_keys = [parse_witness_key(text) for text in witnesses]
    options = VerificationOptions(
        council_id=council,
        time_ms=at,
        rule_name=rule,
        canonical_action_value=None if action is None else _canonicalize_action(action),
        min_epoch=min_epoch,
        max_age_ms=max_age,
        relay_key=relay,
        witnesses=witness_keys,
        witness_quorum=_resolve_quorum(quorum, witness_keys),
    )

    # The parameter `gate`, not the file's `kind`, selects the expected file type: a trail of a
    # denied proposal is valid too, and must not be accepted where an approval is expected.
    try:
        document = parse_json(content)
        if gate is not None:
            return build_trail_report(verify_trail(document, options, gate))
        _reject_trail(document)
        return build_attestation_report(verify_attestation(document, options), options)
    except CheckError as error:
        return build_failure_report(error.reason, str(error), is_trail=gate is not None)


def build_failure_report(reason: Reason, message: str, *, is_trail: bool = False) -> JsonObject:
    report: JsonObject = {"valid": False}
    if not is_trail:
        report.update(approved=False, expired=False, final=False)
    report["reason"] = reason.value
    report["detail"] = f"{message[0].upper()}{message[1:]}."
    return report


def _canonicalize_action(action_json: bytes) -> bytes:
    try:
        return encode_canonical(parse_json(action_json))
    except CheckError as error:
        raise OptionError(f"the action file is invalid: {error}") from None


def _resolve_quorum(quorum: int | None, witnesses: list[VerifierKey]) -> int:
    """Return the number of cosigners required: by default, a majority of the distinct keys."""
    key_count = len({witness.public_key for witness in witnesses})
    if quorum is None:
        return key_count // 2 + 1 if witnesses else 0
    if not 1 <= quorum <= key_count:
        raise OptionError(
            f"the quorum must be from 1 to the number of witnesses ({key_count}), got {quorum}"
        )
    return quorum


def _reject_trail(document: Any) -> None:
    if isinstance(document, dict) and document.get("kind") == TRAIL_KIND:
        raise CheckError("this is a trail, not an attestation; add --gate with the gate's key")
