"""The result of one check of `vera doctor`."""

import shlex
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from vera.directory.node_directory import resolve_directory
from vera.errors import VeraError
from vera.wire.canonical import Json
from vera_tools.hints import format_command_hint


def format_run_fix(directory: Path, arguments: str) -> str:
    """Return the instruction to run `vera` with `arguments` on the node in `directory`."""
    if directory != resolve_directory(None):
        arguments += f" --dir {shlex.quote(str(directory))}"
    return f"run `vera {arguments}`"


class CheckStatus(StrEnum):
    OK = "ok"
    WARNING = "warning"  # It may be intended, and does not fail the command.
    FAILED = "failed"


@dataclass(frozen=True)
class Check:
    name: str  # Such as `relay` or `hook`.
    status: CheckStatus
    message: str
    fix: str | None = None
    agent: str | None = None  # The agent's name, if the check is of one agent.

    def to_json(self) -> dict[str, Json]:
        return {
            "name": self.name,
            "agent": self.agent,
            "ok": self.status is not CheckStatus.FAILED,
            "status": self.status.value,
            "message": self.message,
            "fix": self.fix,
        }


@dataclass(frozen=True)
class CheckBuilder:
    name: str
    agent: str | None = None

    def build_success(self, message: str) -> Check:
        return Check(self.name, CheckStatus.OK, message, None, self.agent)

    def build_warning(self, message: str, fix: str) -> Check:
        return Check(self.name, CheckStatus.WARNING, message, fix, self.agent)

    def build_failure(self, message: str, fix: str) -> Check:
        return Check(self.name, CheckStatus.FAILED, message, fix, self.agent)

    def convert_error(self, error: VeraError, default_fix: str) -> Check:
        return self.build_failure(error.message, format_command_hint(error.hint or default_fix))
