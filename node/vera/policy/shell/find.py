"""Reads the expression of `find`, and the arguments of `fd`."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from vera.policy.unknown import SOME_NAME

_EXEC_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
_NAME_TESTS = ("-name", "-iname")
# With only these, `find` selects the whole tree.
_UNSELECTIVE_WORDS = frozenset(
    ("-type", "-mindepth", "-maxdepth", "-depth", "-xdev", "-delete", "-print", "-print0")
)
# No settings file of a hook passes one of these tests, unless it is named in the argument.
_SELECTIVE_TESTS = frozenset(("-empty", "-xtype", "-path", "-ipath", "-regex", "-iregex", "-size"))
_FD_EXEC_OPTIONS = ("-x", "--exec", "-X", "--exec-batch")


@dataclass(slots=True)
class Search:
    roots: list[str]
    results: list[str] = field(default_factory=list)  # Paths that stand for what it finds.
    commands: list[list[str]] = field(default_factory=list)  # Each has `{}` for a result.
    output_files: list[str] = field(default_factory=list)
    deletes: bool = False


def parse_find(argv: Sequence[str]) -> Search:
    words = [word for word in argv[1:] if word not in ("-H", "-L", "-P", "-E", "-x", "-s")]
    roots = list(takewhile(lambda word: word[:1] not in ("-", "(", "!"), words))
    search = Search(roots or ["."])
    name_patterns = []
    tests = set()
    previous = ""
    remaining = iter(argv[argv.index(roots[0]) + len(roots) if roots else 1 :])
    for word in remaining:
        if word in _EXEC_ACTIONS:
            search.commands.append(list(takewhile(lambda word: word not in (";", "+"), remaining)))
        elif word in _NAME_TESTS:
            name_pattern = next(remaining, "*")
            name_patterns.append("*" if previous in ("!", "-not") else name_pattern)
        elif word in ("-fprint", "-fprint0", "-fprintf", "-fls"):
            search.output_files.append(next(remaining, ""))
        elif word in _SELECTIVE_TESTS and previous in ("!", "-not"):
            continue
        elif word.startswith("-") and word != "-not":
            tests.add(word)
        previous = word
    search.deletes = "-delete" in tests
    if "-prune" in tests and "-o" in tests:
        tests.add("-path")
    if name_patterns:
        # A pattern that is excluded or pruned is followed by the ones that select.
        selecting_patterns = [pattern for pattern in name_patterns if pattern != "*"] or ["*"]
        suffixes = [f"{SOME_NAME}/{pattern}" for pattern in selecting_patterns]
    elif tests <= _UNSELECTIVE_WORDS:
        suffixes = ["*"] if "-maxdepth" in tests else ["*", f"{SOME_NAME}/*"]
    else:
        suffixes = [SOME_NAME if tests & _SELECTIVE_TESTS else f"{SOME_NAME}/*"]
    search.results = [posixpath.join(root, suffix) for root in search.roots for suffix in suffixes]
    return search


def parse_fd(argv: Sequence[str]) -> Search:
    own_words = list(takewhile(lambda word: word not in _FD_EXEC_OPTIONS, argv[1:]))
    roots = [word for word in own_words if word.startswith(("/", "~", ".."))] or ["."]
    search = Search(roots, [posixpath.join(root, SOME_NAME) for root in roots])
    if command := list(takewhile(lambda word: word != ";", argv[len(own_words) + 2 :])):
        search.commands.append(command if "{" in "".join(command) else [*command, "{}"])
    return search
