"""Passkeys and their WebAuthn assertions (spec/passkeys.md)."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from vera_recount.crypto import (
    compute_sha256,
    decode_base64url,
    encode_base64url,
    is_valid_es256_signature,
    is_valid_rs256_signature,
    is_valid_signature,
)
from vera_recount.errors import CheckError, require
from vera_recount.shapes import JsonObject, ObjectShape, Shape, has_shape, require_shape
from vera_recount.strict_json import build_object

MAX_CREDENTIAL_ID_BYTES = 1023
MAX_ASSERTION_MEMBER_BYTES = 2048
MAX_HOST_LENGTH = 253
MAX_PORT = 65_535
MIN_MODULUS_BYTES = 256
MAX_MODULUS_BYTES = 512

_BASE64URL = re.compile("[A-Za-z0-9_-]+")
_ORIGIN = re.compile(
    r"(?P<scheme>https?)://(?P<host>(?:[a-z0-9-]{1,63}\.)*[a-z][a-z0-9-]{0,62})"
    r"(?::(?P<port>[1-9][0-9]{0,4}))?"
)
_DEFAULT_PORTS = {"https": 443, "http": 80}
# Authenticator data starts with the RP ID's hash, one byte of flags and a 4-byte counter.
_FLAGS_INDEX = 32
_MIN_AUTHENTICATOR_DATA_BYTES = 37
_REQUIRED_FLAGS = 0x01 | 0x04  # user present, user verified
_SIGNATURE_VERIFIERS: dict[str, Callable[[bytes, bytes, bytes], bool]] = {
    "ES256": is_valid_es256_signature,
    "EdDSA": is_valid_signature,
    "RS256": is_valid_rs256_signature,
}


@dataclass(frozen=True)
class Passkey:
    credential_id: str
    algorithm: str
    public_key: bytes
    origin: str
    rp_id: str


def _build_bytes_shape(max_bytes: int) -> Shape:
    """Return the shape of 1 to `max_bytes` bytes in canonical, unpadded base64url."""

    def is_encoded_bytes(value: Any) -> bool:
        # No encoding has a length of 1 modulo 4.
        if not has_shape(value, _BASE64URL) or len(value) % 4 == 1:
            return False
        data = decode_base64url(value)
        return len(data) <= max_bytes and encode_base64url(data) == value

    return is_encoded_bytes


_PASSKEY_SHAPE: ObjectShape = {
    "id": _build_bytes_shape(MAX_CREDENTIAL_ID_BYTES),
    "algorithm": tuple(_SIGNATURE_VERIFIERS),
    "public_key": _build_bytes_shape(MAX_MODULUS_BYTES),
    "origin": str,
    "rp_id": str,
}
ASSERTION_SHAPE: ObjectShape = {
    "credential": _build_bytes_shape(MAX_CREDENTIAL_ID_BYTES),
    "authenticator_data": _build_bytes_shape(MAX_ASSERTION_MEMBER_BYTES),
    "client_data": _build_bytes_shape(MAX_ASSERTION_MEMBER_BYTES),
    "signature": _build_bytes_shape(MAX_ASSERTION_MEMBER_BYTES),
}


def parse_passkey(fields: Any) -> Passkey:
    """Parse one item of a member's `passkeys`, or raise CheckError."""
    require_shape(fields, "a passkey", _PASSKEY_SHAPE)
    algorithm = fields["algorithm"]
    public_key = decode_base64url(fields["public_key"])
    require(
        _has_key_format(public_key, algorithm),
        f"a passkey's 'public_key' ({len(public_key)} bytes) is not in the format for {algorithm}",
    )
    host = _parse_origin_host(fields["origin"])
    require(
        f".{host}".endswith(f".{fields['rp_id']}"),
        "a passkey's 'rp_id' is neither the host of its 'origin' nor a parent domain of it",
    )
    return Passkey(fields["id"], algorithm, public_key, fields["origin"], fields["rp_id"])


def _has_key_format(public_key: bytes, algorithm: str) -> bool:
    if algorithm == "ES256":
        return len(public_key) == 65 and public_key[0] == 4  # an uncompressed point
    if algorithm == "EdDSA":
        return len(public_key) == 32
    return len(public_key) >= MIN_MODULUS_BYTES and public_key[0] != 0 and public_key[-1] % 2 == 1


def _parse_origin_host(origin: str) -> str:
    match = _ORIGIN.fullmatch(origin)
    if match is None or len(match["host"]) > MAX_HOST_LENGTH:
        raise CheckError("a passkey's 'origin' is not a scheme, a host name and an optional port")
    require(
        match["scheme"] == "https" or match["host"] == "localhost",
        "a passkey's 'origin' has the scheme http, but its host is not localhost",
    )
    if match["port"] is not None:
        port = int(match["port"])
        require(
            port <= MAX_PORT and port != _DEFAULT_PORTS[match["scheme"]],
            f"the port {port} of a passkey's 'origin' is the default or is above {MAX_PORT}",
        )
    return match["host"]


def is_valid_assertion(assertion: JsonObject, passkey: Passkey, challenge: bytes) -> bool:
    """Run steps 3 to 5 of "Passkey ballot". `assertion` must match ASSERTION_SHAPE."""
    client_data = decode_base64url(assertion["client_data"])
    if not _is_valid_client_data(client_data, passkey.origin, challenge):
        return False
    authenticator_data = decode_base64url(assertion["authenticator_data"])
    if not _is_valid_authenticator_data(authenticator_data, passkey.rp_id):
        return False
    message = authenticator_data + compute_sha256(client_data)
    signature = decode_base64url(assertion["signature"])
    return _SIGNATURE_VERIFIERS[passkey.algorithm](passkey.public_key, message, signature)


def _is_valid_client_data(client_data: bytes, origin: str, challenge: bytes) -> bool:
    try:
        # Given a str, `json.loads` rejects a byte order mark and detects no other encoding.
        fields = json.loads(
            client_data.decode(), object_pairs_hook=build_object, parse_constant=_reject_constant
        )
    except ValueError, CheckError:
        return False
    return (
        isinstance(fields, dict)
        and fields.get("type") == "webauthn.get"
        and fields.get("challenge") == encode_base64url(challenge)
        and fields.get("origin") == origin
        and fields.get("crossOrigin", False) is False
        and "topOrigin" not in fields
    )


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _is_valid_authenticator_data(authenticator_data: bytes, rp_id: str) -> bool:
    return (
        len(authenticator_data) >= _MIN_AUTHENTICATOR_DATA_BYTES
        and authenticator_data.startswith(compute_sha256(rp_id.encode()))
        and authenticator_data[_FLAGS_INDEX] & _REQUIRED_FLAGS == _REQUIRED_FLAGS
    )
