"""Passkeys in a charter, and the verification of their WebAuthn assertions.

Every verifier must accept exactly the same assertions, so this module makes the checks of
`spec/passkeys.md` itself. It uses the `webauthn` package for keys and signatures.
"""

import json
import re
from dataclasses import asdict, dataclass
from hashlib import sha256
from typing import NoReturn

lazy from cryptography.exceptions import InvalidSignature
lazy from webauthn import helpers as webauthn_helpers
lazy from webauthn.helpers.cose import COSECRV, COSEKTY, COSEAlgorithmIdentifier
lazy from webauthn.helpers.decode_credential_public_key import (
    DecodedEC2PublicKey,
    DecodedRSAPublicKey,
)

from vera import limits
from vera.errors import Invalid
from vera.wire import keys
from vera.wire.canonical import Json
from vera.wire.validators import compute_digest, has_exact_fields, raise_ill_formed

ES256 = "ES256"
EDDSA = "EdDSA"
RS256 = "RS256"
COSE_ALGORITHMS = {ES256: -7, EDDSA: -8, RS256: -257}
RSA_EXPONENT = 65537

_PASSKEY_FIELDS = {"id", "algorithm", "public_key", "rp_id", "origin"}
_ASSERTION_FIELDS = {"credential", "authenticator_data", "client_data", "signature"}
_HOST_PATTERN = r"(?:[a-z0-9-]{1,63}\.)*[a-z][a-z0-9-]{0,62}"
_ORIGIN_PATTERN = re.compile(rf"(https?)://({_HOST_PATTERN})(?::([1-9][0-9]{{0,4}}))?")
_MAX_HOST_CHARS = 253
_MAX_PORT = 65535
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_MIN_AUTHENTICATOR_DATA_BYTES = 37
_FLAGS_INDEX = 32
_USER_PRESENT = 0x01
_USER_VERIFIED = 0x04
# It is longer than a ballot's challenge, which is a SHA-256 digest.
_SIGN_IN_PREFIX = b"vera/passkey-sign-in/not-a-ballot\n"


@dataclass(frozen=True, slots=True)
class Passkey:
    id: str  # the credential id, in base64url
    algorithm: str
    public_key: str  # in base64url: a SEC 1 point, an Ed25519 key or an RSA modulus
    rp_id: str
    origin: str

    @property
    def fingerprint(self) -> str:
        """The first 32 hex digits of the entry's digest, for people to compare."""
        return compute_digest(self.to_json())[:32]

    def to_json(self) -> dict[str, Json]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class Assertion:
    credential: str  # the credential id, in base64url
    authenticator_data: bytes
    client_data: bytes
    signature: bytes

    def to_json(self) -> dict[str, Json]:
        return {
            "credential": self.credential,
            "authenticator_data": keys.encode_base64url(self.authenticator_data),
            "client_data": keys.encode_base64url(self.client_data),
            "signature": keys.encode_base64url(self.signature),
        }


def get_origin_host(origin: Json) -> str | None:
    """Return the host of `origin`, or None if a charter cannot pin that origin."""
    match = _ORIGIN_PATTERN.fullmatch(origin) if type(origin) is str else None
    if match is None:
        return None
    scheme, host, port = match.groups()
    if scheme == "http" and host != "localhost":
        return None
    if port and (port == _DEFAULT_PORTS[scheme] or int(port) > _MAX_PORT):
        return None
    return host if len(host) <= _MAX_HOST_CHARS else None


def parse_passkey(fields: Json) -> Passkey:
    """Validate a charter's entry, or raise `Invalid` with the name of the invalid field."""
    if not has_exact_fields(fields, _PASSKEY_FIELDS):
        raise_ill_formed("a passkey")
    if not all(type(value) is str for value in fields.values()):
        raise_ill_formed("a passkey")
    passkey = Passkey(**fields)
    if _decode_bytes(passkey.id, limits.MAX_CREDENTIAL_ID_BYTES) is None:
        raise_ill_formed("a passkey's `id`")
    if passkey.algorithm not in COSE_ALGORITHMS:
        raise_ill_formed("a passkey's `algorithm`")
    if not _has_valid_public_key(passkey):
        raise_ill_formed("a passkey's `public_key`")
    host = get_origin_host(passkey.origin)
    if host is None:
        raise_ill_formed("a passkey's `origin`")
    if not f".{host}".endswith(f".{passkey.rp_id}"):
        raise_ill_formed("a passkey's `rp_id`")
    return passkey


def parse_assertion(fields: Json) -> Assertion:
    """Parse the `assertion` of a passkey ballot, or raise `Invalid`."""
    if not has_exact_fields(fields, _ASSERTION_FIELDS):
        raise_ill_formed("the assertion")
    max_bytes = limits.MAX_ASSERTION_FIELD_BYTES
    credential_id = _decode_bytes(fields["credential"], limits.MAX_CREDENTIAL_ID_BYTES)
    authenticator_data = _decode_bytes(fields["authenticator_data"], max_bytes)
    client_data = _decode_bytes(fields["client_data"], max_bytes)
    signature = _decode_bytes(fields["signature"], max_bytes)
    if not (credential_id and authenticator_data and client_data and signature):
        raise_ill_formed("the assertion")
    return Assertion(fields["credential"], authenticator_data, client_data, signature)


