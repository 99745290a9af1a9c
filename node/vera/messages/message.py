"""A message as callers receive it: framed, with a peer's raw data only in `untrusted_*` fields."""

from dataclasses import dataclass, field
from enum import StrEnum

from vera.errors import Invalid
from vera.framing.frames import build_frame
from vera.framing.tagging import detect_tags
from vera.text.escaping import escape_untrusted
from vera.text.formatting import format_timestamp
from vera.trust.levels import Level
from vera.wire import encryption, keys
from vera.wire.attachment import SEALED_MEMBER, Attachment, list_blobs, parse_attachments
from vera.wire.canonical import Json
from vera.wire.envelope import ATTACHMENT_MEMBERS, ID_PATTERN, Envelope

_STANDARD_FIELDS = {"v", "from", "seq", "ts", "type", "topic", "body", "refs", "pow", "sig"}


class DecryptionFailure(StrEnum):
    LOCKED = "locked"
    UNDECRYPTABLE = "undecryptable"


_DECRYPTION_FAILURE_LINES = {
    DecryptionFailure.LOCKED: "not opened: this node's key is locked; add --unlock",
    DecryptionFailure.UNDECRYPTABLE: "not opened: this sender did not encrypt it for us",
}


@dataclass(frozen=True)
class Withdrawal:
    """The retraction that is in effect for a message."""

    id: str  # The id of the retraction.
    by: str  # The key that signed the retraction.
    role: str  # The role that entitles that key to retract the message.
    at: int  # The timestamp of the retraction.

    def to_json(self) -> dict[str, Json]:
        return {"id": self.id, "by": self.by, "role": self.role, "at": self.at}


@dataclass(frozen=True)
class MessageStatus:
    """The locally derived state of a message, as opposed to the fields that its sender set."""

    sender_name: str | None
    sender_level: Level
    is_sender_revoked: bool
    is_disowned: (
        bool  # The sender is a retired key, and its successor does not accept this message.
    )
    has_sender_forked: bool
    is_unread: bool
    withdrawal: Withdrawal | None
    untrusted_withdrawal_reason: Json = field(repr=False)


@dataclass(frozen=True)
class Message:
    id: str
    sender: str
    name: str | None  # The sender's local or shared name, never one that the sender chose.
    seq: int
    ts: int
    type: str
    topic: str | None = field(repr=False)  # Escaped.
    refs: tuple[str, ...]
    to: tuple[str, ...] | None  # The recipients of a private message.
    unopened: DecryptionFailure | None  # The reason why a private body is not available.
    tags: tuple[str, ...]
    held: bool  # Whether the sender is not allowed to post.
    expired: bool
    forked: bool
    unread: bool
    withdrawn: Withdrawal | None
    position: int  # In the local log. As a cursor, it continues a listing from this message.
    framed: str = field(repr=False)
    untrusted_body: Json = field(repr=False)
    attachments: tuple[Attachment, ...] = ()

    def __str__(self) -> str:
        return self.framed

    @property
    def untrusted_text(self) -> str | None:
        """The body's text, or None if the body is structured data."""
        return _extract_text(self.untrusted_body)

    def to_json(self, *, raw: bool = False) -> dict[str, Json]:
        """Return the JSON form, which includes `untrusted_body` only if `raw` is true."""
        document = {
            "id": self.id,
            "from": self.sender,
            "name": self.name,
            "seq": self.seq,
            "ts": self.ts,
            "type": self.type,
            "topic": self.topic,
            "refs": list(self.refs),
            "to": None if self.to is None else list(self.to),
            "unopened": self.unopened.value if self.unopened else None,
            "attachments": [attachment.to_json() for attachment in self.attachments],
            "trust": "untrusted",
            "tags": list(self.tags),
            "held": self.held,
            "expired": self.expired,
            "forked": self.forked,
            "unread": self.unread,
            "withdrawn": self.withdrawn.to_json() if self.withdrawn else None,
            "framed": self.framed,
        }
        if raw:
            document["untrusted_body"] = self.untrusted_body
        return document


