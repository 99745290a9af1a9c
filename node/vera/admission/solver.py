"""Obtains the answers to a challenge from a file or a program. vera never generates an answer."""

import json
import os
import shlex
import subprocess
from collections.abc import Callable

from vera import limits
from vera.errors import InputError
from vera.system import files
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera.wire.strict_json import parse_strict_json

# Takes a challenge. Returns the unparsed answers, and the name of their source for error messages.
Solver = Callable[[dict[str, Json]], tuple[bytes, str]]

_SOLVER_TIMEOUT_SECONDS = 3600
_MAX_OPTIONS_IN_ERROR = 5


def make_command_solver(command: str) -> Solver:
    """Return a solver that runs `command` without a shell, with the challenge's JSON on stdin."""
    try:
        argv = command if os.name == "nt" else shlex.split(command)
    except ValueError as error:
        raise InputError(f"the solver's command cannot be parsed: {error}") from None
    if not argv:
        raise InputError("the solver's command is empty")

    def solve_challenge(challenge: dict[str, Json]) -> tuple[bytes, str]:
        stdin = json.dumps(challenge).encode()
        try:
            stdout = subprocess.check_output(argv, input=stdin, timeout=_SOLVER_TIMEOUT_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            raise InputError(
                f"the solver failed: {error}", "nothing was sent; run this again"
            ) from None
        return stdout[: limits.MAX_USER_FILE_BYTES], "the solver's output"

    return solve_challenge


def parse_answers(content: bytes, source_name: str, challenge: dict[str, Json]) -> list[str]:
    """Parse a JSON list, an object with `answers`, or one label on each line.

    The relay accepts one submission only, so this raises `InputError` unless there is exactly one
    valid label for each item of `challenge`.
    """
    labels = []
    for number, answer in enumerate(_parse_answer_list(content, source_name, challenge), 1):
        label = answer.strip().upper() if isinstance(answer, str) else answer
        if label not in challenge["options"]:
            options = ", ".join(map(quote_untrusted, challenge["options"][:_MAX_OPTIONS_IN_ERROR]))
            raise InputError(
                f"{source_name}: answer {number} is {quote_untrusted(label)}, not one of {options}"
            )
        labels.append(label)
    item_count = len(challenge["items"])
    if len(labels) != item_count:
        raise InputError(f"{source_name} has {len(labels)} answers for {item_count} items")
    return labels


def _parse_answer_list(content: bytes, source_name: str, challenge: dict[str, Json]) -> list[Json]:
    text = files.decode_text(content).strip()
    if not text.startswith(("[", "{")):
        return text.split()
    document = parse_strict_json(text, source_name)
    if isinstance(document, dict):
        if "seed" in document and document["seed"] != challenge.get("seed"):
            raise InputError(f"{source_name} has the `seed` of another challenge")
        document = document.get("answers")
    if not isinstance(document, list):
        raise InputError(f"{source_name} has no `answers` list")
    return document
