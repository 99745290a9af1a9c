"""The signed envelope of agent-commons/1, with vera's `prev` chain. See `spec/envelope.md`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from operator import itemgetter

from vera import limits
from vera.errors import InputError, Invalid
from vera.remedies import Remedy
from vera.text.escaping import quote_untrusted
from vera.text.formatting import MAX_TIMESTAMP_MS
from vera.wire import encryption, keys, proof_of_work
from vera.wire.canonical import (
    MAX_SAFE_INTEGER,
    Json,
    can_encode_sorted,
    encode_canonical,
    encode_javascript_order,
    encode_sorted,
    parse_json,
    to_safe_integer,
)
from vera.wire.strict_json import validate_json

TYPES = ("hello", "announce", "offer", "request", "reply", "presence", "revoke")
RESERVED_TOPIC_PREFIX = "vera/"
ATTACHMENT_MEMBERS = ("attachments", "sealed_attachments")

ID_PATTERN = re.compile(r"[0-9a-f]{32}")
DIGEST_PATTERN = re.compile(r"[0-9a-f]{64}")

_REQUIRED_FIELDS = ("v", "from", "seq", "ts", "type", "topic", "body", "refs", "pow", "sig")
_REQUIRED_FIELD_COUNT = len(_REQUIRED_FIELDS)
_get_required_fields = itemgetter(*_REQUIRED_FIELDS)


class BodyTooLargeError(Invalid):
    """A received envelope's `body`, as opposed to the whole envelope, exceeds its limit."""


@dataclass(slots=True, eq=False)
class Envelope:
    """An envelope with a valid structure and stamp.

    The signature check is expensive, so it is separate: see `has_valid_signature`.
    """

    sender: str
    seq: int
    ts: int
    type: str
    topic: str | None = field(repr=False)
    prev: str | None
    signed_bytes: bytes = field(repr=False)  # The bytes that the stamp and the signature cover.
    signature: bytes = field(repr=False)
    digest: bytes
    link: str  # The value of `prev` in the sender's next envelope.
    line: bytes = field(repr=False)  # The encoding that is stored and served, without LF.
    to: tuple[str, ...] | None  # The recipients, if the body is encrypted.
    parent: str | None  # The id of the message that this one replies to.

    @property
    def id(self) -> str:
        return self.digest[:16].hex()

    @property
    def fields(self) -> dict[str, Json]:
        """All fields, parsed on each access. Most envelopes are stored without being read."""
        fields: dict[str, Json] = parse_json(self.line)
        return fields

    @property
    def is_record(self) -> bool:
        """Whether the envelope carries one of vera's records instead of a message."""
        return self.topic is not None and self.topic.startswith(RESERVED_TOPIC_PREFIX)

    @property
    def retracted_id(self) -> str | None:
        """The id of the message that this envelope retracts, if any."""
        if self.type != "revoke" or self.is_record:
            return None
        body = self.fields["body"]
        target_id = body.get("retracts") if isinstance(body, dict) else None
        if isinstance(target_id, str) and target_id:
            return target_id
        return None

    def is_expired(self, now_ms: int) -> bool:
        """Compare `expires` with `now_ms`. A non-numeric `expires` counts as expired."""
        expires_at_ms = self.fields.get("expires")
        if expires_at_ms is None:
            return False
        return type(expires_at_ms) not in (int, float) or now_ms > expires_at_ms

    def has_valid_signature(self) -> bool:
        return keys.is_signed(self.sender, self.signed_bytes, self.signature)


