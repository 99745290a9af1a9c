"""Signed checkpoints and witness cosignatures (spec/transparency.md)."""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from vera_recount.crypto import compute_sha256, decode_base64url, is_valid_signature
from vera_recount.errors import CheckError, OptionError, require
from vera_recount.shapes import KEY

MAX_SIGNATURES = 100
MAX_INT64 = 2**63 - 1

_NOTE_ALGORITHM = b"\x01"
_COSIGNATURE_ALGORITHM = b"\x04"
_PUBLIC_KEY_BYTES = 32
_KEY_ID_BYTES = 4
_TIMESTAMP_BYTES = 8

_CHECKPOINT_NOTE = re.compile(
    rf"""
    (?P<text>
        vera/(?P<relay_key>{KEY.pattern})\n
        (?P<tree_size>0|[1-9][0-9]{{0,18}})\n
        (?P<root_hash>[^\n]+)\n
        (?:[^\n]+\n)*+  # extension lines
    )
    \n
    (?P<signature_lines>(?:\N{{EM DASH}}[ ][^\s+]+[ ]\S+\n){{1,{MAX_SIGNATURES}}})
    """,
    re.VERBOSE,
)
_SIGNATURE_LINE = re.compile(r" (?P<name>\S+) (?P<data>\S+)\n")
_CONTROL_CHARACTER_EXCEPT_NEWLINE = re.compile(r"[\x00-\x09\x0b-\x1f]")
_VERIFIER_KEY = re.compile(
    r"(?P<name>[^\s+\x00-\x1f\ud800-\udfff]+)\+(?P<key_id>[0-9a-f]{8})\+(?P<key>\S+)"
)


class VerifierKey(NamedTuple):
    name: str
    algorithm: bytes
    public_key: bytes

    @property
    def key_id(self) -> bytes:
        key_hash = compute_sha256(self.name.encode() + b"\n" + self.algorithm + self.public_key)
        return key_hash[:_KEY_ID_BYTES]


class SignatureLine(NamedTuple):
    name: str
    key_id: bytes
    signature: bytes


@dataclass(frozen=True)
class Checkpoint:
    text: bytes  # the signed part of the note
    relay_key: str
    tree_size: int
    root_hash: bytes
    signature_lines: list[SignatureLine]

    def list_signatures(self, key: VerifierKey) -> list[bytes]:
        """Return the unverified signatures that have the name and key id of `key`."""
        key_id = key.key_id
        return [
            line.signature
            for line in self.signature_lines
            if line.name == key.name and line.key_id == key_id
        ]


def decode_base64(text: str) -> bytes:
    """Decode canonical, padded base64. Other text gives `b""`, which fails every length check."""
    try:
        return base64.b64decode(text, validate=True, canonical=True)
    except ValueError:
        return b""


def parse_witness_key(text: str) -> VerifierKey:
    """Parse a witness's verifier key, or raise OptionError."""
    match = _VERIFIER_KEY.fullmatch(text)
    if match is None:
        raise OptionError(f"the witness key {text!r} does not have the form NAME+ID+KEY")
    data = decode_base64(match["key"])
    key = VerifierKey(match["name"], algorithm=data[:1], public_key=data[1:])
    if key.algorithm != _COSIGNATURE_ALGORITHM or len(key.public_key) != _PUBLIC_KEY_BYTES:
        raise OptionError(f"the witness key {text!r} is not an Ed25519 cosignature key")
    if key.key_id.hex() != match["key_id"]:
        raise OptionError(f"the witness key {text!r} should have the key id {key.key_id.hex()}")
    return key


def verify_checkpoint(note: str) -> Checkpoint:
    """Parse `note`, and verify that the relay named in its origin line has signed it."""
    checkpoint = _parse_checkpoint(note)
    public_key = decode_base64url(checkpoint.relay_key)
    verifier_key = VerifierKey(f"vera/{checkpoint.relay_key}", _NOTE_ALGORITHM, public_key)
    signatures = checkpoint.list_signatures(verifier_key)
    require(signatures, f"the checkpoint has no signature of its relay, {checkpoint.relay_key}")
    for signature in signatures:
        require(
            is_valid_signature(public_key, checkpoint.text, signature),
            f"the checkpoint has an invalid signature of its relay, {checkpoint.relay_key}",
        )
    return checkpoint


def count_cosigners(checkpoint: Checkpoint, witnesses: Iterable[VerifierKey]) -> int:
    """Return how many distinct public keys of `witnesses` have cosigned `checkpoint`.

    Raises CheckError if a cosignature with the name and key id of a witness is invalid.
    """
    cosigner_keys = set()
    for witness in witnesses:
        for cosignature in checkpoint.list_signatures(witness):
            require(
                _is_valid_cosignature(cosignature, witness.public_key, checkpoint.text),
                f"the checkpoint has an invalid cosignature with key id {witness.key_id.hex()}",
            )
            cosigner_keys.add(witness.public_key)
    return len(cosigner_keys)


def _parse_checkpoint(note: str) -> Checkpoint:
    match = _CHECKPOINT_NOTE.fullmatch(note)
    if match is None or _CONTROL_CHARACTER_EXCEPT_NEWLINE.search(note):
        raise CheckError("the checkpoint is not a signed note with an origin, a size and a root")
    tree_size = int(match["tree_size"])
    require(tree_size <= MAX_INT64, f"the checkpoint's size {tree_size} exceeds {MAX_INT64}")
    signature_lines = []
    for name, encoded_data in _SIGNATURE_LINE.findall(match["signature_lines"]):
        data = decode_base64(encoded_data)
        require(
            len(data) > _KEY_ID_BYTES,
            "a signature line of the checkpoint is not a key id and a signature in base64",
        )
        signature_lines.append(SignatureLine(name, data[:_KEY_ID_BYTES], data[_KEY_ID_BYTES:]))
    return Checkpoint(
        text=match["text"].encode(),
        relay_key=match["relay_key"],
        tree_size=tree_size,
        root_hash=decode_base64(match["root_hash"]),
        signature_lines=signature_lines,
    )


def _is_valid_cosignature(cosignature: bytes, public_key: bytes, checkpoint_text: bytes) -> bool:
    timestamp_seconds = int.from_bytes(cosignature[:_TIMESTAMP_BYTES])
    if timestamp_seconds > MAX_INT64:
        return False
    message = f"cosignature/v1\ntime {timestamp_seconds}\n".encode() + checkpoint_text
    return is_valid_signature(public_key, message, cosignature[_TIMESTAMP_BYTES:])
