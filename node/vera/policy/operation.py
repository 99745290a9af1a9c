"""An operation is one part of a call that rules judge by itself, such as one command of a line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from vera import limits
from vera.policy.unknown import format_placeholders
from vera.text.escaping import escape_untrusted


class Access(StrEnum):
    READ = "read"
    WRITE = "write"
    DELETE = "delete"
    REFERENCE = "reference"  # The path is an argument, and its use is not known.


class Location(StrEnum):
    INSIDE = "inside"  # In the workspace.
    ROOT = "root"  # The workspace itself, or all of its content, when it is deleted.
    TEMPORARY = "temporary"
    OUTSIDE = "outside"
    PROTECTED = "protected"  # A node directory, the policy, or the settings of a hook.
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class PathUse:
    path: str  # Absolute, with symbolic links resolved.
    lexical_path: str  # Absolute, with symbolic links as written.
    access: Access
    location: Location


@dataclass(frozen=True, slots=True)
class Query:
    text: str
    dialect: str | None = None  # sqlglot's name for it, if the client implies one.


@dataclass(slots=True)
class Command:
    argv: Sequence[str]
    # The program's lowercase file name, then the program whose rules also apply to it, if any.
    names: Sequence[str]
    operands: list[str] = field(default_factory=list)
    # The indexes of the operands that follow an undeclared option, and so may be its value.
    ambiguous_indexes: set[int] = field(default_factory=set)
    # Each option's values. An occurrence without a value adds an empty string.
    options: dict[str, list[str]] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    via: Sequence[str] = ()  # The programs that run this one, such as `sudo` or `ssh`.
    cwds: Sequence[str] = ()  # Each directory in which it can run.
    stdin: str = ""
    is_declared: bool = False  # The table of programs has an entry for it.


@dataclass(slots=True)
class Operation:
    command: Command | None = None
    paths: list[PathUse] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    queries: list[Query] = field(default_factory=list)
    problem: str | None = None  # Why what it does cannot be determined.
    source: Sequence[str] = ()  # What to show for an operation that is not a command.

    def format_summary(self) -> str:
        if self.command is None:
            return format_excerpt(" ".join(self.source))
        words = [f"'{word}'" if " " in word else word for word in self.command.argv]
        return format_excerpt(" ".join(words))


def format_excerpt(text: str) -> str:
    """Return the start of a caller's `text`, as one escaped line."""
    if len(text) > limits.MAX_QUOTED_CHARS:
        text = text[: limits.MAX_QUOTED_CHARS] + "…"
    return escape_untrusted(format_placeholders(text))
