"""The signed request with which a member has a team's console collect one passkey registration.

The console only carries the registration back. The member verifies it, and signs the amendment.
"""

import hashlib
import secrets
from dataclasses import asdict, dataclass, fields

from vera import limits
from vera.errors import Refused
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, to_safe_integer
from vera.wire.validators import has_exact_fields, is_digest, is_name

_SIGNATURE_CONTEXT = b"vera/passkey-invitation/1\n"
_TOKEN_BYTES = 16


@dataclass(frozen=True)
class Invitation:
    issuer: str  # the member's key
    council: str
    name: str
    domain: str
    origin: str
    token_digest: str
    expires: int

    @property
    def signed_bytes(self) -> bytes:
        return _SIGNATURE_CONTEXT + encode_canonical(asdict(self))

    @property
    def challenge(self) -> bytes:
        """The registration's challenge, which binds the passkey to every field."""
        return hashlib.sha256(self.signed_bytes).digest()


_DOCUMENT_FIELDS = {field.name for field in fields(Invitation)} | {"sig"}


def generate_token() -> str:
    return secrets.token_urlsafe(_TOKEN_BYTES)


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def sign_invitation(invitation: Invitation, signer: keys.Signer) -> dict[str, Json]:
    signature = signer.sign(invitation.signed_bytes)
    return asdict(invitation) | {"sig": keys.encode_base64url(signature)}


def verify_invitation(document: Json, origin: str, now: int) -> Invitation:
    """Check the signature, `origin` and the expiry. The caller checks the issuer's seat."""
    if not _is_well_formed(document):
        raise _build_refusal("is ill-formed")
    values = {name: value for name, value in document.items() if name != "sig"}
    invitation = Invitation(**values)
    signature = keys.decode_signature(document["sig"])
    if not keys.is_signed(invitation.issuer, invitation.signed_bytes, signature):
        raise _build_refusal("has an invalid signature")
    if invitation.origin != origin:
        raise _build_refusal(f"is for another origin than {origin}")
    if not 0 < invitation.expires - now <= limits.MAX_ENROLLMENT_MS + limits.MAX_CLOCK_SKEW_MS:
        raise _build_refusal("has expired, or the two machines' clocks differ")
    return invitation


def _is_well_formed(document: Json) -> bool:
    return (
        has_exact_fields(document, _DOCUMENT_FIELDS)
        and keys.is_key(document["issuer"])
        and is_digest(document["council"])
        and is_name(document["name"])
        and is_name(document["domain"])
        and isinstance(document["origin"], str)
        and is_digest(document["token_digest"])
        and to_safe_integer(document["expires"]) is not None
    )


def _build_refusal(reason: str) -> Refused:
    return Refused(f"the invitation {reason}", kind="bad_invitation")
