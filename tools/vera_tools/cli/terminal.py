"""Draws tables and progress bars with rich. It is imported only for output to a terminal."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn
from rich.table import Table

_COLUMN_GAP = 2
_MIN_LAST_COLUMN_WIDTH = 30
_PROGRESS_STEP_COUNT = 200


def render_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numeric_columns: Sequence[bool]
) -> list[str]:
    """Return the lines of a table for standard output.

    Only the last column wraps, and only between words, so that a key or an id is never split.
    """
    table = Table(box=None, pad_edge=False, header_style="bold")
    last_index = len(header) - 1
    for index, title in enumerate(header):
        table.add_column(
            title,
            justify="right" if numeric_columns[index] else "left",
            no_wrap=index != last_index,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*row)
    # Cells hold peers' text, which must not be read as markup or emoji codes, or be highlighted.
    console = Console(markup=False, emoji=False, highlight=False)
    width = max(console.width, _compute_minimum_width([header, *rows]))
    console.size = (width, console.height)
    with console.capture() as capture:
        console.print(table)
    return [line.rstrip(" ") for line in capture.get().splitlines()]


def _compute_minimum_width(rows: Sequence[Sequence[str]]) -> int:
    *fixed_columns, last_column = zip(*rows, strict=True)
    fixed_width = sum(max(map(cell_len, column)) + _COLUMN_GAP for column in fixed_columns)
    word_widths = [cell_len(word) for word in " ".join(last_column).split()]
    return fixed_width + max([_MIN_LAST_COLUMN_WIDTH, *word_widths])


class ProgressBar:
    """A bar on standard error, which `close` erases."""

    def __init__(self) -> None:
        self._progress = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task_id = self._progress.add_task("", total=_PROGRESS_STEP_COUNT)
        self._step = 0
        self._progress.start()

    def set_progress(self, completed: int, total: int) -> None:
        step = completed * _PROGRESS_STEP_COUNT // total
        if step != self._step:
            self._step = step
            self._progress.update(self._task_id, completed=step, refresh=True)

    def close(self) -> None:
        self._progress.stop()
