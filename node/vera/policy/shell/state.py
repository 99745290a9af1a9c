"""What a shell knows at one point of a script."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from vera import limits
from vera.policy.paths import LOCAL_HOST, Host
from vera.policy.shell.syntax import ELEMENT_SEPARATOR
from vera.policy.unknown import SOME_NAME, UNKNOWN

# The value of any other inherited variable may be a secret, which must not appear in a reason.
_READABLE_VARIABLES = frozenset(
    (
        *("TMPDIR", "USER", "VERA_DIR", "VIRTUAL_ENV", "CLAUDE_PROJECT_DIR", "GEMINI_PROJECT_DIR"),
        *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"),
    )
)
# A relative path in which no name starts with a dot.
_PLAIN_RELATIVE_PATH = re.compile(rf"[\w{SOME_NAME}][\w.{SOME_NAME}-]*(?:/\w[\w.-]*)*")


class Input(NamedTuple):
    """A command's standard input."""

    text: str
    is_pipe: bool = False


@dataclass(frozen=True, slots=True)
class ShellState:
    cwds: tuple[str, ...]  # Each directory that the shell can be in.
    variables: Mapping[str, str]  # Those that the line has assigned.
    home: str
    environment: Mapping[str, str]  # What the shell inherits.
    host: Host = LOCAL_HOST
    via: tuple[str, ...] = ()  # The programs that started this shell, such as `sudo`.

    def get_value(self, name: str) -> str:
        if name in self.variables:
            return self.variables[name]
        if name == "HOME":
            return self.home
        if name == "PWD":
            return self.cwds[0] if len(self.cwds) == 1 else UNKNOWN
        if name in _READABLE_VARIABLES and self.environment.get(name):
            return self.environment[name]
        return "/tmp" if name == "TMPDIR" else UNKNOWN

    def is_unset(self, name: str) -> bool:
        return not (name in self.variables or name in self.environment or name.isdigit())

    def with_variables(self, variables: Mapping[str, str]) -> ShellState:
        return replace(self, variables={**self.variables, **variables})

    def with_arguments(self, arguments: list[str]) -> ShellState:
        """Return the state with `arguments` as `$1` and so on."""
        variables = {name: value for name, value in self.variables.items() if not name.isdigit()}
        variables |= {str(number): value for number, value in enumerate(arguments, start=1)}
        variables["@"] = variables["*"] = ELEMENT_SEPARATOR.join(arguments)
        return replace(self, variables=variables)

    def merge(self, other: ShellState | None) -> ShellState:
        """Return a state that holds whichever of the two the shell is in."""
        if other is None or other is self:
            return self
        cwds = tuple(dict.fromkeys(self.cwds + other.cwds))
        if len(cwds) > limits.MAX_SHELL_DIRECTORIES:
            cwds = (UNKNOWN,)
        variables = {
            name: _merge_values(self.variables.get(name), other.variables.get(name))
            for name in {**self.variables, **other.variables}
        }
        return replace(self, cwds=cwds, variables=variables)


class Outcome(NamedTuple):
    """The state after a statement succeeds and after it fails. None means that it cannot."""

    success: ShellState | None
    failure: ShellState | None
    output: str = ""

    @property
    def state(self) -> ShellState | None:
        return merge_states(self.success, self.failure)


def merge_states(first: ShellState | None, second: ShellState | None) -> ShellState | None:
    return first.merge(second) if first else second


def _merge_values(first: str | None, second: str | None) -> str:
    if first is None or second is None:
        return UNKNOWN
    if first == second:
        return first
    are_plain = _PLAIN_RELATIVE_PATH.fullmatch(first) and _PLAIN_RELATIVE_PATH.fullmatch(second)
    return SOME_NAME if are_plain else UNKNOWN
