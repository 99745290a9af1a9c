"""Verifies every id, stamp, signature and sender chain in a file of envelopes.

1. Each line is parsed, and its signature is verified on all cores.
2. For a chain that is complete and in order, only the last envelope is kept in memory.
3. The lines of all other senders are read again and sorted on disk, to find duplicates, gaps and
   forks.
"""

import sqlite3
from array import array
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import count, groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vera import limits
from vera.errors import Invalid
from vera.log import signature_pool, signature_worker
from vera.log.ingest import ParseResult, parse_lines
from vera.log.line_reader import LineReader, ProgressCallback, compute_offsets, read_chunks
from vera.log.report import Problem, Report
from vera.transparency.chain import find_conflict
from vera.transparency.merkle import Frontier
from vera.trust.erasure import ERASURE_TOPIC, Erasure, parse_erasure
from vera.wire.envelope import Envelope
from vera.wire.tombstone import LogItem, Tombstone, is_placeholder, parse_tombstone

_CHUNK_BYTES = 512 * limits.KIB
_MAX_PENDING_BATCHES_PER_CORE = 3


class _Batch(NamedTuple):
    lines: list[bytes]
    lengths: list[int]  # of the lines before truncation
    parse_results: list[ParseResult]
    signature_check: Future[set[Envelope]]  # resolves to the envelopes with a bad signature


class _ChainRow(NamedTuple):
    sender: str
    seq: int
    line_number: int
    digest: bytes
    prev: str | None
    link: str
    is_placeholder: bool

    @property
    def id(self) -> str:
        return self.digest[:16].hex()

    def build_problem(self, kind: str, detail: str) -> Problem:
        return Problem(kind, detail, self.line_number, self.sender, self.seq, ids=(self.id,))


