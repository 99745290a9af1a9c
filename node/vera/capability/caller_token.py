"""The bearer token `KEY.EXPIRES.SIG`, which authenticates a caller to a gate."""

from functools import lru_cache

from vera.wire import keys
from vera.wire.signed_documents import encode_statement, is_signed_statement, sign_statement

_MAX_EXPIRY_DIGITS = 18


def sign_caller_token(signer: keys.Signer, audience: str, expires: int) -> str:
    """Return a token that the gate with the key `audience` accepts until the time `expires`."""
    signature = sign_statement(signer, _encode_token_statement(audience, str(expires)))
    return f"{signer.key}.{expires}.{signature}"


def verify_caller_token(token: str, audience: str, now: float) -> str | None:
    """Return the caller's key, or None if `token` is invalid, expired or for another gate."""
    key, expires = _verify_token_signature(token, audience)
    return key if now < expires else None


def _encode_token_statement(audience: str, expires_text: str) -> bytes:
    return encode_statement("vera/caller/v1", audience, expires_text)


@lru_cache(maxsize=1024)
def _verify_token_signature(token: str, audience: str) -> tuple[str | None, int]:
    """Return the key and the expiry time in `token`, or `(None, 0)` if it is invalid."""
    key, _, remainder = token.partition(".")
    expires_text, _, signature = remainder.partition(".")
    is_decimal = expires_text.isascii() and expires_text.isdigit()
    if not is_decimal or len(expires_text) > _MAX_EXPIRY_DIGITS:
        return None, 0
    if not is_signed_statement(key, _encode_token_statement(audience, expires_text), signature):
        return None, 0
    return key, int(expires_text)
