"""Placeholders for text that is computed only when a command runs.

They are private-use characters, so they pass through concatenation and nested scripts. The
package `shell` uses U+F8F3 to U+F8F8 for markers of its own.
"""

# Any text at all.
UNKNOWN = "\uf8f0"
# A file name or a relative path that does not leave its directory, such as a result of `find`.
SOME_NAME = "\uf8f1"
# Unknown text that came from the network.
DOWNLOADED = UNKNOWN + "\uf8f2"

_DISPLAY_TABLE = str.maketrans({UNKNOWN: "…", SOME_NAME: "…", DOWNLOADED[-1]: ""})


class UnquotedPattern(str):
    """A word with an unquoted `*`, `?` or `[`, which the shell may replace with file names."""

    __slots__ = ()


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def is_known(text: str) -> bool:
    return UNKNOWN not in text and SOME_NAME not in text


def format_placeholders(text: str) -> str:
    return text.translate(_DISPLAY_TABLE)
