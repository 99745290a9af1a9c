"""Escapes text for reading: an invisible character stays only where a script or an emoji needs it.

`escaping.escape_invisible` has no such exception, and is for names and identifiers.
"""

import re
import unicodedata
from collections.abc import Iterator

from vera.text.escaping import escape_character, escape_invisible

_BLACK_FLAG = "\U0001f3f4"
_SUBDIVISION_FLAGS = [
    _BLACK_FLAG + "".join(chr(0xE0000 + ord(letter)) for letter in code) + "\U000e007f"
    for code in ("gbeng", "gbsct", "gbwls")
]
_CANDIDATE = re.compile("|".join([*_SUBDIVISION_FLAGS, r"[^\t\n -~]"]))
# Arabic, Syriac, the Indic scripts, Tibetan, Myanmar, Khmer and Mongolian.
_JOINING_SCRIPT = re.compile("[\u0620-\u0dff\u0f00-\u109f\u1780-\u18af\ufb50-\ufdff\ufe70-\ufefc]")
# Greek, Cyrillic, Armenian, Cherokee, letter-like symbols and mathematical letters.
_LETTER_LOOKALIKE = re.compile("[\u0370-\u058f\u13a0-\u13ff\u2100-\u214f\U0001d400-\U0001d7ff]")
# Hyphens, dashes, the minus sign, slashes and the one-dot leader.
_PUNCTUATION_LOOKALIKE = re.compile("[\u02d7\u2010-\u2014\u2024\u2044\u2212\u2215\u29f8\ufe63]")
# Quotes, backslashes and `#`, after which a command would seem to be mere text.
_QUOTING_LOOKALIKE = re.compile(
    "[\u02b9-\u02bd\u02c8\u02ee\u2018-\u201f\u2032\u2033\u2216\u29f5\ua78b\ua78c\ufe5f\ufe68"
    "\uff02\uff03\uff07\uff3c]"
)
_APOSTROPHES = "\u02bc\u2019"
_FRENCH_CLOSING_PUNCTUATION = frozenset(":;!?»%€$")
_SKIN_TONES = frozenset(map(chr, range(0x1F3FB, 0x1F400)))
_EMOJI_SELECTOR = "\ufe0f"
_KEYCAP = "\u20e3"
_IDEOGRAPHIC_SPACE = "\u3000"


def split_for_display(text: str, *, is_code: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield `(segment, is_escape)` pairs. Tabs and line breaks stay, with CRLF as LF.

    `is_code` is for commands and paths, where a false space, a carriage return or a look-alike
    character changes the meaning. It escapes those too.
    """
    if not is_code:
        text = text.replace("\r\n", "\n")
        if text.isprintable() and escape_invisible(text) == text:
            yield text, False
            return
    position = 0
    for match in _CANDIDATE.finditer(text):
        if len(match[0]) == 1 and _is_disguising(text, match.start(), is_code):
            if match.start() > position:
                yield text[position : match.start()], False
            yield escape_character(match[0]), True
            position = match.end()
    if position < len(text):
        yield text[position:], False


def escape_for_display(text: str, *, is_code: bool = False) -> str:
    """Return the segments of `split_for_display` as one string, which may have several lines."""
    return "".join(segment for segment, _ in split_for_display(text, is_code=is_code))


def escape_line_for_display(text: str, *, is_code: bool = False) -> str:
    """Like `escape_for_display`, but also escape line breaks and tabs."""
    single_line = text.replace("\r", "\\u000d").replace("\n", "\\n").replace("\t", "\\t")
    return escape_for_display(single_line, is_code=is_code)


def has_right_to_left_text(text: str) -> bool:
    return not text.isascii() and any(map(_is_right_to_left, text))


def _is_disguising(text: str, index: int, is_code: bool) -> bool:
    character = text[index]
    previous = text[index - 1] if index else "\n"
    following = text[index + 1 : index + 2] or "\n"
    if escape_invisible(character) == character:
        return is_code and _imitates_ascii(previous, character, following)
    if _is_part_of_emoji(previous, character, following):
        return False
    if character in "\u200c\u200d":
        ends_word = not is_code and following.isspace()
        has_joining_successor = ends_word or _JOINING_SCRIPT.match(following)
        return not (_JOINING_SCRIPT.match(previous) and has_joining_successor)
    if "\U000e0100" <= character <= "\U000e011f":
        return not unicodedata.name(previous, "").startswith("CJK")
    if character == _IDEOGRAPHIC_SPACE:
        has_wide_neighbours = _is_wide(previous), _is_wide(following)
        return not (all(has_wide_neighbours) if is_code else any(has_wide_neighbours))
    return is_code or not _is_typographic(previous, character, following)


def _imitates_ascii(previous: str, character: str, following: str) -> bool:
    if _QUOTING_LOOKALIKE.match(character):
        return not (character in _APOSTROPHES and previous.isalpha() and following.isalpha())
    if _PUNCTUATION_LOOKALIKE.match(character):
        return any("!" <= neighbour <= "~" for neighbour in (previous, following))
    is_in_latin_word = _is_ascii_letter(previous) or _is_ascii_letter(following)
    return is_in_latin_word and bool(_LETTER_LOOKALIKE.match(character))


def _is_part_of_emoji(previous: str, character: str, following: str) -> bool:
    if character in "\ufe0e\ufe0f":
        is_keycap = following == _KEYCAP and previous in "0123456789#*"
        return is_keycap or unicodedata.extended_pictographic(previous)
    if character != "\u200d" or not unicodedata.extended_pictographic(following):
        return False
    is_modifier = previous == _EMOJI_SELECTOR or previous in _SKIN_TONES
    return is_modifier or unicodedata.extended_pictographic(previous)


def _is_typographic(previous: str, character: str, following: str) -> bool:
    """Return whether `character` is French spacing, or a direction mark in right-to-left text."""
    if character in "\u00a0\u202f\u2009":
        is_after_number = previous.isdigit() and following.isalnum()
        return is_after_number or previous == "«" or following in _FRENCH_CLOSING_PUNCTUATION
    if character in "\u200e\u200f":
        return _is_right_to_left(previous) or _is_right_to_left(following)
    return False


def _is_ascii_letter(character: str) -> bool:
    return character.isascii() and character.isalpha()


def _is_right_to_left(character: str) -> bool:
    return character.isprintable() and unicodedata.bidirectional(character) in ("R", "AL")


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in ("W", "F")
