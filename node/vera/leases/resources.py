"""The syntax of a lease's resource, and whether two resources can match the same path."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache

from vera import limits
from vera.errors import InputError
from vera.text.escaping import escape_untrusted, quote_untrusted

TASK_PREFIX = "task:"
SUBTREE_SUFFIX = "/**"

# A pattern has one text for each segment. These stand for wildcards, so that a path can contain a
# literal `*`. No file name has NUL or `/`.
type Pattern = tuple[str, ...]
_ANY_TEXT = "\0"
_ANY_CHARACTER = "/"
ANY_SEGMENTS = "\0\0"

_WILDCARDS = str.maketrans({"*": _ANY_TEXT, "?": _ANY_CHARACTER})
_BRACKETS = re.compile(r"\[[!^]?\]?[^\]]*\]")
_REPEATED_STARS = re.compile(r"\*+")


def check_resource(resource: str) -> None:
    """Raise `InputError` unless `resource` is a task name or a normalized relative glob."""
    if not 0 < len(resource) <= limits.MAX_LEASE_RESOURCE_CHARS:
        raise InputError(
            f"the resource has {len(resource):,} characters, "
            f"and must have 1 to {limits.MAX_LEASE_RESOURCE_CHARS}"
        )
    subject = f"the resource {quote_untrusted(resource)}"
    if escape_untrusted(resource) != resource or resource != resource.strip():
        raise InputError(f"{subject} has an invisible character, or white space at an end")
    if resource.startswith(TASK_PREFIX):
        if resource == TASK_PREFIX:
            raise InputError(f"{subject} has no name after the colon")
    elif "\\" in resource:
        raise InputError(f"{subject} has a backslash", "separate directories with /")
    elif "{" in resource:
        raise InputError(f"{subject} has braces", "acquire a lease for each alternative")
    elif not {"", ".", ".."}.isdisjoint(resource.split("/")):
        raise InputError(f"{subject} has a segment that is empty, `.` or `..`")


def is_same_resource(first: str, second: str) -> bool:
    """Compare without case. `src` and `src/**` are the same, since a directory can disappear."""
    first, second = (_fold_case(text).removesuffix(SUBTREE_SUFFIX) for text in (first, second))
    return first == second


def resources_overlap(first: str, second: str) -> bool:
    """Return whether some task or path can match both. A False result is always exact."""
    if first.startswith(TASK_PREFIX) or second.startswith(TASK_PREFIX):
        return _fold_case(first) == _fold_case(second)
    return any(covers_pattern(first, pattern) for pattern in parse_glob(second))


def covers_pattern(resource: str, pattern: Pattern) -> bool:
    """Return whether some path can match both `resource` and `pattern`."""
    if resource.startswith(TASK_PREFIX):
        return False
    return any(
        _sequences_overlap(own_pattern, pattern, ANY_SEGMENTS, _segments_overlap)
        for own_pattern in parse_glob(resource)
    )


def parse_path(path: str) -> Pattern:
    """Return the pattern that matches only `path`."""
    return tuple(_fold_case(path).split("/"))


@lru_cache(maxsize=4 * limits.MAX_LEASES)
def parse_glob(glob: str) -> frozenset[Pattern]:
    """Return a pattern in which brackets are literal, and one in which they match any character.

    `[id].tsx` is a file's name and `*.[ch]` has a character class, and the two are ambiguous.
    """
    segments = _fold_case(glob).split("/")
    with_classes = [_BRACKETS.sub("?", segment) for segment in segments]
    return frozenset(tuple(map(_parse_segment, variant)) for variant in (segments, with_classes))


def _parse_segment(segment: str) -> str:
    if segment == "**":
        return ANY_SEGMENTS
    return _REPEATED_STARS.sub("*", segment).translate(_WILDCARDS)


def _fold_case(text: str) -> str:
    """Fold as macOS and Windows do, for every holder. Each character remains one, for `?`."""
    if text.isascii():
        return text.lower()
    characters = unicodedata.normalize("NFC", text)
    return "".join(character.casefold()[0] for character in characters)


def _segments_overlap(first: str, second: str) -> bool:
    return first == second or _sequences_overlap(first, second, _ANY_TEXT, _characters_overlap)


def _characters_overlap(first: str, second: str) -> bool:
    return first == second or _ANY_CHARACTER in (first, second)


def _sequences_overlap(
    first: Sequence[str], second: Sequence[str], star: str, overlap: Callable[[str, str], bool]
) -> bool:
    """Return whether two sequences, in which `star` is any run of items, have a common match."""

    def starts_overlap(items: Sequence[str], other_items: Sequence[str]) -> bool:
        return all(map(overlap, items, other_items, strict=False))

    if star not in first:
        first, second = second, first
    if star not in first:
        return len(first) == len(second) and starts_overlap(first, second)
    runs = _split_at_stars(first, star)
    if star in second:
        # The stars of each absorb the other's inner runs, so only the two ends can disagree.
        other_runs = _split_at_stars(second, star)
        has_common_start = starts_overlap(runs[0], other_runs[0])
        return has_common_start and starts_overlap(runs[-1][::-1], other_runs[-1][::-1])

    def matches_at(run: list[str], start: int) -> bool:
        return starts_overlap(run, second[start : start + len(run)])

    prefix, *inner_runs, suffix = runs
    start, end = len(prefix), len(second) - len(suffix)
    if start > end or not matches_at(prefix, 0) or not matches_at(suffix, end):
        return False
    for run in inner_runs:  # The earliest match leaves the most items for the later runs.
        while start + len(run) <= end and not matches_at(run, start):
            start += 1
        start += len(run)
    return start <= end


def _split_at_stars(items: Sequence[str], star: str) -> list[list[str]]:
    runs: list[list[str]] = [[]]
    for item in items:
        if item == star:
            runs.append([])
        else:
            runs[-1].append(item)
    return runs
