"""Previews, confirms and applies a grant or a revocation."""

from collections.abc import Iterator, Sequence

from vera import Level
from vera.errors import Refused
from vera.governance.service import CouncilSeat
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera.trust.change_plan import ChangePlan
from vera.trust.effective_access import AccessChange
from vera.wire.canonical import Json
from vera.wire.keys import abbreviate_key
from vera_tools.cli.context import CommandContext
from vera_tools.cli.sync_output import print_published_result


def apply_grant(
    context: CommandContext,
    plan: ChangePlan,
    *,
    yes: bool,
    push: bool = True,
    name: str | None = None,
) -> None:
    """Sign the grant in `plan`. If it demotes a key, ask for confirmation unless `yes` is set."""
    permit = plan.permits[-1]
    subject_label = context.get_node().lookup.format_key(plan.subject)
    if name is not None:
        subject_label = f"{name} ({abbreviate_key(plan.subject)})"
    level = str(Level(permit.level))
    heading = f"Granted {level} to {subject_label}"
    if permit.not_after:
        heading += f" until {format_timestamp(int(permit.not_after))}"
    if plan.demoted_keys and not yes:
        confirm_change(context, plan, f"Make {subject_label} {level}?")
    apply_change(context, plan, heading, {"level": level, "notAfter": permit.not_after}, push=push)


def confirm_change(
    context: CommandContext, plan: ChangePlan, question: str, seats: Sequence[CouncilSeat] = ()
) -> None:
    """Show the effects of `plan`, and ask `question`. Raises `Refused` if the answer is no."""
    effects = context.get_node().members.compute_effects(plan)
    for line in (
        *_format_effects(context, plan, effects, "would also affect"),
        *_format_seats(seats),
    ):
        context.output.print_notice(line)
    if not context.confirm_action(question):
        raise Refused("nothing was signed", kind="declined")


def apply_change(
    context: CommandContext,
    plan: ChangePlan,
    heading: str,
    extra_fields: dict[str, Json],
    *,
    push: bool,
    seats: Sequence[CouncilSeat] = (),
) -> None:
    """Sign `plan`, and print its effects. `extra_fields` are added to the JSON result."""
    members = context.get_node().members
    effects = members.compute_effects(plan)
    posted = members.apply_change(plan, push=push)
    result = {
        "agentId": plan.subject,
        **extra_fields,
        "fallen": plan.demoted_keys,
        "renewed": plan.reissued_revocations,
        "effects": [effect.to_json() for effect in effects],
    }
    lines = [*_format_effects(context, plan, effects, "also affected"), *_format_seats(seats)]
    print_published_result(context, posted, result, heading, *lines)


def _format_effects(
    context: CommandContext, plan: ChangePlan, effects: list[AccessChange], verb: str
) -> Iterator[str]:
    indirect_effects = []
    for effect in effects:
        if effect.key == plan.subject:
            yield from _format_effect(context, effect)
        else:
            indirect_effects.append(effect)
    if indirect_effects:
        yield f"This {verb} {format_count(len(indirect_effects), 'other key')}:"
    for effect in indirect_effects:
        yield from _format_effect(context, effect)
    if plan.reissued_revocations:
        revocations = format_count(len(plan.reissued_revocations), "revocation")
        yield f"To keep them in force, this signs again {revocations}."


def _format_effect(context: CommandContext, effect: AccessChange) -> Iterator[str]:
    yield f"  {context.get_node().lookup.format_key(effect.key)}: {effect.format_levels()}"
    if override := effect.describe_override():
        removal_command = context.format_command(f"allow --agent {effect.key} --level none")
        yield f"    {override}"
        yield f"    To remove the entry: {removal_command}"


def _format_seats(seats: Sequence[CouncilSeat]) -> Iterator[str]:
    if not seats:
        return
    yield f"The key holds {format_count(len(seats), 'council seat')}:"
    for seat in seats:
        council = f"{quote_untrusted(seat.council_name)} ({seat.council_id[:12]})"
        yield f"  {quote_untrusted(seat.name)}, domain {quote_untrusted(seat.domain)}, in {council}"
        if seat.is_needed:
            yield "    WARNING: no amendment passes without it, and a revoked key cannot vote."
            yield "    Unless its seat goes first, this council can never be amended."
    yield "Once it is revoked, the gate no longer counts its ballots."
    yield "To amend the charter: `vera council remove`, `replace` or `vera council amend`."
