"""Compares the logs of several relays, to find missing envelopes and forks that span relays."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from vera.log.chain_check import ChainCheck
from vera.log.ingest import parse_lines
from vera.log.line_reader import ignore_progress
from vera.log.report import Problem
from vera.text.formatting import format_count
from vera.wire.envelope import Envelope
from vera.wire.tombstone import LogItem

# Bit n of `log_mask` is set if log n contains the envelope.
_SCHEMA = "CREATE TABLE envelopes (identity PRIMARY KEY, sender, seq, log_mask) WITHOUT ROWID"
_UPSERT_ENVELOPE = """INSERT INTO envelopes VALUES (?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET log_mask = log_mask | excluded.log_mask RETURNING log_mask"""
_SELECT_MISSING = """SELECT sender, count(*), min(seq) FROM envelopes
    WHERE NOT log_mask & ? GROUP BY sender"""


def compare_logs(chain_checks: Sequence[ChainCheck], temporary_directory: Path) -> ChainCheck:
    """Return the completed check of the union of the logs.

    The envelopes that a log lacks are added as findings to that log's report.
    """
    union_path = temporary_directory / "union.jsonl"
    with closing(sqlite3.connect("")) as connection, open(union_path, "wb") as union_file:
        connection.execute(_SCHEMA)
        for log_index, chain_check in enumerate(chain_checks):
            log_bit = 1 << log_index
            for envelope in _read_valid_envelopes(chain_check):
                row = (_identify_item(envelope), envelope.sender, envelope.seq, log_bit)
                [log_mask] = connection.execute(_UPSERT_ENVELOPE, row).fetchone()
                if log_mask == log_bit:  # no earlier log contains it
                    union_file.write(envelope.line + b"\n")

        for log_index, chain_check in enumerate(chain_checks):
            rows = connection.execute(_SELECT_MISSING, (1 << log_index,))
            for sender, missing_count, first_seq in rows:
                problem = _build_missing_problem(sender, missing_count, first_seq)
                chain_check.report.findings.add(problem)

    union_check = ChainCheck(union_path, union_path.stat().st_size)
    union_check.check_lines(ignore_progress)
    return union_check


def _read_valid_envelopes(chain_check: ChainCheck) -> Iterator[LogItem]:
    for line_number, line in enumerate(chain_check.read_lines(), 1):
        [result] = parse_lines([line])
        item = result if isinstance(result, Envelope) else chain_check.tombstones.get(line_number)
        if item and line_number not in chain_check.error_line_numbers:
            yield item


def _identify_item(item: LogItem) -> bytes:
    """A tombstone represents the message that it describes, and no other envelope."""
    if isinstance(item, Envelope) and item.is_record:
        return item.digest
    return item.digest + f"{item.sender}{item.seq}".encode()


def _build_missing_problem(sender: str, missing_count: int, first_seq: int) -> Problem:
    count_text = format_count(missing_count, "envelope")
    detail = f"it lacks {count_text} that another relay has, from seq {first_seq}"
    return Problem("missing", detail, sender=sender, seq=first_seq)
