"""`vera suspend` and `vera resume`: stop and restart all guarded calls of a council."""

from typing import Annotated

from vera.errors import Refused
from vera_tools.cli.approver_key import lock_approver_key
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import CouncilOption, make_option
from vera_tools.cli.sync_output import print_published_result
lazy from vera.gate.suspensions import frame_suspensions

app = create_app()


@register_command(app, "suspend", 'vera suspend --reason "Incident in production"')
def suspend_calls(
    context: CommandContext,
    *,
    council: CouncilOption = None,
    reason: Annotated[
        str | None, make_option("--reason", "TEXT", "Why. Callers and the relay can read it.")
    ] = None,
) -> None:
    """Stop every call that needs this council's approval, approved ones included."""
    posted = context.get_node().suspensions.suspend_calls(council, reason)
    if posted.published:
        detail = f"To lift it, run `{context.format_command('resume')}`."
    else:
        detail = "Gates on other nodes continue until it is published."
    result = {"suspended": True}
    print_published_result(context, posted, result, "Suspended guarded calls", detail)


@register_command(app, "resume", "vera resume")
def resume_calls(context: CommandContext, *, council: CouncilOption = None) -> None:
    """Lift your suspension, or propose to lift another member's."""
    node = context.get_node()
    if node.councils.has_human_seat():
        lock_approver_key(context, node.identity)
    outcome = node.suspensions.resume_calls(council)
    result = {
        "suspended": bool(outcome.remaining),
        "lifted": [item.id for item in outcome.lifted],
        "suspensions": [item.to_json() for item in outcome.remaining],
        "proposal": outcome.proposals[0] if outcome.proposals else None,
        "proposals": outcome.proposals,
    }
    lines = ["Lifted your suspension."] if outcome.lifted else []
    error = outcome.posted.sync.error if outcome.posted else None
    if not outcome.remaining:
        lines.append(
            "Guarded calls can run." if outcome.lifted else "The council is not suspended."
        )
    else:
        lines.append(frame_suspensions(outcome.remaining))
        lines += [f"Proposal {digest} would lift this." for digest in outcome.proposals]
        hint = "its member can resume, or the council can pass the proposal"
        if not outcome.proposals:
            hint = "to propose lifting the other suspensions, run this command again"
        error = error or Refused("the council is still suspended", hint, kind="council_suspended")
    context.print_result(result, lines, error)
