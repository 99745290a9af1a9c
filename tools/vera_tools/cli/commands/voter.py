"""`vera voter`: lets a script hold a seat."""

import shutil
from contextlib import suppress
from typing import Annotated

from vera import Node, limits
from vera.council.charter import AMEND
from vera.errors import InputError, Refused
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_count
from vera.wire.canonical import Json
from vera_tools.cli.approver_key import lock_approver_key
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import CouncilFilterOption, make_argument, make_flag, make_option
from vera_tools.cli.output import configure_logging
from vera_tools.cli.parameter_types import parse_seconds
lazy from vera_tools.voter import Voter, VoterSettings

app = create_app()


@register_command(
    app, "voter", "vera voter --rule deploy -- python3 check.py", "vera voter --once -- ./check.sh"
)
def run_voter(
    context: CommandContext,
    *,
    council: CouncilFilterOption = None,
    rule: Annotated[str | None, make_option("--rule", "NAME", "Only this rule's.")] = None,
    timeout_seconds: Annotated[
        float,
        make_option(
            "--timeout", "SECONDS", "Kill the command after this long.", parser=parse_seconds
        ),
    ] = limits.DEFAULT_VOTER_TIMEOUT_SECONDS,
    once: Annotated[bool, make_flag("--once", "Exit after the proposals that wait now.")] = False,
    argv: Annotated[tuple[str, ...], make_argument("-- COMMAND", "The command that decides.")],
) -> None:
    """Vote on each waiting proposal by running a command.

    The command reads the proposal as JSON on stdin. Exit 0 votes yes. Exit 1 votes no, with stdout
    as the public reason. Anything else votes nothing, and the command runs again later.
    """
    if timeout_seconds <= 0:
        raise InputError(f"--timeout must be above 0, not {timeout_seconds:g}", kind="usage")
    if shutil.which(argv[0]) is None:
        raise InputError(f"cannot find the program {quote_untrusted(argv[0])}")
    node = context.get_node()
    sync_error = node.sync(push=False).pull_error
    if sync_error and (once or not node.councils.list_councils()):
        raise sync_error
    council_id = node.councils.find_council(council).id if council else None
    _check_seat(node, council_id, rule)
    if node.councils.has_human_seat():
        lock_approver_key(context, node.identity)
    node.identity.load_signer()
    votes: list[dict[str, Json]] = []

    def report_vote(proposal: str, vote: str) -> None:
        votes.append({"proposal": proposal, "vote": vote})
        context.output.print_notice(f"Voted {vote} on {proposal}")

    configure_logging()
    voter = Voter(node, VoterSettings(argv, council_id, rule, timeout_seconds), report_vote)
    undecided_ids = []
    if once:
        undecided_ids = voter.vote_once()
    else:
        with suppress(KeyboardInterrupt):  # SIGINT or SIGTERM
            context.output.print_notice("Waiting for proposals.")
            voter.vote_until_interrupted()
    error = None
    if undecided_ids:
        message = f"the command decided nothing on {format_count(len(undecided_ids), 'proposal')}"
        error = Refused(message, kind="undecided")
    lines = [f"Signed {format_count(len(votes), 'ballot')}."]
    context.print_result({"votes": votes, "undecided": undecided_ids}, lines, error)


def _check_seat(node: Node, council_id: str | None, rule: str | None) -> None:
    """Raise if no proposal could match, so that a mistake does not look like an empty queue."""
    charters = [
        council.charter
        for council in node.councils.list_councils()
        if council_id in (None, council.id)
        and node.key in council.charter.electorate
        and node.key not in council.charter.passkeys
    ]
    if not charters:
        hint = "check --dir, --council and `vera council show`"
        raise Refused("this key can vote in no trusted council", hint, kind="not_a_member")
    if rule not in (None, AMEND) and all(rule not in charter.rules for charter in charters):
        raise InputError(f"no charter has the rule {quote_untrusted(rule)}", kind="unknown_rule")
