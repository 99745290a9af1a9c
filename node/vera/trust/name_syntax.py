"""The syntax of a shared name, and the skeleton by which two names are compared.

The alphabet is closed, so that no letter of another script can imitate a name, and so that the
result does not depend on the version of Unicode.
"""

import re
import unicodedata

from vera import limits

_ASCII_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._@-]*")
_COMBINING_MARK_PATTERN = re.compile("[\u0300-\u036f]")
_LATIN_PATTERN = re.compile("[\x21-\x7e\u00c0-\u024f\u1e00-\u1eff]+")
# These Latin letters have no canonical decomposition.
_BASE_LETTERS = str.maketrans({"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "\u0131": "i"})
_CONFUSABLE_CHARACTERS = str.maketrans("01i", "oll", "._@-")
_RESERVED_SKELETONS = ("you", "relay")


def is_valid_name(name: str) -> bool:
    if len(name) > limits.MAX_NAME_CHARS or not _LATIN_PATTERN.fullmatch(name):
        return False
    if not unicodedata.is_normalized("NFKC", name):
        return False
    ascii_name = _fold_to_ascii(name)
    if not _ASCII_NAME_PATTERN.fullmatch(ascii_name):
        return False
    # `all` is not compared by its skeleton, which would also exclude the name `ali`.
    return ascii_name != "all" and compute_skeleton(name) not in _RESERVED_SKELETONS


def compute_skeleton(name: str) -> str:
    """Return a string that is equal for names that a reader could mistake for each other."""
    skeleton = _fold_to_ascii(name).translate(_CONFUSABLE_CHARACTERS)
    return skeleton.replace("rn", "m").replace("vv", "w")


def is_same_name(first: str, second: str) -> bool:
    """Return whether the names differ at most in case and in Unicode normalization."""
    return (
        unicodedata.normalize("NFC", first).lower() == unicodedata.normalize("NFC", second).lower()
    )


def _fold_to_ascii(name: str) -> str:
    """Remove case, width and diacritics. A character with no ASCII base letter is unchanged."""
    if name.isascii():
        return name.lower()
    decomposed_name = unicodedata.normalize("NFKD", name).casefold()
    return _COMBINING_MARK_PATTERN.sub("", decomposed_name).translate(_BASE_LETTERS)
