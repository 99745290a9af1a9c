"""The client for a native relay, which verifies what the relay serves and acknowledges.

1. Every returned line is included in a checkpoint that the pinned key signed.
2. Every checkpoint is consistent with the largest one seen before. A page's checkpoint must also
   be at least as large as that one.
3. Every acknowledged envelope is read back, under the same two checks.

A failed check saves evidence and raises `Misconduct`.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from vera import limits
from vera.errors import Invalid, Misconduct, Refused, VeraError
from vera.log.ingest import parse_lines
from vera.remedies import Remedy
from vera.sync.client.api import LogPage, RelayApi
from vera.sync.client.connection import Connection
from vera.sync.client.protocol import Page, PublishResult, RelayClient
from vera.sync.relay_registry import Relay, RelayRegistry
from vera.text.formatting import format_timestamp
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint, Quorum, WitnessStatus
from vera.transparency.merkle import Frontier
from vera.transparency.proofs import InclusionProof, SplitViewProof
from vera.wire.canonical import Json
from vera.wire.envelope import Envelope
from vera.wire.signed_notes import encode_base64
from vera.wire.tombstone import parse_tombstone

# Acknowledged lines that are at most this far apart are read back in one request.
_MAX_READ_BACK_GAP_LINES = 64
_MAX_EVIDENCE_LEAVES = 1000

type _TreeHead = tuple[int, bytes]  # The size and root hash of a Merkle tree.


class _Acknowledgement(NamedTuple):
    position: int
    envelope: Envelope


class VerifyingClient(RelayClient):
    def __init__(self, connection: Connection, relay: Relay, registry: RelayRegistry) -> None:
        super().__init__(connection)
        self.api = RelayApi(connection)
        self._relay = relay
        self._registry = registry

    def fetch_pages(self, cursor: str | None, wait_seconds: int = 0) -> Iterator[Page]:
        tree = _decode_cursor(cursor)
        start = tree.size
        page = self._fetch_verified_page(start, limits.MAX_BATCH_LINES, tree, wait_seconds)
        end = page.checkpoint.size
        while True:
            yield Page(
                page.lines,
                _encode_cursor(tree),
                fetched_count=tree.size - start,
                total_count=end - start,
                position=tree.size - len(page.lines),
            )
            if tree.size >= end:
                return
            page = self._fetch_verified_page(tree.size, limits.MAX_BATCH_LINES, tree)

    def may_have_chain(self, key: str, first_seq: int) -> bool:
        return self.api.has_chain(key, first_seq)

    def publish_envelopes(self, envelopes: Sequence[Envelope]) -> Iterator[PublishResult]:
        results = list(self.api.upload_envelopes(envelopes))
        unverified = []
        for result, envelope in zip(results, envelopes, strict=True):
            if not result.is_acknowledged:
                continue
            if result.position is None or result.position < 0:
                message = f"{self.url} acknowledged {envelope.id} without a valid position"
                raise Invalid("dropped", message)
            unverified.append(_Acknowledgement(result.position, envelope))
        unverified.sort(key=attrgetter("position"))
        while unverified:
            verified_count = self._verify_acknowledgements(unverified)
            del unverified[:verified_count]
        return iter(results)

    def verify_witnesses(self, quorum: Quorum, now: int) -> WitnessStatus:
        """Raise `Refused` unless `quorum` recently cosigned the history that this node sees."""
        cosigned_checkpoints = [
            checkpoint
            for checkpoint in self.api.fetch_witnessed_checkpoints()
            if checkpoint.note.filter_signatures(*quorum.witnesses).signatures
        ]
        for checkpoint in cosigned_checkpoints:
            self._accept_checkpoint(checkpoint)
        # A relay that has just restarted has no cosignatures yet, but the stored ones still count.
        checkpoints = self._registry.get_witnessed_checkpoints(self._relay) + cosigned_checkpoints
        status = quorum.get_witness_status(checkpoints)
        message = f"{self.url} has not been cosigned by {quorum}"
        if status:
            latest_checkpoints = quorum.select_latest(checkpoints)
            self._registry.save_witnessed_checkpoints(self._relay, latest_checkpoints)
            # A new cosignature on an old size does not count while later lines are not cosigned.
            lagging_since = self._registry.track_witness_lag(self._relay, status.size, now)
            up_to_date_at = (
                min(status.witnessed_at_ms, lagging_since)
                if lagging_since
                else status.witnessed_at_ms
            )
            if abs(now - up_to_date_at) <= limits.MAX_WITNESS_AGE_MS:
                return status
            message += (
                f" since {format_timestamp(min(status.witnessed_at_ms, lagging_since or now))}"
            )
        hint = Remedy.CHECK_WITNESSES
        raise Refused(message, hint, kind="not_witnessed")

    def prove_inclusion(
        self, envelopes: Sequence[Envelope], quorum: Quorum | None
    ) -> list[InclusionProof]:
        """Return a proof for each envelope, all under the checkpoint with the most cosignatures.

        Raises `Refused` if `quorum` has not cosigned a checkpoint that includes all of them.
        """
        latest = self._fetch_verified_page(0, 0, Frontier()).checkpoint
        indexes = [
            self.api.fetch_inclusion_proof(envelope.id, latest.size).index for envelope in envelopes
        ]
        candidates = []
        for checkpoint in self.api.fetch_witnessed_checkpoints():
            if checkpoint.size <= max(indexes):
                continue
            if quorum is None or quorum.get_witness_status([checkpoint]):
                candidates.append(checkpoint)
        if quorum and not candidates:
            message = f"{quorum} have not cosigned position {max(indexes):,} yet"
            raise Refused(message, "try again soon", kind="not_witnessed")
        checkpoint = max(candidates, key=_count_signatures, default=latest)
        self._accept_checkpoint(checkpoint)
        return [
            self._fetch_inclusion_proof(envelope, index, checkpoint)
            for envelope, index in zip(envelopes, indexes, strict=True)
        ]

    def fetch_line(self, message_id: str) -> bytes:
        """Return the verified line of `message_id`, or empty bytes if the relay lacks it."""
        size = self._fetch_verified_page(0, 0, Frontier()).checkpoint.size
        try:
            index = self.api.fetch_inclusion_proof(message_id, size).index
        except Invalid as error:
            if error.kind != "not_included":
                raise
            return b""
        return b"".join(self._fetch_verified_page(index, 1).lines[:1])

    def _fetch_inclusion_proof(
        self, envelope: Envelope, index: int, checkpoint: Checkpoint
    ) -> InclusionProof:
        lines = self._fetch_verified_page(index, 1).lines
        hashes = self.api.fetch_inclusion_proof(index, checkpoint.size).hashes
        proof = InclusionProof(lines[0] if lines else b"", index, hashes, checkpoint)
        if proof.verify_proof().digest != envelope.digest:
            message = f"the inclusion proof from {self.url} is not for envelope {envelope.id}"
            raise Invalid("not_included", message)
        return proof

    def _verify_acknowledgements(self, acknowledgements: list[_Acknowledgement]) -> int:
        """Read back, with one request, a prefix of the sorted `acknowledgements`.

        Returns the length of that prefix, which is at least 1.
        """
        start = acknowledgements[0].position
        last_position = start
        for position, _ in acknowledgements:
            if position - last_position > _MAX_READ_BACK_GAP_LINES:
                break
            last_position = position
        page = self._fetch_verified_page(start, last_position - start + 1)
        lines = page.lines or [b""]  # An empty page fails the first acknowledgement.
        end = start + len(lines)
        verified_count = 0
        for position, envelope in acknowledgements:
            if position >= end:
                break
            line = lines[position - start]
            if line != envelope.line and not _is_same_envelope(line, envelope):
                raise self._record_alarm(
                    "dropped",
                    f"acknowledged {envelope.id}, but its log lacks it at position {position:,}",
                    {"id": envelope.id, "position": position, "checkpoint": str(page.checkpoint)},
                )
            verified_count += 1
        return verified_count

    def _fetch_verified_page(
        self, start: int, limit: int, tree: Frontier | None = None, wait_seconds: int = 0
    ) -> LogPage:
        """Fetch up to `limit` lines from position `start`, and verify them.

        `tree` is the frontier of the first `start` lines, and is extended with the page. If it
        is None, the relay supplies the frontier.
        """
        # Read this first: another process may later store a checkpoint newer than the response's.
        previous_checkpoint = self._registry.get_checkpoint(self._relay)
        try:
            page = self.api.fetch_page(
                start, limit, wait_seconds=wait_seconds, include_frontier=tree is None
            )
        except Invalid as error:
            raise self._record_alarm(
                error.kind,
                f"fails a check: {error.message}",
                {"from": start, "problem": error.message},
            ) from None
        checkpoint = page.checkpoint
        if previous_checkpoint and checkpoint.size < previous_checkpoint.size:
            raise self._record_alarm(
                "rollback",
                f"had {previous_checkpoint.size:,} lines, and now signs for {checkpoint.size:,}",
                _build_checkpoint_evidence(previous_checkpoint, checkpoint),
            )
        if limit == 0 or (tree is None and start >= checkpoint.size):
            self._accept_checkpoint(checkpoint)
            return replace(page, lines=[])
        if tree is None:
            tree = Frontier(start, page.frontier)
        self._verify_page_lines(page, tree, previous_checkpoint.size if previous_checkpoint else 0)
        return page

    def _verify_page_lines(self, page: LogPage, tree: Frontier, stored_size: int) -> None:
        """Extend `tree` with the page, and require the result to be a prefix of its checkpoint.

        If the stored checkpoint, of `stored_size` lines, ends in the page, it needs no other proof.
        """
        checkpoint = page.checkpoint
        start = tree.size
        proven_prefix = None
        if _is_well_formed(tree):
            stored_count = max(0, stored_size - start)
            tree.extend(page.lines[:stored_count])
            head_at_stored_size = (tree.size, tree.root)
            tree.extend(page.lines[stored_count:])
            if merkle.is_consistent(
                tree.size, tree.root, checkpoint.size, checkpoint.root, page.proof
            ):
                proven_prefix = head_at_stored_size
        # Check the checkpoint first: a `rewrite` alarm has evidence that others can verify.
        self._accept_checkpoint(checkpoint, proven_prefix)
        is_withheld = not page.lines and start < checkpoint.size
        if proven_prefix is None or is_withheld:
            sample_lines = page.lines[:_MAX_EVIDENCE_LEAVES]
            leaves = [encode_base64(merkle.hash_leaf(line)) for line in sample_lines]
            raise self._record_alarm(
                "altered",
                f"sent lines from position {start:,} that do not match its checkpoint",
                {"from": start, "checkpoint": str(checkpoint), "leaves": leaves},
            )

    def _accept_checkpoint(
        self, checkpoint: Checkpoint, proven_prefix: _TreeHead | None = None
    ) -> None:
        """Require `checkpoint` to be consistent with the stored one, and store it if it is larger.

        `proven_prefix` is already known to be a prefix of `checkpoint`, which can save a request.
        """
        consistent_heads = (proven_prefix, (checkpoint.size, checkpoint.root))
        while True:  # Repeats if another process replaces the stored checkpoint concurrently.
            stored = self._registry.get_checkpoint(self._relay)
            if stored and (stored.size, stored.root) not in consistent_heads:
                shorter, longer = sorted((stored, checkpoint), key=attrgetter("size"))
                self._verify_consistency(shorter, longer)
            if stored and stored.size >= checkpoint.size:
                return
            if self._registry.advance_checkpoint(self._relay, stored, checkpoint):
                return

    def _verify_consistency(self, shorter: Checkpoint, longer: Checkpoint) -> None:
        hashes: list[bytes] = []
        if 0 < shorter.size < longer.size:
            with suppress(Misconduct):  # A missing proof fails the check below.
                hashes = self.api.fetch_consistency_proof(shorter.size, longer.size)
        if merkle.is_consistent(shorter.size, shorter.root, longer.size, longer.root, hashes):
            return
        raise self._record_alarm(
            "rewrite",
            f"rewrote its log: it no longer begins with the {shorter.size:,} lines signed for",
            self._collect_split_view_evidence(shorter, longer),
        )

    def _collect_split_view_evidence(
        self, shorter: Checkpoint, longer: Checkpoint
    ) -> str | dict[str, Json]:
        """Return a serialized proof, or only the two checkpoints if no proof can be obtained."""
        with suppress(VeraError):
            proof = SplitViewProof(shorter, longer)
            if 0 < shorter.size < longer.size:
                path = self.api.fetch_inclusion_proof(shorter.size - 1, longer.size)
                proof = SplitViewProof(shorter, longer, path.leaf, path.hashes)
            proof.verify_proof()
            return str(proof)
        return _build_checkpoint_evidence(shorter, longer)

    def _record_alarm(self, kind: str, message: str, evidence: str | dict[str, Json]) -> Misconduct:
        return self._registry.evidence.record_alarm(kind, self.url, message, evidence)


def _encode_cursor(tree: Frontier) -> str:
    encoded_peaks = [peak.hex() for peak in tree.peaks]
    return json.dumps([tree.size, *encoded_peaks])


def _decode_cursor(cursor: str | None) -> Frontier:
    if not cursor:
        return Frontier()
    size, *encoded_peaks = json.loads(cursor)
    return Frontier(size, map(bytes.fromhex, encoded_peaks))


def _is_same_envelope(line: bytes, envelope: Envelope) -> bool:
    """Compare everything but the stamp: a duplicate may be stored with a different stamp.

    A tombstone counts, because the pull requires a record for it.
    """
    if tombstone := parse_tombstone(line):
        return tombstone.link == envelope.link
    [parsed] = parse_lines([line])
    return isinstance(parsed, Envelope) and parsed.link == envelope.link


def _is_well_formed(tree: Frontier) -> bool:
    if len(tree.peaks) != tree.size.bit_count():
        return False
    return all(len(peak) == merkle.HASH_BYTES for peak in tree.peaks)


def _count_signatures(checkpoint: Checkpoint) -> int:
    return len(checkpoint.note.signatures)


def _build_checkpoint_evidence(first: Checkpoint, second: Checkpoint) -> dict[str, Json]:
    return {"checkpoints": [str(first), str(second)]}
