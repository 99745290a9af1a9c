"""Aligns values in columns. Callers escape untrusted text before they put it in a cell."""

import sys
from collections.abc import Iterable, Sequence

lazy from vera_tools.cli.terminal import render_table

_COLUMN_SEPARATOR = "  "


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return the lines of a table, or no lines if `rows` is empty.

    Columns of integers are aligned to the right. On a terminal rich draws the table. Otherwise each
    row is one plain line of any length, so that a script can read it.
    """
    rows = list(rows)
    if not rows:
        return []
    numeric_columns = [_is_numeric(column) for column in zip(*rows, strict=True)]
    text_rows = [_format_cells(row) for row in rows]
    if sys.stdout.isatty():
        return render_table(header, text_rows, numeric_columns)
    return _align_columns([header, *text_rows], numeric_columns)


def format_columns(rows: Iterable[Sequence[str]]) -> list[str]:
    """Return `rows`, such as labels with their values, as plain lines with no header."""
    rows = list(rows)
    if not rows:
        return []
    return _align_columns(rows, numeric_columns=[False] * len(rows[0]))


def _is_numeric(column: Sequence[object]) -> bool:
    return all(isinstance(cell, int) for cell in column)


def _format_cells(row: Sequence[object]) -> list[str]:
    return [f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row]


def _align_columns(rows: Sequence[Sequence[str]], numeric_columns: Sequence[bool]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for cell, width, is_numeric in zip(row, widths, numeric_columns, strict=True):
            cells.append(cell.rjust(width) if is_numeric else cell.ljust(width))
        lines.append(_COLUMN_SEPARATOR.join(cells).rstrip())
    return lines
