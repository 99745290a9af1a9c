"""Binds the approval of a command to its files and its environment. See `spec/gate.md`."""

import hmac
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from itertools import pairwise

from vera import limits
from vera.gate.file_binding import FileHasher, to_display_text
from vera.gate.stdin_binding import PipedInput
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera.wire.keys import Signer

# A shell, a terminal or a login sets these, so they differ between two runs of one command.
VOLATILE_VARIABLES = frozenset(
    {
        *("_", "OLDPWD", "PWD", "SHLVL"),
        *("COLORTERM", "COLUMNS", "LINES", "TERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION"),
        *("ITERM_SESSION_ID", "TERM_SESSION_ID", "WINDOWID", "WT_SESSION"),
        *("STY", "TMUX", "TMUX_PANE", "WINDOW"),
        *("GPG_TTY", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "XDG_SESSION_ID"),
        *("INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_EXEC_PID"),
    }
)
_SCRIPT_OPTION = re.compile(r"-[a-z]*c")
_STDIN_PATH = "/dev/stdin"


class CommandBinding:
    def __init__(self, argv: Sequence[str], program: str, signer: Signer) -> None:
        self._argv = argv
        self._program = program
        self._signer = signer
        self._hasher = FileHasher(signer.seed)
        self.piped_input = PipedInput(self._hasher)

    def compute_arguments(self) -> dict[str, Json]:
        """Return the current values of the arguments `files` and `environment`."""
        environment = hash_variables(self._signer, os.environ)
        return {"files": self._describe_files(), "environment": environment}

    def list_changes(self, earlier: Mapping[str, Json], current: Mapping[str, Json]) -> list[str]:
        """Describe what differs between the arguments of two calls that have the same `argv`."""
        changes = []
        if earlier["cwd"] != current["cwd"]:
            changes.append("the working directory")
        if earlier["program"] != current["program"]:
            changes.append("the program's path")
        return changes + list_binding_changes(self._hasher, earlier, current)

    def _describe_files(self) -> dict[str, Json]:
        paths = [self._program]
        for argument in _list_tokens(self._argv):
            paths.extend(_list_candidate_paths(argument))
        descriptions = {path: self._hasher.describe_path(path) for path in dict.fromkeys(paths)}
        if os.path.isfile(_STDIN_PATH):
            descriptions[_STDIN_PATH] = self._hasher.describe_path(_STDIN_PATH)
        else:
            descriptions[_STDIN_PATH] = copy(self.piped_input.describe_input())
        return _limit_text(descriptions)


def describe_files(hasher: FileHasher, paths: Iterable[str]) -> dict[str, Json]:
    """Return the argument `files` for those of `paths` that exist."""
    return _limit_text({to_display_text(path): hasher.describe_path(path) for path in paths})


def hash_variables(signer: Signer, variables: Mapping[str, str]) -> dict[str, str]:
    """Return digests keyed with the gate's seed, so a voter cannot brute-force a value."""
    digests = {}
    for name, value in variables.items():
        if name not in VOLATILE_VARIABLES:
            message = b"vera/environment/v1\n" + os.fsencode(f"{name}={value}")
            digests[to_display_text(name)] = hmac.digest(signer.seed, message, "sha256").hex()
    return digests


def list_binding_changes(
    hasher: FileHasher, earlier: Mapping[str, Json], current: Mapping[str, Json]
) -> list[str]:
    """Describe what differs in the arguments `files` and `environment` of two calls."""
    changes = []
    for path in _list_changed_keys(earlier.get("files", {}), current["files"]):
        if last_changed := hasher.last_changed_files.get(path):
            newest_file = quote_untrusted(last_changed)
            changes.append(f"directory {quote_untrusted(path)} (newest file: {newest_file})")
        else:
            changes.append(f"file {quote_untrusted(path)}")
    for name in _list_changed_keys(earlier.get("environment", {}), current.get("environment", {})):
        changes.append(f"variable {quote_untrusted(name)}")
    return changes


def _limit_text(descriptions: Mapping[str, dict[str, Json] | None]) -> dict[str, Json]:
    """Omit missing files, and the text of each file that would exceed the limit for all text."""
    files: dict[str, Json] = {}
    remaining_text_bytes = limits.MAX_BOUND_TEXT_TOTAL_BYTES
    for path, description in descriptions.items():
        if description is None:
            continue
        if "text" in description:
            if description["size"] > remaining_text_bytes:
                del description["text"]
            else:
                remaining_text_bytes -= description["size"]
        files[path] = description
    return files


def _list_tokens(argv: Sequence[str]) -> Iterator[str]:
    """Yield the arguments, and the tokens of a script that follows `-c`, as in `sh -c SCRIPT`."""
    for previous, argument in pairwise(argv):
        yield argument
        if _SCRIPT_OPTION.fullmatch(previous):
            lexer = shlex.shlex(argument, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            lexer.commenters = ""
            with suppress(ValueError):  # With an unbalanced quote, it is not a shell script.
                yield from lexer


def _list_candidate_paths(argument: str) -> Iterator[str]:
    """Yield the candidate paths in `x`, `@x`, `--flag=x`, `name=@x` and `-fx`."""
    candidates = [argument]
    if "=" in argument:
        candidates.append(argument.partition("=")[2])
        candidates.append(argument.rpartition("=")[2])
    if argument.startswith("-") and not argument.startswith("--"):
        candidates.append(argument[2:])
    for candidate in candidates:
        yield candidate
        yield candidate.removeprefix("@")


def _list_changed_keys(earlier: Mapping[str, Json], current: Mapping[str, Json]) -> list[str]:
    return sorted(key for key in {*earlier, *current} if earlier.get(key) != current.get(key))
