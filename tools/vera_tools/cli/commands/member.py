"""Commands with which an admin adds, names and removes members."""

from typing import Annotated

from vera import InputError, Level, limits
from vera.membership.service import InviteResult
from vera.system.clock import get_time_ms
from vera.text.formatting import format_count, format_exact_duration, format_timestamp
from vera.trust.levels import LEVELS_BY_NAME
from vera.trust.permits import Permit
from vera.trust.shared_names import format_invite_names, has_valid_names
from vera.wire.canonical import Json
from vera_tools.cli.access_changes import apply_change, apply_grant, confirm_change
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    AgentOption,
    PushOption,
    YesOption,
    make_duration_option,
    make_flag,
    make_level_option,
    make_option,
)
from vera_tools.cli.parameter_types import LevelName, NonAdminLevelName
from vera_tools.cli.sync_output import print_published_result
from vera_tools.cli.tables import format_table

app = create_app()

SharedNameOption = Annotated[
    str | None, make_option("--name", "NAME", "A name that every member sees and can address.")
]


@register_command(
    app,
    "grant",
    "vera grant --agent KEY --name ci",
    "vera grant --agent ci --level moderator --expires 30d",
)
def grant_level(
    context: CommandContext,
    *,
    agent: AgentOption,
    level: Annotated[
        LevelName, make_level_option("An observer may read a private relay, but not post.")
    ] = "poster",
    lifetime_ms: Annotated[
        int | None, make_duration_option("--expires", "How long it lasts. Default: no expiry.")
    ] = None,
    name: SharedNameOption = None,
    yes: YesOption = False,
    push: PushOption = True,
) -> None:
    """Give a key a level throughout the commons, with a signed permit."""
    node = context.get_node()
    expires_at = None if lifetime_ms is None else get_time_ms() + lifetime_ms
    plan = node.members.plan_grant(agent, LEVELS_BY_NAME[level], expires_at, name=name, sync=push)
    apply_grant(context, plan, yes=yes, push=push, name=name)


@register_command(
    app,
    "rename",
    "vera rename --agent bob --name robert",
    "vera rename --agent you --name alice",
    "vera rename --agent bob --remove",
)
def rename_key(
    context: CommandContext,
    *,
    agent: AgentOption,
    name: SharedNameOption = None,
    remove: Annotated[bool, make_flag("--remove", "Leave the key without a shared name.")] = False,
    push: PushOption = True,
) -> None:
    """Set the name by which every member knows a key. Only an admin can."""
    if remove == (name is not None):
        raise InputError("give either --name or --remove", kind="usage")
    node = context.get_node()
    plan = node.members.plan_rename(agent, name, sync=push)
    old_label = node.lookup.format_key(plan.subject)
    posted = node.members.apply_change(plan, push=push)
    heading = f"Renamed {old_label} to {name}" if name else f"Removed the name of {old_label}"
    print_published_result(context, posted, {"agentId": plan.subject, "name": name}, heading)


@register_command(app, "revoke", "vera revoke --agent ci", "vera revoke --agent KEY --yes")
def revoke_key(
    context: CommandContext,
    *,
    agent: Annotated[str, make_option("--agent", "KEY", "A key, its prefix, or its name.")],
    yes: YesOption = False,
    push: PushOption = True,
) -> None:
    """Permanently revoke a key, and every grant that it issued.

    It shows the affected keys first.
    """
    node = context.get_node()
    plan = node.members.plan_revoke(agent, sync=push)
    subject_label = node.lookup.format_key(plan.subject)
    seats = node.councils.find_seats(plan.subject)
    if not yes:
        question = f"Revoke {subject_label}?"
        if plan.subject not in plan.before.effective_grants:
            question += " It holds no grant."
        confirm_change(context, plan, f"{question} This cannot be undone.", seats)
    extra_fields = {"seats": [seat.to_json() for seat in seats]}
    apply_change(context, plan, f"Revoked {subject_label}", extra_fields, push=push, seats=seats)
    for invite in node.members.list_invites():
        if invite.state == "open" and plan.subject in invite.redeemers:
            command = context.format_command(f"invite --withdraw={invite.permit.subject}")
            message = "the invite that admitted this key is still open to whoever has its link"
            context.output.print_warning(message, f"if the link may have leaked: {command}")


