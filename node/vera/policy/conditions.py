"""The conditions of a rule. See `patterns.py` for the meaning of `is_certain`."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from vera.policy.model import ToolCall
from vera.policy.operation import Access, Command, Location, Operation, PathUse
from vera.policy.patterns import PathPattern, UrlPattern, WordPattern
from vera.policy.sql import SqlKind, classify_query
from vera.policy.unknown import UNKNOWN, is_known
from vera.wire.canonical import Json

_SYSTEM_DIRECTORIES = ("", "/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin")
_MAX_GROUP_CHARS = 4  # A longer name, such as `-help`, is one option.
_DISABLING_VALUES = frozenset(("false", "none", "0", "no", "f"))


class Condition(Protocol):
    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool: ...


def _test_items[T](test: Callable[[T], bool], items: Sequence[T], is_certain: bool) -> bool:
    """Return whether every item passes if `is_certain`, and otherwise whether any does."""
    return bool(items) and (all if is_certain else any)(map(test, items))


@dataclass(frozen=True, slots=True)
class ToolCondition:
    pattern: WordPattern

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        return self.pattern.matches_word(call.tool, is_certain=True)


@dataclass(frozen=True, slots=True)
class CommandCondition:
    """The program, then its first operands. None in `words` stands for any number of operands."""

    program: WordPattern  # File names.
    program_paths: Sequence[str]  # The programs that the rule names with a directory.
    words: Sequence[WordPattern | None]

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        command = operation.command
        if command is None:
            return False
        return self._matches_words(command, is_certain) and self._matches_program(command.names)

    def can_match(self, program_names: Sequence[str], first_operand: str | None) -> bool:
        """`first_operand` is None if it is not known."""
        if not self._matches_program(program_names):
            return False
        if first_operand is None or not self.words or self.words[0] is None:
            return True
        return self.words[0].matches_word(first_operand, is_certain=False)

    def _matches_program(self, names: Sequence[str]) -> bool:
        return any(self.program.matches_word(name, is_certain=True) for name in names)

    def is_intended_program(self, command: Command) -> bool:
        """Return whether `command` is not some other file with a similar name."""
        path = command.argv[0]
        if not self._matches_program(command.names[:1]):
            return False
        return path in self.program_paths or posixpath.dirname(path) in _SYSTEM_DIRECTORIES

    def _matches_words(self, command: Command, is_certain: bool) -> bool:
        operands, ambiguous_indexes = command.operands, command.ambiguous_indexes
        indexes = [0]  # Where the next pattern can match.
        for pattern in self.words:
            if pattern is None:
                indexes = list(range(indexes[0], len(operands) + 1))
            else:
                if ambiguous_indexes:
                    indexes = _apply_ambiguity(indexes, ambiguous_indexes, is_certain)
                indexes = [
                    index + 1
                    for index in indexes
                    if index < len(operands) and pattern.matches_word(operands[index], is_certain)
                ]
            if not indexes:
                return False
        return True


def _apply_ambiguity(
    indexes: list[int], ambiguous_indexes: set[int], is_certain: bool
) -> list[int]:
    """An operand that may be an option's value can be skipped, and proves nothing."""
    if is_certain:
        return [index for index in indexes if index not in ambiguous_indexes]
    reachable = set()
    for index in indexes:
        while index in ambiguous_indexes and index not in reachable:
            reachable.add(index)
            index += 1
        reachable.add(index)
    return sorted(reachable)


@dataclass(frozen=True, slots=True)
class OptionCondition:
    """One of `names` is given, with a value that matches `pattern` if there is one."""

    names: Sequence[str]
    pattern: WordPattern | None
    matches_unknown: bool

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        command = operation.command
        if command is None:
            return False
        values = [value for name in self.names for value in _list_values(command, name)]
        pattern = self.pattern
        # An unknown word can be this option, with any value.
        if self.matches_unknown and any(word.startswith(UNKNOWN) for word in command.operands):
            if not is_certain:
                return True
            values += [UNKNOWN] if pattern else []
        if pattern is None:
            return bool(values) and not (is_certain and any(map(_can_disable_flag, values)))
        # An undeclared option is recorded once without a value, and once with the next word.
        values = list(filter(None, values))
        return _test_items(
            lambda value: pattern.matches_word(value, is_certain), values, is_certain
        )


def _list_values(command: Command, option: str) -> Sequence[str]:
    if option in command.options:
        return command.options[option]
    # A rule's `-rf` is also met by `-fr` and `-r -f`.
    is_group = 2 < len(option) <= _MAX_GROUP_CHARS and option[1:].isalpha()
    if is_group and all(f"-{letter}" in command.options for letter in option[1:]):
        return [""]
    return []


