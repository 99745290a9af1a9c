"""Idempotency keys, stored in the `intents` table: a repeated post signs no second envelope."""

import hmac
from dataclasses import dataclass

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json, encode_canonical
from vera.wire.envelope import Envelope
from vera.wire.strict_json import validate_json

_HASH_PREFIX = b"vera/intent/v1\n"


@dataclass(frozen=True)
class IdempotencyKey:
    node_directory: NodeDirectory
    key: str
    request_hash: bytes  # An HMAC, because the request may contain a private message.

    @classmethod
    def from_request(cls, node_directory: NodeDirectory, key: str, request: Json) -> IdempotencyKey:
        key_length = len(validate_json(key, "the idempotency key"))
        if not 1 <= key_length <= limits.MAX_IDEMPOTENCY_KEY_CHARS:
            raise InputError(
                f"an idempotency key must have 1 to {limits.MAX_IDEMPOTENCY_KEY_CHARS} characters, "
                f"not {key_length:,}"
            )
        encoded_request = _HASH_PREFIX + encode_canonical(request)
        request_hash = hmac.digest(node_directory.signer.seed, encoded_request, "sha256")
        return cls(node_directory, key, request_hash)

    def find_envelope(self) -> Envelope | None:
        """Return the envelope that was signed for this key, if the log contains it.

        Raises `InputError` if that envelope was signed for a different request.
        """
        query = "SELECT content, digest FROM intents WHERE key = ?"
        rows = self.node_directory.state.fetch_rows(query, self.key)
        if not rows:
            return None
        stored_hash, digest = rows[0]
        envelope = self.node_directory.lookup.find_envelope(digest.hex())
        if envelope is None and (erased := self.node_directory.lookup.find_tombstone(digest.hex())):
            message = f"the idempotency key belongs to message {erased.id}, which was erased"
            raise InputError(message, "use a new key for each message", kind="erased")
        if envelope and stored_hash != self.request_hash:
            raise InputError(
                f"the idempotency key was already used for another message, {envelope.id}",
                "use a new key for each message",
                kind="idempotency_conflict",
            )
        return envelope

    def save_envelope(self, envelope: Envelope) -> None:
        """Associate `envelope` with this key, and delete expired keys.

        Call this before appending `envelope`, so that no crash leaves it in the log without a key.
        """
        now = get_time_ms()
        oldest_valid_time = now - limits.MAX_IDEMPOTENCY_KEY_AGE_MS
        row = (self.key, self.request_hash, envelope.digest, now)
        with self.node_directory.state.begin_transaction() as database:
            database.execute("DELETE FROM intents WHERE at < ?", (oldest_valid_time,))
            database.execute("REPLACE INTO intents VALUES (?, ?, ?, ?)", row)
