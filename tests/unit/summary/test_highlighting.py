import html
import re

import pytest

from vera import limits
from vera.summary.model import Section, Syntax
from vera_tools.console.highlighting import render_section

MARKUP = '\n"><img src=x> "a" # </pre>&amp;\n\n'


@pytest.mark.parametrize("file_name", ["a.py", "a.sh", "a.html", "a.yaml", "Dockerfile", "a.txt"])
def test_highlighting_keeps_the_exact_text(file_name):
    rendered = render_section(Section("", MARKUP, file_name=file_name))
    assert "<img" not in rendered
    assert html.unescape(re.sub("</?span[^>]*>", "", str(rendered))) == MARKUP


def test_invisible_character_is_marked_in_code():
    assert r">\u202e</mark>" in render_section(Section("", "echo '\u202e'", Syntax.SHELL))


def test_text_over_the_limit_is_not_highlighted():
    text = "'a'".ljust(limits.MAX_HIGHLIGHTED_CHARS, "a")
    assert "<span" in render_section(Section("", text, Syntax.SQL))
    assert "<span" not in render_section(Section("", text + "a", Syntax.SQL))


def test_slow_lexer_gives_plain_text(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HIGHLIGHT_SECONDS", -1)
    assert render_section(Section("", "SELECT 12345", Syntax.SQL)) == "SELECT 12345"