@register_command(
    app,
    "invite",
    "vera invite --name bob",
    "vera invite --name ci --uses 20 --key-expires 2h",
    "vera invite --url https://relay.example --expires 1h",
    "vera invite --list",
)
def manage_invites(
    context: CommandContext,
    *,
    url: Annotated[
        str | None,
        make_option("--url", "URL", "The relay, as the new member reaches it. Default: ours."),
    ] = None,
    name: SharedNameOption = None,
    uses: Annotated[
        int | None,
        make_option("--uses", "COUNT", "Admit this many short-lived keys: NAME-1, NAME-2, ..."),
    ] = None,
    key_lifetime_ms: Annotated[
        int | None,
        make_duration_option(
            "--key-expires", "With --uses: how long a key lasts. Default: as --expires, up to 24h."
        ),
    ] = None,
    level: Annotated[NonAdminLevelName, make_level_option("The new member's level.")] = "poster",
    lifetime_ms: Annotated[
        int, make_duration_option("--expires", "How long it can be used. Default: 24h.")
    ] = limits.DAY_MS,
    show_list: Annotated[bool, make_flag("--list", "List the invites and their states.")] = False,
    invite_to_withdraw: Annotated[
        str | None, make_option("--withdraw", "INVITE", "Withdraw one, by its key in the list.")
    ] = None,
    yes: YesOption = False,
) -> None:
    """Create a link that admits a new member. Whoever has the link can use it."""
    if show_list:
        _list_invites(context)
    elif invite_to_withdraw is not None:
        _withdraw_invite(context, invite_to_withdraw, yes=yes)
    else:
        invite = context.get_node().members.invite(
            url,
            LEVELS_BY_NAME[level],
            lifetime_ms,
            name=name,
            uses=uses,
            key_lifetime_ms=key_lifetime_ms,
        )
        _print_invite(context, invite)


def _print_invite(context: CommandContext, invite: InviteResult) -> None:
    permit = invite.permit
    link = invite.link.text()
    level = str(Level(permit.level))
    invitees = format_count(permit.uses, level) if permit.uses else f"one {level}"
    if permit.name:
        invitees += f" named {format_invite_names(permit)}"
    heading = f"An invite for {invitees}, good until {format_timestamp(int(permit.not_after or 0))}"
    lines = [f'  vera join --url "{link}"']
    if permit.uses:
        key_lifetime = format_exact_duration(permit.key_lifetime_ms)
        lines.append(f"Each key expires {key_lifetime} after it joins.")
    result = {"link": link, **_serialize_invite(permit)}
    node = context.get_node()
    if permit.name and node.lookup.get_shared_name(node.key) is None:
        command = context.format_command("rename --agent you --name NAME")
        lines.append(f"Members know you only by your key. To name yourself: {command}")
    print_published_result(context, invite.posted, result, heading, *lines)


def _serialize_invite(permit: Permit) -> dict[str, Json]:
    return {
        "invite": permit.subject,
        "level": str(Level(permit.level)),
        "notAfter": permit.not_after,
        "name": permit.name if has_valid_names(permit) else None,
        "uses": permit.uses or 1,
        "keyLifetime": permit.key_lifetime_ms or None,
    }


def _withdraw_invite(context: CommandContext, invite_key: str, *, yes: bool) -> None:
    plan = context.get_node().members.plan_withdrawal(invite_key)
    if plan.demoted_keys and not yes:
        confirm_change(context, plan, "This invite has been used. Withdraw it?")
    apply_change(context, plan, "Withdrew the invite", {}, push=True)


def _list_invites(context: CommandContext) -> None:
    node = context.get_node()
    node.sync_if_joined(push=False)
    entries = []
    rows = []
    for invite in node.members.list_invites():
        permit = invite.permit
        status_fields = {
            "issuer": permit.issuer,
            "state": invite.state,
            "redeemers": invite.redeemers,
        }
        entries.append(_serialize_invite(permit) | status_fields)
        issuer_label = node.lookup.format_key(permit.issuer)
        expiry = format_timestamp(max(0, int(permit.not_after or 0)))
        if permit.uses:
            state = f"{invite.state}, {len(invite.redeemers):,} of {permit.uses:,} used"
        else:
            state = " ".join([invite.state, *map(node.lookup.format_key, invite.redeemers)])
        level = str(Level(permit.level))
        names = format_invite_names(permit) or "-"
        rows.append((permit.subject[:12], level, issuer_label, expiry, names, state))
    lines = format_table(("INVITE", "LEVEL", "BY", "UNTIL", "NAME", "STATE"), rows)
    context.print_result({"invites": entries}, lines or ["No invites."])
