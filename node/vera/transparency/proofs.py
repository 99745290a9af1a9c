"""Proof files that anyone can verify offline: inclusion, a sender's fork, a relay's split view.

`str(proof)` gives the content of the file, and `parse_and_verify_proof` reads it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from vera.errors import Invalid
from vera.transparency import chain, merkle
from vera.transparency.checkpoint import Checkpoint
from vera.wire.canonical import Json, encode_canonical, parse_json
from vera.wire.envelope import Envelope, verify_envelope
from vera.wire.signed_notes import decode_base64, encode_base64, parse_decimal

PROOF_FORMAT_VERSION = 1
TLOG_PROOF_HEADER = "c2sp.org/tlog-proof@v1"


@dataclass(frozen=True)
class InclusionProof:
    """Proves that a relay's log contains `line` at `index`."""

    line: bytes
    index: int
    hashes: Sequence[bytes]
    checkpoint: Checkpoint

    def verify_proof(self) -> Envelope:
        """Return the verified envelope in `line`, or raise `Invalid`."""
        checkpoint = self.checkpoint
        if not merkle.is_included(
            self.line, self.index, checkpoint.size, self.hashes, checkpoint.root
        ):
            raise Invalid(
                "not_included",
                f"the hashes do not prove the line at index {self.index:,} "
                f"in the checkpoint of size {checkpoint.size:,}",
            )
        return verify_envelope(self.line)

    def __str__(self) -> str:
        lines = [
            TLOG_PROOF_HEADER,
            f"extra {encode_base64(self.line)}",
            f"index {self.index}",
            *map(encode_base64, self.hashes),
            "",
            str(self.checkpoint),
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class ForkProof:
    """Proves that a sender signed two envelopes that cannot be in the same chain."""

    first: Envelope
    second: Envelope

    def verify_proof(self) -> None:
        earlier, later = sorted((self.first, self.second), key=lambda envelope: envelope.seq)
        if earlier.seq == later.seq:
            is_conflict = earlier.digest != later.digest
        else:
            is_conflict = earlier.seq + 1 == later.seq and not chain.is_linked_to(later, earlier)
        has_valid_signatures = earlier.has_valid_signature() and later.has_valid_signature()
        if not (is_conflict and has_valid_signatures and earlier.sender == later.sender):
            raise Invalid(
                "not_a_fork",
                f"{earlier.id} and {later.id} are not conflicting envelopes signed by one key",
            )

    def __str__(self) -> str:
        return _format_proof_json("fork", envelopes=[self.first.fields, self.second.fields])


@dataclass(frozen=True)
class SplitViewProof:
    """Proves that a relay signed two checkpoints, and `shorter` is not a prefix of `longer`.

    If their sizes differ, `leaf` and `hashes` are an inclusion proof for the leaf at index
    `shorter.size - 1` in `longer`.
    """

    shorter: Checkpoint
    longer: Checkpoint
    leaf: bytes = b""
    hashes: Sequence[bytes] = ()

    def verify_proof(self) -> None:
        prefix_root = self._compute_prefix_root()
        is_inconsistent = prefix_root is not None and prefix_root != self.shorter.root
        if not is_inconsistent or self.shorter.origin != self.longer.origin:
            raise Invalid("not_a_split_view", "the proof does not show two histories under one key")

    def _compute_prefix_root(self) -> bytes | None:
        """Return the root of the first `shorter.size` leaves of `longer`, or None if unproven."""
        if self.shorter.size == self.longer.size:
            return self.longer.root
        if self.shorter.size == 0:
            return merkle.EMPTY_ROOT
        return merkle.compute_prefix_root(
            self.leaf, self.shorter.size - 1, self.longer.size, self.hashes, self.longer.root
        )

    def __str__(self) -> str:
        return _format_proof_json(
            "split_view",
            checkpoints=[str(self.shorter), str(self.longer)],
            leaf=encode_base64(self.leaf),
            hashes=[encode_base64(node_hash) for node_hash in self.hashes],
        )


def parse_and_verify_proof(content: str) -> InclusionProof | ForkProof | SplitViewProof:
    """Parse `content` and verify it with the keys that it names. Raises `Invalid`."""
    proof: InclusionProof | ForkProof | SplitViewProof
    try:
        if content.startswith(TLOG_PROOF_HEADER):
            proof = _parse_inclusion_proof(content)
        else:
            proof = _parse_misconduct_proof(content)
    except ValueError, TypeError, LookupError, AttributeError:
        raise Invalid("bad_proof", "the proof is incomplete or has an unknown format") from None
    proof.verify_proof()
    return proof


def _parse_inclusion_proof(content: str) -> InclusionProof:
    proof_text, _, checkpoint_text = content.partition("\n\n")
    header, extra_line, index_line, *hash_lines = proof_text.split("\n")
    if not (
        header == TLOG_PROOF_HEADER
        and extra_line.startswith("extra ")
        and index_line.startswith("index ")
    ):
        raise ValueError("expected the header, an `extra` line and an `index` line")
    return InclusionProof(
        decode_base64(extra_line.removeprefix("extra ")),
        parse_decimal(index_line.removeprefix("index ")),
        [decode_base64(hash_line) for hash_line in hash_lines],
        Checkpoint.parse_self_signed(checkpoint_text),
    )


def _parse_misconduct_proof(content: str) -> ForkProof | SplitViewProof:
    document = parse_json(content.encode(errors="replace"))
    if document["v"] == PROOF_FORMAT_VERSION and document["kind"] == "fork":
        envelopes = [verify_envelope(encode_canonical(fields)) for fields in document["envelopes"]]
        return ForkProof(*envelopes)
    if document["v"] == PROOF_FORMAT_VERSION and document["kind"] == "split_view":
        shorter, longer = map(Checkpoint.parse_self_signed, document["checkpoints"])
        hashes = [decode_base64(encoded_hash) for encoded_hash in document["hashes"]]
        return SplitViewProof(shorter, longer, decode_base64(document["leaf"]), hashes)
    raise Invalid(
        "bad_proof", "the file records a local observation, and proves nothing to a third party"
    )


def _format_proof_json(kind: str, **fields: Json) -> str:
    return json.dumps({"v": PROOF_FORMAT_VERSION, "kind": kind, **fields}, indent=2) + "\n"
