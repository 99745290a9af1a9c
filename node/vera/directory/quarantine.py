"""`quarantine.jsonl`: a bounded sample of the lines that failed verification, for diagnosis."""

import json
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from vera import limits
from vera.errors import Invalid
from vera.system import files

FORMAT_VERSION = 1


class Quarantine:
    def __init__(self, directory: Path) -> None:
        self.path = directory / "quarantine.jsonl"

    def __len__(self) -> int:
        return len(self._read_entries())

    def add_rejects(self, rejects: Sequence[tuple[bytes, Invalid]], source: str, now: int) -> None:
        """Add each rejected line once, and keep only the last `MAX_QUARANTINE_ENTRIES` entries.

        The caller must hold the directory's write lock.
        """
        existing_entries = self._read_entries()
        existing_content = b"".join(existing_entries)
        new_entries_by_digest = {}
        for line, error in rejects[-limits.MAX_QUARANTINE_ENTRIES :]:
            digest = sha256(line).hexdigest()
            if f'"sha256": "{digest}"'.encode() in existing_content:
                continue
            fields = {
                "v": FORMAT_VERSION,
                "ts": now,
                "reasons": [error.kind],
                "detail": error.message,
                "source": source,
                "sha256": digest,
                "raw": line[: limits.MAX_QUARANTINE_EXCERPT_BYTES].decode(errors="replace"),
            }
            new_entries_by_digest[digest] = json.dumps(fields).encode() + b"\n"
        if new_entries_by_digest:
            entries = [*existing_entries, *new_entries_by_digest.values()]
            files.replace_file(self.path, b"".join(entries[-limits.MAX_QUARANTINE_ENTRIES :]))

    def delete_excerpts(self) -> None:
        """Delete the text of every entry: a damaged copy of an erased line cannot be identified.

        The caller must hold the directory's write lock.
        """
        entries = self._read_entries()
        kept_entries = []
        for entry in entries:
            with suppress(ValueError, TypeError):
                kept_entries.append(json.dumps(json.loads(entry) | {"raw": ""}).encode() + b"\n")
        if kept_entries != entries:
            files.replace_file(self.path, b"".join(kept_entries))
        for temporary_path in self.path.parent.glob(f".{self.path.name}.*"):
            temporary_path.unlink()

    def _read_entries(self) -> list[bytes]:
        if not self.path.exists():
            return []
        with open(self.path, "rb") as file:
            last_lines = deque(file, maxlen=limits.MAX_QUARANTINE_ENTRIES)
        return [line.rstrip() + b"\n" for line in last_lines]
