"""Turns one command into operations: its own, and those of each command that it runs.

`programs.toml` describes most programs. What it cannot express is in `file_commands.py` (files),
`wrappers.py` (inner commands), `outputs.py` (output), `find.py` and `git.py`.
"""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from vera import limits
from vera.policy.operation import Access, Operation, Query
from vera.policy.paths import REMOTE_HOST, PathResolver
from vera.policy.shell import wrappers
from vera.policy.shell.arguments import Invocation, parse_invocation
from vera.policy.shell.file_commands import Arguments, is_remote_path, list_file_arguments
from vera.policy.shell.find import parse_fd, parse_find
from vera.policy.shell.git import list_configured_commands, normalize_git
from vera.policy.shell.inline_code import list_code_arguments
from vera.policy.shell.line_files import PIPE_FILE_PREFIX, LineFiles
from vera.policy.shell.outputs import predict_output
from vera.policy.shell.patches import list_patch_arguments
from vera.policy.shell.programs import Output, ProgramTable, Role, Runs
from vera.policy.shell.state import Input, Outcome, ShellState
from vera.policy.shell.syntax import UnreadableScript
from vera.policy.unknown import DOWNLOADED, UNKNOWN, UnquotedPattern, is_known

type AnalyzeScript = Callable[[str, ShellState, Input | None], Outcome]

_ACCESS_BY_ROLE = {
    Role.READ: Access.READ,
    Role.SQL_FILE: Access.READ,
    Role.WRITE: Access.WRITE,
    Role.DELETE: Access.DELETE,
    Role.REFERENCE: Access.REFERENCE,
    Role.DIRECTORY: Access.REFERENCE,
}
_SQL_ROLES = (Role.SQL, Role.SQL_FILE)
_STDIN_PATHS = ("-", "/dev/stdin")


