"""Signs and verifies permits (grants, revocations, invites and names) and invite receipts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from itertools import batched
from typing import NamedTuple, NoReturn

from vera import limits
from vera.errors import Invalid
from vera.text.formatting import MAX_TIMESTAMP_MS
from vera.trust.levels import LEVELS_BY_NAME, Level
from vera.wire import keys
from vera.wire.canonical import Json, to_safe_integer
from vera.wire.envelope import Draft, Envelope
from vera.wire.signed_documents import (
    encode_statement,
    is_signed_document,
    is_signed_statement,
    sign_document,
    sign_statement,
)

PERMITS_TOPIC = "vera/permit"
RECEIPT_TOPIC = "vera/admission"
TOPICS = (PERMITS_TOPIC, RECEIPT_TOPIC)

_PERMITS_PER_ENVELOPE = 64
# The `type` of an invite with `uses`. A node that does not implement `uses` ignores this type,
# whereas it would treat an `invite` as a grant without expiry.
_MULTI_USE_INVITE_TYPE = "multi-invite"


class PermitType(StrEnum):
    GRANT = "grant"
    REVOKE = "revoke"
    INVITE = "invite"
    NAME = "name"


# The JSON field that holds `Permit.subject`, for each permit type.
_SUBJECT_FIELDS: dict[str, str] = {
    PermitType.GRANT: "grantee",
    PermitType.REVOKE: "target",
    PermitType.INVITE: "key",
    PermitType.NAME: "key",
}


class Permit(NamedTuple):
    """The content of a permit. `trust.cache` stores the fields in this order."""

    type: str  # A `PermitType` value.
    issuer: str
    seq: int
    subject: str  # For an invite, the public key of its secret.
    level: int = Level.OBSERVER
    not_after: float | None = None
    relay: str | None = None  # For an invite, the key of the only relay that can redeem it.
    name: str = ""  # For a name or an invite. `resolve_names` checks its syntax.
    # The remaining fields are 0 unless the permit is a multi-use invite.
    uses: int = 0
    key_lifetime_ms: int = 0  # How long after its redemption a key loses its level.
    name_offset: int = 0  # Use number `n` has the name `{name}-{name_offset + n}`.


class InviteReceipt(NamedTuple):
    """A relay's statement that `member` redeemed `invite`, with the signatures of both verified.

    `trust.cache` stores the fields in this order.
    """

    relay: str
    invite: str
    member: str
    redeemed_at_ms: int  # The time of the redemption in milliseconds, according to the relay.
    use: int = 1  # Which use of a multi-use invite the relay assigned, from 1. 0 if malformed.


def sign_permit(signer: keys.Signer, permit: Permit, now_ms: int) -> dict[str, Json]:
    fields: dict[str, Json] = {
        "v": 1,
        "type": str(permit.type),
        "issuer": permit.issuer,
        "seq": permit.seq,
        "issuedAt": now_ms,
        "notAfter": permit.not_after,
        _SUBJECT_FIELDS[permit.type]: permit.subject,
    }
    if permit.type in (PermitType.GRANT, PermitType.INVITE):
        fields["level"] = str(Level(permit.level))
    if permit.type == PermitType.INVITE:
        fields["relay"] = permit.relay
    if permit.name:
        fields["name"] = permit.name
    if permit.uses:
        fields["type"] = _MULTI_USE_INVITE_TYPE
        fields["uses"] = permit.uses
        fields["keyLifetime"] = permit.key_lifetime_ms
        fields["nameOffset"] = permit.name_offset
    return sign_document(signer, fields)


def verify_permit(document: Json) -> Permit:
    """Verify the format and the signature of `document`. Raises `Invalid`.

    This does not check the issuer's authority; `resolve_trust` does. The order of the checks
    determines the error kind, which the conformance vectors specify.
    """
    if not isinstance(document, dict):
        raise Invalid("not_an_object", "a permit must be a JSON object")
    if to_safe_integer(document.get("v")) != 1:
        _raise_invalid_permit("bad_version", "`v` is not 1")
    is_multi_use = document.get("type") == _MULTI_USE_INVITE_TYPE
    permit_type = PermitType.INVITE if is_multi_use else document.get("type")
    if not isinstance(permit_type, str) or permit_type not in _SUBJECT_FIELDS:
        _raise_invalid_permit(
            "bad_type", "`type` is not grant, revoke, invite, multi-invite or name"
        )
    issuer = document.get("issuer")
    if not keys.is_key(issuer):
        _raise_invalid_permit("no_issuer", "`issuer` is not a key")
    if not isinstance(document.get("sig"), str):
        _raise_invalid_permit("no_sig", "`sig` is not a string")
    seq = to_safe_integer(document.get("seq"))
    if seq is None or seq < 1:
        _raise_invalid_permit("bad_seq", "`seq` is not a positive integer")
    if type(document.get("issuedAt")) not in (int, float):
        _raise_invalid_permit("bad_issuedAt", "`issuedAt` is not a number")
    not_after = _parse_not_after(document.get("notAfter"))

    has_level = permit_type in (PermitType.GRANT, PermitType.INVITE)
    level = _parse_level(document.get("level")) if has_level else Level.OBSERVER
    subject_field = _SUBJECT_FIELDS[permit_type]
    subject = document.get(subject_field)
    if not keys.is_key(subject):
        _raise_invalid_permit(f"no_{subject_field}", f"`{subject_field}` is not a key")
    if subject == issuer and has_level:
        _raise_invalid_permit("self_grant", f"`{subject_field}` equals `issuer`")
    relay_key = None
    if permit_type == PermitType.INVITE:
        relay_key = document.get("relay")
        if not keys.is_key(relay_key) or level is Level.ADMIN or not_after is None:
            _raise_invalid_permit(
                "bad_invite", "an invite requires `relay`, `notAfter` and a `level` below admin"
            )
    name = _parse_name(document.get("name"), permit_type)
    use_fields = _parse_use_fields(document) if is_multi_use else (0, 0, 0)

    if not is_signed_document(issuer, document):
        _raise_invalid_permit("bad_sig", f"`sig` is not a valid signature by {issuer}")
    return Permit(permit_type, issuer, seq, subject, level, not_after, relay_key, name, *use_fields)


def filter_valid_permits(documents: Sequence[Json]) -> Iterator[Permit]:
    for document in documents:
        with suppress(Invalid):
            yield verify_permit(document)


def build_permit_drafts(documents: Sequence[Json]) -> list[Draft]:
    batches = batched(documents, _PERMITS_PER_ENVELOPE, strict=False)
    return [Draft("announce", PERMITS_TOPIC, {"permits": list(batch)}) for batch in batches]


def sign_redemption(secret: keys.Signer, member: keys.Signer, relay_key: str) -> dict[str, Json]:
    """Build the request that redeems an invite.

    It proves possession of `secret` without disclosing it.
    """
    statement = _encode_redemption_statement(relay_key, secret.key, member.key)
    return {
        "invite": secret.key,
        "member": member.key,
        "proof": sign_statement(secret, statement),
        "consent": sign_statement(member, statement),
    }


def verify_redemption(body: Json, relay_key: str, redeemed_at_ms: int) -> InviteReceipt:
    """Verify both signatures in a result of `sign_redemption`. Raises `Invalid`."""
    if not isinstance(body, dict):
        raise Invalid("bad_redemption", "a redemption must be a JSON object")
    invite_key = body.get("invite")
    member_key = body.get("member")
    if not keys.is_key(invite_key) or not keys.is_key(member_key):
        raise Invalid("bad_redemption", "`invite` or `member` is not a key")
    statement = _encode_redemption_statement(relay_key, invite_key, member_key)
    if not is_signed_statement(invite_key, statement, body.get("proof")):
        raise Invalid("bad_redemption", "`proof` is not a valid signature by the invite's key")
    if not is_signed_statement(member_key, statement, body.get("consent")):
        raise Invalid("bad_redemption", "`consent` is not a valid signature by the member's key")
    return InviteReceipt(relay_key, invite_key, member_key, redeemed_at_ms)


def read_permit_records(envelope: Envelope) -> Iterator[Permit | InviteReceipt]:
    """Yield the valid permits or the valid receipt in `envelope`, and ignore anything else."""
    if envelope.topic == RECEIPT_TOPIC:
        body = envelope.fields["body"]
        with suppress(Invalid):
            receipt = verify_redemption(body, envelope.sender, envelope.ts)
            yield receipt._replace(use=to_safe_integer(body.get("use", 1)) or 0)
    else:
        yield from filter_valid_permits(read_permit_documents(envelope))


def read_permit_documents(envelope: Envelope) -> list[Json]:
    """Return the unverified entries of `permits` in the body of `envelope`."""
    body = envelope.fields["body"]
    documents = body.get("permits") if isinstance(body, dict) else None
    return documents if isinstance(documents, list) else []


def _parse_not_after(value: Json) -> float | None:
    if value is None:
        return None
    if type(value) not in (int, float):
        _raise_invalid_permit("bad_notAfter", "`notAfter` is neither a number nor null")
    # Clamping keeps the value within the range of dates that can be formatted.
    clamped_ms: float = max(-1, min(value, MAX_TIMESTAMP_MS))
    return clamped_ms


def _parse_name(value: Json, permit_type: str) -> str:
    if value is None or permit_type not in (PermitType.NAME, PermitType.INVITE):
        return ""
    is_well_formed = isinstance(value, str) and len(value) <= limits.MAX_NAME_CHARS
    if not is_well_formed and permit_type == PermitType.NAME:
        problem = f"`name` is not a string of at most {limits.MAX_NAME_CHARS} characters"
        _raise_invalid_permit("bad_name", problem)
    # An invite stays valid without its name, as it is for a node that does not implement names.
    return str(value) if is_well_formed else ""


def _parse_use_fields(document: dict[str, Json]) -> tuple[int, int, int]:
    uses = to_safe_integer(document.get("uses")) or 0
    key_lifetime_ms = to_safe_integer(document.get("keyLifetime")) or 0
    name_offset = to_safe_integer(document.get("nameOffset"))
    if not 1 <= uses <= limits.MAX_INVITE_USES:
        _raise_invalid_permit("bad_invite", f"`uses` is not from 1 to {limits.MAX_INVITE_USES}")
    if key_lifetime_ms < 1:
        _raise_invalid_permit("bad_invite", "`keyLifetime` is not a positive integer")
    if name_offset is None or name_offset < 0:
        _raise_invalid_permit("bad_invite", "`nameOffset` is not a non-negative integer")
    return uses, key_lifetime_ms, name_offset


def _parse_level(value: Json) -> Level:
    if not isinstance(value, str) or value not in LEVELS_BY_NAME:
        _raise_invalid_permit("bad_level", f"`level` is not one of {', '.join(LEVELS_BY_NAME)}")
    return LEVELS_BY_NAME[value]


def _encode_redemption_statement(relay_key: str, invite_key: str, member_key: str) -> bytes:
    return encode_statement("vera/redeem/v1", relay_key, invite_key, member_key)


def _raise_invalid_permit(kind: str, problem: str) -> NoReturn:
    raise Invalid(kind, f"the permit is invalid ({kind}): {problem}")
