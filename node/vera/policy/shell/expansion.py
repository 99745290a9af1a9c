"""Expands a word as bash would, with placeholders for what is not known."""

import posixpath
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from vera import limits
from vera.policy.shell.state import ShellState
from vera.policy.shell.syntax import (
    ARITHMETIC,
    ELEMENT_SEPARATOR,
    Substitution,
    Text,
    UnreadableScript,
    Variable,
    Word,
    WordPart,
)
from vera.policy.unknown import SOME_NAME, UNKNOWN, UnquotedPattern, is_known, is_pattern

type AnalyzeSubstitution = Callable[[Substitution, ShellState], str]

# Unquoted braces and commas are replaced with these while a word is assembled.
_OPEN, _COMMA, _CLOSE = "\uf8f6\uf8f7\uf8f8"
_MARK_BRACES = str.maketrans("{,}", _OPEN + _COMMA + _CLOSE)
_UNMARK_BRACES = str.maketrans(_OPEN + _COMMA + _CLOSE, "{,}")
_INNERMOST_BRACES = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_LETTER_RANGE = re.compile(r"[A-Za-z]\.\.[A-Za-z](?:\.\..*)?")
_WHITESPACE = re.compile(r"[ \t\n]+")
_NUMERIC_VARIABLES = frozenset((ARITHMETIC, "$", "?", "#", "!", "RANDOM", "UID", "SECONDS"))


class WordExpander:
    def __init__(self, analyze_substitution: AnalyzeSubstitution) -> None:
        self._analyze_substitution = analyze_substitution
        self._remaining_chars = limits.MAX_SHELL_PARSED_CHARS

    def expand_words(self, words: Sequence[Word], state: ShellState) -> list[str]:
        fields: list[str] = []
        for word in words:
            if isinstance(word, str):
                fields.append(word)
            else:
                fields += self._expand_fields(word, state)
        return fields

    def expand_text(self, word: Word, state: ShellState) -> str:
        """Expand `word` without splitting it, as in an assignment."""
        if isinstance(word, str):
            return word
        return "".join([self._expand_part(part, state) for part in word])

    def _expand_fields(self, parts: Sequence[WordPart], state: ShellState) -> list[str]:
        pieces = []
        has_pattern = False
        for part in parts:
            piece = self._expand_part(part, state)
            if not part.is_quoted:
                has_pattern = has_pattern or is_pattern(piece)
                if isinstance(part, Text):
                    piece = piece.translate(_MARK_BRACES) if _has_brace(piece) else piece
                elif "IFS" in state.variables:
                    piece = UNKNOWN
                else:
                    piece = _WHITESPACE.sub(ELEMENT_SEPARATOR, piece)
            pieces.append(piece)
        text = "".join(pieces)
        if not text:
            return [""] if any(part.is_quoted for part in parts) else []
        fields: list[str] = []
        for alternative in [text] if text.isascii() else _expand_braces(text):
            self._spend_chars(len(alternative))
            fields += filter(None, alternative.split(ELEMENT_SEPARATOR))
        return list(map(UnquotedPattern, fields)) if has_pattern else fields

    def _expand_part(self, part: WordPart, state: ShellState) -> str:
        if isinstance(part, Text):
            return part.text
        if isinstance(part, Substitution):
            value = self._analyze_substitution(part, state)
        else:
            # The operand is always expanded, because it can hold a command.
            value = _get_value(part, self.expand_text(part.operand, state), state)
        self._spend_chars(len(value))
        return value

    def _spend_chars(self, count: int) -> None:
        self._remaining_chars -= count
        if self._remaining_chars < 0:
            raise UnreadableScript("expands to too much text to analyze")


def _has_brace(text: str) -> bool:
    return "{" in text or "," in text or "}" in text


def _get_value(variable: Variable, operand: str, state: ShellState) -> str:
    if variable.name in _NUMERIC_VARIABLES:
        return SOME_NAME
    value = state.get_value(variable.name)
    operator = variable.operator
    operand = operand.replace('"', "")
    if operator.endswith(("-", "=")):
        is_unset = value == UNKNOWN and variable.name != UNKNOWN and state.is_unset(variable.name)
        return operand if is_unset or not value else value
    if operator in ("", "?", ":?") or UNKNOWN in value:
        return value
    if operator[0] not in "%#/":
        return UNKNOWN
    if is_known(value) and not is_pattern(value):
        return _edit_value(value, operator, operand)
    # The value is some file's path. Changing its name keeps it in the same directory.
    if operator == "##" and operand == "*/":
        return SOME_NAME
    if operator[0] != "#" and operand.count("/") <= (operator[0] == "/"):
        return posixpath.join(posixpath.dirname(value), SOME_NAME)
    return UNKNOWN


def _edit_value(value: str, operator: str, operand: str) -> str:
    """Return `${value OPERATOR operand}`, where `operator` removes or replaces a pattern."""
    if len(value) > limits.MAX_QUOTED_CHARS or not is_known(operand) or set(operand) & set("'\\"):
        return UNKNOWN
    if operator[0] == "/":
        old, _, new = operand.partition("/")
        if not old or is_pattern(old) or old[0] in "#%" or "&" in new:
            return UNKNOWN
        return value.replace(old, new, -1 if operator == "//" else 1)
    lengths = range(len(value) + 1)
    for length in lengths if len(operator) == 1 else reversed(lengths):
        cut = length if operator[0] == "#" else len(value) - length
        head, tail = value[:cut], value[cut:]
        if fnmatchcase(head if operator[0] == "#" else tail, operand):
            return tail if operator[0] == "#" else head
    return value


def _expand_braces(text: str) -> list[str]:
    pending = [text]
    step_count = 0
    results: list[str] = []
    while pending:
        step_count += 1
        is_too_long = step_count * len(text) > limits.MAX_SHELL_PARSED_CHARS
        if is_too_long or len(pending) + len(results) > limits.MAX_SHELL_BRACE_WORDS:
            raise UnreadableScript("has a brace expansion that is too large to analyze")
        word = pending.pop()
        braces = _INNERMOST_BRACES.search(word)
        if braces is None:
            results.append(word.translate(_UNMARK_BRACES))
            continue
        alternatives = braces[1].split(_COMMA)
        if len(alternatives) == 1:
            alternatives = [SOME_NAME if _LETTER_RANGE.fullmatch(braces[1]) else f"{{{braces[1]}}}"]
        for alternative in reversed(alternatives):
            pending.append(word[: braces.start()] + alternative + word[braces.end() :])
    return results
