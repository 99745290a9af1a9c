"""Compares the tombstones and the erasure records of a verified file with each other."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence

from vera.log.chain_check import ChainCheck
from vera.log.erasure_plan import AuthoritySource, RecordReader
from vera.log.ingest import parse_lines
from vera.log.report import Problem
from vera.transparency.merkle import hash_leaf
from vera.trust.erasure import Authority, Erasure
from vera.wire.envelope import RESERVED_TOPIC_PREFIX, Envelope
from vera.wire.tombstone import Target, Tombstone

type AuthorityFactory = Callable[[RecordReader], AuthoritySource]


class TombstoneCheck:
    def __init__(
        self,
        chain_check: ChainCheck,
        create_authority: AuthorityFactory | None,
        *,
        is_published: bool,
        accepted_digests: Container[str] = (),
        reports_unknown_authors: bool = True,
    ) -> None:
        """Without `create_authority`, only `accepted_digests` and an author's records count."""
        self._chain_check = chain_check
        self._report = chain_check.report
        self._authority = create_authority(self._read_records) if create_authority else None
        self._is_published = is_published
        self._accepted_digests = accepted_digests
        self._sufficient = Authority.MEMBER if reports_unknown_authors else Authority.UNKNOWN_AUTHOR
        self._records_by_topics: dict[tuple[str, ...], list[tuple[int, Envelope]]] = {}

    def check_tombstones(self) -> None:
        """Add the problems to the report of the completed `ChainCheck`."""
        erasures_by_target: defaultdict[Target, list[Erasure]] = defaultdict(list)
        for erasure in self._chain_check.erasures:
            erasures_by_target[erasure.target].append(erasure)
        for line_number, tombstone in self._chain_check.tombstones.items():
            self._check_tombstone(line_number, tombstone, erasures_by_target[tombstone.target])

        erased_leaves = {tombstone.leaf for tombstone in self._chain_check.tombstones.values()}
        unapplied = [item for item in self._chain_check.erasures if item.leaf not in erased_leaves]
        for erasure, line_number, envelope in self._find_named_lines(unapplied):
            self._check_unapplied_record(erasure, line_number, envelope)

    def _check_tombstone(
        self, line_number: int, tombstone: Tombstone, erasures: list[Erasure]
    ) -> None:
        if self._is_published:
            erasures = [erasure for erasure in erasures if erasure.covers_tombstone(tombstone)]
        authority = max(map(self._get_authority, erasures), default=Authority.NONE)
        if authority >= self._sufficient:
            return
        location = (line_number, tombstone.sender, tombstone.seq, (tombstone.id,))
        if authority is Authority.UNKNOWN_AUTHOR:
            detail = "it was erased by a key that claims to be its author, and is not a member"
            self._report.findings.add(Problem("unconfirmed_erasure", detail, *location))
        elif line_number not in self._chain_check.error_line_numbers:
            detail = "the log has no erasure record for it by its author or an admin"
            self._report.erased -= 1
            self._chain_check.report_error(Problem("unauthorized_tombstone", detail, *location))

    def _check_unapplied_record(
        self, erasure: Erasure, line_number: int, envelope: Envelope
    ) -> None:
        record = erasure.envelope
        if not erasure.is_true_of(envelope):
            kind = "false_erasure"
            detail = f"the erasure record {record.id} misdescribes line {line_number}"
        elif self._get_authority(erasure):
            kind = "not_erased"
            detail = f"line {line_number} is still stored despite the erasure record {record.id}"
        else:
            return
        location = (erasure.position + 1, record.sender, record.seq, (record.id, envelope.id))
        self._report.findings.add(Problem(kind, detail, *location))

    def _get_authority(self, erasure: Erasure) -> Authority:
        if erasure.envelope.digest.hex() in self._accepted_digests:
            return Authority.MEMBER
        if self._authority:
            return self._authority.find_authority(erasure)
        return Authority.MEMBER if erasure.eraser == erasure.target.sender else Authority.NONE

    def _find_named_lines(self, erasures: list[Erasure]) -> Iterator[tuple[Erasure, int, Envelope]]:
        """Yield each of `erasures` whose leaf is that of an envelope, with its line number."""
        erasures_by_leaf: defaultdict[bytes, list[Erasure]] = defaultdict(list)
        for erasure in erasures:
            erasures_by_leaf[erasure.leaf].append(erasure)
        if not erasures_by_leaf:
            return
        for line_number, line in enumerate(self._chain_check.read_lines(), 1):
            for erasure in erasures_by_leaf.get(hash_leaf(line), ()):
                [envelope] = parse_lines([line])
                if isinstance(envelope, Envelope):
                    yield erasure, line_number, envelope

    def _read_records(self, topics: Sequence[str]) -> list[tuple[int, Envelope]]:
        key = tuple(topics)
        if key not in self._records_by_topics:
            self._records_by_topics[key] = list(self._scan_for_records(topics))
        return self._records_by_topics[key]

    def _scan_for_records(self, topics: Sequence[str]) -> Iterator[tuple[int, Envelope]]:
        marker = RESERVED_TOPIC_PREFIX.encode()
        for position, line in enumerate(self._chain_check.read_lines()):
            if marker not in line or position + 1 in self._chain_check.error_line_numbers:
                continue
            [envelope] = parse_lines([line])
            if isinstance(envelope, Envelope) and envelope.topic in topics:
                yield position, envelope