def _can_disable_flag(value: str) -> bool:
    return value.lower() in _DISABLING_VALUES or value.startswith(UNKNOWN)


@dataclass(frozen=True, slots=True)
class Negation:
    condition: Condition

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        return not self.condition.is_met(operation, call, not is_certain)


@dataclass(frozen=True, slots=True)
class Conjunction:
    conditions: Sequence[Condition]

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        return all(condition.is_met(operation, call, is_certain) for condition in self.conditions)


@dataclass(frozen=True, slots=True)
class OperandCondition:
    """The operands from `first_index` on, which the rule's `command` has not named."""

    pattern: WordPattern
    first_index: int

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        operands = operation.command.operands[self.first_index :] if operation.command else []
        return _test_items(
            lambda operand: self.pattern.matches_word(operand, is_certain), operands, is_certain
        )


@dataclass(frozen=True, slots=True)
class TextCondition:
    """An argument or the standard input contains one of `fragments`, which are lowercase."""

    fragments: Sequence[str]

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        if operation.command is None:
            return False
        text = " ".join([*operation.command.argv[1:], operation.command.stdin]).lower()
        return any(fragment in text for fragment in self.fragments)


@dataclass(frozen=True, slots=True)
class VariableCondition:
    name: str
    pattern: WordPattern

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        assigned = operation.command.variables if operation.command else {}
        value = assigned.get(self.name, call.context.variables.get(self.name))
        return value is not None and self.pattern.matches_word(value, is_certain)


@dataclass(frozen=True, slots=True)
class WrapperCondition:
    pattern: WordPattern

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        wrappers = operation.command.via if operation.command else ()
        return any(self.pattern.matches_word(name, is_certain=True) for name in wrappers)


@dataclass(frozen=True, slots=True)
class ProblemCondition:
    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        return operation.problem is not None


@dataclass(frozen=True, slots=True)
class DeclarationCondition:
    is_declared: bool

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        return operation.command is not None and operation.command.is_declared == self.is_declared


@dataclass(frozen=True, slots=True)
class PathCondition:
    accesses: frozenset[Access]
    locations: frozenset[Location] | None
    pattern: PathPattern | None
    excluded_pattern: PathPattern | None

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        if not is_certain:
            return self.find_path(operation, call) is not None
        uses = [use for use in operation.paths if use.access is not Access.REFERENCE]
        return _test_items(lambda use: self._matches_use(use, call, is_certain), uses, is_certain)

    def find_path(self, operation: Operation, call: ToolCall) -> PathUse | None:
        for use in operation.paths:
            if use.access in self.accesses and self._matches_use(use, call, is_certain=False):
                return use
        return None

    def _matches_use(self, use: PathUse, call: ToolCall, is_certain: bool) -> bool:
        if use.access not in self.accesses:
            return False
        if is_certain and UNKNOWN in use.path:
            return False
        if self.locations is not None and use.location not in self.locations:
            # An unknown path is not denied as protected, so that a council can approve it.
            can_be_anywhere = use.location is Location.UNKNOWN and not is_certain
            if not can_be_anywhere or self.locations == {Location.PROTECTED}:
                return False
        if self.pattern and not self.pattern.matches_path(use, call.context, is_certain):
            return False
        excluded = self.excluded_pattern
        return not (excluded and excluded.matches_path(use, call.context, not is_certain))


@dataclass(frozen=True, slots=True)
class UrlCondition:
    pattern: UrlPattern

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        return _test_items(
            lambda url: self.pattern.matches_url(url, is_certain), operation.urls, is_certain
        )


@dataclass(frozen=True, slots=True)
class SqlCondition:
    kinds: frozenset[SqlKind]

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        if is_certain and not all(is_known(query.text) for query in operation.queries):
            return False
        kinds = [kind for query in operation.queries for kind in classify_query(query)]
        if not is_certain and SqlKind.UNKNOWN in kinds:
            return True
        return _test_items(self.kinds.__contains__, kinds, is_certain)


@dataclass(frozen=True, slots=True)
class ArgumentCondition:
    """A tool's argument, or each element of it, passes `test`. Dots in `name` enter objects."""

    name: str
    test: Callable[[Json, ToolCall, bool], bool]

    def is_met(self, operation: Operation, call: ToolCall, is_certain: bool) -> bool:
        if self.name in call.arguments:
            values = _flatten_lists([call.arguments[self.name]])
        else:
            values = [dict(call.arguments)]
            for key in self.name.split("."):
                values = _flatten_lists(
                    item[key] for item in values if type(item) is dict and key in item
                )
        return _test_items(lambda value: self.test(value, call, is_certain), values, is_certain)


def _flatten_lists(values: Iterable[Json]) -> list[Json]:
    return [item for value in values for item in (value if type(value) is list else [value])]
