"""Splits the text of one simple command into words and redirections.

tree-sitter finds the command's range. Reading that range again by bash's quoting rules finds the
substitutions that its grammar misses, and detects a range that holds more than one command.
"""

import codecs
import re
from collections.abc import Sequence
from typing import Protocol

from vera.policy.shell.source import HERE_DOCUMENT_MARKER, HERE_STRING_MARKER
from vera.policy.shell.syntax import (
    ARITHMETIC,
    ELEMENT_SEPARATOR,
    Redirect,
    RedirectKind,
    SimpleCommand,
    Statement,
    Substitution,
    Text,
    UnreadableScript,
    Variable,
    Word,
    WordPart,
)
from vera.policy.unknown import UNKNOWN

_BLANKS = re.compile(r"[ \t]*")
_PLAIN_WORD = re.compile(r"""([^ \t\n;&|()<>'"\\`$*?\[{#]++)(?:[ \t]++|\Z)""")
_REDIRECT_OPERATOR = re.compile(r"(?:&>>?|[0-9]*(?:>>|>\||[<>]&|<>|[<>]))(?!\()")
_UNQUOTED_TEXT = re.compile(r"""[^ \t\n;&|()<>'"\\`$]+""")
_EXPRESSION_TEXT = re.compile(r"""(?:[^'"\\`$<>]|[<>](?!\())+""")
_DOUBLE_QUOTED_TEXT = re.compile(r"""[^"\\`$]+""")
_DOCUMENT_TEXT = re.compile(r"[^\\`$]+")
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_ESCAPE_QUOTED = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BACKQUOTED = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!-])", re.ASCII)
_EXPANSION_HEAD = re.compile(
    r"\$\{([A-Za-z_]\w*|[0-9]+|[@*])?(?:\[[@*]\])?(:?[-=?+]|%%?|##?|//?)?", re.ASCII
)
_ARRAY_SPACE = re.compile(r"(?:[ \t\n]+(?:#[^\n]*)?)+")