def build_message(
    envelope: Envelope, position: int, status: MessageStatus, now: int, signer: keys.Signer | None
) -> Message:
    """Decrypt, tag and frame `envelope`. `signer` is None while the node's key is locked."""
    fields = envelope.fields
    body, decryption_failure = decrypt_body(envelope, signer)
    text = _extract_text(body)
    content = body if text is None else text
    topic = None if envelope.topic is None else escape_untrusted(envelope.topic)
    refs = tuple(ref for ref in fields["refs"] if ID_PATTERN.fullmatch(ref))
    is_expired = envelope.is_expired(now)
    withdrawal_reason = status.untrusted_withdrawal_reason

    extra_fields = {name: value for name, value in fields.items() if name not in _STANDARD_FIELDS}
    if envelope.prev == fields.get("prev"):
        extra_fields.pop("prev", None)  # A well-formed `prev` is only a hash.
    attachments = _read_attachments(envelope, signer)
    if attachments:
        # Only the names are text. Digests and ciphertext would be tagged as encoded data.
        extra_fields = {
            key: item for key, item in extra_fields.items() if key not in ATTACHMENT_MEMBERS
        }
        extra_fields["attachments"] = [attachment.untrusted_name for attachment in attachments]
    tags = detect_tags([envelope.topic, content, fields["refs"], extra_fields, withdrawal_reason])

    header_lines = _format_header_lines(envelope, status, refs, decryption_failure, is_expired)
    if not attachments and list_blobs(envelope):
        header_lines.append("it has attachments that cannot be read")
    sections: list[tuple[str, Json]] = []
    if topic:
        sections.append(("topic", topic))
    if not decryption_failure:
        sections.append(("data" if text is None else "text", content))
    for attachment in attachments:
        label = f"attachment {attachment.digest} ({attachment.size:,} bytes)"
        sections.append((label, attachment.name))
    if withdrawal_reason is not None:
        sections.append(("reason for withdrawing", withdrawal_reason))

    return Message(
        id=envelope.id,
        sender=envelope.sender,
        name=status.sender_name,
        seq=envelope.seq,
        ts=envelope.ts,
        type=envelope.type,
        topic=topic,
        refs=refs,
        to=envelope.to,
        unopened=decryption_failure,
        tags=tuple(tags),
        held=status.sender_level < Level.POSTER,
        expired=is_expired,
        forked=status.has_sender_forked,
        unread=status.is_unread,
        withdrawn=status.withdrawal,
        position=position,
        framed=build_frame(envelope.id, header_lines, tags, sections),
        untrusted_body=body,
        attachments=attachments,
    )


def decrypt_body(
    envelope: Envelope, signer: keys.Signer | None
) -> tuple[Json, DecryptionFailure | None]:
    """Return the plaintext body and None, or None and the reason why decryption failed."""
    body = envelope.fields["body"]
    if not envelope.to:
        return body, None
    if signer is None:
        return None, DecryptionFailure.LOCKED
    try:
        return encryption.decrypt_value(body, envelope.sender, envelope.to, signer), None
    except Invalid:
        return None, DecryptionFailure.UNDECRYPTABLE


def _read_attachments(envelope: Envelope, signer: keys.Signer | None) -> tuple[Attachment, ...]:
    """Return the attachments, or none if they are malformed or cannot be decrypted."""
    if not list_blobs(envelope):
        return ()
    try:
        entries = None
        if envelope.to and signer is not None:
            sealed_entries = envelope.fields.get(SEALED_MEMBER, {})
            entries = encryption.decrypt_value(sealed_entries, envelope.sender, envelope.to, signer)
        return tuple(parse_attachments(envelope, entries))
    except Invalid:
        return ()


def _format_header_lines(
    envelope: Envelope,
    status: MessageStatus,
    refs: tuple[str, ...],
    decryption_failure: DecryptionFailure | None,
    is_expired: bool,
) -> list[str]:
    sender_text = envelope.sender
    if status.sender_name:
        sender_text = f"{status.sender_name} ({envelope.sender})"
    if status.sender_level >= Level.POSTER:
        level_text = str(status.sender_level)
    elif status.is_disowned:
        level_text = "held: the key was replaced"
    elif status.is_sender_revoked:
        level_text = "held: revoked"
    else:
        level_text = "held: not allowed"
    summary = f"{envelope.type}, seq {envelope.seq}, dated {format_timestamp(envelope.ts)}"
    if refs:
        summary += f", refers to {refs[0]}"

    lines = [f"from: {sender_text}, {level_text}", summary]
    if envelope.to:
        lines.append(f"private, to {', '.join(map(keys.abbreviate_key, envelope.to))}")
    if decryption_failure:
        lines.append(_DECRYPTION_FAILURE_LINES[decryption_failure])
    if is_expired:
        lines.append("expired: it must no longer be acted on")
    if status.has_sender_forked:
        lines.append("forked: this sender has signed two histories")
    if status.withdrawal:
        lines.append(f"withdrawn by {status.withdrawal.role} {status.withdrawal.by}")
    return lines


def _extract_text(body: Json) -> str | None:
    """Return the text of a body that is a string or `{"text": string}`, otherwise None."""
    if isinstance(body, dict) and body.keys() == {"text"}:
        body = body["text"]
    return body if isinstance(body, str) else None
