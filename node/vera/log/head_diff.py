"""Aligns a log with the leaf hashes in `log.tree`, to report which lines differ and how."""

import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from vera.log.chain_check import ChainCheck
from vera.log.head import Head, open_stored_hashes, read_recorded_frontier
from vera.log.report import Problem
from vera.text.formatting import format_count
from vera.transparency import merkle

_NO_LEAF = -1


class _Alignment(NamedTuple):
    leaf_indexes: array[int]  # for each line, the index of its recorded leaf, or `_NO_LEAF`
    is_leaf_matched: bytearray  # for each recorded leaf, 1 if a line matches it


class _Hunk(NamedTuple):
    """The difference between two consecutive lines that match their recorded leaves."""

    unrecorded_line_numbers: list[int]
    unmatched_leaf_count: int
    next_line_number: int
    is_at_end: bool


def find_differences(directory: Path, head: Head, chain_check: ChainCheck) -> Iterator[Problem]:
    """Yield the differences from `head`, except on lines for which `chain_check` has an error."""
    if read_recorded_frontier(directory, head.size).root.hex() != head.root:
        # `log.tree` is missing or damaged too, so only the line counts can be compared.
        missing_count = head.size - chain_check.tree.size
        if missing_count > 0:
            detail = f"the head records {format_count(missing_count, 'more line')} than the log has"
            yield Problem("missing_lines", detail)
        return

    # Lines that were appended after the damage was detected do not replace recorded lines.
    lines = islice(chain_check.read_lines(), head.damaged_at)
    leaf_indexes, is_leaf_matched = _align_lines(directory, head.size, lines)
    expected_index = 0
    unrecorded_line_numbers: list[int] = []
    # The sentinel `head.size` closes the last hunk.
    for line_number, leaf_index in enumerate([*leaf_indexes, head.size], 1):
        if leaf_index == _NO_LEAF:
            unrecorded_line_numbers.append(line_number)
        elif leaf_index < expected_index or _is_moved_up(leaf_indexes, line_number, expected_index):
            yield Problem("moved_line", f"it was recorded as line {leaf_index + 1}", line_number)
        else:
            unmatched_count = is_leaf_matched.count(0, expected_index, leaf_index)
            if unmatched_count or unrecorded_line_numbers:
                is_at_end = leaf_index == head.size
                hunk = _Hunk(unrecorded_line_numbers, unmatched_count, line_number, is_at_end)
                yield from _describe_hunk(hunk, chain_check.error_line_numbers)
            expected_index = leaf_index + 1
            unrecorded_line_numbers = []


def _is_moved_up(leaf_indexes: array[int], line_number: int, expected_index: int) -> bool:
    """Return whether the next line was recorded before this line, and not directly before it.

    For a swap of adjacent lines, the second line is reported instead.
    """
    if line_number >= len(leaf_indexes):
        return False
    leaf_index = leaf_indexes[line_number - 1]
    next_leaf_index = leaf_indexes[line_number]
    return expected_index <= next_leaf_index < leaf_index - 1


def _describe_hunk(hunk: _Hunk, reported_line_numbers: set[int]) -> Iterator[Problem]:
    for index, line_number in enumerate(hunk.unrecorded_line_numbers):
        if line_number in reported_line_numbers:
            continue
        if index < hunk.unmatched_leaf_count:
            yield Problem("altered", "it differs from the line that was recorded", line_number)
        elif not hunk.is_at_end:
            yield Problem("inserted_line", "no line was recorded at this position", line_number)

    removed_count = hunk.unmatched_leaf_count - len(hunk.unrecorded_line_numbers)
    if removed_count <= 0:
        return
    count_text = format_count(removed_count, "recorded line")
    if hunk.is_at_end:
        detail = f"the log ends here, without its last {count_text}"
        yield Problem("cut_tail", detail, hunk.next_line_number)
    else:
        detail = f"the log lacks {count_text} before this line"
        yield Problem("removed_line", detail, hunk.next_line_number)


def _align_lines(directory: Path, leaf_count: int, lines: Iterable[bytes]) -> _Alignment:
    """Match each of `lines` with a recorded leaf. Each leaf matches at most one line."""
    leaf_indexes = array("q")
    is_leaf_matched = bytearray(leaf_count)
    with open_stored_hashes(directory) as read_hash, closing(sqlite3.connect("")) as connection:
        connection.execute("CREATE TABLE leaves (hash, leaf_index)")
        rows = ((read_hash(merkle.count_stored_hashes(i)), i) for i in range(leaf_count))
        connection.executemany("INSERT INTO leaves VALUES (?, ?)", rows)
        connection.execute("CREATE INDEX by_hash ON leaves (hash)")
        query = "SELECT rowid, leaf_index FROM leaves WHERE hash = ? LIMIT 1"
        for line in lines:
            row = connection.execute(query, (merkle.hash_leaf(line),)).fetchone()
            if row is None:
                leaf_indexes.append(_NO_LEAF)
                continue
            row_id, leaf_index = row
            connection.execute("DELETE FROM leaves WHERE rowid = ?", (row_id,))
            is_leaf_matched[leaf_index] = True
            leaf_indexes.append(leaf_index)
    return _Alignment(leaf_indexes, is_leaf_matched)
