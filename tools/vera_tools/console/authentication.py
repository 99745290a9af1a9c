"""Sign-in nonces and sessions. A client that has no passkey causes nothing to be stored."""

import hmac
import secrets
from dataclasses import dataclass

from vera import limits
from vera.council.passkeys import Passkey
from vera_tools.console.invitations import hash_token

_KEY_BYTES = 32
_RANDOM_BYTES = 16
_TIME_BYTES = 8
_SESSION_TOKEN_BYTES = 32


class NonceIssuer:
    """The nonce of a sign-in's challenge is random bytes, their expiry and a MAC of both."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(_KEY_BYTES)
        self._used_nonces: dict[bytes, int] = {}  # each with its expiry

    def issue_nonce(self, now: int) -> bytes:
        expires = now + limits.MAX_SIGN_IN_CHALLENGE_MS
        return self._append_mac(secrets.token_bytes(_RANDOM_BYTES) + expires.to_bytes(_TIME_BYTES))

    def consume_nonce(self, nonce: bytes, now: int) -> bool:
        """Return whether `nonce` is valid and unused. Call this after verifying its use."""
        payload = nonce[: _RANDOM_BYTES + _TIME_BYTES]
        if not hmac.compare_digest(nonce, self._append_mac(payload)):
            return False
        expires = int.from_bytes(payload[_RANDOM_BYTES:])
        if now >= expires or nonce in self._used_nonces:
            return False
        self._used_nonces = {
            used: expiry for used, expiry in self._used_nonces.items() if now < expiry
        }
        self._used_nonces[nonce] = expires
        return True

    def _append_mac(self, payload: bytes) -> bytes:
        return payload + hmac.digest(self._key, payload, "sha256")


@dataclass(frozen=True)
class _Session:
    passkey: Passkey
    expires: int


class SessionStore:
    """Sessions are kept in memory, so a restart ends all of them."""

    def __init__(self, lifetime_ms: int) -> None:
        self.lifetime_ms = lifetime_ms
        self._sessions: dict[str, _Session] = {}  # by token digest, oldest first

    def create_session(self, passkey: Passkey, now: int) -> str:
        """Return the new session's token. A passkey's oldest session ends at the limit."""
        sessions = {digest: item for digest, item in self._sessions.items() if now < item.expires}
        own_digests = [digest for digest, item in sessions.items() if item.passkey == passkey]
        if len(own_digests) >= limits.MAX_SESSIONS_PER_PASSKEY:
            del sessions[own_digests[0]]
        token = secrets.token_urlsafe(_SESSION_TOKEN_BYTES)
        sessions[hash_token(token)] = _Session(passkey, now + self.lifetime_ms)
        self._sessions = sessions
        return token

    def find_passkey(self, token: str, now: int) -> Passkey | None:
        session = self._sessions.get(hash_token(token))
        return session.passkey if session and now < session.expires else None

    def end_session(self, token: str) -> None:
        self._sessions.pop(hash_token(token), None)
