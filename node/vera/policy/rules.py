"""The rules of a policy, indexed so that an operation is tested against few of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from vera.policy.model import Allow, Deny, PolicyDecision, ToolCall
lazy from vera.policy.conditions import (
    CommandCondition,
    Condition,
    PathCondition,
    ProblemCondition,
    SqlCondition,
    UrlCondition,
    VariableCondition,
    WrapperCondition,
)
lazy from vera.policy.operation import Command, Operation
lazy from vera.policy.patterns import WordPattern
lazy from vera.policy.shell.programs import ProgramTable
lazy from vera.policy.unknown import is_pattern

# The rules that can match are cached for each program and subcommand, unless a name is very long.
_SELECTION_CACHE_SIZE = 2_048
_MAX_KEY_CHARS = 200
_HARMLESS_VARIABLES = {"OLDPWD", "CI", "NODE_ENV", "LANG", "LC_ALL", "TZ", "NO_COLOR"}
_UNLISTED_TOOL = Deny(None, "the gate's configuration has no rule for this tool")


@dataclass(frozen=True, slots=True)
class PolicyRule:
    """Gives `decision` for an operation that meets all of `conditions`."""

    decision: PolicyDecision
    conditions: Sequence[Condition] = ()
    tool: WordPattern | None = None
    is_builtin: bool = False
    is_required: bool = False  # It is in a pack that every policy has.

    def find_condition[T](self, condition_class: type[T]) -> T | None:
        return next((item for item in self.conditions if isinstance(item, condition_class)), None)

    def applies_to_tool(self, tool: str) -> bool:
        return self.tool is None or self.tool.matches_word(tool, is_certain=True)

    def matches_operation(self, operation: Operation, call: ToolCall) -> bool:
        if self.tool is not None and not self.applies_to_tool(call.tool):
            return False
        is_allow = type(self.decision) is Allow
        for condition in self.conditions:
            if not condition.is_met(operation, call, is_allow):
                return False
        return not is_allow or operation.command is None or self._can_allow(operation.command)

    def _can_allow(self, command: Command) -> bool:
        command_condition = self.find_condition(CommandCondition)
        if command_condition is None:
            # An allowed path, URL or statement does not allow every program that names it.
            subject_classes = (PathCondition, UrlCondition, SqlCondition)
            return not any(isinstance(item, subject_classes) for item in self.conditions)
        # A variable such as PATH or NODE_OPTIONS can change what a program does.
        named = {item.name for item in self.conditions if isinstance(item, VariableCondition)}
        unexpected_variables = command.variables.keys() - named - _HARMLESS_VARIABLES
        if any(name.isupper() for name in unexpected_variables):
            return False
        return command_condition.is_intended_program(command)


class CallPolicy:
    def __init__(
        self,
        rules: Iterable[PolicyRule] = (),
        *,
        tool_decisions: dict[str, PolicyDecision] | None = None,
        unmatched: PolicyDecision = _UNLISTED_TOOL,
        is_observing: bool = False,
        shell_tools: WordPattern | None = None,
        programs: ProgramTable | None = None,
    ) -> None:
        """`tool_decisions` holds the table `[tools]`. Without `programs`, no argument is read."""
        self.rules = tuple(rules)
        self.tool_decisions = tool_decisions or {}
        self.unmatched = unmatched
        self.is_observing = is_observing
        self.programs = programs
        self._shell_tools = shell_tools
        self._filter_rules_with_cache = lru_cache(_SELECTION_CACHE_SIZE)(self._filter_rules)

    @property
    def tool_names(self) -> set[str]:
        """The tools that the configuration names without a wildcard."""
        names = set(self.tool_decisions)
        for rule in self.rules:
            if rule.tool and not rule.is_builtin:
                names.update(name for name in rule.tool.globs if not is_pattern(name))
        return names

    def is_shell_tool(self, tool: str) -> bool:
        return bool(self._shell_tools and self._shell_tools.matches_word(tool, is_certain=True))

    def list_candidate_rules(self, operation: Operation, tool: str) -> Sequence[PolicyRule]:
        """Return the rules that can match `operation`, in the policy's order."""
        if not self.rules:
            return ()
        command = operation.command
        first_operand = None
        if command and command.operands and 0 not in command.ambiguous_indexes:
            operand = command.operands[0]
            is_subcommand = type(operand) is str and operand.isascii() and operand.isalpha()
            first_operand = operand if is_subcommand and len(operand) < _MAX_KEY_CHARS else None
        names = tuple(command.names) if command else ()
        if len(tool) + sum(map(len, names)) > _MAX_KEY_CHARS:
            return self.rules
        absent_conditions = _list_absent_conditions(operation)
        return self._filter_rules_with_cache(tool, names, first_operand, absent_conditions)

    def _filter_rules(
        self,
        tool: str,
        program_names: tuple[str, ...],
        first_operand: str | None,
        absent_conditions: tuple[type, ...],
    ) -> list[PolicyRule]:
        rules = []
        for rule in self.rules:
            command = rule.find_condition(CommandCondition)
            if command and not command.can_match(program_names, first_operand):
                continue
            if any(isinstance(condition, absent_conditions) for condition in rule.conditions):
                continue
            if rule.applies_to_tool(tool):
                rules.append(rule)
        return rules


def _list_absent_conditions(operation: Operation) -> tuple[type, ...]:
    """Return the classes of the conditions for which `operation` has nothing to test."""
    classes: list[type] = []
    if operation.problem is None:
        classes.append(ProblemCondition)
    if not operation.paths:
        classes.append(PathCondition)
    if not operation.queries:
        classes.append(SqlCondition)
    if operation.command is None or not operation.command.via:
        classes.append(WrapperCondition)
    return tuple(classes)
