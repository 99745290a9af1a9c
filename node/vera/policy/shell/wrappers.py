"""What a wrapper such as `sudo`, `xargs`, `ssh` or `docker run` runs, and where."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from vera import limits
from vera.policy.paths import REMOTE_HOST, Host, Mount, PathResolver
from vera.policy.shell.arguments import Invocation
from vera.policy.shell.builtins import ASSIGNMENT, apply_assignment
from vera.policy.shell.programs import ProgramTable, Role, Runs, RunsOn
from vera.policy.shell.state import Input, ShellState
from vera.policy.shell.syntax import UnreadableScript
from vera.policy.unknown import UNKNOWN

# A shell line, or an argument vector.
type InnerCommand = str | Sequence[str]

# A container's working directory is not known. It usually holds a copy of the project.
_CONTAINER_CWD = "/tmp/container"
_PACKAGE_VERSION = re.compile(r"(?<=.)(?:@|==)[^/]*$")
_SHELL_SHEBANG = re.compile(r"#![^\n]*\b(?:ba|da|z|k)?sh\b")
# Without a command, these start a shell that reads their standard input.
_LOGIN_PROGRAMS = ("ssh", "sudo", "su", "chroot")


def enter_wrapper(invocation: Invocation, state: ShellState, resolver: PathResolver) -> ShellState:
    """Return the state in which the commands that `invocation` runs start."""
    program = invocation.program
    via = (*state.via, invocation.command.names[-1])
    home = resolver.context.home
    if program.runs_on is RunsOn.LOCAL:
        return replace(state, via=via)
    if program.runs_on is RunsOn.REMOTE:
        return ShellState((home,), {}, home, {}, REMOTE_HOST, via)
    host = REMOTE_HOST
    if program.runs is Runs.IMAGE:
        mounts = _list_mounts(invocation, state, resolver)
        host = Host(is_local=False, is_disposable=True, mounts=mounts)
    cwds = invocation.list_option_values("-w")[-1:] or [_CONTAINER_CWD]
    inner_state = ShellState(tuple(cwds), {}, home, {}, host, via)
    for assignment in invocation.list_option_values("-e"):
        inner_state = apply_assignment(inner_state, assignment)
    return inner_state


def _list_mounts(
    invocation: Invocation, state: ShellState, resolver: PathResolver
) -> tuple[Mount, ...]:
    volumes = [volume.split(":") for volume in invocation.list_option_values("-v")]
    for option in invocation.list_option_values("--mount"):
        settings = dict(item.partition("=")[::2] for item in option.split(","))
        source = settings.get("source") or settings.get("src", "")
        target = settings.get("target") or settings.get("dst") or settings.get("destination", "")
        volumes.append([source, target, "ro" if "readonly" in settings else "rw"])
    mounts = []
    for source, target, *modes in (volume for volume in volumes if len(volume) > 1):
        # A named volume holds data that is not the workspace's.
        is_path = source.startswith(("/", ".", "~")) and state.host.is_local
        local_path = resolver.join_path(state.cwds[0], source) if is_path else UNKNOWN
        mounts.append(Mount(target.rstrip("/"), local_path, is_writable="ro" not in modes))
    return tuple(mounts)


def list_inner_commands(
    invocation: Invocation, state: ShellState, stdin: Input | None, table: ProgramTable
) -> tuple[ShellState, list[InnerCommand]]:
    """Return what `invocation` runs, and `state` with the assignments that precede it."""
    argv = list(invocation.inner_argv)
    runs = invocation.program.runs
    if runs is Runs.SCRIPT and argv:
        return state, [" ".join(argv)]
    if runs is Runs.EACH_INPUT:
        return state, _list_commands_for_input(invocation, stdin)
    if runs is Runs.EACH_LINE:
        lines = stdin.text.splitlines() if stdin and not invocation.operands else []
        return state, [[invocation.name, *line.split()] for line in lines]
    if invocation.name == "uv run" and argv[:1] == ["-"]:
        return state, [["python"]]
    if runs is Runs.IMAGE and argv:
        return state, _list_image_commands(invocation)
    while argv and (ASSIGNMENT.match(argv[0]) or argv[0] == "-"):
        state = apply_assignment(state, argv.pop(0))
    if not argv:
        starts_shell = invocation.name in _LOGIN_PROGRAMS and not invocation.has_role(Role.SCRIPT)
        return state, [["sh"]] if starts_shell and stdin else []
    if invocation.name == "command" and invocation.has_option("-v", "-V"):
        return state, []
    argv[0] = _PACKAGE_VERSION.sub("", argv[0]) if "@" in argv[0] or "==" in argv[0] else argv[0]
    if runs is None and argv[0] not in invocation.program.binaries:
        # Many programs run what follows `--`. That is assumed if it names a declared program.
        is_declared = argv[0] in table.prefixes or argv[0] in table.aliases
        takes_files = invocation.program.operands is not Role.REFERENCE
        if not is_declared or takes_files or invocation.command.names[-1] == "git":
            return state, []
    if " " in argv[0] and len(argv) == 1:
        return state, [argv[0]]
    return state, [argv]


def _list_commands_for_input(invocation: Invocation, stdin: Input | None) -> list[InnerCommand]:
    argv = list(invocation.inner_argv)
    items = stdin.text.split() if stdin and not invocation.has_option("-a") else [UNKNOWN]
    if ":::" in argv:
        items = [word for word in argv[argv.index(":::") :] if word != ":::"]
        argv = argv[: argv.index(":::")]
    items = items or [UNKNOWN]
    is_parallel = invocation.name == "parallel"
    if not argv:
        return [UNKNOWN] if is_parallel else []
    placeholders = invocation.list_option_values("-I", "-J")
    has_default_placeholder = is_parallel or invocation.has_option("-i", "--replace")
    if has_default_placeholder and "{}" in "".join(argv):
        placeholders.append("{}")
    commands = [argv + items]
    if placeholders and placeholders[-1]:
        if len(items) * len(argv) > limits.MAX_SHELL_STEPS:
            raise UnreadableScript("has too many commands to analyze")
        commands = [[word.replace(placeholders[-1], item) for word in argv] for item in items]
    return [" ".join(command) if is_parallel else command for command in commands]


def _list_image_commands(invocation: Invocation) -> list[InnerCommand]:
    image, *arguments = invocation.inner_argv
    if entry_points := invocation.list_option_values("--entrypoint"):
        return [[entry_points[-1], *arguments]] if entry_points[-1] else [arguments or ["true"]]
    if not arguments:
        return []
    # The image of a tool usually has that tool as its entry point.
    tool = re.split("[:@]", posixpath.basename(image))[0].removesuffix("-cli")
    commands: list[InnerCommand] = [] if arguments[0].startswith("-") else [arguments]
    if tool.isascii() and tool not in ("python", "node", "ruby", "php", "perl", "bash"):
        commands.append([tool, *arguments])
    return commands


def is_shell_script(argv: Sequence[str], content: str) -> bool:
    if content.startswith("#!"):
        return bool(_SHELL_SHEBANG.match(content))
    return posixpath.splitext(argv[0])[1] in ("", ".sh", ".bash")
