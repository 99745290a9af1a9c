"""Prints the demo's steps, and stops the demo if a printed statement is not true."""

import textwrap
from collections.abc import Callable

from vera import VeraError
from vera.log.report import Report
from vera.text.formatting import format_count


class DemoOutput:
    def __init__(self, print_line: Callable[[str], None]) -> None:
        self._print_line = print_line
        self.step_titles: list[str] = []

    def start_step(self, title: str) -> None:
        self.step_titles.append(title)
        self._print_line(f"\n{len(self.step_titles)}. {title}")

    def print_text(self, text: str) -> None:
        self._print_line(textwrap.indent(text, "   "))

    def print_outcome(self, text: str, is_true: bool) -> None:
        """Print `text`, or raise `VeraError` if the outcome that it states did not occur."""
        if not is_true:
            raise VeraError(f"an expected outcome of the demo did not occur: {text}")
        self.print_text(text)

    def print_errors(self, report: Report) -> None:
        error_count = format_count(report.errors.total_count, "error")
        self.print_outcome(f"It fails, with {error_count}:", not report.ok)
        for problem in report.errors.sort_by_line():
            location = f"line {problem.line}, " if problem.line else ""
            self.print_text(f"  {location}{problem.kind}: {problem.detail}")
