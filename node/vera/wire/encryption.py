"""Encrypts a body so that only its sender and recipients can read it. See `spec/private.md`."""

import math
import os
from collections.abc import Sequence
from hashlib import sha256

from nacl import bindings
from nacl.exceptions import CryptoError

from vera import limits
from vera.errors import InputError, Invalid
from vera.remedies import Remedy
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, parse_json
from vera.wire.signed_documents import encode_statement

SCHEME = "vera/private/v1"

_CONTENT_KEY_BYTES = 32
# Each content key encrypts exactly one body, so a constant nonce is safe.
_NONCE = bytes(bindings.crypto_aead_xchacha20poly1305_ietf_NPUBBYTES)


def parse_recipients(fields: dict[str, Json]) -> tuple[str, ...] | None:
    """Return the recipients in an envelope's `fields`, or None if it is not a private message."""
    body = fields["body"]
    if not isinstance(body, dict) or body.get("sealed") != SCHEME:
        return None
    recipients = fields.get("to")
    if not isinstance(recipients, list) or not 0 < len(recipients) <= limits.MAX_RECIPIENTS:
        return None
    if not all(map(keys.is_key, recipients)):
        return None
    return tuple(recipients)


def encrypt_body(body: Json, sender: str, recipients: Sequence[str]) -> dict[str, Json]:
    """Like `encrypt_value`, but raises `InputError` if the result does not fit in an envelope."""
    if not 0 < len(recipients) <= limits.MAX_RECIPIENTS:
        raise InputError(
            f"a private message must have from 1 to {limits.MAX_RECIPIENTS} recipients, "
            f"not {len(recipients)}"
        )
    encrypted_body = encrypt_value(body, sender, recipients)
    excess_bytes = len(encode_canonical(encrypted_body)) - limits.MAX_BODY_BYTES
    if excess_bytes > 0:
        plaintext_bytes = len(encode_canonical(body))
        # Base64 encodes 3 bytes of ciphertext as 4 characters.
        max_plaintext_bytes = plaintext_bytes - math.ceil(excess_bytes * 3 / 4)
        raise InputError(
            f"the body is {plaintext_bytes:,} bytes, and with encryption the limit is "
            f"about {max_plaintext_bytes:,}",
            Remedy.ATTACH_FILE,
        )
    return encrypted_body


def encrypt_value(value: Json, sender: str, recipients: Sequence[str]) -> dict[str, Json]:
    """Encrypt `value` under a new content key, which is wrapped for `recipients` and `sender`."""
    content_key = os.urandom(_CONTENT_KEY_BYTES)
    associated_data = encode_statement(SCHEME, sender, *recipients)
    ciphertext = bindings.crypto_aead_xchacha20poly1305_ietf_encrypt(
        encode_canonical(value), associated_data, _NONCE, content_key
    )
    reader_keys = [*recipients, sender]
    return {
        "sealed": SCHEME,
        "keys": [_wrap_content_key(content_key, reader_key) for reader_key in reader_keys],
        "commitment": _compute_commitment(content_key),
        "box": keys.encode_base64url(ciphertext),
    }


def decrypt_value(
    encrypted_value: dict[str, Json], sender: str, recipients: Sequence[str], reader: keys.Signer
) -> Json:
    """Decrypt the result of `encrypt_value` with the key of `reader`. Raises `Invalid`."""
    try:
        reader_index = [*recipients, sender].index(reader.key)
        wrapped_key = keys.decode_base64url(encrypted_value["keys"][reader_index])
        content_key = bindings.crypto_box_seal_open(
            wrapped_key, _derive_exchange_key(reader.key), reader.derive_exchange_secret()
        )
        # Without this check, one ciphertext could decrypt to a different value for each reader.
        if _compute_commitment(content_key) != encrypted_value["commitment"]:
            raise ValueError("the content key does not match `commitment`")
        ciphertext = keys.decode_base64url(encrypted_value["box"])
        associated_data = encode_statement(SCHEME, sender, *recipients)
        plaintext = bindings.crypto_aead_xchacha20poly1305_ietf_decrypt(
            ciphertext, associated_data, _NONCE, content_key
        )
    except CryptoError, ValueError, TypeError, LookupError, AttributeError:
        raise Invalid(
            "undecryptable", f"the value was not encrypted by this sender for {reader.key}"
        ) from None
    value = parse_json(plaintext)
    encode_canonical(value, depth=2)  # Enforces the nesting limit of an unencrypted body.
    return value


def validate_encryption_key(key: str) -> str:
    """Return `key`, or raise `InputError` if it is not a point in the curve's main subgroup.

    This detects most mistyped keys.
    """
    _derive_exchange_key(key)
    return key


def _wrap_content_key(content_key: bytes, reader_key: str) -> str:
    wrapped_key = bindings.crypto_box_seal(content_key, _derive_exchange_key(reader_key))
    return keys.encode_base64url(wrapped_key)


def _derive_exchange_key(key: str) -> bytes:
    """Convert the Ed25519 public key `key` to X25519."""
    try:
        return bindings.crypto_sign_ed25519_pk_to_curve25519(keys.decode_base64url(key))
    except CryptoError:
        raise InputError(f"{key} is not a usable key", "check it for a typing error") from None


def _compute_commitment(content_key: bytes) -> str:
    return sha256(SCHEME.encode() + content_key).hexdigest()
