"""Canonical JSON (RFC 8785), SHA-256 digests and signatures."""

import base64
import hashlib
from collections.abc import Collection
from typing import Any

import rfc8785
from nacl.exceptions import BadSignatureError
from nacl.signing import VerifyKey
lazy from cryptography.exceptions import InvalidSignature
lazy from cryptography.hazmat.primitives import hashes
lazy from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from vera_recount.shapes import SIGNATURE, has_shape

RSA_EXPONENT = 65_537


def encode_canonical(value: Any, *, exclude: Collection[str] = ()) -> bytes:
    """Return the canonical form of `value`, without the top-level members named in `exclude`."""
    if exclude:
        value = {name: member for name, member in value.items() if name not in exclude}
    return rfc8785.dumps(value)


def compute_sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def compute_digest(value: Any) -> str:
    """Return the hexadecimal SHA-256 of the canonical form: `H(value)` in the specification."""
    return compute_sha256(encode_canonical(value)).hex()


def encode_base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data, padded=False).decode()


def decode_base64url(text: str) -> bytes:
    return base64.urlsafe_b64decode(text, padded=False)


def is_valid_signature(public_key: bytes, message: bytes, signature: bytes) -> bool:
    """Check an Ed25519 signature."""
    try:
        VerifyKey(public_key).verify(message, signature)
    except BadSignatureError, ValueError:
        return False
    return True


def is_valid_es256_signature(point: bytes, message: bytes, signature: bytes) -> bool:
    """Check a DER-encoded ECDSA signature. A `point` that is not on P-256 has no valid one."""
    try:
        public_key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
        public_key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature, ValueError:
        return False
    return True


def is_valid_rs256_signature(modulus: bytes, message: bytes, signature: bytes) -> bool:
    """Check an RSASSA-PKCS1-v1_5 signature, which must be as long as the big-endian `modulus`."""
    if len(signature) != len(modulus):
        return False
    try:
        public_key = rsa.RSAPublicNumbers(RSA_EXPONENT, int.from_bytes(modulus)).public_key()
        public_key.verify(signature, message, padding.PKCS1v15(), hashes.SHA256())
    except InvalidSignature, ValueError:
        return False
    return True


def is_signed_by(key: str, message: bytes, signature: Any) -> bool:
    """Check a base64url signature. `key` must match the shape KEY; `signature` may be any value."""
    if not has_shape(signature, SIGNATURE):
        return False
    return is_valid_signature(decode_base64url(key), message, decode_base64url(signature))
