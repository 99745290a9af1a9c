"""Reads a command's exit code from Codex's transcript, because its post-tool event has none."""

import json
import os
import time
from contextlib import suppress

from vera import limits

_TAIL_BYTES = 8 * limits.MIB
# Codex writes the transcript in the background.
_TIMEOUT_SECONDS = 1.0
_POLL_SECONDS = 0.02


def find_exit_code(transcript_path: str, call_id: str) -> int | None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while os.path.isfile(transcript_path):
        exit_code = _search_tail(transcript_path, call_id)
        if exit_code is not None or time.monotonic() > deadline:
            return exit_code
        time.sleep(_POLL_SECONDS)
    return None


def _search_tail(transcript_path: str, call_id: str) -> int | None:
    with open(transcript_path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = file.read().split(b"\n")
    for line in reversed(lines):
        if b'"exit_code"' in line:
            with suppress(ValueError):  # The first and the last line may be incomplete.
                match json.loads(line):
                    case {"payload": {"item": {"id": item_id, "exit_code": int(exit_code)}}}:
                        if item_id == call_id:
                            return exit_code
    return None
