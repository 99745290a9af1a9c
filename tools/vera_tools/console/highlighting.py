"""Converts untrusted code to HTML, with syntax classes. Every character is escaped."""

import posixpath
import time
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from markupsafe import Markup, escape
lazy from pygments import token as token_types
lazy from pygments.lexer import Lexer
lazy from pygments.lexers import get_lexer_by_name

from vera import limits
from vera.summary.model import Section, Syntax
from vera.text.display import has_right_to_left_text, split_for_display

type _Token = tuple[str, str]  # A CSS class, which may be empty, and its text.

_LEXER_NAMES = {Syntax.SHELL: "bash", Syntax.JSON: "json", Syntax.SQL: "sql"}
# A fixed table, so that a peer's file name cannot select just any lexer.
_LEXER_NAMES_BY_SUFFIX = {
    **dict.fromkeys(("sh", "bash", "zsh"), "bash"),
    **dict.fromkeys(("js", "mjs", "cjs"), "javascript"),
    **dict.fromkeys(("yaml", "yml"), "yaml"),
    **dict.fromkeys(("c", "h"), "c"),
    **{name: name for name in ("css", "go", "html", "ini", "java", "json", "sql", "toml", "xml")},
    "py": "python",
    "rb": "ruby",
    "rs": "rust",
    "tf": "terraform",
    "ts": "typescript",
    "Dockerfile": "docker",
}
_DIFF_CLASSES = {"+": "added", "-": "removed", "@": "hunk", "\\": "hunk", "*": "hunk"}
_CACHE_SIZE = 256


def render_section(section: Section) -> Markup:
    if section.syntax is Syntax.DIFF:
        return _render_diff(section.text, section.is_code)
    suffix = posixpath.basename(section.file_name).rpartition(".")[2]
    lexer_name = _LEXER_NAMES.get(section.syntax) or _LEXER_NAMES_BY_SUFFIX.get(suffix)
    text = section.text if section.is_code else section.text.replace("\r\n", "\n")
    if lexer_name is None or len(text) > limits.MAX_HIGHLIGHTED_CHARS:
        return render_text(text, is_code=section.is_code)
    return _render_code(text, lexer_name, section.is_code)


def render_text(text: str, *, is_code: bool = False) -> Markup:
    """Return `text` with a marked escape in place of each character that could disguise it."""
    return Markup().join(
        _mark_escape(segment) if is_escape else segment
        for segment, is_escape in split_for_display(text, is_code=is_code)
    )


def _mark_escape(escape_sequence: str) -> Markup:
    template = Markup('<mark title="An invisible or look-alike character">{}</mark>')
    return template.format(escape_sequence)


def _render_diff(text: str, is_code: bool) -> Markup:
    template = Markup('<span class="line {}">{}\n</span>')
    return Markup().join(
        template.format(_DIFF_CLASSES.get(line[:1], ""), render_text(line, is_code=is_code))
        for line in text.replace("\r\n", "\n").split("\n")
    )


@lru_cache(_CACHE_SIZE)
def _render_code(text: str, lexer_name: str, is_code: bool) -> Markup:
    segments = list(split_for_display(text, is_code=is_code))
    # Escaping needs each character's neighbours, so it comes first and leaves placeholders.
    source = "".join("\0" if is_escape else segment for segment, is_escape in segments)
    escapes = (segment for segment, is_escape in segments if is_escape)
    parts = []
    for css_class, token_text in _split_tokens(source, lexer_name):
        first_piece, *pieces = token_text.split("\0")
        html = str(escape(first_piece))
        for piece in pieces:
            html += f"{_mark_escape(next(escapes))}{escape(piece)}"
        # Isolation stops right-to-left words from exchanging positions.
        if has_right_to_left_text(token_text):
            html = f"<bdi>{html}</bdi>"
        parts.append(f'<span class="{css_class}">{html}</span>' if css_class else html)
    return Markup("".join(parts))


def _split_tokens(text: str, lexer_name: str) -> list[_Token]:
    """Return one plain token if the lexer is too slow, or does not reproduce `text` exactly."""
    lexer = _load_lexer(lexer_name)
    deadline = time.thread_time() + limits.MAX_HIGHLIGHT_SECONDS
    tokens = []
    for token in _classify_tokens(lexer, text + "\n"):
        if time.thread_time() > deadline:
            return [("", text)]
        tokens.append(token)
    if not tokens or "".join(token_text for _, token_text in tokens) != text + "\n":
        return [("", text)]
    last_class, last_text = tokens.pop()
    return [*tokens, (last_class, last_text[:-1])]


def _classify_tokens(lexer: Lexer, text: str) -> Iterator[_Token]:
    for _, token_type, token_text in lexer.get_tokens_unprocessed(text):
        if token_text:
            yield _get_css_class(token_type), token_text


@cache
def _get_css_class(token_type: Any) -> str:
    classes = {
        token_types.Comment: "comment",
        token_types.String: "string",
        token_types.Number: "number",
        token_types.Keyword: "keyword",
        token_types.Name.Tag: "keyword",
        token_types.Name.Variable: "number",
    }
    return next((name for parent, name in classes.items() if token_type in parent), "")


@cache
def _load_lexer(name: str) -> Lexer:
    return get_lexer_by_name(name)
