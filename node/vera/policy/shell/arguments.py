"""Divides a command's arguments into options, operands and the command that it runs."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field

from vera.policy.operation import Command
from vera.policy.shell.programs import Program, ProgramTable, Role, Runs, get_builtin_programs
from vera.policy.unknown import UNKNOWN

_UNDECLARED_PROGRAM = Program()


@dataclass(slots=True)
class Invocation:
    command: Command
    name: str  # The program's name with its declared subcommands, such as `docker exec`.
    program: Program
    option_values: list[tuple[Role, str]] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)  # Those after the declared subcommands.
    inner_argv: Sequence[str] = ()
    # The command again, if what was taken for its inner program may be an option's value.
    alternative_argv: Sequence[str] = ()

    def has_option(self, *names: str) -> bool:
        return not self.command.options.keys().isdisjoint(names)

    def list_option_values(self, *names: str) -> list[str]:
        options = self.command.options
        return list(dict.fromkeys(value for name in names for value in options.get(name, ())))

    def has_role(self, *roles: Role) -> bool:
        return any(role in roles for role, _ in self.option_values)

    def list_arguments(self) -> list[tuple[Role, str]]:
        """Return each option value and each operand, with its role."""
        program = self.program
        role = program.operands
        if program.in_place and self.has_option(*program.in_place):
            role = Role.WRITE
        operands = list(filter(None, self.operands))
        roles = [role] * len(operands)
        if program.last_operand and len(operands) > 1:
            roles[-1] = program.last_operand
        if program.first_operand and operands and not self.has_role(Role.PATTERN):
            roles[0] = program.first_operand
        return [*self.option_values, *zip(roles, operands, strict=True)]


def parse_invocation(argv: Sequence[str], table: ProgramTable) -> Invocation:
    written_name = posixpath.basename(argv[0]).lower()
    name = _get_canonical_name(written_name, table)
    command = Command(argv, [name] if name == written_name else [written_name, name])
    command.is_declared = name in get_builtin_programs().prefixes
    invocation = Invocation(command, name, table.programs.get(name, _UNDECLARED_PROGRAM))
    _ArgumentParser(invocation, table).parse_arguments()
    return invocation


def _get_canonical_name(name: str, table: ProgramTable) -> str:
    if name not in table.prefixes and name not in table.aliases:
        unversioned_name = name.removesuffix(".exe").rstrip("0123456789.")
        is_declared = unversioned_name in table.prefixes or unversioned_name in table.aliases
        # `k6` is not a version of `k`.
        if is_declared and len(unversioned_name) > 2:
            name = unversioned_name
    return table.aliases.get(name, name)


class _ArgumentParser:
    def __init__(self, invocation: Invocation, table: ProgramTable) -> None:
        self._invocation = invocation
        self._command = invocation.command
        self._table = table
        self._index = 1
        # The previous argument, if it is an undeclared option that could take the next one.
        self._open_option: str | None = None

    def parse_arguments(self) -> None:
        argv = self._command.argv
        are_options_ended = False
        while self._index < len(argv):
            argument = argv[self._index]
            self._index += 1
            open_option, self._open_option = self._open_option, None
            if are_options_ended or not argument.startswith("-") or argument == "-":
                if not self._read_operand(argument, open_option):
                    return
            elif self._invocation.name == "python" and argument.startswith("-m"):
                module = [argument[2:]] if argument != "-m" else []
                self._invocation.inner_argv = [*module, *argv[self._index :]]
                return
            elif argument == "--":
                are_options_ended = True
                self._add_option(argument, "")
                if not self._invocation.program.runs:
                    self._invocation.inner_argv = argv[self._index :]
            elif argument.startswith("--") or self._is_declared(argument.partition("=")[0]):
                self._read_long_option(argument)
            else:
                self._read_short_options(argument)

    def _is_declared(self, option: str) -> bool:
        program = self._invocation.program
        return option in program.option_roles or option in program.flags

    def _read_operand(self, operand: str, open_option: str | None) -> bool:
        """Return False if `operand` starts the command that the program runs."""
        invocation = self._invocation
        program = invocation.program
        name = f"{invocation.name} {operand}"
        is_subcommand = name in self._table.prefixes
        if not is_subcommand and self._is_inner_command_next():
            argv = self._command.argv
            invocation.inner_argv = argv[self._index - 1 :]
            is_program = operand in self._table.prefixes or operand in self._table.aliases
            if open_option and open_option.startswith("--") and not is_program:
                invocation.alternative_argv = [*argv[: self._index - 2], *argv[self._index :]]
            return False
        if open_option:
            self._command.ambiguous_indexes.add(len(self._command.operands))
            self._add_option(open_option, operand)
        self._command.operands.append(operand)
        if program.binaries and not invocation.operands and operand in program.binaries:
            invocation.inner_argv = self._command.argv[self._index - 1 :]
        # Only operands that may be the values of options can precede a subcommand.
        if is_subcommand and len(invocation.operands) <= len(self._command.ambiguous_indexes):
            invocation.name = name
            invocation.program = self._table.programs.get(name, program)
            invocation.operands.clear()
        else:
            invocation.operands.append(operand)
        return True

    def _is_inner_command_next(self) -> bool:
        invocation = self._invocation
        program = invocation.program
        if program.runs is Runs.CODE_FILE and invocation.has_role(Role.CODE):
            return False
        if program.runs in (None, Runs.EACH_LINE):
            return False
        return len(invocation.operands) >= program.runs_after

    def _read_long_option(self, argument: str) -> None:
        option, separator, value = argument.partition("=")
        if separator or option in self._invocation.program.option_roles:
            self._add_value(option, value if separator else self._take_argument())
        else:
            self._add_flag(option)
            if option.startswith("--no-"):
                self._add_option("--" + option.removeprefix("--no-"), "false")

    def _read_short_options(self, argument: str) -> None:
        """Read `-abc` as three options, and also as one, as Go programs do."""
        name, separator, value = argument.partition("=")
        for index, letter in enumerate(name[1:], start=2):
            option = f"-{letter}"
            if option in self._invocation.program.option_roles:
                self._add_value(option, argument[index:] or self._take_argument())
                self._open_option = None
                return
            self._add_flag(option)
            if option in self._invocation.program.attached_options:
                self._open_option = None
                return
        if separator:
            self._add_value(name, value)
            self._open_option = None
        elif len(name) > 2:
            self._add_option(name, "")
            if not self._is_declared(name[:2]) and len(name) > 3:
                self._add_option(name[:2], name[2:])

    def _take_argument(self) -> str:
        self._index += 1
        argv = self._command.argv
        return argv[self._index - 1] if self._index <= len(argv) else ""

    def _add_flag(self, option: str) -> None:
        self._add_option(option, "")
        self._open_option = None if option in self._invocation.program.flags else option

    def _add_value(self, option: str, value: str) -> None:
        # An empty string would be taken for an option without a value.
        self._add_option(option, value or UNKNOWN)
        role = self._invocation.program.option_roles.get(option, Role.REFERENCE)
        self._invocation.option_values.append((role, value))

    def _add_option(self, option: str, value: str) -> None:
        for name in self._invocation.program.synonyms.get(option, (option,)):
            self._command.options.setdefault(name, []).append(value)