def parse_browser_assertion(credential: Json) -> Assertion:
    """Parse the JSON form of what `navigator.credentials.get` returns, or raise `Invalid`."""
    if type(credential) is not dict or type(credential.get("response")) is not dict:
        raise_ill_formed("the assertion")
    response = credential["response"]
    fields = {
        "credential": credential.get("id"),
        "authenticator_data": response.get("authenticatorData"),
        "client_data": response.get("clientDataJSON"),
        "signature": response.get("signature"),
    }
    return parse_assertion(fields)


def build_sign_in_challenge(nonce: bytes) -> bytes:
    """Return a challenge that ends with `nonce`, and that no ballot can have."""
    return _SIGN_IN_PREFIX + nonce


def verify_assertion(passkey: Passkey, assertion: Assertion, challenge: bytes) -> None:
    """Raise `Invalid` unless `passkey` signed `challenge` at its origin, for a verified user."""
    if assertion.credential != passkey.id:
        _raise_bad_assertion("is from another credential")
    check_client_data(assertion.client_data, "webauthn.get", challenge, passkey.origin)
    authenticator_data = assertion.authenticator_data
    if len(authenticator_data) < _MIN_AUTHENTICATOR_DATA_BYTES:
        _raise_bad_assertion("has truncated authenticator data")
    if not authenticator_data.startswith(sha256(passkey.rp_id.encode()).digest()):
        _raise_bad_assertion(f"is for another RP ID than {passkey.rp_id}")
    if not authenticator_data[_FLAGS_INDEX] & _USER_PRESENT:
        _raise_bad_assertion("was made without user presence")
    if not authenticator_data[_FLAGS_INDEX] & _USER_VERIFIED:
        _raise_bad_assertion("was made without user verification")
    signed_bytes = authenticator_data + sha256(assertion.client_data).digest()
    if not _is_signed(passkey, signed_bytes, assertion.signature):
        _raise_bad_assertion("has an invalid signature")


def check_client_data(content: bytes, expected_type: str, challenge: bytes, origin: str) -> None:
    """Raise `Invalid` unless a top-level page at `origin` made the request with `challenge`."""
    try:
        client_data = json.loads(
            content.decode(), object_pairs_hook=_build_object, parse_constant=_reject_constant
        )
    except ValueError, RecursionError:
        client_data = None
    if type(client_data) is not dict:
        _raise_bad_assertion("has client data that is not a JSON object with distinct keys")
    if client_data.get("type") != expected_type:
        _raise_bad_assertion(f"is not of the type {expected_type}")
    if client_data.get("challenge") != keys.encode_base64url(challenge):
        _raise_bad_assertion("is for another challenge")
    if client_data.get("origin") != origin:
        _raise_bad_assertion(f"is from another origin than {origin}")
    if client_data.get("crossOrigin", False) is not False or "topOrigin" in client_data:
        _raise_bad_assertion("is from a cross-origin frame")


def _is_signed(passkey: Passkey, message: bytes, signature: bytes) -> bool:
    if passkey.algorithm == EDDSA:
        # Ed25519 libraries differ on edge cases, so this uses the envelope's rules.
        return keys.is_signed(passkey.public_key, message, signature)
    key_bytes = keys.decode_base64url(passkey.public_key)
    algorithm = COSEAlgorithmIdentifier(COSE_ALGORITHMS[passkey.algorithm])
    decoded_key: DecodedEC2PublicKey | DecodedRSAPublicKey
    if passkey.algorithm == ES256:
        x, y = key_bytes[1:33], key_bytes[33:]
        decoded_key = DecodedEC2PublicKey(COSEKTY.EC2, algorithm, COSECRV.P256, x, y)
    else:
        exponent = RSA_EXPONENT.to_bytes(3)
        decoded_key = DecodedRSAPublicKey(COSEKTY.RSA, algorithm, key_bytes, exponent)
    try:
        webauthn_helpers.verify_signature(
            public_key=webauthn_helpers.decoded_public_key_to_cryptography(decoded_key),
            signature_alg=algorithm,
            signature=signature,
            data=message,
        )
    except InvalidSignature, ValueError:  # `ValueError`: the point is not on the curve
        return False
    return True


def _has_valid_public_key(passkey: Passkey) -> bool:
    key_bytes = _decode_bytes(passkey.public_key, 512)
    if key_bytes is None:
        return False
    if passkey.algorithm == ES256:
        return len(key_bytes) == 65 and key_bytes[0] == 4
    if passkey.algorithm == EDDSA:
        return len(key_bytes) == keys.KEY_BYTES
    return len(key_bytes) >= 256 and key_bytes[0] != 0 and key_bytes[-1] % 2 == 1


def _decode_bytes(value: Json, max_bytes: int) -> bytes | None:
    """Return None unless `value` is 1 to `max_bytes` bytes in canonical, unpadded base64url."""
    if type(value) is not str or len(value) > 2 * max_bytes:
        return None
    try:
        content = keys.decode_base64url(value)
    except ValueError:
        return None
    is_valid = 0 < len(content) <= max_bytes and keys.encode_base64url(content) == value
    return content if is_valid else None


def _build_object(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("an object repeats a key")
    return fields


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _raise_bad_assertion(explanation: str) -> NoReturn:
    raise Invalid("bad_assertion", f"the passkey's response {explanation}")
