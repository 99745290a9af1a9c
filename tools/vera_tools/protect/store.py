"""Stores an admin's protections of one client, and what they have changed in its files."""

import json
from dataclasses import dataclass, field
from pathlib import Path

lazy from pydantic import TypeAdapter

from vera.errors import StoreError
from vera.system import files
from vera_tools.hooks.command import Client
from vera_tools.protect.entries import Entry
from vera_tools.protect.model import Protection

STATE_DIRECTORY_NAME = "protections"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Backup:
    """A file's original text. It is stored only if reverting the entries would give other text."""

    path: Path
    reverted_text: str | None
    original_text: str | None


@dataclass(frozen=True)
class ClientState:
    protections: list[Protection] = field(default_factory=list)
    applied_entries: list[Entry] = field(default_factory=list)  # not those that were there already
    backups: list[Backup] = field(default_factory=list)
    created_directories: list[Path] = field(default_factory=list)
    skipped_paths: list[Path] = field(default_factory=list)  # tracked files marked skip-worktree
    version: int = _FORMAT_VERSION


class StateFile:
    def __init__(self, admin_directory: Path, client: Client) -> None:
        self.path = admin_directory / STATE_DIRECTORY_NAME / f"{client.value}.json"

    def read_state(self) -> ClientState:
        if not self.path.exists():
            return ClientState()
        try:
            document = json.loads(self.path.read_bytes())
            files.require_format(self.path, document["version"], _FORMAT_VERSION)
            return TypeAdapter(ClientState).validate_python(document)
        except ValueError, KeyError, TypeError:
            hint = "delete it, and protect the client again"
            raise StoreError(f"{self.path} is damaged", hint) from None

    def write_state(self, state: ClientState) -> None:
        content = TypeAdapter(ClientState).dump_json(state, indent=2)
        if not self.path.exists() or self.path.read_bytes() != content:
            files.make_directory(self.path.parent)
            files.replace_file(self.path, content)
