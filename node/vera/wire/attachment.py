"""The envelope members that describe a message's attachments. See `spec/attachments.md`.

A *blob* is what a relay stores for an attachment: its content, or the ciphertext of its content.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vera import limits
from vera.errors import Invalid
from vera.text.escaping import escape_untrusted
from vera.wire import encryption, keys
from vera.wire.canonical import Json
from vera.wire.envelope import ATTACHMENT_MEMBERS, Envelope
from vera.wire.validators import is_digest

BLOBS_MEMBER, SEALED_MEMBER = ATTACHMENT_MEMBERS
# Every stored line with attachments contains these bytes, so other lines need not be parsed.
LINE_MARKER = b'"attachments":['


class Blob(NamedTuple):
    digest: str
    size: int


@dataclass(frozen=True)
class Attachment:
    digest: str  # The SHA-256 of the content, in hexadecimal.
    size: int
    untrusted_name: str = field(repr=False)
    blob: Blob = field(repr=False)
    content_key: bytes | None = field(default=None, repr=False)  # None if it is not encrypted.

    @property
    def name(self) -> str:
        """The sender's name for the file, escaped for display. It is not a path."""
        return escape_untrusted(self.untrusted_name)

    def to_json(self) -> dict[str, Json]:
        return {"digest": self.digest, "name": self.name, "size": self.size}


def build_members(
    attachments: Sequence[Attachment], sender: str, recipients: Sequence[str] | None
) -> dict[str, Json]:
    """Return the envelope members for `attachments`. With `recipients`, only blobs are visible."""
    entries: list[dict[str, Json]] = [
        {"digest": item.digest, "size": item.size, "name": item.untrusted_name}
        for item in attachments
    ]
    if not recipients:
        return {BLOBS_MEMBER: entries}
    for entry, attachment in zip(entries, attachments, strict=True):
        entry["key"] = keys.encode_base64url(attachment.content_key or b"")
    return {
        BLOBS_MEMBER: [attachment.blob._asdict() for attachment in attachments],
        SEALED_MEMBER: encryption.encrypt_value(entries, sender, recipients),
    }


def list_blobs(envelope: Envelope) -> list[Blob]:
    """Return the blobs that `envelope` names. This needs no key. A malformed list names none."""
    if LINE_MARKER not in envelope.line or envelope.is_record:
        return []
    entries = envelope.fields.get(BLOBS_MEMBER)
    if type(entries) is not list or len(entries) > limits.MAX_ATTACHMENTS:
        return []
    if not all(_has_digest_and_size(entry, limits.MAX_BLOB_BYTES) for entry in entries):
        return []
    return [Blob(entry["digest"], entry["size"]) for entry in entries]


def parse_attachments(envelope: Envelope, decrypted_entries: Json = None) -> list[Attachment]:
    """Return the attachments of `envelope`. Raises `Invalid` if they are malformed.

    For a private message, `decrypted_entries` is the plaintext of its `SEALED_MEMBER`.
    """
    blobs = list_blobs(envelope)
    entries = decrypted_entries if envelope.to else envelope.fields.get(BLOBS_MEMBER)
    if type(entries) is not list or len(entries) != len(blobs):
        raise _build_malformed_error(envelope)
    attachments = []
    for entry, blob in zip(entries, blobs, strict=True):
        if not _has_digest_and_size(entry, limits.MAX_ATTACHMENT_BYTES):
            raise _build_malformed_error(envelope)
        name = entry.get("name")
        # A content key has the same length and encoding as a public key.
        if not is_valid_name(name) or (envelope.to and not keys.is_key(entry.get("key"))):
            raise _build_malformed_error(envelope)
        content_key = keys.decode_base64url(entry["key"]) if envelope.to else None
        attachments.append(Attachment(entry["digest"], entry["size"], name, blob, content_key))
    return attachments


def is_valid_name(name: Json) -> bool:
    return type(name) is str and 0 < len(name.encode()) <= limits.MAX_ATTACHMENT_NAME_BYTES


def _has_digest_and_size(entry: Json, max_bytes: int) -> bool:
    if type(entry) is not dict or not is_digest(entry.get("digest")):
        return False
    size = entry.get("size")
    return type(size) is int and 0 <= size <= max_bytes


def _build_malformed_error(envelope: Envelope) -> Invalid:
    return Invalid("bad_attachment", f"the attachments of message {envelope.id} are malformed")
