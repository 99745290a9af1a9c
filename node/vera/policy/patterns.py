"""Glob patterns for words, paths and URLs.

Each test takes `is_certain`. A rule that allows a call, and an exception to a rule that stops
one, must hold whatever an unknown value turns out to be. A rule that stops a call applies if it
can hold, and also ignores case.
"""

import fnmatch
import glob
import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote, urlsplit

from vera.policy.model import CallContext
from vera.policy.operation import Access, PathUse
from vera.policy.paths import is_within
from vera.policy.unknown import SOME_NAME, UNKNOWN, UnquotedPattern, is_known, is_pattern

_PLACEHOLDER = re.compile(f"[{UNKNOWN}{SOME_NAME}]")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class WordPattern:
    """Matches a word against any of several globs, in which `*` also matches `/`."""

    def __init__(self, globs: Iterable[str], matches_unknown: bool = True) -> None:
        self.globs = tuple(globs)
        self._matches_unknown = matches_unknown
        self.matches_everything = "*" in self.globs
        self._literals = frozenset(text for text in self.globs if not is_pattern(text))
        self._lowercase_literals = frozenset(map(str.lower, self._literals))
        self._has_wildcards = len(self._literals) < len(self.globs)

    @cached_property
    def _regex_text(self) -> str:
        return "|".join(fnmatch.translate(text) for text in self.globs if is_pattern(text))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self._regex_text)

    @cached_property
    def _caseless_regex(self) -> re.Pattern[str]:
        return re.compile(self._regex_text, re.IGNORECASE)

    def matches_word(self, word: str, is_certain: bool) -> bool:
        if self.matches_everything:
            return True
        if is_certain:
            if word in self._literals:
                return True
            return self._has_wildcards and _is_definite(word) and bool(self._regex.match(word))
        if word.lower() in self._lowercase_literals:
            return True
        if self._has_wildcards and self._caseless_regex.match(word):
            return True
        if not self._matches_unknown:
            return False
        if type(word) is UnquotedPattern:
            return any(fnmatch.fnmatch(literal, word) for literal in self._literals)
        return not word.isascii() and self._can_match_unknown(word.lower())

    def _can_match_unknown(self, word: str) -> bool:
        """Return whether the known start and end of `word` agree with those of some glob."""
        pieces = _PLACEHOLDER.split(word)
        if len(pieces) == 1:
            return False
        return any(_can_match(pieces[0], pieces[-1], text.lower()) for text in self.globs)


def _is_definite(word: str) -> bool:
    """Return whether a wildcard that matches `word` says what it refers to."""
    return UNKNOWN not in word and "/.." not in word


def _can_match(prefix: str, suffix: str, glob_text: str) -> bool:
    pieces = re.split(r"[*?\[\]]", glob_text)
    if len(pieces) == 1:
        return glob_text.startswith(prefix) and glob_text.endswith(suffix)
    has_same_start = prefix.startswith(pieces[0]) or pieces[0].startswith(prefix)
    has_same_end = suffix.endswith(pieces[-1]) or pieces[-1].endswith(suffix)
    return has_same_start and has_same_end


