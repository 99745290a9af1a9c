"""The syntax of resources, their overlap, and how local paths become resources."""

import itertools
from pathlib import PurePosixPath

import pytest

from vera import InputError
from vera.leases.paths import resolve_resource
from vera.leases.resources import covers_pattern, parse_path, resources_overlap


def list_sequences(items, max_length, separator=""):
    lengths = range(1, max_length + 1)
    return [separator.join(row) for n in lengths for row in itertools.product(items, repeat=n)]


def assert_overlap_matches_brute_force(globs, paths):
    # The final `/x` makes a trailing `**` match zero segments, which `full_match` does not.
    candidates = [PurePosixPath(f"{path}/x") for path in paths]
    matches = {
        glob: {path for path in candidates if path.full_match(f"{glob}/x")} for glob in globs
    }
    for first, second in itertools.product(globs, repeat=2):
        expected = not matches[first].isdisjoint(matches[second])
        assert resources_overlap(first, second) == expected, (first, second)


@pytest.mark.parametrize("length", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_overlap_of_globs_matches_brute_force(length):
    names = [name for name in list_sequences("ab*?", length) if "**" not in name]
    assert_overlap_matches_brute_force(names, list_sequences("ab", 2 * length))
    globs = list_sequences(["a", "b", "*", "**"], length, "/")
    assert_overlap_matches_brute_force(globs, list_sequences("ab", 2 * length, "/"))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("src/**", "**/*.py", True),
        ("**/*.md", "**/*.py", False),
        ("*a*b*c*", "cba", False),
        ("*a*b*c*", "xaxbxc", True),
        ("src/**", "src2/a", False),
        ("README.md", "readme.MD", True),
        ("caf\u00e9", "CAFE\u0301", True),
        ("stra?e", "stra\u00dfe", True),
        ("*.[ch]", "main.c", True),
        ("app/[id]/**", "app/[id]/page.tsx", True),
        ("app/[id]/**", "app/about/page.tsx", False),
        ("task:Deploy", "task:deploy", True),
        ("task:*", "task:deploy", False),
        ("task:deploy", "**", False),
    ],
)
def test_overlap(first, second, expected):
    assert resources_overlap(first, second) == resources_overlap(second, first) == expected


def test_wildcard_in_file_name_is_literal():
    assert covers_pattern("a?", parse_path("a*"))
    assert not covers_pattern("ab", parse_path("a*"))


@pytest.fixture
def repository(tmp_path):
    root = tmp_path / "repository"
    (root / "src").mkdir(parents=True)
    (root / ".git").mkdir()
    (root / "src" / "main.py").touch()
    (root / "link").symlink_to("src")
    return root


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fix login", "fix login"),
        ("task:a/../b", "task:a/../b"),
        ("src", "src/**"),
        ("new/", "new/**"),
        ("docs/../src//main.py", "src/main.py"),
        ("link/*.py", "src/*.py"),
        ("./main.py", "src/main.py"),
        (".", "src/**"),
        ("..", "**"),
        ("{root}/src/*", "src/*"),
    ],
)
def test_resource_is_relative_to_repository(repository, text, expected):
    assert resolve_resource(text.format(root=repository), repository / "src") == expected


@pytest.mark.parametrize(
    "text",
    ["", "task:", "../../a", "a/../../b", "*/../a", "{a,b}", "a\nb", "a\\b", "a" * 257, "main.py"],
)
def test_ambiguous_resource_is_refused(repository, text):
    with pytest.raises(InputError):
        resolve_resource(text, repository / "src")