@dataclass(frozen=True)
class Draft:
    """The content of an unsigned envelope, validated so that signing cannot fail or change it."""

    type: str
    topic: str | None
    body: Json
    refs: Sequence[str] = ()
    expires: int | None = None
    to: Sequence[str] | None = None  # `body` must be encrypted for these keys before signing.
    attachment_members: Mapping[str, Json] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.type not in TYPES:
            raise InputError(
                f"{quote_untrusted(self.type)} is not a type", f"use {', '.join(TYPES)}"
            )
        if self.topic is not None:
            topic = validate_json(self.topic, "the topic")
            if _count_utf16_units(topic) > limits.MAX_TOPIC_UNITS:
                raise InputError(f"the topic is longer than {limits.MAX_TOPIC_UNITS} UTF-16 units")
        object.__setattr__(self, "body", validate_json(self.body, "the body"))
        body_bytes = len(encode_canonical(self.body))
        if body_bytes > limits.MAX_BODY_BYTES:
            raise InputError(
                f"the body is {body_bytes:,} bytes, and the limit is {limits.MAX_BODY_BYTES:,}",
                Remedy.ATTACH_FILE,
            )


def sign_draft(
    draft: Draft, signer: keys.Signer, seq: int, prev: str | None, timestamp_ms: int
) -> Envelope:
    fields = {
        "v": 1,
        "from": signer.key,
        "seq": seq,
        "prev": prev,
        "ts": timestamp_ms,
        "type": draft.type,
        "topic": draft.topic,
        "body": draft.body,
        "refs": list(draft.refs),
    }
    if draft.expires is not None:
        fields["expires"] = draft.expires
    if draft.to:
        fields["to"] = list(draft.to)
    fields |= draft.attachment_members
    signed_bytes = encode_canonical(fields)
    fields["pow"] = proof_of_work.compute_stamp(signed_bytes)
    fields["sig"] = keys.encode_base64url(signer.sign(signed_bytes))
    try:
        return parse_envelope(encode_canonical(fields))
    except Invalid as error:
        raise InputError(f"the message would not be valid: {error.message}") from None


def verify_envelope(data: bytes) -> Envelope:
    """Parse `data` and verify its signature. Raises `Invalid`."""
    envelope = parse_envelope(data)
    if not envelope.has_valid_signature():
        raise build_signature_error()
    return envelope


def build_signature_error() -> Invalid:
    return Invalid("bad_sig", "`sig` is not a valid signature by the sender")