class ChainCheck:
    """The verification of the first `length` bytes of `path`. `check_lines` runs it."""

    def __init__(self, path: Path, length: int, tree_file: BinaryIO | None = None) -> None:
        """If `tree_file` is provided, the hashes of the Merkle tree are written to it."""
        self._path = path
        self._length = length
        self._tree_file = tree_file
        self._chain_tips: dict[str, tuple[int, str]] = {}  # the last seq and link of each sender
        self._irregular_senders: set[str] = set()
        self._bad_signature_line_numbers: set[int] = set()
        self._record_offsets = array("Q")  # of the records with a valid signature
        self.report = Report()
        self.error_line_numbers: set[int] = set()
        # `TombstoneCheck` compares these two. The key is a line number.
        self.tombstones: dict[int, Tombstone] = {}
        self.erasures: list[Erasure] = []
        self.tree = Frontier()
        self.tail = b""  # the incomplete last line, if there is one

    def check_lines(self, progress: ProgressCallback, prefix_size: int = 0) -> bytes:
        """Fill `report`, and return the Merkle root of the first `prefix_size` lines."""
        end_offset = 0
        prefix_root = self.tree.root
        for batch in self._submit_batches():
            lines = batch.lines
            self._check_batch(batch, self.tree.size + 1, end_offset)

            remaining_prefix_size = prefix_size - self.tree.size
            if 0 < remaining_prefix_size <= len(lines):
                self._extend_tree(lines[:remaining_prefix_size])
                prefix_root = self.tree.root
                self._extend_tree(lines[remaining_prefix_size:])
            else:
                self._extend_tree(lines)

            end_offset += sum(batch.lengths) + len(lines)
            progress(end_offset, self._length)

        self.report.senders = len(self._chain_tips)
        if self._irregular_senders:
            self._check_irregular_chains()
        return prefix_root

    def read_lines(self) -> Iterator[bytes]:
        for lines, _ in self._read_batches():
            yield from lines

    def read_signed_records(self) -> Iterator[bytes]:
        """Yield the line of each record whose signature `check_lines` found valid."""
        with open(self._path, "rb") as file:
            for offset in self._record_offsets:
                file.seek(offset)
                yield file.readline(limits.MAX_WIRE_BYTES).removesuffix(b"\n")

    def _check_batch(self, batch: _Batch, first_line_number: int, start_offset: int) -> None:
        bad_signatures = batch.signature_check.result()
        offsets = compute_offsets(start_offset, batch.lengths)
        for line_number, offset, line, result in zip(
            count(first_line_number), offsets, batch.lines, batch.parse_results, strict=False
        ):
            if isinstance(result, Envelope):
                self.report.messages += 1
                if result in bad_signatures:
                    self._bad_signature_line_numbers.add(line_number)
                    self._irregular_senders.add(result.sender)
                    continue
                self._track_chain(result)
                if result.is_record:
                    self._record_offsets.append(offset)
                    if result.topic == ERASURE_TOPIC:
                        self.erasures += filter(None, [parse_erasure(result, line_number - 1)])
            elif tombstone := parse_tombstone(line):
                self.report.erased += 1
                self.tombstones[line_number] = tombstone
                self._track_chain(tombstone)
            elif line.strip():
                self._report_invalid_line(line_number, result)

    def _extend_tree(self, lines: list[bytes]) -> None:
        new_hashes = self.tree.extend(lines)
        if self._tree_file:
            self._tree_file.write(new_hashes)

    def _read_batches(self) -> Iterator[tuple[list[bytes], list[int]]]:
        """Yield each batch of lines, with their lengths before truncation."""
        with open(self._path, "rb") as file:
            reader = LineReader(read_chunks(file, self._length, _CHUNK_BYTES))
            for lines in reader:
                yield lines, reader.lengths
        self.tail = reader.tail
        [result] = parse_lines([reader.tail])
        is_envelope = isinstance(result, Envelope) and result.has_valid_signature()
        if is_envelope or parse_tombstone(reader.tail):
            # The last envelope is complete, and lacks only its line feed.
            self.tail = b""
            yield [reader.tail], [reader.tail_length]

    def _submit_batches(self) -> Iterator[_Batch]:
        """Yield the batches in order, while the signatures of later batches are being verified."""
        pending_batches: deque[_Batch] = deque()
        for lines, lengths in self._read_batches():
            parse_results = parse_lines(lines)
            envelopes = [result for result in parse_results if isinstance(result, Envelope)]
            [signature_check] = signature_pool.submit_checks(envelopes, 1)
            pending_batches.append(_Batch(lines, lengths, parse_results, signature_check))
            if len(pending_batches) > _MAX_PENDING_BATCHES_PER_CORE * signature_worker.WORKER_COUNT:
                yield pending_batches.popleft()
        yield from pending_batches

    def _track_chain(self, envelope: LogItem) -> None:
        """Mark the sender of `envelope` as irregular unless `envelope` extends the chain."""
        sender = envelope.sender
        last_seq, last_link = self._chain_tips.get(sender, (0, None))
        if envelope.seq != last_seq + 1 or envelope.prev not in (last_link, None):
            self._irregular_senders.add(sender)
        self._chain_tips[sender] = (envelope.seq, envelope.link)

    def _check_irregular_chains(self) -> None:
        # An empty path opens a temporary database, which SQLite deletes on close.
        with closing(sqlite3.connect("")) as connection:
            connection.execute(f"CREATE TABLE lines ({', '.join(_ChainRow._fields)})")
            connection.executemany(
                "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)", self._read_irregular_rows()
            )
            cursor = connection.execute(
                "SELECT * FROM lines ORDER BY sender, seq DESC, line_number"
            )
            for _, sender_rows in groupby(map(_ChainRow._make, cursor), lambda row: row.sender):
                self._check_chain(sender_rows)

    def _read_irregular_rows(self) -> Iterator[_ChainRow]:
        line_number = 0
        for lines, _ in self._read_batches():
            for result in parse_lines(lines):
                line_number += 1
                item = result if isinstance(result, Envelope) else self.tombstones.get(line_number)
                if item is None or item.sender not in self._irregular_senders:
                    continue
                hashes = (item.digest, item.prev, item.link)
                yield _ChainRow(item.sender, item.seq, line_number, *hashes, is_placeholder(item))

    def _check_chain(self, rows: Iterator[_ChainRow]) -> None:
        """Report the gaps and forks in one sender's `rows`.

        The rows are in descending order of `seq`, because an envelope's `prev` authenticates the
        envelope before it.
        """
        higher_rows: list[_ChainRow] = []
        for seq, rows_at_seq in groupby(rows, lambda row: row.seq):
            is_contiguous = higher_rows and higher_rows[0].seq == seq + 1
            successors = higher_rows if is_contiguous else []
            valid_rows = self._select_valid_rows(rows_at_seq, {row.prev for row in successors})
            if not valid_rows:
                continue
            if higher_rows and not is_contiguous:
                self._report_gap(seq + 1, higher_rows[0])
            # A placeholder fills a gap, but it is another key's claim and proves no fork.
            if proven_rows := [row for row in valid_rows if not row.is_placeholder]:
                first_row, *sibling_rows = proven_rows
                conflicting_row = find_conflict(first_row, (), sibling_rows, successors)
                if conflicting_row:
                    self._report_fork(first_row, conflicting_row)
            higher_rows = valid_rows
        if higher_rows and higher_rows[0].seq > 1:
            self._report_gap(1, higher_rows[0])

    def _select_valid_rows(
        self, rows: Iterator[_ChainRow], vouched_links: set[str | None]
    ) -> list[_ChainRow]:
        """Return the distinct, authentic `rows`, and report the others.

        A row with a bad signature is authentic if its link is in `vouched_links`.
        """
        rows_by_digest: dict[tuple[bytes, bool], _ChainRow] = {}
        for row in rows:
            key = (row.digest, row.is_placeholder)
            is_signed = row.line_number not in self._bad_signature_line_numbers
            if not is_signed and row.link not in vouched_links:
                self.report.messages -= 1
                detail = "the signature is not the sender's, so the line was edited or forged"
                self.report_error(row.build_problem("altered", detail))
            elif key in rows_by_digest:
                if row.line_number in self.tombstones:
                    self.report.erased -= 1
                else:
                    self.report.messages -= 1
                detail = f"it is a duplicate of line {rows_by_digest[key].line_number}"
                self.report_error(row.build_problem("duplicate", detail))
            else:
                rows_by_digest[key] = row
                if not is_signed:
                    detail = "its signature is invalid, but the sender's next envelope links to it"
                    self.report.findings.add(row.build_problem("vouched_bad_signature", detail))
        return list(rows_by_digest.values())

    def _report_invalid_line(self, line_number: int, error: Invalid) -> None:
        if error.kind in ("bad_pow", "bad_sig"):
            problem = Problem("altered", f"{error.message}, so the line was edited", line_number)
        else:
            problem = Problem("corrupt_line", error.message, line_number)
        self.report_error(problem)

    def report_error(self, problem: Problem) -> None:
        self.report.errors.add(problem)
        self.error_line_numbers.add(problem.line or 0)

    def _report_gap(self, first_missing_seq: int, next_row: _ChainRow) -> None:
        last_missing_seq = next_row.seq - 1
        if first_missing_seq == last_missing_seq:
            detail = f"seq {first_missing_seq} is missing"
        else:
            detail = f"seq {first_missing_seq} to {last_missing_seq} are missing"
        problem = Problem("gap", detail, next_row.line_number, next_row.sender, first_missing_seq)
        self.report.findings.add(problem)

    def _report_fork(self, first: _ChainRow, second: _ChainRow) -> None:
        if first.seq == second.seq:
            detail = (
                f"lines {first.line_number} and {second.line_number} "
                f"are different envelopes at seq {first.seq}"
            )
        else:
            detail = (
                f"the prev of seq {second.seq} is not seq {first.seq}, on line {first.line_number}"
            )
        problem = Problem(
            "fork",
            detail,
            line=second.line_number,
            sender=second.sender,
            seq=second.seq,
            ids=(first.id, second.id),
            fork_line_numbers=(first.line_number, second.line_number),
        )
        self.report.findings.add(problem)
