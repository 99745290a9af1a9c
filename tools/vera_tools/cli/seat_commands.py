"""`vera council add`, `remove` and `replace`: the common amendments, without a file."""

from typing import Annotated

import typer

from vera.council.charter import HUMAN_DOMAIN, Charter
from vera.errors import InputError
from vera.governance.service import SeatAmendment
from vera.text.escaping import escape_untrusted
from vera_tools.cli.approver_key import lock_approver_key
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import register_command
from vera_tools.cli.options import CouncilOption, make_flag, make_option
from vera_tools.cli.recovery_option import CodeFileOption, read_recovery_signer
from vera_tools.cli.sync_output import refresh_node

_SeatOption = Annotated[
    str, make_option("--agent", "MEMBER", "Its name in the charter; or a key, or a key's name.")
]
_VoteOption = Annotated[bool, make_flag("--vote", "Also vote yes on it, which is irrevocable.")]


def add_seat_commands(council_app: typer.Typer) -> None:
    register_command(council_app, "add", "vera council add --agent bo --domain human")(add_member)
    register_command(council_app, "remove", "vera council remove --agent bo --vote")(remove_member)
    register_command(
        council_app,
        "replace",
        "vera council replace --agent bo",
        "vera council replace --agent bo --with KEY",
        "vera council replace --agent you --code-file code.txt --vote",
    )(replace_member)


def add_member(
    context: CommandContext,
    *,
    council: CouncilOption = None,
    agent: Annotated[str, make_option("--agent", "KEY", "A full key, or a key's name.")],
    domain: Annotated[str, make_option("--domain", "DOMAIN", "Such as human, infra or agent.")],
    name: Annotated[
        str | None, make_option("--name", "NAME", "Its name in the charter. Default: the key's.")
    ] = None,
    vote: _VoteOption = False,
) -> None:
    """Propose an amendment that adds a member."""
    node = context.get_node()
    refresh_node(context, offline=False)  # for the key's shared name
    key = node.lookup.find_key(agent, for_authority=True)
    name = name or node.lookup.get_name(key)
    if name is None:
        raise InputError(f"the key {key} has no name here", "add --name NAME", kind="usage")
    _prepare_vote(context, vote)
    _print_amendment(context, node.councils.seats.add_member(council, key, name, domain, vote=vote))


def remove_member(
    context: CommandContext,
    *,
    council: CouncilOption = None,
    agent: _SeatOption,
    vote: _VoteOption = False,
) -> None:
    """Propose an amendment that removes a member, a proposer or a viewer.

    If the amendment needs that member's vote, revoke its key only after it has passed.
    """
    _prepare_vote(context, vote)
    _print_amendment(
        context, context.get_node().councils.seats.remove_member(council, agent, vote=vote)
    )


def replace_member(
    context: CommandContext,
    *,
    council: CouncilOption = None,
    agent: _SeatOption,
    new_key: Annotated[
        str | None, make_option("--with", "KEY", "The new key. Default: the old one's successor.")
    ] = None,
    code_file: CodeFileOption = None,
    vote: _VoteOption = False,
) -> None:
    """Propose an amendment that replaces a key, and records its present recovery key.

    For a key that has no successor, it only records the recovery key. With the member's own
    --code-file, it also removes that member's passkeys.
    """
    recovery_signer = read_recovery_signer(context, code_file)
    _prepare_vote(context, vote)
    node = context.get_node()
    own_domains = {seat.domain.casefold() for seat in node.councils.find_seats(node.key)}
    if recovery_signer and HUMAN_DOMAIN in own_domains:
        lock_approver_key(context, node.identity)  # Without its passkeys, the key votes again.
    amendment = node.councils.seats.replace_member(
        council, agent, new_key, recovery_signer, vote=vote
    )
    _print_amendment(context, amendment)


def print_lockout_warnings(context: CommandContext, charter: Charter) -> None:
    for warning in context.get_node().councils.list_warnings(charter):
        context.output.print_warning(warning)


def _prepare_vote(context: CommandContext, vote: bool) -> None:
    node = context.get_node()
    if vote and node.councils.has_human_seat():
        lock_approver_key(context, node.identity)


def _print_amendment(context: CommandContext, amendment: SeatAmendment) -> None:
    node = context.get_node()
    digest = amendment.proposal or ""
    lines = [f"Proposed {digest}"]
    if amendment.has_passed:
        lines.append(f"It has passed: {escape_untrusted(amendment.council_name)} is amended.")
    else:
        lines.append(
            f"Members vote with `vera vote {digest[:16]} yes`. Those ballots are irrevocable."
        )
    if amendment.problem:
        context.output.print_warning(amendment.problem)
    result = amendment.to_json()
    if charter := amendment.charter:
        print_lockout_warnings(context, charter)
        result |= {"charter": charter.digest, "warnings": node.councils.list_warnings(charter)}
    context.print_result(result, lines)
