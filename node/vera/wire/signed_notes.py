"""C2SP signed notes and timestamped cosignatures, parsed as strictly as Go's `sumdb/note`."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256

from vera import limits
from vera.errors import InputError, Invalid
from vera.text.escaping import quote_untrusted
from vera.wire import keys

# The signature types: plain Ed25519, and Ed25519 with a timestamp (`cosignature/v1`).
LOG_SIGNATURE_TYPE = 1
WITNESS_SIGNATURE_TYPE = 4

_KEY_ID_BYTES = 4
_TIMESTAMP_BYTES = 8
_MAX_INT64 = 2**63 - 1

_NAME_REGEX = r"[^\s+\x00-\x1f]+"
_SIGNATURE_LINE_PATTERN = re.compile(rf"\u2014 (?P<name>{_NAME_REGEX}) (?P<data>\S+)")
_VERIFIER_KEY_PATTERN = re.compile(rf"(?P<name>{_NAME_REGEX})\+(?P<id>[0-9a-f]{{8}})\+(?P<key>\S+)")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f]")
_DECIMAL_PATTERN = re.compile(r"0|[1-9][0-9]{0,18}")

# A verifier's name, and data that consists of its key id, a witness's timestamp and a signature.
type NoteSignature = tuple[str, bytes]


def encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode_base64(value: object) -> bytes:
    """Decode canonical, padded, standard base64. Raises `Invalid` for any other `value`."""
    if isinstance(value, str):
        with suppress(ValueError):
            return base64.b64decode(value, validate=True, canonical=True)
    raise Invalid("bad_base64", f"{quote_untrusted(value)} is not canonical standard base64")


def parse_decimal(text: str) -> int:
    """Parse a non-negative 64-bit signed integer that has no sign and no leading zeros."""
    if not _DECIMAL_PATTERN.fullmatch(text) or int(text) > _MAX_INT64:
        raise Invalid("bad_number", f"{quote_untrusted(text)} is not a canonical decimal integer")
    return int(text)


@dataclass(frozen=True)
class Verifier:
    """A named public key that verifies the signatures on a note."""

    name: str
    type: int  # `LOG_SIGNATURE_TYPE` or `WITNESS_SIGNATURE_TYPE`.
    key: str

    @classmethod
    def parse(cls, text: str) -> Verifier:
        """Parse a verifier key of the form `NAME+ID+BASE64`. Raises `InputError`."""
        if match := _VERIFIER_KEY_PATTERN.fullmatch(text.strip()):
            with suppress(Invalid, UnicodeError):
                key_data = decode_base64(match["key"])
                signature_type = key_data[0]
                public_key = key_data[1:]
                verifier = cls(match["name"], signature_type, keys.encode_base64url(public_key))
                if (
                    len(public_key) == keys.KEY_BYTES
                    and signature_type in (LOG_SIGNATURE_TYPE, WITNESS_SIGNATURE_TYPE)
                    and verifier.id.hex() == match["id"]
                ):
                    return verifier
        raise InputError(
            f"{quote_untrusted(text)} is not a verifier key", "copy all of NAME+ID+KEY, in quotes"
        )

    @property
    def id(self) -> bytes:
        return sha256(self.name.encode() + b"\n" + self._key_data).digest()[:_KEY_ID_BYTES]

    @property
    def _key_data(self) -> bytes:
        return bytes([self.type]) + keys.decode_base64url(self.key)

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{encode_base64(self._key_data)}"


@dataclass(frozen=True)
class Note:
    text: str  # Includes the final LF.
    signatures: tuple[NoteSignature, ...] = ()

    @classmethod
    def parse(cls, content: str) -> Note:
        """Parse `content` without verifying its signatures. Raises `Invalid`."""
        text, separator, signature_block = content.rpartition("\n\n")
        if not separator or not signature_block.endswith("\n"):
            raise Invalid("bad_note", "the note does not end in a blank line and signature lines")
        if _CONTROL_CHARACTER_PATTERN.search(content):
            raise Invalid("bad_note", "the note contains a control character")
        lines = signature_block.removesuffix("\n").split("\n")
        if len(lines) > limits.MAX_NOTE_SIGNATURES:
            raise Invalid(
                "bad_note",
                f"the note has {len(lines):,} signatures, "
                f"and the limit is {limits.MAX_NOTE_SIGNATURES:,}",
            )
        return cls(text + "\n", _parse_signature_lines(lines))

    def __str__(self) -> str:
        return f"{self.text}\n{self.signature_lines}"

    @property
    def signature_lines(self) -> str:
        return "".join(f"\u2014 {name} {encode_base64(data)}\n" for name, data in self.signatures)

    def add_signature(
        self, signer: keys.Signer, verifier: Verifier, timestamp_seconds: int = 0
    ) -> Note:
        """Return a copy that is also signed by `signer`, under the name and id of `verifier`.

        `timestamp_seconds` is used only if `verifier` is a witness.
        """
        data = verifier.id
        if verifier.type == WITNESS_SIGNATURE_TYPE:
            data += timestamp_seconds.to_bytes(_TIMESTAMP_BYTES)
        data += signer.sign(self._encode_signed_message(verifier, timestamp_seconds))
        return Note(self.text, (*self.signatures, (verifier.name, data)))

    def filter_signatures(self, *verifiers: Verifier) -> Note:
        """Return a copy with only the signatures that match one of `verifiers` by name and id."""
        identities = {(verifier.name, verifier.id) for verifier in verifiers}
        matching_signatures = tuple(
            (name, data)
            for name, data in self.signatures
            if (name, data[:_KEY_ID_BYTES]) in identities
        )
        return Note(self.text, matching_signatures)

    def verify_signature_time(self, verifier: Verifier) -> int | None:
        """Return the latest time in seconds at which `verifier` signed, which is 0 for a log.

        Returns None if `verifier` has not signed. Raises `Invalid` if any signature with its name
        and key id is invalid.
        """
        signatures = self.filter_signatures(verifier).signatures
        timestamps = [self._verify_signature(verifier, data) for _, data in signatures]
        return max(timestamps, default=None)

    def _verify_signature(self, verifier: Verifier, data: bytes) -> int:
        """Return the timestamp in `data` in seconds, or raise `Invalid`."""
        signature = data[_KEY_ID_BYTES:]
        timestamp_seconds = 0
        has_valid_timestamp = True
        if verifier.type == WITNESS_SIGNATURE_TYPE:
            timestamp_seconds = int.from_bytes(signature[:_TIMESTAMP_BYTES])
            has_valid_timestamp = 0 < timestamp_seconds <= _MAX_INT64
            signature = signature[_TIMESTAMP_BYTES:]
        message = self._encode_signed_message(verifier, timestamp_seconds)
        if not has_valid_timestamp or not keys.is_signed(verifier.key, message, signature):
            raise Invalid(
                "bad_note_signature",
                f"the signature of {quote_untrusted(verifier.name)} is invalid",
            )
        return timestamp_seconds

    def _encode_signed_message(self, verifier: Verifier, timestamp_seconds: int) -> bytes:
        header = (
            f"cosignature/v1\ntime {timestamp_seconds}\n"
            if verifier.type == WITNESS_SIGNATURE_TYPE
            else ""
        )
        return (header + self.text).encode(errors="replace")


def _parse_signature_lines(lines: list[str]) -> tuple[NoteSignature, ...]:
    matches = []
    for line in lines:
        match = _SIGNATURE_LINE_PATTERN.fullmatch(line)
        if match is None:
            raise Invalid("bad_note", f"{quote_untrusted(line)} is not a signature line")
        matches.append(match)
    signatures = [(match["name"], decode_base64(match["data"])) for match in matches]
    for name, data in signatures:
        if len(data) <= _KEY_ID_BYTES:
            raise Invalid("bad_note", f"the signature of {quote_untrusted(name)} is too short")
    return tuple(signatures)