class CommandAnalyzer:
    def __init__(
        self, programs: ProgramTable, resolver: PathResolver, analyze_script: AnalyzeScript
    ) -> None:
        self.operations: list[Operation] = []
        self.files = LineFiles(resolver)
        self._programs = programs
        self._resolver = resolver
        self._analyze_script = analyze_script
        self._has_changed_branch = False
        self._remaining_words = limits.MAX_SHELL_WORDS

    def add_problem(self, source: Sequence[str], problem: str) -> None:
        self.operations.append(Operation(problem=problem, source=source))

    def add_redirections(
        self, paths: Iterable[str], access: Access, state: ShellState, content: str
    ) -> None:
        for path in paths:
            if uses := self.files.locate_path(path, access, state):
                operator = "<" if access is Access.READ else ">"
                self.operations.append(Operation(paths=uses, source=[operator, path]))
            if access is Access.WRITE:
                self.files.append_content(path, state, content)

    def analyze_command(self, argv: Sequence[str], state: ShellState, stdin: Input | None) -> str:
        """Add the operations of `argv`, and return what it prints."""
        self._remaining_words -= len(argv)
        if len(self.operations) > limits.MAX_SHELL_STEPS or self._remaining_words < 0:
            raise UnreadableScript("has too many commands to analyze")
        is_pattern = isinstance(argv[0], UnquotedPattern) and argv[0] != "["
        if is_pattern or not is_known(posixpath.basename(argv[0])):
            self.add_problem(argv, "the program's name is computed when the command runs")
            return UNKNOWN
        if "/" in argv[0]:
            self._analyze_written_file(argv, state, is_shell=True)
        invocation = parse_invocation(argv, self._programs)
        command = invocation.command
        command.variables = state.variables
        command.via = state.via
        command.cwds = state.cwds
        command.stdin = stdin.text if stdin else ""
        operation = Operation(command)
        self.operations.append(operation)
        if invocation.name in ("find", "fd"):
            return self._analyze_search(invocation, operation, state)

        outer_state = state
        state = self._enter_directories(invocation, state)
        arguments = list_file_arguments(
            invocation, lambda path: self.files.is_directory(path, state)
        )
        if invocation.command.names[-1] == "git":
            arguments += self._normalize_git(invocation, state)
        input_text = self._read_input(invocation, arguments, state)
        if invocation.program.applies_patch:
            patch = "\n".join([input_text, *invocation.operands])
            arguments += list_patch_arguments(patch)
            # This is an agent's editing tool, so it may not change files that no rule has seen.
            if invocation.name.startswith("apply") and not is_known(patch):
                operation.problem = "the files that the patch changes cannot be determined"
        self._add_arguments(invocation, operation, arguments, state)
        if invocation.alternative_argv:
            self.analyze_command(invocation.alternative_argv, outer_state, stdin)
        if invocation.program.runs or invocation.inner_argv:
            output = self._analyze_inner_command(invocation, operation, state, stdin)
            if invocation.program.runs and invocation.name != "command":
                return output
        if stdin and _reads_sql_from_input(invocation):
            operation.queries.append(Query(stdin.text, invocation.program.sql_dialect))
        self.files.record_command(invocation, arguments, state, input_text)
        return predict_output(invocation, input_text, state.cwds[0], self._resolver.context)

    def _enter_directories(self, invocation: Invocation, state: ShellState) -> ShellState:
        for role, directory in invocation.option_values:
            if role is Role.DIRECTORY:
                cwds = [self._resolver.join_path(cwd, directory) for cwd in state.cwds]
                state = replace(state, cwds=tuple(cwds))
        return state

    def _normalize_git(self, invocation: Invocation, state: ShellState) -> Arguments:
        self._has_changed_branch |= invocation.name in ("git checkout", "git switch")
        branch = None
        if invocation.name == "git push" and not self._has_changed_branch:
            branch = self._resolver.context.file_system.get_git_branch(state.cwds[0])
        normalize_git(invocation, branch or UNKNOWN, lambda path: self.files.exists(path, state))
        return [(Role.SCRIPT, script) for script in list_configured_commands(invocation)]

    def _add_arguments(
        self, invocation: Invocation, operation: Operation, arguments: Arguments, state: ShellState
    ) -> None:
        dialect = invocation.program.sql_dialect
        for role, value in arguments:
            if role is Role.DATA and "@" in value:
                role, value = Role.READ, value.partition("@")[2]
            if role in _ACCESS_BY_ROLE:
                self._add_path(invocation, operation, value, _ACCESS_BY_ROLE[role], state)
            if role is Role.SQL:
                operation.queries.append(Query(value, dialect))
            elif role is Role.SQL_FILE and value not in _STDIN_PATHS:
                operation.queries.append(Query(self.files.read_content([value], state), dialect))
            elif role is Role.SCRIPT:
                self._analyze_script(
                    value, wrappers.enter_wrapper(invocation, state, self._resolver), None
                )
            elif role is Role.CODE:
                self._analyze_code(invocation, operation, value, state)

    def _add_path(
        self,
        invocation: Invocation,
        operation: Operation,
        path: str,
        access: Access,
        state: ShellState,
    ) -> None:
        if not path or path == "-":
            return
        if access is not Access.DELETE and "://" in path and not path.startswith("file://"):
            operation.urls.append(path)
            return
        if access is Access.REFERENCE and invocation.program.output is Output.DOWNLOAD:
            operation.urls.append(path)  # curl accepts a URL without a scheme.
        if path.startswith("file://"):
            path, access = path.removeprefix("file://"), Access.READ
        elif is_remote_path(invocation, path):
            path = path.partition(":")[2]
            state = replace(state, host=REMOTE_HOST, cwds=(self._resolver.context.home,))
        elif access is Access.REFERENCE:
            # As in `name=PATH`, `@PATH` and the mount `PATH:/data`.
            path = path.rpartition("=")[2].removeprefix("@").partition(":")[0] or path
        operation.paths += self.files.locate_path(path, access, state)

    def _analyze_code(
        self, invocation: Invocation, operation: Operation, code: str, state: ShellState
    ) -> None:
        if DOWNLOADED in code or code == UNKNOWN:
            operation.problem = "the code that it runs is computed or downloaded"
        self._add_arguments(
            invocation, operation, list_code_arguments(code, invocation.name), state
        )

    def _analyze_search(
        self, invocation: Invocation, operation: Operation, state: ShellState
    ) -> str:
        parse_search = parse_find if invocation.name == "find" else parse_fd
        search = parse_search(invocation.command.argv)
        arguments = [(Role.REFERENCE, root) for root in search.roots]
        arguments += [(Role.WRITE, path) for path in search.output_files]
        if search.deletes:
            arguments += [(Role.DELETE, result) for result in search.results]
        self._add_arguments(invocation, operation, arguments, state)
        inner_state = replace(state, via=(*state.via, invocation.name))
        for argv in filter(None, search.commands):
            for result in search.results:
                self.analyze_command(
                    [word.replace("{}", result) for word in argv], inner_state, None
                )
        if search.commands or invocation.has_option("-printf", "-ls"):
            return UNKNOWN
        return "".join(f"{result}\n" for result in search.results)

    def _analyze_inner_command(
        self, invocation: Invocation, operation: Operation, state: ShellState, stdin: Input | None
    ) -> str:
        state = wrappers.enter_wrapper(invocation, state, self._resolver)
        runs = invocation.program.runs
        if runs in (Runs.SHELL_FILE, Runs.CODE_FILE):
            return self._analyze_interpreter(invocation, operation, state, stdin)
        if invocation.name == "eval":
            operation.problem = "eval runs text that is computed"
        output = UNKNOWN
        state, inner_commands = wrappers.list_inner_commands(
            invocation, state, stdin, self._programs
        )
        for inner in inner_commands:
            inner_stdin = None if runs in (Runs.EACH_INPUT, Runs.EACH_LINE) else stdin
            if isinstance(inner, str):
                output = self._analyze_script(inner, state, inner_stdin).output
            else:
                output = self.analyze_command(inner, state, inner_stdin)
        return UNKNOWN if runs is Runs.EACH_INPUT else output

    def _analyze_interpreter(
        self, invocation: Invocation, operation: Operation, state: ShellState, stdin: Input | None
    ) -> str:
        is_shell = invocation.program.runs is Runs.SHELL_FILE
        argv = invocation.inner_argv
        if invocation.has_role(Role.CODE) or (is_shell and invocation.has_option("-n")):
            return UNKNOWN
        if is_shell and invocation.has_option("-c"):
            script, *arguments = argv or [UNKNOWN]
            state = state.with_arguments(arguments[1:])
            state = state.with_variables({"0": arguments[0] if arguments else UNKNOWN})
            return self._analyze_script(script, state, stdin).output
        if argv and argv[0] not in _STDIN_PATHS and not (is_shell and invocation.has_option("-s")):
            self._add_path(invocation, operation, argv[0], Access.REFERENCE, state)
            if argv[0].startswith(PIPE_FILE_PREFIX):
                operation.problem = "it runs the output of another command"
            elif "/" not in argv[0]:
                self._analyze_written_file(argv, state, is_shell=is_shell)
            return self.analyze_command(argv, state, stdin)
        if stdin is None or invocation.has_option("--version", "-V", "--help"):
            return UNKNOWN
        if not is_shell:
            self._analyze_code(invocation, operation, stdin.text, state)
            return UNKNOWN
        if stdin.is_pipe:
            operation.problem = "it pipes text into a shell"
        return self._analyze_script(stdin.text, state, None).output

    def _analyze_written_file(self, argv: Sequence[str], state: ShellState, is_shell: bool) -> None:
        """Analyze the script `argv[0]` if an earlier command of the line has written it."""
        content = self.files.take_script(argv[0], state)
        is_readable = is_shell and not content.startswith(UNKNOWN)
        if DOWNLOADED in content or "://" in argv[0]:
            self.add_problem(argv, "it runs a download")
        elif is_readable and wrappers.is_shell_script(argv, content):
            self._analyze_script(content, state.with_arguments(list(argv[1:])), None)

    def _read_input(self, invocation: Invocation, arguments: Arguments, state: ShellState) -> str:
        """Return the content of the files that the command reads, or else its standard input."""
        paths = [path for role, path in arguments if role is Role.READ and path != "-"]
        return self.files.read_content(paths, state) if paths else invocation.command.stdin


def _reads_sql_from_input(invocation: Invocation) -> bool:
    if not invocation.program.sql_dialect:
        return False
    sources = [value for role, value in invocation.list_arguments() if role in _SQL_ROLES]
    return not sources or invocation.has_option("-cmd") or any(map(_STDIN_PATHS.count, sources))