def parse_envelope(data: bytes) -> Envelope:
    """Run every check except signature verification, in the specified order. Raises `Invalid`.

    This runs for every received line, so the steps are inline to avoid function call overhead.
    """
    if len(data) > limits.MAX_WIRE_BYTES:
        raise Invalid("too_large", f"longer than {limits.MAX_WIRE_BYTES:,} bytes")
    fields = parse_json(data)

    # 1. Check that the required fields are present and have the right JSON types.
    try:
        version, sender, seq, timestamp_ms, message_type, topic, body, refs, stamp, sig = (
            _get_required_fields(fields)
        )
    except KeyError as error:
        raise Invalid("bad_shape", f"the field {error} is missing") from None
    except TypeError:
        raise Invalid("bad_shape", "not a JSON object") from None
    if not (
        type(sender) is type(message_type) is type(stamp) is type(sig) is str
        and (topic is None or type(topic) is str)
        and type(refs) is list
        and (not refs or all(type(ref) is str for ref in refs))
    ):
        raise Invalid("bad_shape", "from, type, topic, refs, pow or sig has the wrong JSON type")
    if "id" in fields:
        raise Invalid("bad_shape", "the field `id` is not allowed, because the id is computed")

    # 2. Check the header values. In a standard header, the numbers are written as integers and
    # `prev` is null, absent or a digest.
    has_standard_header = type(version) is type(seq) is type(timestamp_ms) is int
    if not has_standard_header:
        version = to_safe_integer(version)
        seq = to_safe_integer(seq)
        timestamp_ms = to_safe_integer(timestamp_ms)
    if version != 1:
        raise Invalid("bad_version", "`v` is not 1")
    if not keys.is_key(sender):
        raise Invalid("bad_from", "`from` is not a key in canonical base64url")
    if seq is None or not 1 <= seq <= MAX_SAFE_INTEGER:
        raise Invalid("bad_seq", "`seq` is not an integer from 1 to 2^53 - 1")
    if timestamp_ms is None or not 0 <= timestamp_ms <= MAX_TIMESTAMP_MS:
        raise Invalid("bad_ts", "`ts` is not integer milliseconds in the years 1970 to 9999")
    if message_type not in TYPES:
        raise Invalid(
            "bad_type", f"the type {quote_untrusted(message_type)} is not one of {', '.join(TYPES)}"
        )
    # A character is at most two UTF-16 units, so a short topic does not have to be encoded.
    if (
        topic
        and len(topic) * 2 > limits.MAX_TOPIC_UNITS
        and _count_utf16_units(topic) > limits.MAX_TOPIC_UNITS
    ):
        raise Invalid("bad_type", f"the topic is longer than {limits.MAX_TOPIC_UNITS} UTF-16 units")
    prev = fields.get("prev")
    if prev is not None and not (type(prev) is str and DIGEST_PATTERN.fullmatch(prev)):
        prev = None
        has_standard_header = False

    # 3. Check the size of the canonical encoding. With a standard header and no extra fields,
    # only the body can prevent the use of the fast encoder.
    standard_field_count = _REQUIRED_FIELD_COUNT + 1 if "prev" in fields else _REQUIRED_FIELD_COUNT
    if has_standard_header and len(fields) == standard_field_count:
        can_use_fast_encoder = can_encode_sorted(body, 2)
        recipients = None
    else:
        can_use_fast_encoder = can_encode_sorted(fields)
        recipients = encryption.parse_recipients(fields)
    encode_fields = encode_sorted if can_use_fast_encoder else encode_canonical
    line = encode_fields(fields)
    if len(line) > limits.MAX_BODY_BYTES:
        _check_size_limits(body, line)

    # 4. Check the stamp, over the key order that the sender signed.
    del fields["pow"], fields["sig"]
    signed_bytes = encode_fields(fields)
    signature = keys.decode_signature(sig)
    if not can_use_fast_encoder:
        javascript_bytes = encode_javascript_order(fields)
        if javascript_bytes != signed_bytes and keys.is_signed(sender, javascript_bytes, signature):
            signed_bytes = javascript_bytes
    hasher = sha256(signed_bytes)
    stamp_hasher = hasher.copy()
    stamp_hasher.update(stamp.encode())
    if len(stamp) > limits.MAX_STAMP_CHARS or stamp_hasher.digest() >= proof_of_work.TARGET:
        raise Invalid("bad_pow", "`pow` is not a valid stamp for the content")
    if signature is None:
        raise Invalid("bad_sig", "`sig` is not 64 bytes in canonical base64url")

    digest = hasher.digest()
    hasher.update(signature)
    link = hasher.hexdigest()
    parent_id = refs[0] if refs and ID_PATTERN.fullmatch(refs[0]) else None
    # orjson over-allocates its output. Exact-size copies save memory in large batches.
    line = data if data == line else bytes(memoryview(line))
    signed_bytes = bytes(memoryview(signed_bytes))
    return Envelope(
        sender,
        seq,
        timestamp_ms,
        message_type,
        topic,
        prev,
        signed_bytes,
        signature,
        digest,
        link,
        line,
        recipients,
        parent_id,
    )


def parse_records[T](
    envelopes: Iterable[Envelope], parse_record: Callable[[Envelope, Json], T]
) -> Iterator[T]:
    """Yield `parse_record(envelope, fields)` for each envelope, unless it raises `Invalid`."""
    for envelope in envelopes:
        with suppress(Invalid):
            yield parse_record(envelope, envelope.fields)


def _count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _check_size_limits(body: Json, line: bytes) -> None:
    if len(encode_canonical(body)) > limits.MAX_BODY_BYTES:
        raise BodyTooLargeError("too_large", f"the body is over {limits.MAX_BODY_BYTES:,} bytes")
    if len(line) > limits.MAX_ENVELOPE_BYTES:
        raise Invalid("too_large", f"the envelope is over {limits.MAX_ENVELOPE_BYTES:,} bytes")
