"""Evaluates a call policy. No other module turns a policy's rules into a decision."""

from dataclasses import dataclass, replace
from operator import attrgetter

from vera.policy.model import (
    Allow,
    Deny,
    PolicyDecision,
    RequireApproval,
    ToolCall,
    explain_decision,
)
from vera.policy.rules import CallPolicy, PolicyRule
from vera.policy.unknown import UNKNOWN
lazy from vera.policy.conditions import CommandCondition, PathCondition, ProblemCondition
lazy from vera.policy.operation import Access, Location, Operation, format_excerpt
lazy from vera.policy.operations import list_operations

_STRICTNESS = {Allow: 0, RequireApproval: 1, Deny: 2}


@dataclass(slots=True)
class OperationResult:
    operation: Operation
    decision: PolicyDecision
    rule: PolicyRule | None  # None if `[tools]` or `unmatched` gave the decision.
    council_rules: list[str]

    @property
    def rank(self) -> tuple[int, bool]:
        """Strictness first. Among equals, the configuration's own rule outranks a pack's."""
        return _STRICTNESS[type(self.decision)], not (self.rule and self.rule.is_builtin)


def evaluate_call(policy: CallPolicy, call: ToolCall) -> PolicyDecision:
    """Return the strictest decision for any operation of `call`, with the reason for it."""
    return combine_results(evaluate_operations(policy, call), call)


def combine_results(results: list[OperationResult], call: ToolCall) -> PolicyDecision:
    strictest = _find_strictest(results)
    decision = strictest.decision
    if isinstance(decision, Allow):
        return decision
    # An entry of `[tools]` has no reason, since the tool's name is all that it tests.
    if decision.reason:
        decision = replace(decision, reason=_format_reason(strictest, call))
    if isinstance(decision, RequireApproval):
        council_rules = {rule for result in results for rule in result.council_rules}
        other_rules = sorted(council_rules - {decision.council_rule})
        return replace(decision, other_council_rules=tuple(other_rules))
    return decision


def evaluate_operations(policy: CallPolicy, call: ToolCall) -> list[OperationResult]:
    operations = [Operation(source=[call.tool])]
    if policy.programs is not None:
        operations = list_operations(call, policy.programs, policy.is_shell_tool(call.tool))
    return [_evaluate_operation(policy, call, operation) for operation in operations]


def _evaluate_operation(
    policy: CallPolicy, call: ToolCall, operation: Operation
) -> OperationResult:
    matches = []
    if tool_decision := policy.tool_decisions.get(call.tool):
        matches.append(OperationResult(operation, tool_decision, None, []))
    for rule in policy.list_candidate_rules(operation, call.tool):
        # After one match, a pack's allow rule can change nothing.
        if matches and rule.is_builtin and type(rule.decision) is Allow:
            continue
        if rule.matches_operation(operation, call):
            matches.append(OperationResult(operation, rule.decision, rule, []))
    if not matches:
        matches.append(OperationResult(operation, policy.unmatched, None, []))
    strictest = _find_strictest(matches)
    for match in matches:
        if isinstance(match.decision, RequireApproval) and match.rank == strictest.rank:
            strictest.council_rules.append(match.decision.council_rule)
    return strictest


def _find_strictest(results: list[OperationResult]) -> OperationResult:
    return results[0] if len(results) == 1 else max(results, key=attrgetter("rank"))


def _format_reason(result: OperationResult, call: ToolCall) -> str:
    """Return the operation, and what it does that its rule is about. The text is escaped."""
    operation, rule = result.operation, result.rule
    reason = result.decision.reason
    if rule and rule.find_condition(ProblemCondition):
        reason = operation.problem or reason
    path_condition = rule.find_condition(PathCondition) if rule else None
    if path_condition and (use := path_condition.find_path(operation, call)):
        verb = "names" if use.access is Access.REFERENCE else f"{use.access}s"
        path = use.path
        if path == UNKNOWN:
            path = "a path that is computed"
        elif use.location is Location.UNKNOWN:
            path += ", which can include protected files"
        reason = f"{reason} (it {verb} {format_excerpt(path)})"
    return f"`{operation.format_summary()}`: {reason}"


def can_permit_tool(policy: CallPolicy, tool: str) -> bool:
    """Return whether some call of `tool` can run, with or without approval.

    This is for listing tools, when no arguments are known. It authorizes nothing.
    """
    decisions = _list_tool_decisions(policy, tool)
    unconditional_rules = [rule for rule in policy.rules if not rule.conditions]
    for rule in unconditional_rules:
        if isinstance(rule.decision, Deny) and rule.applies_to_tool(tool):
            return False
    return any(not isinstance(decision, Deny) for decision in decisions)


def list_approval_requirements(
    policy: CallPolicy, tool: str | None = None
) -> list[RequireApproval]:
    """Return each approval that the policy can require for a call of `tool`, or of any tool."""
    if tool is None:
        # The required packs do not oblige a charter to have the default council rule.
        rules = [rule for rule in policy.rules if not rule.is_required]
        decisions = [rule.decision for rule in rules]
        decisions += [*policy.tool_decisions.values(), policy.unmatched]
    else:
        decisions = _list_tool_decisions(policy, tool)
    return [decision for decision in decisions if isinstance(decision, RequireApproval)]


def _list_tool_decisions(policy: CallPolicy, tool: str) -> list[PolicyDecision]:
    decisions = [policy.tool_decisions.get(tool, policy.unmatched)]
    for rule in policy.rules:
        if rule.tool is not None:
            is_relevant = rule.applies_to_tool(tool)
        elif rule.is_builtin or rule.find_condition(CommandCondition) is not None:
            is_relevant = policy.is_shell_tool(tool)
        else:
            is_relevant = True
        if is_relevant:
            decisions.append(rule.decision)
    return decisions


def apply_mode(policy: CallPolicy, decision: PolicyDecision) -> PolicyDecision:
    """Return the decision to enforce, which in observe mode is always `Allow`."""
    if policy.is_observing and not isinstance(decision, Allow):
        return Allow(decision.policy_rule, f"observed only: {explain_decision(decision)}")
    return decision
