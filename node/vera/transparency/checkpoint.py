"""Checkpoints, in which a relay signs the size and Merkle root of its log, and witness quorums.

A witness cosigns a checkpoint only if it is consistent with every one that it cosigned before.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from vera.errors import InputError, Invalid
from vera.remedies import Remedy
from vera.text.escaping import quote_untrusted
from vera.transparency.merkle import HASH_BYTES
from vera.wire import keys
from vera.wire.signed_notes import (
    LOG_SIGNATURE_TYPE,
    WITNESS_SIGNATURE_TYPE,
    Note,
    Verifier,
    decode_base64,
    encode_base64,
    parse_decimal,
)

_ORIGIN_PREFIX = "vera/"


def get_log_verifier(relay_key: str) -> Verifier:
    """Return the verifier of a relay's log. Its name depends on `relay_key`, not on any URL."""
    return Verifier(_ORIGIN_PREFIX + relay_key, LOG_SIGNATURE_TYPE, relay_key)


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes
    note: Note

    @classmethod
    def sign(cls, signer: keys.Signer, size: int, root: bytes) -> Checkpoint:
        verifier = get_log_verifier(signer.key)
        unsigned_note = Note(f"{verifier.name}\n{size}\n{encode_base64(root)}\n")
        return cls(verifier.name, size, root, unsigned_note.add_signature(signer, verifier))

    @classmethod
    def parse_unverified(cls, content: str) -> Checkpoint:
        note = Note.parse(content)
        lines = note.text.removesuffix("\n").split("\n")
        if len(lines) < 3 or "" in lines:
            raise Invalid(
                "bad_checkpoint", "a checkpoint must have at least 3 lines and no empty line"
            )
        origin, size_text, root_text, *_extension_lines = lines
        root = decode_base64(root_text)
        if len(root) != HASH_BYTES:
            raise Invalid(
                "bad_checkpoint", f"the checkpoint's root is {len(root):,} bytes, not {HASH_BYTES}"
            )
        return cls(origin, parse_decimal(size_text), root, note)

    @classmethod
    def parse_and_verify(cls, content: str, relay_key: str) -> Checkpoint:
        checkpoint = cls.parse_unverified(content)
        checkpoint._verify_signature(relay_key)
        return checkpoint

    @classmethod
    def parse_self_signed(cls, content: str) -> Checkpoint:
        """Verify `content` with the key in its origin. The caller decides whether to trust it."""
        checkpoint = cls.parse_unverified(content)
        if not keys.is_key(checkpoint.relay):
            raise Invalid(
                "bad_checkpoint",
                f"the checkpoint's origin {quote_untrusted(checkpoint.origin)} is not a vera relay",
            )
        checkpoint._verify_signature(checkpoint.relay)
        return checkpoint

    def _verify_signature(self, relay_key: str) -> None:
        verifier = get_log_verifier(relay_key)
        if self.origin != verifier.name or self.note.verify_signature_time(verifier) is None:
            raise Invalid("unsigned_checkpoint", f"the checkpoint is not signed by {relay_key}")

    @property
    def relay(self) -> str:
        """The relay key in `origin`."""
        return self.origin.removeprefix(_ORIGIN_PREFIX)

    def to_json(self) -> dict[str, object]:
        return {"size": self.size, "root": self.root.hex()}

    def __str__(self) -> str:
        return str(self.note)


@dataclass(frozen=True)
class WitnessStatus:
    """The largest log size that a quorum of witnesses has cosigned."""

    size: int
    witnessed_at_ms: int  # The time of the quorum's oldest cosignature, in milliseconds.
    signer_names: tuple[str, ...]  # The names of the witnesses that have cosigned any checkpoint.
    missing_names: tuple[str, ...]  # The names of the other witnesses.

    def to_json(self, log_size: int) -> dict[str, object]:
        return {
            "size": self.size,
            "at": self.witnessed_at_ms,
            "signed": self.signer_names,
            "missing": self.missing_names,
            "lag": max(0, log_size - self.size),
        }


