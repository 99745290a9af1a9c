"""The effect of the shell's own commands, such as `cd` and `export`, on its state."""

import posixpath
import re
from dataclasses import replace

from vera import limits
from vera.policy.paths import PathResolver
from vera.policy.shell.state import Input, Outcome, ShellState
from vera.policy.unknown import UNKNOWN, is_pattern

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^\]]*\]|\+)?=", re.ASCII)
DECLARATION_BUILTINS = frozenset(("export", "local", "declare", "typeset", "readonly"))

# These give each variable that they name a value that is not modeled.
_OVERWRITING_BUILTINS = frozenset(("unset", "mapfile", "readarray", "getopts", "let"))
_PREFIXES = frozenset(("builtin", "command", "time"))
# The directory that `popd` returns to. No script can assign a variable with this name.
_PUSHED_DIRECTORY = "pushed directory"


def apply_assignment(state: ShellState, assignment: str) -> ShellState:
    """Apply `NAME=value`, `NAME+=value` or `NAME[index]=value`. Other text changes nothing."""
    match = ASSIGNMENT.match(assignment)
    if match is None:
        return state
    value = assignment[match.end() :]
    if match[2]:
        value = state.get_value(match[1]) + value if match[2] == "+" else UNKNOWN
    if len(value) > limits.MAX_SHELL_CHARS:
        value = UNKNOWN
    return state.with_variables({match[1]: value})


def apply_builtin(
    argv: list[str], state: ShellState, stdin: Input | None, resolver: PathResolver
) -> Outcome | None:
    """Return the outcome of `argv` if it changes the shell's state."""
    while argv[0] in _PREFIXES and len(argv) > 1:
        argv = argv[1:]
    name, *arguments = argv
    if name in ("cd", "pushd", "popd"):
        return _change_directory(name, arguments, state, resolver)
    if name == "exit":
        return Outcome(None, None)
    if name in DECLARATION_BUILTINS:
        for argument in arguments:
            state = apply_assignment(state, argument)
    elif name == "read":
        state = _read_variables(arguments, state, stdin)
    elif name in _OVERWRITING_BUILTINS or (name == "printf" and "-v" in arguments):
        names = [argument.partition("=")[0] for argument in arguments]
        state = state.with_variables(dict.fromkeys(names, UNKNOWN))
    elif name == "shift" or (name == "set" and "--" in arguments):
        state = state.with_arguments([UNKNOWN])
    else:
        return None
    return Outcome(state, state)


def _read_variables(arguments: list[str], state: ShellState, stdin: Input | None) -> ShellState:
    names = [argument for argument in arguments if argument.isidentifier()]
    lines = set(stdin.text.splitlines()) if stdin else set()
    value = lines.pop() if len(lines) == 1 and len(names) == 1 else UNKNOWN
    return state.with_variables(dict.fromkeys(names, value))


def _change_directory(
    name: str, arguments: list[str], state: ShellState, resolver: PathResolver
) -> Outcome:
    operands = [argument for argument in arguments if argument == "-" or argument[:1] != "-"]
    target = operands[0] if operands else state.get_value("HOME")
    if name == "popd":
        target = state.variables.get(_PUSHED_DIRECTORY, UNKNOWN)
    elif target == "-":
        target = state.variables.get("OLDPWD", UNKNOWN)
    if "CDPATH" in state.variables:
        target = UNKNOWN
    # `cd` removes `..` from the text, before it follows a symbolic link.
    cwds = [posixpath.normpath(resolver.join_path(cwd, target)) for cwd in state.cwds]
    previous = state.cwds[0] if len(state.cwds) == 1 else UNKNOWN
    variables = {**state.variables, "OLDPWD": previous}
    if name != "cd":
        variables[_PUSHED_DIRECTORY] = previous if name == "pushd" else UNKNOWN
    changed_state = replace(state, cwds=tuple(dict.fromkeys(cwds)), variables=variables)
    # A pattern is the value of a loop over directories, each of which exists.
    can_fail = not is_pattern(target) and not all(
        resolver.is_directory(cwd, state.host) for cwd in cwds
    )
    return Outcome(changed_state, state if can_fail else None)
