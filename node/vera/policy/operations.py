"""Lists the operations of a call: the commands of a shell line, or the files and SQL of a tool."""

import posixpath

from vera import limits
from vera.policy.model import SHELL_TOOL, CallContext, ToolCall
from vera.policy.operation import Command, Operation
from vera.policy.paths import PathResolver
from vera.policy.shell.control_flow import ScriptAnalyzer
from vera.policy.shell.programs import ProgramTable, get_builtin_programs
from vera.policy.shell.state import Input, ShellState
from vera.policy.shell.syntax import UnreadableScript
from vera.policy.tool_calls import describe_tool_call
from vera.policy.unknown import UNKNOWN, is_known

_DIRECTORY_ARGUMENTS = ("cwd", "workdir", "directory", "working_directory")


def list_operations(call: ToolCall, programs: ProgramTable, is_shell_tool: bool) -> list[Operation]:
    """Return at least one operation. `is_shell_tool` says that `command` holds a shell line."""
    resolver = PathResolver(call.context)
    if call.argv is None and not is_shell_tool:
        return [describe_tool_call(call, resolver)]
    script_analyzer = ScriptAnalyzer(programs, resolver)
    state = _create_initial_state(call, resolver)
    if call.argv is not None:
        try:
            # The command inherits its caller's standard input, which can hold anything.
            script_analyzer.commands.analyze_command(call.argv, state, Input(UNKNOWN, is_pipe=True))
        except UnreadableScript, RecursionError:
            script_analyzer.commands.add_problem(call.argv, "the command is too large to analyze")
        return script_analyzer.commands.operations
    script = call.arguments.get("command")
    if not isinstance(script, str):
        return [Operation(problem="the argument `command` is not a string", source=[call.tool])]
    if len(script) > limits.MAX_SHELL_CHARS:
        problem = f"the script is longer than {limits.MAX_SHELL_CHARS:,} characters"
        return [Operation(problem=problem, source=[script])]
    return script_analyzer.list_operations(script, state) or [Operation(source=[script])]


def list_named_paths(call: ToolCall) -> list[str]:
    """Return the absolute paths that the call may read, run or change, with its programs."""
    resolver = PathResolver(call.context)
    paths = []
    for operation in list_operations(call, get_builtin_programs(), call.tool == SHELL_TOOL):
        paths += [use.path for use in operation.paths if is_known(use.path)]
        command = operation.command
        if command and "/" in command.argv[0]:
            paths += [resolver.join_path(cwd, command.argv[0]) for cwd in command.cwds]
        elif command:
            paths += _find_program(command, call.context)
    return list(dict.fromkeys(posixpath.normpath(path) for path in paths if path.startswith("/")))


def _find_program(command: Command, context: CallContext) -> list[str]:
    """Return the first file in `PATH` that has the program's name, if there is one."""
    for directory in context.variables.get("PATH", "").split(":"):
        path = posixpath.join(context.cwd, directory, command.argv[0])
        if directory and context.file_system.exists(path):
            return [path]
    return []


def _create_initial_state(call: ToolCall, resolver: PathResolver) -> ShellState:
    context = call.context
    cwd = context.cwd
    for name in _DIRECTORY_ARGUMENTS:
        if isinstance(call.arguments.get(name), str):
            cwd = resolver.join_path(context.cwd, call.arguments[name])
    return ShellState((cwd,), {}, context.home, context.variables)
