"""Encrypts a secret key with a passphrase. See `spec/membership.md`, Locked keys."""

import os
import unicodedata

from nacl import bindings
from nacl.exceptions import CryptoError

from vera import limits
from vera.errors import Refused
from vera.wire import keys
from vera.wire.canonical import Json

_KDF_NAME = "argon2id13"
_SALT_BYTES = 16
_NONCE_BYTES = 24
_ENCRYPTION_KEY_BYTES = 32


def decrypt_seed(fields: Json, passphrase: str) -> bytes:
    """Decrypt a result of `encrypt_seed`. Raises `ValueError` if `fields` is malformed."""
    try:
        salt = keys.decode_base64url(fields["salt"])
        nonce = keys.decode_base64url(fields["nonce"])
        ciphertext = keys.decode_base64url(fields["box"])
        pass_count = fields["passes"]
        memory_bytes = fields["memory"]
        work_bytes = pass_count * memory_bytes
        if fields["kdf"] != _KDF_NAME or work_bytes > limits.MAX_ARGON2_WORK_BYTES:
            raise ValueError("unsupported key derivation parameters")
        encryption_key = _derive_encryption_key(passphrase, salt, pass_count, memory_bytes)
    except CryptoError, TypeError, KeyError, AttributeError:
        raise ValueError("a field is missing or has the wrong type") from None
    try:
        return bindings.crypto_secretbox_open(ciphertext, nonce, encryption_key)
    except CryptoError:
        raise Refused("the passphrase is wrong", kind="wrong_passphrase") from None


def encrypt_seed(seed: bytes, passphrase: str) -> dict[str, Json]:
    """Return the value of the `locked` field."""
    salt = os.urandom(_SALT_BYTES)
    nonce = os.urandom(_NONCE_BYTES)
    pass_count = limits.DEFAULT_ARGON2_PASSES
    memory_bytes = limits.DEFAULT_ARGON2_BYTES
    encryption_key = _derive_encryption_key(passphrase, salt, pass_count, memory_bytes)
    ciphertext = bindings.crypto_secretbox(seed, nonce, encryption_key)
    return {
        "kdf": _KDF_NAME,
        "passes": pass_count,
        "memory": memory_bytes,
        "salt": keys.encode_base64url(salt),
        "nonce": keys.encode_base64url(nonce),
        "box": keys.encode_base64url(ciphertext),
    }


def _derive_encryption_key(
    passphrase: str, salt: bytes, pass_count: int, memory_bytes: int
) -> bytes:
    # Keyboards differ in whether they produce composed or decomposed accents.
    password = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    algorithm = bindings.crypto_pwhash_ALG_ARGON2ID13
    return bindings.crypto_pwhash_alg(
        _ENCRYPTION_KEY_BYTES, password, salt, pass_count, memory_bytes, algorithm
    )
