"""Escapes untrusted strings so that they are safe to print."""

import re
import reprlib

from vera import limits

# Joiners, fillers and variation selectors, which pass `str.isprintable` but render as nothing.
BLANK_CHARACTER_PATTERN = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_FRAME_DELIMITER_PATTERN = re.compile("<<<+|>>>+")
_NOT_PRINTABLE_ASCII_PATTERN = re.compile("[^ -~]")


def escape_invisible(text: str) -> str:
    """Replace control, bidirectional and invisible characters in `text` with JSON escapes.

    Newlines are escaped too, so the result is a single line.
    """
    if text.isprintable() and (text.isascii() or not BLANK_CHARACTER_PATTERN.search(text)):
        return text
    return _NOT_PRINTABLE_ASCII_PATTERN.sub(_escape_character_if_invisible, text)


def escape_untrusted(text: str) -> str:
    """Apply `escape_invisible`, and also escape the frame delimiters `<<<` and `>>>`."""
    return escape_frame_delimiters(escape_invisible(text))


def escape_frame_delimiters(text: str) -> str:
    return _FRAME_DELIMITER_PATTERN.sub(_escape_frame_delimiter, text)


def quote_untrusted(value: object) -> str:
    """Return `value` escaped, in double quotes and truncated to `MAX_QUOTED_CHARS` characters."""
    text = value if isinstance(value, str) else reprlib.repr(value)
    excerpt = text[: limits.MAX_QUOTED_CHARS].replace("\\", "\\\\").replace('"', '\\"')
    suffix = "..." if len(text) > limits.MAX_QUOTED_CHARS else ""
    return f'"{escape_untrusted(excerpt)}"{suffix}'


def _escape_frame_delimiter(match: re.Match[str]) -> str:
    brackets = match[0]
    escaped_bracket = f"\\u{ord(brackets[0]):04x}"
    return escaped_bracket * len(brackets)


def _escape_character_if_invisible(match: re.Match[str]) -> str:
    character = match[0]
    if character.isprintable() and not BLANK_CHARACTER_PATTERN.match(character):
        return character
    return escape_character(character)


def escape_character(character: str) -> str:
    """Return the JSON escape of `character`."""
    if character == "\n":
        return "\\n"
    code_units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    return "".join(f"\\u{code_unit}" for code_unit in code_units)
