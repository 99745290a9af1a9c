"""A tool call, the context in which it is made, and the decisions that a policy can give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from vera.policy.unknown import UNKNOWN
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json

# The tool whose argument `command` is a shell line.
SHELL_TOOL = "shell"


class FileSystem(Protocol):
    """What a policy needs to know about files. Each `path` is absolute."""

    def exists(self, path: str) -> bool: ...

    def is_directory(self, path: str) -> bool: ...

    def read_link(self, path: str) -> str | None:
        """Return the target of `path`, or None if it is not a symbolic link."""

    def list_directory(self, path: str, limit: int) -> Sequence[str]:
        """Return up to `limit` names in `path`, or none if it cannot be read."""

    def is_node_directory(self, path: str) -> bool: ...

    def is_node_entry(self, directory: str, name: str) -> bool:
        """Return whether `directory` is a node directory in which vera reserves `name`."""

    def get_git_branch(self, path: str) -> str | None:
        """Return the branch that is checked out in the repository that contains `path`."""


class EmptyFileSystem:
    def exists(self, path: str) -> bool:
        return False

    def is_directory(self, path: str) -> bool:
        return False

    def read_link(self, path: str) -> str | None:
        return None

    def list_directory(self, path: str, limit: int) -> Sequence[str]:
        return ()

    def is_node_directory(self, path: str) -> bool:
        return False

    def is_node_entry(self, directory: str, name: str) -> bool:
        return False

    def get_git_branch(self, path: str) -> str | None:
        return None


@dataclass(frozen=True, slots=True)
class CallContext:
    """Where a call is made. Every path is absolute and has no symbolic link."""

    cwd: str
    workspace: str
    home: str
    temporary_directories: tuple[str, ...]
    # The policy file, the hook's settings and similar files, which no call may change.
    protected_paths: tuple[str, ...]
    variables: Mapping[str, str]  # The environment of the shell that would run a command.
    file_system: FileSystem


# In this context no relative path can be resolved, and no path is inside the workspace.
_UNKNOWN_CONTEXT = CallContext(UNKNOWN, "/", f"/{UNKNOWN}", (), (), {}, EmptyFileSystem())


@dataclass(frozen=True, slots=True)
class ToolCall:
    tool: str
    arguments: Mapping[str, Json]
    context: CallContext = _UNKNOWN_CONTEXT
    argv: Sequence[str] | None = None  # The command, if the call runs one without a shell.


@dataclass(frozen=True, slots=True)
class Allow:
    """The call runs without a vote."""

    name: ClassVar = "allow"
    policy_rule: str | None  # The name of the rule that matched, or None if none did.
    reason: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class RequireApproval:
    """The call runs only if the council approves it under the charter's rule `council_rule`."""

    name: ClassVar = "require_approval"
    policy_rule: str | None
    council_rule: str
    reason: str = field(default="", compare=False)
    # Parts of one call can require different council rules. The approval must satisfy them all.
    other_council_rules: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Deny:
    """The call does not run."""

    name: ClassVar = "deny"
    policy_rule: str | None
    reason: str = field(default="", compare=False)


type PolicyDecision = Allow | RequireApproval | Deny


def explain_decision(decision: PolicyDecision) -> str:
    """Return the reason for `decision` and the name of its rule, as one phrase."""
    if decision.policy_rule is None:
        return decision.reason
    rule = f"policy rule {quote_untrusted(decision.policy_rule)}"
    return f"{decision.reason} ({rule})" if decision.reason else rule
