"""Prints a command's result as text or JSON, and its diagnostics and progress."""

import io
import json
import sys
import time
from collections.abc import Iterable
from itertools import batched
lazy import logging

import typer
lazy import orjson

from vera.errors import Denied, VeraError
from vera.text.escaping import escape_invisible
from vera.wire.canonical import Json
lazy from vera_tools.cli.terminal import ProgressBar
lazy from vera_tools.hints import format_command_hint

# A command that finishes sooner than this shows no progress bar.
_PROGRESS_DELAY_SECONDS = 0.3
_ITEMS_PER_WRITE = 1_000


class Output:
    """Results go to standard output, and everything else to standard error."""

    def __init__(self, *, errors_as_json: bool = False) -> None:
        self.as_json = False
        self.exit_code = 0
        self.failure_fields: dict[str, Json] = {}  # added to the JSON of a failure
        self._errors_as_json = errors_as_json
        self._has_printed_result = False
        self._is_json_open = False  # Whether the first member of the result has been printed.
        self._progress_bar: ProgressBar | None = None
        self._start_time = time.monotonic()
        for stream in (sys.stdout, sys.stderr):
            # A peer's text must not raise `UnicodeEncodeError` on a non-UTF-8 stream.
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")

    def print_result(
        self, result: Json, lines: Iterable[str], error: VeraError | None = None
    ) -> None:
        """Print `result` under --json, and `lines` otherwise.

        If `error` is set, they describe the work completed before the error, and the command fails.
        """
        self.stop_progress()
        self._has_printed_result = True
        if self.as_json:
            self._print_json(_add_status(result, error))
        elif text_lines := list(lines):
            typer.echo("\n".join(text_lines))
        if error:
            self.print_error(error)

    def stream_json_array(self, name: str, items: Iterable[object]) -> None:
        """Print the member `name` of the JSON result, without holding all `items` in memory.

        An item may be a dataclass. `print_result` or `print_error` prints the other members.
        """
        self.stop_progress()
        sys.stdout.write(f'{{\n  "{name}": [')
        self._is_json_open = True
        separator = "\n    "
        try:
            for chunk in batched(map(_encode_ascii_json, items), _ITEMS_PER_WRITE, strict=False):
                sys.stdout.write(separator + ",\n    ".join(chunk))
                separator = ",\n    "
        finally:
            sys.stdout.write("\n  ],")

    def print_error(self, error: VeraError) -> None:
        """Print `error`, and set the process's exit code to `error.exit_code`."""
        self.exit_code = error.exit_code
        self.stop_progress()
        if (self.as_json or self._errors_as_json) and not self._has_printed_result:
            self._print_json(_add_status(self.failure_fields, error))
        if isinstance(error, Denied) and error.framed:
            self._print_diagnostic("error", typer.colors.RED, error.summary, error.hint)
            self.print_notice(error.framed)
        else:
            self._print_diagnostic("error", typer.colors.RED, error.message, error.hint)

    def print_warning(self, message: str, hint: str | None = None) -> None:
        self._print_diagnostic("warning", typer.colors.YELLOW, message, hint)

    def print_notice(self, text: str) -> None:
        """Print `text` to standard error. Any untrusted part of it must be escaped already."""
        self.stop_progress()
        typer.echo(text, err=True)

    def show_progress(self, completed: int, total: int) -> None:
        """Update the progress bar, which appears only on a terminal."""
        if completed >= total:
            self.stop_progress()
            return
        if self._progress_bar is None:
            elapsed_seconds = time.monotonic() - self._start_time
            if elapsed_seconds < _PROGRESS_DELAY_SECONDS or not sys.stderr.isatty():
                return
            self._progress_bar = ProgressBar()
        self._progress_bar.set_progress(completed, total)

    def stop_progress(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()
            self._progress_bar = None

    def _print_json(self, document: Json) -> None:
        text = json.dumps(document, indent=2)
        typer.echo(text.removeprefix("{") if self._is_json_open else text)

    def _print_diagnostic(self, label: str, color: str, message: str, hint: str | None) -> None:
        styled_label = typer.style(f"{label}:", fg=color, bold=True)
        self.print_notice(f"{styled_label} {escape_invisible(message)}")
        if hint:
            self.print_notice(f"hint: {escape_invisible(format_command_hint(hint))}")


def configure_logging() -> None:
    """Send the log records of a long-running command to standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


def _add_status(result: Json, error: VeraError | None) -> Json:
    if not isinstance(result, dict):
        return result
    document = {"ok": error is None, **result}
    if error:
        document["error"] = error.to_json()
    _format_error_hints(document)
    return document


def _format_error_hints(document: dict[str, Json]) -> None:
    """Apply `format_command_hint` to the top-level error and each relay's error in `document`."""
    relay_results = document.get("relays")
    for item in [document, *relay_results] if isinstance(relay_results, list) else [document]:
        error = item.get("error") if isinstance(item, dict) else None
        if isinstance(error, dict) and error.get("hint"):
            error["hint"] = format_command_hint(error["hint"])


def _encode_ascii_json(value: object) -> str:
    """orjson is faster than `json`, but writes DEL and non-ASCII controls unescaped."""
    text = orjson.dumps(value).decode()
    return text if text.isascii() and "\x7f" not in text else json.dumps(orjson.loads(text))
