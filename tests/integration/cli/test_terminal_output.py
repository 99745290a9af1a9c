"""Tables and progress bars, on a terminal and in a pipe."""

import io
import os
import re
import sys

import pytest

from support.peers import Sender, encode_ndjson
from support.terminal import Terminal
from vera_tools.cli import output
from vera_tools.cli.tables import format_table

MARKUP_TEXT = "[red]a[/red] [/] :smile: 42 https://example.invalid"
KEY = Sender().key
ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def configure_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def format_on_terminal(header, rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", FakeTerminal())
        return format_table(header, rows)


def capture_progress(monkeypatch, stream, delay_seconds):
    monkeypatch.setattr(output, "_PROGRESS_DELAY_SECONDS", delay_seconds)
    monkeypatch.setattr(sys, "stderr", stream)
    command_output = output.Output()
    command_output.show_progress(1, 2)
    command_output.show_progress(2, 2)
    return stream.getvalue()


def test_terminal_table_prints_cells_literally():
    header_line, row_line = format_on_terminal(("TITLE", "CLAIM"), [(MARKUP_TEXT, MARKUP_TEXT)])
    assert ANSI_ESCAPE.search(header_line)
    assert row_line == f"{MARKUP_TEXT}  {MARKUP_TEXT}"


def test_narrow_terminal_does_not_cut_keys(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    lines = format_on_terminal(("KEY", "DETAIL"), [(KEY, f"signed by {KEY} twice")])
    assert "\n".join(lines).count(KEY) == 2


def test_terminal_table_wraps_last_column_under_its_header(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    _, _, continuation_line = format_on_terminal(("NAME", "DETAIL"), [("ci", "word " * 10)])
    assert continuation_line.startswith("      word")


def test_piped_table_is_plain_text_with_one_line_per_row(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    lines = format_table(("NAME", "N", "TITLE"), [("a", 1000, MARKUP_TEXT), ("b", 1, KEY)])
    assert lines == ["NAME      N  TITLE", f"a     1,000  {MARKUP_TEXT}", f"b         1  {KEY}"]


def test_peer_title_is_printed_literally_on_terminal(council):
    council.bot.councils.propose_action(council.id, "deploy", MARKUP_TEXT, None)
    with Terminal("--dir", council.ci.directory, "proposals") as terminal:
        terminal.expect_output(r'(?s)proposes:.*".*"')
    # The last column wraps at the terminal's width.
    assert "".join(f'"{MARKUP_TEXT}"'.split()) in "".join(terminal.output.split())


def test_progress_bar_is_drawn_on_terminal(monkeypatch):
    assert "50%" in capture_progress(monkeypatch, FakeTerminal(), delay_seconds=0)


def test_progress_bar_is_omitted_in_pipe(monkeypatch):
    assert capture_progress(monkeypatch, io.StringIO(), delay_seconds=0) == ""


def test_progress_bar_is_omitted_for_short_command(monkeypatch):
    assert capture_progress(monkeypatch, FakeTerminal(), delay_seconds=3600) == ""


def test_narrow_encoding_escapes_peer_text(vera, cli):
    vera()("import", "--in", "-", input=encode_ndjson([Sender().sign_message("\U0001f600")]))
    process = cli().run_text("inbox", "--held", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "\\U0001f600" in process.stdout