class MergedCommands(Exception):
    """tree-sitter joined the line that ends at `offset` with the next one."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class NestedParser(Protocol):
    def parse_substitution(self, offset: int) -> tuple[Statement, int]:
        """Return the body and the end offset of the `$(`, `<(` or `>(` at `offset`."""

    def find_expansion_end(self, offset: int) -> int:
        """Return the end offset of the `${` or `$((` at `offset`."""

    def parse_nested_script(self, text: str) -> Statement: ...

    def parse_here_document(self, index: int) -> Word: ...


class WordScanner:
    """Reads `text[start:end]`."""

    def __init__(self, text: str, start: int, end: int, parser: NestedParser) -> None:
        self._text = text
        self._position = start
        self._end = end
        self._parser = parser

    def read_command(self) -> SimpleCommand:
        command = SimpleCommand()
        while self._position < self._end:
            if plain_word := self._consume_pattern(_PLAIN_WORD):
                command.words.append(plain_word[1])
            elif self._peek_text() in " \t":
                self._consume_pattern(_BLANKS)
            elif self._peek_text() in "\n#":
                raise MergedCommands(self._position)
            elif operator := self._consume_pattern(_REDIRECT_OPERATOR):
                command.redirects.append(self._read_redirect(operator[0]))
            else:
                command.words.append(self._read_word())
        return command

    def read_expression(self) -> list[WordPart]:
        """Read text in which operators and spaces are ordinary characters, as in `[[ … ]]`."""
        parts: list[WordPart] = []
        while self._position < self._end:
            if literal := self._consume_pattern(_EXPRESSION_TEXT):
                parts.append(Text(literal[0], is_quoted=True))
            else:
                parts += self._read_special()
        return parts

    def read_document(self) -> list[WordPart]:
        """Read the body of a here-document whose delimiter is not quoted."""
        return self._read_quoted_parts(_DOCUMENT_TEXT, escapable="$`\\")

    def _peek_text(self, length: int = 1) -> str:
        return self._text[self._position : min(self._position + length, self._end)]

    def _consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._position, self._end)
        if match:
            self._position = match.end()
        return match

    def _require_pattern(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = self._consume_pattern(pattern)
        if match is None:
            raise UnreadableScript("has a quote that does not end")
        return match

    def _advance_to(self, offset: int) -> None:
        if offset > self._end:
            raise UnreadableScript("has a substitution that does not end")
        self._position = offset

    def _read_redirect(self, operator: str) -> Redirect:
        if self._peek_text() == HERE_DOCUMENT_MARKER:
            index = self._require_pattern(_UNQUOTED_TEXT)[0][1:]
            return Redirect(RedirectKind.INPUT_TEXT, self._parser.parse_here_document(int(index)))
        if self._peek_text() == HERE_STRING_MARKER:
            self._position += 1
            return Redirect(RedirectKind.INPUT_TEXT, self._read_word())
        self._consume_pattern(_BLANKS)
        if operator.endswith("&"):
            return Redirect(RedirectKind.DUPLICATE, self._read_word())
        kind = RedirectKind.WRITE_FILE if ">" in operator else RedirectKind.READ_FILE
        return Redirect(kind, self._read_word())

    def _read_word(self) -> list[WordPart]:
        parts: list[WordPart] = []
        while self._position < self._end:
            if literal := self._consume_pattern(_UNQUOTED_TEXT):
                parts.append(Text(literal[0], is_quoted=False))
                if literal[0].endswith("=") and self._peek_text() == "(":
                    if literal[0].endswith("+="):
                        parts.append(Text(ELEMENT_SEPARATOR, is_quoted=True))
                    parts += self._read_array()
            elif self._peek_text() in "'\"\\`$" or self._peek_text(2) in ("<(", ">("):
                parts += self._read_special()
            else:
                break
        if not parts:
            raise UnreadableScript("has an operator where a word is expected")
        return parts

    def _read_array(self) -> list[WordPart]:
        parts: list[WordPart] = []
        self._position += 1
        self._consume_pattern(_ARRAY_SPACE)
        while self._peek_text() != ")":
            if parts:
                parts.append(Text(ELEMENT_SEPARATOR, is_quoted=True))
            parts += self._read_word()
            self._consume_pattern(_ARRAY_SPACE)
        self._position += 1
        return parts

    def _read_special(self) -> Sequence[WordPart]:
        """Read a quote, an escape or an expansion that is outside double quotes."""
        prefix = self._peek_text(2)
        if prefix[0] == "'":
            return [Text(self._require_pattern(_SINGLE_QUOTED)[1], is_quoted=True)]
        if prefix == "$'":
            return [Text(_decode_escapes(self._require_pattern(_ESCAPE_QUOTED)[1]), is_quoted=True)]
        if prefix[0] == '"' or prefix == '$"':
            self._position += prefix.index('"') + 1
            parts = self._read_quoted_parts(_DOUBLE_QUOTED_TEXT, escapable='$`"\\')
            if self._peek_text() != '"':
                raise UnreadableScript("has a quote that does not end")
            self._position += 1
            return parts
        if prefix[0] == "\\":
            self._position += len(prefix)
            return [Text(prefix[1:], is_quoted=True)]
        return [self._read_expansion(is_quoted=False)]

    def _read_quoted_parts(self, literal: re.Pattern[str], escapable: str) -> list[WordPart]:
        # The empty text makes `""` a word.
        parts: list[WordPart] = [Text("", is_quoted=True)]
        while self._position < self._end:
            if match := self._consume_pattern(literal):
                parts.append(Text(match[0], is_quoted=True))
            elif self._peek_text() == "\\":
                escape = self._peek_text(2)
                self._position += len(escape)
                if escape != "\\\n":
                    parts.append(Text(escape[1:] if escape[1:] in escapable else escape, True))
            elif self._peek_text() == '"':
                break
            else:
                parts.append(self._read_expansion(is_quoted=True))
        return parts

    def _read_expansion(self, *, is_quoted: bool) -> WordPart:
        start = self._position
        if variable := self._consume_pattern(_VARIABLE):
            return Variable(variable[1], is_quoted)
        if self._peek_text() == "`":
            script = re.sub(r"\\([$`\\])", r"\1", self._require_pattern(_BACKQUOTED)[1])
            return Substitution(self._parser.parse_nested_script(script), is_quoted)
        if self._peek_text(3) == "$((":
            self._advance_to(self._parser.find_expansion_end(start))
            operand = self._read_operand(start + 3, self._position - 2)
            return Variable(ARITHMETIC, is_quoted, operand=operand)
        if self._peek_text(2) in ("$(", "<(", ">("):
            body, end = self._parser.parse_substitution(start)
            self._advance_to(end)
            return Substitution(body, is_quoted, is_file=self._text[start] != "$")
        if head := self._consume_pattern(_EXPANSION_HEAD):
            if self._peek_text() == "}":
                self._position += 1
            else:
                self._advance_to(self._parser.find_expansion_end(start))
            operand = self._read_operand(head.end(), self._position - 1)
            # Any other form, such as `${x:1}` or `${!x}`, has a value that is not modeled.
            is_modeled = head[1] and (head[2] or not operand)
            return Variable(head[1] if is_modeled else UNKNOWN, is_quoted, head[2] or "", operand)
        self._position += 1
        return Text("$", is_quoted=True)

    def _read_operand(self, start: int, end: int) -> list[WordPart]:
        # Read as a document, because single quotes here do not always prevent a substitution.
        if start >= end:
            return []
        return WordScanner(self._text, start, end, self._parser).read_document()


def _decode_escapes(text: str) -> str:
    """Return the value of `$'text'`, or `UNKNOWN` if Python may decode it unlike bash."""
    if not text.isascii() or re.search(r"""\\(?![abfnrtv\\'"]|[0-3][0-7]{2}|x\w\w)""", text):
        return UNKNOWN
    try:
        return codecs.decode(text, "unicode_escape").partition("\0")[0]
    except ValueError:
        return UNKNOWN
