"""The two signed records: a batch of entries, and the key to a sender's batches. It does no IO."""

import hmac
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import batched

import orjson
from nacl import bindings
from nacl.exceptions import CryptoError

from vera import limits
from vera.activity.entries import Entry, is_entry
from vera.council.records import parse_record_body
from vera.errors import Invalid
from vera.text.formatting import format_timestamp
from vera.wire import encryption, keys
from vera.wire.canonical import Json
from vera.wire.envelope import Draft, Envelope
from vera.wire.signed_documents import encode_statement
from vera.wire.validators import build_record_topic, is_digest, is_timestamp, raise_ill_formed

_SCHEME = "vera/activity/v1"
_BATCH_FIELDS = {"council", "charter", "commitment", "first", "last", "box"}
_KEY_FIELDS = {"readers", "key"}
_NONCE_BYTES = bindings.crypto_aead_xchacha20poly1305_ietf_NPUBBYTES
# With base64, the nonce, the tag and the other fields, this fits in an envelope's body.
_MAX_COMPRESSED_BYTES = (limits.MAX_BODY_BYTES - 512) * 3 // 4


@dataclass(frozen=True, slots=True)
class Batch:
    sender: str
    council: str
    charter: str  # The digest of the charter whose members and viewers have the key.
    commitment: str  # Identifies the key.
    first_ms: int  # No entry's `ts` is outside this inclusive range.
    last_ms: int
    box: str


@dataclass(frozen=True, slots=True)
class KeyRecord:
    sender: str
    readers: list[str]
    encrypted_key: dict[str, Json]


def get_batch_topic(timestamp_ms: int) -> str:
    """The topic names the UTC day, so that the log's index selects a day's batches."""
    day, _, _ = format_timestamp(timestamp_ms).partition("T")
    return f"vera/activity/{day}"


def get_key_topic(charter_digest: str) -> str:
    return build_record_topic("activity-key", charter_digest)


def derive_batch_key(signer: keys.Signer, charter_digest: str) -> bytes:
    """Each charter has its own key, so a member that an amendment removes reads no later batch."""
    return hmac.digest(signer.seed, encode_statement(_SCHEME, "key", charter_digest), "sha256")


def compute_commitment(batch_key: bytes) -> str:
    return sha256(_SCHEME.encode() + batch_key).hexdigest()


def build_key_drafts(
    signer: keys.Signer, charter_digest: str, readers: Sequence[str]
) -> Iterator[Draft]:
    encoded_key = derive_batch_key(signer, charter_digest).hex()
    for group in batched(readers, limits.MAX_RECIPIENTS, strict=False):
        encrypted_key = encryption.encrypt_value(encoded_key, signer.key, group)
        body = {"readers": list(group), "key": encrypted_key}
        yield Draft("announce", get_key_topic(charter_digest), body)


def parse_key_record(envelope: Envelope, fields: Json) -> KeyRecord:
    body = parse_record_body(envelope, fields, _KEY_FIELDS, "an activity key")
    readers = body["readers"]
    if type(readers) is not list or not all(map(keys.is_key, readers)):
        raise_ill_formed("an activity key")
    return KeyRecord(envelope.sender, readers, body["key"])


def decrypt_batch_key(record: KeyRecord, reader: keys.Signer) -> bytes:
    """Raises `Invalid` unless `record` has a key for `reader`."""
    value = encryption.decrypt_value(record.encrypted_key, record.sender, record.readers, reader)
    if not is_digest(value):
        raise_ill_formed("an activity key")
    return bytes.fromhex(value)


def build_batch_drafts(
    signer: keys.Signer, council_id: str, charter_digest: str, entries: Sequence[Entry]
) -> Iterator[Draft]:
    """Yield the batches for `entries`, each with entries of one day, in their order."""
    batch_key = derive_batch_key(signer, charter_digest)
    associated_data = encode_statement(_SCHEME, signer.key, council_id, charter_digest)
    entries_by_day: dict[int, list[Entry]] = {}
    for entry in entries:
        entries_by_day.setdefault(entry["ts"] // limits.DAY_MS, []).append(entry)
    for day_entries in entries_by_day.values():
        for timestamps, compressed in _compress_entries(day_entries):
            nonce = os.urandom(_NONCE_BYTES)
            ciphertext = bindings.crypto_aead_xchacha20poly1305_ietf_encrypt(
                compressed, associated_data, nonce, batch_key
            )
            body = {
                "council": council_id,
                "charter": charter_digest,
                "commitment": compute_commitment(batch_key),
                "first": min(timestamps),
                "last": max(timestamps),
                "box": keys.encode_base64url(nonce + ciphertext),
            }
            yield Draft("announce", get_batch_topic(timestamps[0]), body)


def _compress_entries(entries: list[Entry]) -> Iterator[tuple[list[int], bytes]]:
    """Split `entries` until each part fits in a batch. Yield each part's timestamps and bytes."""
    plaintext = orjson.dumps(entries)
    if len(plaintext) <= limits.MAX_ACTIVITY_BATCH_BYTES:
        compressed = zlib.compress(plaintext)
        if len(compressed) <= _MAX_COMPRESSED_BYTES:
            yield [entry["ts"] for entry in entries], compressed
            return
    if len(entries) == 1:  # Only an edited spool has such an entry. It must not block the others.
        [entry] = entries
        lost_entry = {"id": os.urandom(8).hex(), "ts": entry["ts"], "lost": 1}
        yield from _compress_entries([lost_entry])
        return
    middle_index = len(entries) // 2
    yield from _compress_entries(entries[:middle_index])
    yield from _compress_entries(entries[middle_index:])


def parse_batch(envelope: Envelope, fields: Json) -> Batch:
    body = parse_record_body(envelope, fields, _BATCH_FIELDS, "a batch")
    first_ms, last_ms = body["first"], body["last"]
    is_valid = (
        all(is_digest(body[name]) for name in ("council", "charter", "commitment"))
        and type(body["box"]) is str
        and is_timestamp(first_ms)
        and is_timestamp(last_ms)
        and first_ms <= last_ms
        and first_ms // limits.DAY_MS == last_ms // limits.DAY_MS
        and envelope.topic == get_batch_topic(first_ms)
    )
    if not is_valid:
        raise_ill_formed("a batch")
    return Batch(
        envelope.sender,
        body["council"],
        body["charter"],
        body["commitment"],
        first_ms,
        last_ms,
        body["box"],
    )


def decrypt_batch(batch: Batch, batch_key: bytes) -> list[Entry]:
    """Return the entries of `batch`, or raise `Invalid` if any part of it is malformed."""
    associated_data = encode_statement(_SCHEME, batch.sender, batch.council, batch.charter)
    decompressor = zlib.decompressobj()
    try:
        box = keys.decode_base64url(batch.box)
        compressed = bindings.crypto_aead_xchacha20poly1305_ietf_decrypt(
            box[_NONCE_BYTES:], associated_data, box[:_NONCE_BYTES], batch_key
        )
        entries = orjson.loads(decompressor.decompress(compressed, limits.MAX_ACTIVITY_BATCH_BYTES))
        orjson.dumps(entries)  # It refuses nesting so deep that a renderer could not recurse.
    except CryptoError, ValueError, zlib.error, orjson.JSONEncodeError:
        raise Invalid("undecryptable", "the batch's `box` cannot be decoded") from None
    if not decompressor.eof or type(entries) is not list:
        raise_ill_formed("a batch")
    for entry in entries:
        if not is_entry(entry) or not batch.first_ms <= entry["ts"] <= batch.last_ms:
            raise_ill_formed("an entry of a batch")
    return entries