class _Cosignature(NamedTuple):
    checkpoint: Checkpoint
    timestamp_seconds: int


def _get_recency(cosignature: _Cosignature) -> tuple[int, int]:
    """Return a sort key that orders cosignatures by log size, then by time."""
    return cosignature.checkpoint.size, cosignature.timestamp_seconds


@dataclass(frozen=True)
class Quorum:
    """A set of witnesses, and how many of them must cosign a checkpoint."""

    witnesses: tuple[Verifier, ...]
    threshold: int

    @classmethod
    def from_keys(cls, verifier_keys: Iterable[str], threshold: int | None = None) -> Quorum | None:
        """Build a quorum. `threshold` defaults to a majority.

        Returns None if there is neither a key nor a `threshold`.
        """
        # Each public key counts once, because a cosignature does not cover the witness's name.
        witnesses_by_key = {
            witness.key: witness for witness in map(parse_witness_key, verifier_keys)
        }
        witness_count = len(witnesses_by_key)
        if threshold is None:
            if witness_count == 0:
                return None
            threshold = witness_count // 2 + 1
        if type(threshold) is not int or not 1 <= threshold <= witness_count:
            raise InputError(
                f"the quorum must be from 1 to the number of witnesses, {witness_count}, "
                f"but is {quote_untrusted(threshold)}"
            )
        return cls(tuple(witnesses_by_key.values()), threshold)

    def select_latest(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        """Return the latest checkpoint that each witness cosigned, without duplicates."""
        cosignatures = self._find_latest_cosignatures(checkpoints).values()
        return list(dict.fromkeys(cosignature.checkpoint for cosignature in cosignatures))

    def get_witness_status(self, checkpoints: Iterable[Checkpoint]) -> WitnessStatus | None:
        """Return what the quorum has cosigned, or None if too few witnesses have cosigned.

        `checkpoints` must be consistent with each other, so that a cosignature on one also covers
        every smaller one.
        """
        latest_by_witness = self._find_latest_cosignatures(checkpoints)
        if len(latest_by_witness) < self.threshold:
            return None
        newest_first = sorted(latest_by_witness.values(), key=_get_recency, reverse=True)
        quorum_cosignatures = newest_first[: self.threshold]
        missing_witnesses = [
            witness for witness in self.witnesses if witness not in latest_by_witness
        ]
        size = min(cosignature.checkpoint.size for cosignature in quorum_cosignatures)
        oldest_seconds = min(cosignature.timestamp_seconds for cosignature in quorum_cosignatures)
        return WitnessStatus(
            size,
            oldest_seconds * 1000,
            tuple(witness.name for witness in latest_by_witness),
            tuple(witness.name for witness in missing_witnesses),
        )

    def _find_latest_cosignatures(
        self, checkpoints: Iterable[Checkpoint]
    ) -> dict[Verifier, _Cosignature]:
        latest_by_witness: dict[Verifier, _Cosignature] = {}
        for checkpoint in checkpoints:
            for witness in self.witnesses:
                timestamp_seconds = checkpoint.note.verify_signature_time(witness)
                if not timestamp_seconds:
                    continue
                cosignature = _Cosignature(checkpoint, timestamp_seconds)
                previous = latest_by_witness.get(witness)
                if previous is None or _get_recency(cosignature) > _get_recency(previous):
                    latest_by_witness[witness] = cosignature
        return latest_by_witness

    def __str__(self) -> str:
        return f"{self.threshold} of {len(self.witnesses)} witnesses"


def parse_witness_key(text: str) -> Verifier:
    """Parse a witness's verifier key. The `@URL` suffix that a relay requires is ignored."""
    verifier_key, _, _ = text.partition("@http")
    verifier = Verifier.parse(verifier_key)
    if verifier.type != WITNESS_SIGNATURE_TYPE:
        raise InputError(
            f"{quote_untrusted(verifier.name)} is a log's key, not a witness's",
            Remedy.GIVE_WITNESS_KEY,
        )
    return verifier
