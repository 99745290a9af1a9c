"""Adds the journal's lines to the index: after an append, or when the index is behind the log."""

from collections.abc import Iterable
from itertools import count, islice
from typing import NamedTuple

from vera.errors import Invalid
from vera.log.index import Extent, Index, LocatedEnvelope
from vera.log.ingest import authenticate_lines, parse_lines
from vera.log.journal import Journal
from vera.log.line_reader import ProgressCallback, compute_offsets
from vera.log.staging import MAX_COMPARED_BRANCHES, EnvelopeReader, Outcome, Stage
from vera.wire.envelope import Envelope
from vera.wire.tombstone import parse_tombstone


class _LineLocation(NamedTuple):
    position: int
    offset: int
    length: int


def index_staged_envelopes(index: Index, journal: Journal, stage: Stage) -> None:
    """Index the envelopes of `stage`, which `journal` has just appended. Does not commit."""
    lengths = [len(envelope.line) for envelope in stage.accepted_envelopes]
    positions = count(index.extent.line_count)
    offsets = compute_offsets(index.extent.end_offset, lengths)
    _add_envelopes(
        index, stage, zip(positions, offsets, lengths, stage.accepted_envelopes, strict=False)
    )
    index.extent = _advance_extent(index.extent, journal.content_id, lengths, unreadable_count=0)


class IndexCatchUp:
    """Indexes the lines that follow `index.extent`. The file is untrusted, so each is verified."""

    def __init__(self, index: Index, journal: Journal, read_envelope: EnvelopeReader) -> None:
        self._index = index
        self._journal = journal
        self._read_envelope = read_envelope
        self._bad_signature_locations: list[_LineLocation] = []

    def index_remaining_lines(self, progress: ProgressCallback) -> None:
        """Index up to the journal's head, and commit."""
        end_offset = self._journal.head.end
        with self._journal.open_lines(self._index.extent.end_offset, end_offset) as reader:
            for lines in reader:
                self._index_batch(lines, reader.lengths)
                progress(self._index.extent.end_offset, end_offset)
        # In reverse order, because a line that is indexed here may authenticate an earlier line.
        for location in reversed(self._bad_signature_locations):
            self._index_line_if_vouched(location)
        self._index.extent = self._index.extent._replace(content_id=self._journal.content_id)
        self._index.commit()

    def _index_batch(self, lines: list[bytes], lengths: list[int]) -> None:
        extent = self._index.extent
        stage = Stage(self._index, self._read_envelope)
        accepted: list[LocatedEnvelope] = []
        unreadable_count = 0
        positions = count(extent.line_count)
        offsets = compute_offsets(extent.end_offset, lengths)
        results = authenticate_lines(lines)
        for position, offset, length, line, result in zip(
            positions, offsets, lengths, lines, results, strict=False
        ):
            if isinstance(result, Invalid):
                if tombstone := parse_tombstone(line):
                    if stage.stage_envelope(tombstone) is Outcome.ACCEPTED:
                        accepted.append((position, offset, length, tombstone))
                    else:
                        unreadable_count += 1
                elif line.strip():
                    unreadable_count += 1
                if result.kind == "bad_sig":
                    self._bad_signature_locations.append(_LineLocation(position, offset, length))
            elif stage.stage_envelope(result) is Outcome.ACCEPTED:
                accepted.append((position, offset, length, result))
        _add_envelopes(self._index, stage, accepted)
        content_id = self._journal.content_id
        self._index.extent = _advance_extent(extent, content_id, lengths, unreadable_count)

    def _index_line_if_vouched(self, location: _LineLocation) -> None:
        """Index a line with a bad signature if its successor in another batch links to it."""
        [envelope] = parse_lines([self._journal.read_bytes(location.offset, location.length)])
        if not isinstance(envelope, Envelope) or envelope.is_record:
            return
        if not self._has_indexed_successor(envelope):
            return
        stage = Stage(self._index, self._read_envelope)
        if stage.stage_envelope(envelope) is Outcome.ACCEPTED:
            _add_envelopes(self._index, stage, [(*location, envelope)])
        extent = self._index.extent
        self._index.extent = extent._replace(unreadable_count=extent.unreadable_count - 1)

    def _has_indexed_successor(self, envelope: Envelope) -> bool:
        entries = self._index.list_chain(envelope.sender, envelope.seq + 1)
        for entry in islice(entries, MAX_COMPARED_BRANCHES):
            candidate = self._read_envelope(entry)
            if candidate and candidate.seq == envelope.seq + 1 and candidate.prev == envelope.link:
                return True
        return False


def _add_envelopes(index: Index, stage: Stage, envelopes: Iterable[LocatedEnvelope]) -> None:
    """Add `envelopes` to `index`, with the forks that `stage` accepted."""
    index.add_envelopes(envelopes)
    if not stage.conflicts:
        return
    accepted_envelopes = set(stage.accepted_envelopes)
    for envelope, conflicting_envelope in stage.conflicts.items():
        if envelope in accepted_envelopes:
            index.add_fork(envelope, conflicting_envelope)


def _advance_extent(
    extent: Extent, content_id: str, lengths: list[int], unreadable_count: int
) -> Extent:
    line_count = extent.line_count + len(lengths)
    end_offset = extent.end_offset + sum(lengths) + len(lengths)
    return Extent(content_id, line_count, end_offset, extent.unreadable_count + unreadable_count)
