"""Ed25519 keys and signatures, and their canonical base64url encoding."""

import base64
import binascii
import os
import re
from functools import lru_cache
from typing import TypeGuard

from nacl import bindings
from nacl.exceptions import BadSignatureError

KEY_BYTES = 32
SIGNATURE_BYTES = 64

_SIGNATURE_CHARS = 86
# The unused bits of the last character must be zero, so that each key has exactly one encoding.
_KEY_PATTERN = re.compile(r"[A-Za-z0-9_-]{42}[AEIMQUYcgkosw048]")
_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def encode_base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data, padded=False).decode()


def decode_base64url(text: str) -> bytes:
    """Decode base64url leniently. The caller validates `text` if it must be canonical."""
    # `base64.urlsafe_b64decode` would emit a warning for input that contains `+` or `/`.
    return binascii.a2b_base64(text.encode().translate(_TO_STANDARD_ALPHABET), padded=False)


def is_key(value: object) -> TypeGuard[str]:
    """Return whether `value` is 32 bytes in canonical, unpadded base64url."""
    return isinstance(value, str) and _KEY_PATTERN.fullmatch(value) is not None


def abbreviate_key(key: str) -> str:
    return key[:8]


def decode_signature(value: object) -> bytes | None:
    """Decode `value`, or return None unless it is 64 bytes in canonical, unpadded base64url."""
    if not isinstance(value, str) or len(value) != _SIGNATURE_CHARS:
        return None
    try:
        return binascii.a2b_base64(
            value,
            alphabet=binascii.URLSAFE_BASE64_ALPHABET,
            strict_mode=True,
            padded=False,
            canonical=True,
        )
    except ValueError:
        return None


_decode_key_cached = lru_cache(maxsize=4096)(decode_base64url)


def is_signed(key: str, message: bytes, signature: bytes | None) -> bool:
    """Verify `signature` with libsodium, which rejects small-order keys and malleable encodings."""
    public_key = _decode_key_cached(key)
    if signature is None or len(signature) != SIGNATURE_BYTES or len(public_key) != KEY_BYTES:
        return False
    try:
        bindings.crypto_sign_open(signature + message, public_key)
    except BadSignatureError:
        return False
    return True


class Signer:
    """An Ed25519 key pair. Its `repr` contains only the public key."""

    def __init__(self, seed: bytes | None = None) -> None:
        self.seed = os.urandom(KEY_BYTES) if seed is None else seed
        public_key, self._secret_key = bindings.crypto_sign_seed_keypair(self.seed)
        self.key = encode_base64url(public_key)

    def sign(self, message: bytes) -> bytes:
        return bindings.crypto_sign(message, self._secret_key)[:SIGNATURE_BYTES]

    def derive_exchange_secret(self) -> bytes:
        """Convert the secret key to X25519."""
        return bindings.crypto_sign_ed25519_sk_to_curve25519(self._secret_key)

    def __repr__(self) -> str:
        return f"Signer({self.key})"