class PathPattern:
    """Matches a path, or anything in it, against globs that are read as in `.gitignore`."""

    def __init__(self, globs: Iterable[str], *, matches_unknown: bool, is_exception: bool) -> None:
        self._globs = [
            normalize("NFC", text.removesuffix("/**").rstrip("/") or "/**") for text in globs
        ]
        self._matches_unknown = matches_unknown
        self._is_exception = is_exception

    @cached_property
    def _anchored_globs(self) -> list[str]:
        globs = [text for text in self._globs if not _is_floating(text)]
        return [text if text.split("/")[0] in ("", "~", ".") else f"./{text}" for text in globs]

    @cached_property
    def _regexes(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        return self._compile_regexes(re.NOFLAG)

    @cached_property
    def _caseless_regexes(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        return self._compile_regexes(re.IGNORECASE)

    def _compile_regexes(self, flags: re.RegexFlag) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """Return one expression for the start of a path, and one for any part of it."""
        floating_globs = [text.removeprefix("**/") for text in self._globs if _is_floating(text)]
        anchored = re.compile(_translate_globs(self._anchored_globs), flags)
        return anchored, re.compile("/" + _translate_globs(floating_globs), flags)

    def matches_path(self, use: PathUse, context: CallContext, is_certain: bool) -> bool:
        if use.path == UNKNOWN:
            return self._matches_unknown and not is_certain and use.access is not Access.REFERENCE
        if is_certain:
            return UNKNOWN not in use.path and self._matches_text(use.path, context, is_certain)
        if any(self._matches_text(path, context, False) for path in {use.path, use.lexical_path}):
            return True
        if not self._matches_unknown or use.access not in (Access.WRITE, Access.DELETE):
            return False
        if use.access is Access.WRITE and use.path == context.workspace:
            return False
        # A directory that is deleted, replaced or searched can contain a match.
        spellings = _list_spellings(use.path, context)
        directories = [_PLACEHOLDER.split(spelling)[0].rstrip("/") for spelling in spellings]
        return any(is_within(text, item) for text in self._anchored_globs for item in directories)

    def _matches_text(self, path: str, context: CallContext, is_certain: bool) -> bool:
        anchored, floating = self._regexes if is_certain else self._caseless_regexes
        if any(map(anchored.match, _list_spellings(path, context))):
            return True
        # The names of the workspace and its ancestors do not count.
        if is_within(path, context.workspace):
            path = path.removeprefix(context.workspace)
        elif is_certain and not self._is_exception:
            return False
        return bool(floating.search(normalize("NFC", path)))


def _is_floating(glob_text: str) -> bool:
    return glob_text.startswith("**/") or ("/" not in glob_text and glob_text not in ("~", "."))


def _translate_globs(globs: Iterable[str]) -> str:
    alternatives = ["(?!)"]
    for text in globs:
        regex = glob.translate(text, recursive=True, include_hidden=True, seps="/")
        alternatives.append(regex.removesuffix(r"\z"))
    return f"(?:{'|'.join(alternatives)})(?:/|$)"


def _list_spellings(path: str, context: CallContext) -> list[str]:
    spellings = [path]
    if is_within(path, context.workspace):
        spellings.append("." + path.removeprefix(context.workspace))
    if is_within(path, context.home):
        spellings.append("~" + path.removeprefix(context.home))
    return spellings if path.isascii() else [normalize("NFC", text) for text in spellings]


class _UrlParts(NamedTuple):
    scheme: str
    host: str
    port: str
    path: str


class UrlPattern:
    """Matches each part of a URL by itself, so that a path cannot pass for a host."""

    def __init__(self, globs: Iterable[str], matches_unknown: bool) -> None:
        self._matches_unknown = matches_unknown
        self._patterns = []
        for scheme, host, port, path in map(_split_glob, globs):
            # A path also matches everything under it.
            parts = ([scheme], [host], [port], [path or "/", f"{path}/*"])
            self._patterns.append([WordPattern(part, matches_unknown) for part in parts])

    def matches_url(self, url: str, is_certain: bool) -> bool:
        parts = _split_url(url)
        if parts is None:
            return self._matches_unknown and not is_certain
        return any(_match_parts(patterns, parts, is_certain) for patterns in self._patterns)


def _match_parts(patterns: Sequence[WordPattern], parts: _UrlParts, is_certain: bool) -> bool:
    pairs = zip(patterns, parts, strict=True)
    return all(pattern.matches_word(part, is_certain) for pattern, part in pairs)


def _split_glob(text: str) -> _UrlParts:
    scheme, _, rest = text.rpartition("://")
    authority, slash, path = rest.partition("/")
    host, _, port = authority.partition(":")
    return _UrlParts(scheme or "*", host.lower(), port or "*", (slash + path).rstrip("/"))


def _split_url(url: str) -> _UrlParts | None:
    """Return None if `url` is not valid, or if clients could disagree about its host."""
    if "\\" in url or (not url.isprintable() and is_known(url)):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme, 0)
    except ValueError:
        return None
    host = unquote(parts.hostname or "").rstrip(".")
    path = posixpath.normpath("/" + unquote(parts.path).lstrip("/"))
    return _UrlParts(parts.scheme, host, str(port), path)
