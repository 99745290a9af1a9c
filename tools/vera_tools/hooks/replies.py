"""What the hook tells a model, in the format that each client reads."""

import json

from vera.capability.reasons import DenialReason
from vera.errors import AwaitingAssent, Denied, VeraError
from vera.policy.model import PolicyDecision, explain_decision
from vera_tools.hints import format_command_hint
from vera_tools.hooks.command import Client
from vera_tools.hooks.protocol import Reply

_DENIAL_EXIT_CODE = 2
_NO_WORKAROUND = "Do not try to get the same effect in another way."
_MAX_LISTED_CHANGES = 5


def build_permission(client: str) -> Reply:
    # With `failClosed`, Cursor takes empty output for a failure. The others need silence, because
    # an explicit "allow" would skip their own prompts.
    return Reply(stdout='{"permission":"allow"}\n' if client == Client.CURSOR else "")


def build_denial(client: str, reason: str) -> Reply:
    fields = None
    if client == Client.CURSOR:
        fields = {"permission": "deny", "user_message": reason, "agent_message": reason}
    elif client == Client.COPILOT:
        fields = {"permissionDecision": "deny", "permissionDecisionReason": reason}
    return Reply(_DENIAL_EXIT_CODE, f"{json.dumps(fields)}\n" if fields else "", f"{reason}\n")


def build_context(client: str, line: str | None) -> Reply:
    """Return the reply that adds `line` to the model's context."""
    if line is None:
        return Reply()
    if client == Client.GEMINI:
        line = json.dumps({"hookSpecificOutput": {"additionalContext": line}})
    elif client == Client.CURSOR:
        line = json.dumps({"additional_context": line})
    elif client == Client.COPILOT:
        line = json.dumps({"additionalContext": line})
    return Reply(stdout=f"{line}\n")


def explain_policy_denial(decision: PolicyDecision) -> str:
    reason = explain_decision(decision) or "no rule allows it"
    return (
        f"vera: denied by the policy: {reason}. No approval can permit it. {_NO_WORKAROUND} "
        "If the task needs it, tell the user."
    )


def explain_lease_denial(conflict: str) -> str:
    return (
        f"vera: {conflict}. Work on something else, or ask the holder to release it. "
        f"{_NO_WORKAROUND}"
    )


def explain_gate_denial(error: Denied, decision: PolicyDecision, changes: list[str]) -> str:
    """`changes` lists what differs from an earlier proposal for the same call."""
    lines = [f"vera: {error.summary}."]
    if isinstance(error, AwaitingAssent):
        lines.append(
            f"The call is pending. Tell the user that it needs a vote, and continue with other "
            f"work. To run it once it is approved, {error.hint}, with the same arguments and "
            f"files. {_NO_WORKAROUND}"
        )
    elif error.kind == DenialReason.PROPOSAL_REFUSED:
        lines.append(f"The council refused this call. Do not repeat it. {_NO_WORKAROUND}")
    elif error.kind == DenialReason.COUNCIL_SUSPENDED:
        lines.append(f"No call that needs approval can run now. Tell the user. {_NO_WORKAROUND}")
    elif error.kind == DenialReason.PROPOSAL_EXPIRED:
        lines.append("To ask the council again, repeat the call.")
    elif error.kind == DenialReason.STALE_VIEW:
        lines.append(
            f"The call needs approval, which cannot be obtained without the relay: "
            f"{explain_decision(decision)}. Tell the user to run vera doctor. {_NO_WORKAROUND}"
        )
    elif error.kind == DenialReason.TOO_MANY_PENDING:
        lines.append(
            f"The call needs approval, and was not proposed: {explain_decision(decision)}. Tell "
            f"the user. Repeat it after an earlier proposal has run or expired. {_NO_WORKAROUND}"
        )
    else:
        if error.hint:
            lines.append(f"Hint: {format_command_hint(error.hint)}.")
        lines.append(f"If the task needs this call, tell the user. {_NO_WORKAROUND}")
    if changes:
        lines.append(
            "An earlier proposal for this call does not apply, because this has changed: "
            f"{', '.join(changes[:_MAX_LISTED_CHANGES])}."
        )
    if error.framed:
        lines.append(error.framed)
    return "\n".join(lines)


def explain_setup_error(error: VeraError, decision: PolicyDecision) -> str:
    """`error.hint` is omitted, because it is for an admin and a model would try to follow it."""
    return (
        f"vera: the call needs approval: {explain_decision(decision)}. It cannot be obtained: "
        f"{error.message}. Tell the user to run vera doctor. {_NO_WORKAROUND}"
    )


def explain_failure(error: Exception) -> str:
    if not isinstance(error, VeraError):
        return f"vera's hook failed with {error!r}. Ask the user to run vera doctor."
    hint = f" Hint: {format_command_hint(error.hint)}." if error.hint else ""
    return f"vera cannot check this call: {error.message}.{hint}"
