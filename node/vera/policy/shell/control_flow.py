"""Follows every path through a script, and passes each command to a `CommandAnalyzer`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from vera import limits
from vera.policy.operation import Access, Operation
from vera.policy.paths import PathResolver
from vera.policy.shell import syntax
from vera.policy.shell.analyzer import CommandAnalyzer
from vera.policy.shell.builtins import (
    ASSIGNMENT,
    DECLARATION_BUILTINS,
    apply_assignment,
    apply_builtin,
)
from vera.policy.shell.expansion import WordExpander
from vera.policy.shell.parser import parse_script
from vera.policy.shell.programs import ProgramTable
from vera.policy.shell.source import SourceReader
from vera.policy.shell.state import Input, Outcome, ShellState, merge_states
from vera.policy.shell.syntax import RedirectKind, Statement, UnreadableScript
from vera.policy.unknown import UNKNOWN

_SEPARATOR = re.compile(r"[;\n]|&&|\|\|")
_DESCRIPTOR = re.compile(r"[0-9]*-?")


class ScriptAnalyzer:
    def __init__(self, programs: ProgramTable, resolver: PathResolver) -> None:
        self.commands = CommandAnalyzer(programs, resolver, self.analyze_script)
        self._resolver = resolver
        self._reader = SourceReader()
        self._expander = WordExpander(self._analyze_substitution)
        self._functions: dict[str, list[Statement]] = {}
        self._uncalled_functions: set[str] = set()
        self._last_state: ShellState | None = None
        self._traps: list[list[str]] = []
        self._active_functions: set[str] = set()
        self._remaining_steps = limits.MAX_SHELL_STEPS

    def list_operations(self, script: str, state: ShellState) -> list[Operation]:
        state = self.analyze_script(script, state, None).state or self._last_state or state
        # A trap usually runs at the end, with the variables that were assigned after it was set.
        try:
            for argv in list(self._traps):
                self.commands.analyze_command(argv, state, None)
        except UnreadableScript as error:
            self.commands.add_problem([script], f"the script {error}")
        # A function can outlive this line, or be called by a name that is computed.
        for name in sorted(self._uncalled_functions):
            self.analyze_script(f"{name} {UNKNOWN}", state, None)
        return self.commands.operations

    def analyze_script(self, script: str, state: ShellState, stdin: Input | None) -> Outcome:
        statement = None
        try:
            statement = parse_script(script, self._reader)
            return self._analyze_statement(statement, state, stdin)
        except UnreadableScript as error:
            problem = f"the script {error}"
        except RecursionError:
            problem = "the script is nested too deep to analyze"
        self.commands.add_problem([script], problem)
        if statement is None:
            self._analyze_fragments(script, state)
        return Outcome(state, state, UNKNOWN)

    def _analyze_fragments(self, script: str, state: ShellState) -> None:
        """Analyze the parts of an invalid script that parse, so that a denial still applies."""
        for fragment in _SEPARATOR.split(script)[: limits.MAX_SHELL_FRAGMENTS]:
            with suppress(UnreadableScript, RecursionError):
                statement = parse_script(fragment, self._reader)
                state = self._analyze_statement(statement, state, None).state or state

    def _analyze_statement(
        self, statement: Statement, state: ShellState, stdin: Input | None
    ) -> Outcome:
        self._remaining_steps -= 1
        if self._remaining_steps < 0:
            raise UnreadableScript("has too many commands to analyze")
        match statement:
            case syntax.SimpleCommand():
                return self._analyze_simple_command(statement, state, stdin)
            case syntax.Pipeline():
                for stage in statement.stages:
                    stdin = Input(self._analyze_statement(stage, state, stdin).output, is_pipe=True)
                return Outcome(state, state, stdin.text if stdin else "")
            case syntax.AndOrList():
                return self._analyze_list(statement, state, stdin)
            case syntax.Block():
                return self._analyze_block(statement.statements, state, stdin)
            case syntax.Subshell():
                return Outcome(
                    state, state, self._analyze_statement(statement.body, state, stdin).output
                )
            case syntax.Negated():
                outcome = self._analyze_statement(statement.body, state, stdin)
                return Outcome(outcome.failure, outcome.success, outcome.output)
            case syntax.Branches():
                return self._analyze_branches(statement, state, stdin)
            case syntax.Loop():
                return self._analyze_loop(statement, state, stdin)
            case syntax.Redirected():
                stdin, targets = self._open_redirects(statement.redirects, state, stdin)
                outcome = self._analyze_statement(statement.body, state, stdin)
                self.commands.add_redirections(targets, Access.WRITE, state, outcome.output)
                return outcome
            case syntax.FunctionDefinition():
                self._functions.setdefault(statement.name, []).append(statement.body)
                self._uncalled_functions.add(statement.name)
                return Outcome(state, state)
            case syntax.Test():
                self._expander.expand_text(statement.word, state)
                return Outcome(state, state)

    def _analyze_block(
        self, statements: Sequence[Statement], state: ShellState, stdin: Input | None
    ) -> Outcome:
        outcome = Outcome(state, state)
        output = ""
        for statement in statements:
            # Statements after `exit` are still analyzed.
            state = outcome.state or state
            outcome = self._analyze_statement(statement, state, stdin)
            output = _join_outputs(output, outcome.output)
        # If the block ends with `exit`, only a trap can see its state.
        self._last_state = outcome.state or state
        return outcome._replace(output=output)

    def _analyze_list(
        self, chain: syntax.AndOrList, state: ShellState, stdin: Input | None
    ) -> Outcome:
        success, failure, output = self._analyze_statement(chain.first, state, stdin)
        for operator, statement in chain.rest:
            if operator == "&&":
                outcome = self._analyze_statement(statement, success or failure or state, stdin)
                success, failure = outcome.success, merge_states(failure, outcome.failure)
            else:
                outcome = self._analyze_statement(statement, failure or success or state, stdin)
                success, failure = merge_states(success, outcome.success), outcome.failure
            output = _join_outputs(output, outcome.output)
        return Outcome(success, failure, output)

    def _analyze_branches(
        self, choice: syntax.Branches, state: ShellState, stdin: Input | None
    ) -> Outcome:
        final_state = None if choice.is_exhaustive else state
        for branch in choice.branches:
            # A branch of `case` can fall through to the next one.
            initial_state = state if choice.is_exhaustive else final_state or state
            outcome = self._analyze_statement(branch, initial_state, stdin)
            final_state = merge_states(final_state, outcome.state)
        return Outcome(final_state, final_state, UNKNOWN)

    def _analyze_loop(self, loop: syntax.Loop, state: ShellState, stdin: Input | None) -> Outcome:
        iterations: list[dict[str, str]] = [{}]
        if loop.variable:
            values = self._expander.expand_words(loop.values, state) or [UNKNOWN]
            iterations = [{loop.variable: value} for value in dict.fromkeys(values)]
        # One iteration can change what the next one does, so repeat until nothing new is possible.
        while True:
            initial_state = state
            for variables in iterations:
                outcome = self._analyze_statement(loop.body, state.with_variables(variables), stdin)
                state = state.merge(outcome.state)
            if state.cwds != initial_state.cwds:
                state = replace(state, cwds=(UNKNOWN,))
            if not _has_changed(initial_state, state):
                return Outcome(state, state, UNKNOWN)

    def _analyze_substitution(self, substitution: syntax.Substitution, state: ShellState) -> str:
        # It can read the standard input of the command around it, which is not known here.
        output = self._analyze_statement(
            substitution.body, state, Input(UNKNOWN, is_pipe=True)
        ).output
        if substitution.is_file:
            return self.commands.files.create_pipe_file(output)
        return output.rstrip("\n")

    def _open_redirects(
        self, redirects: Sequence[syntax.Redirect], state: ShellState, stdin: Input | None
    ) -> tuple[Input | None, list[str]]:
        """Return the standard input after `redirects`, and the files that they write."""
        targets = []
        for redirect in redirects:
            if redirect.kind is RedirectKind.INPUT_TEXT:
                stdin = Input(self._expander.expand_text(redirect.target, state))
                continue
            paths = self._expander.expand_words([redirect.target], state)
            if redirect.kind is RedirectKind.READ_FILE:
                self.commands.add_redirections(paths, Access.READ, state, "")
                stdin = Input(self.commands.files.read_content(paths, state))
            elif redirect.kind is RedirectKind.WRITE_FILE:
                targets += paths
            else:
                targets += [path for path in paths if not _DESCRIPTOR.fullmatch(path)]
        return stdin, targets

    def _analyze_simple_command(
        self, command: syntax.SimpleCommand, state: ShellState, stdin: Input | None
    ) -> Outcome:
        command_state = state
        words = command.words
        while words and _is_assignment(words[0]):
            assignment = self._expander.expand_text(words[0], command_state)
            command_state = apply_assignment(command_state, assignment)
            words = words[1:]
        argv = self._expand_arguments(words, state)
        targets: list[str] = []
        if command.redirects:
            stdin, targets = self._open_redirects(command.redirects, state, stdin)
        if argv:
            outcome = self._analyze_argv(argv, state, command_state, stdin)
        else:
            outcome = Outcome(command_state, command_state, UNKNOWN if stdin else "")
        if targets:
            self.commands.add_redirections(targets, Access.WRITE, state, outcome.output)
        return outcome

    def _expand_arguments(self, words: Sequence[syntax.Word], state: ShellState) -> list[str]:
        if words and isinstance(words[0], str) and words[0] in DECLARATION_BUILTINS:
            return [self._expander.expand_text(word, state) for word in words]
        return self._expander.expand_words(words, state)

    def _analyze_argv(
        self, argv: list[str], state: ShellState, command_state: ShellState, stdin: Input | None
    ) -> Outcome:
        """`command_state` is `state` with the assignments that precede the command."""
        if argv[0] == "trap":
            self._traps.append(argv)
            return Outcome(state, state)
        # Even a function's name is analyzed as a program, because its definition may not have run.
        output = self.commands.analyze_command(argv, command_state, stdin)
        if argv[0] in self._functions:
            return self._analyze_function_call(argv, command_state, stdin)
        return apply_builtin(argv, state, stdin, self._resolver) or Outcome(state, state, output)

    def _analyze_function_call(
        self, argv: list[str], state: ShellState, stdin: Input | None
    ) -> Outcome:
        name, *arguments = argv
        if name in self._active_functions:
            raise UnreadableScript("has a recursive function")
        self._uncalled_functions.discard(name)
        self._active_functions.add(name)
        final_state = state
        for body in list(self._functions[name]):
            outcome = self._analyze_statement(body, state.with_arguments(arguments), stdin)
            final_state = final_state.merge(outcome.state)
        self._active_functions.remove(name)
        return Outcome(final_state, final_state, UNKNOWN)


def _join_outputs(first: str, second: str) -> str:
    return first + second if len(first) + len(second) <= limits.MAX_SHELL_CHARS else UNKNOWN


def _is_assignment(word: syntax.Word) -> bool:
    if isinstance(word, str):
        return "=" in word and bool(ASSIGNMENT.match(word))
    first_part = word[0]
    if not isinstance(first_part, syntax.Text) or first_part.is_quoted:
        return False
    return bool(ASSIGNMENT.match(first_part.text))


def _has_changed(earlier: ShellState, later: ShellState) -> bool:
    """Return whether `later` has lost something that `earlier` knew."""
    if earlier.cwds != later.cwds:
        return True
    return any(later.variables[name] != value for name, value in earlier.variables.items())
