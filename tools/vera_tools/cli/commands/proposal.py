"""Commands that propose an action, and list the proposals."""

from typing import Annotated

from vera import Node, limits
from vera.council.decision import Decision
from vera.council.tally import Reason
from vera.errors import InputError
from vera.governance.rendering import format_headline
from vera.sync.results import SyncReport
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json
from vera_tools.cli.context import CommandContext
from vera_tools.cli.decision_output import serialize_decision
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    CouncilFilterOption,
    CouncilOption,
    LimitOption,
    OfflineOption,
    ProposalLifetimeOption,
    PushOption,
    UnlockOption,
    make_flag,
    make_option,
    make_wait_option,
)
from vera_tools.cli.sync_output import print_published_result, refresh_node
from vera_tools.cli.tables import format_table

app = create_app()


@register_command(
    app,
    "propose",
    'vera propose --council ops --rule deploy --title "Deploy 1.4" --action-file deploy.json',
    'vera propose --title "Rotate the key" --action-file rotate.json --private --expires 2h',
)
def propose_action(
    context: CommandContext,
    *,
    council: CouncilOption = None,
    rule: Annotated[
        str | None, make_option("--rule", "NAME", "The rule that decides. Default: the only one.")
    ] = None,
    title: Annotated[
        str, make_option("--title", "TEXT", "What voters read first. It is always public.")
    ],
    action_file: Annotated[
        str | None, make_option("--action-file", "FILE", "The exact action, as JSON; - for stdin.")
    ] = None,
    private: Annotated[
        bool, make_flag("--private", "Encrypt the action to the council's members.")
    ] = False,
    lifetime_ms: ProposalLifetimeOption = limits.DEFAULT_PROPOSAL_LIFETIME_MS,
    push: PushOption = True,
) -> None:
    """Ask a council to approve one exact action. Proposing is not a vote."""
    if private and action_file is None:
        raise InputError("--private hides the action, and there is none", "add --action-file")
    action = None if action_file is None else context.read_json(action_file)
    posted = context.get_node().councils.propose_action(
        council, rule, title, action, private=private, lifetime_ms=lifetime_ms, push=push
    )
    print_published_result(
        context,
        posted,
        {"proposal": posted.digest},
        f"Proposed {posted.digest}",
        f"Members vote with `vera vote {posted.digest[:16]} yes`.",
    )


@register_command(
    app,
    "proposals",
    "vera proposals",
    "vera proposals --waiting",
    "vera proposals --wait 60 --exclude 3f2a91c0",
    "vera proposals --all --json",
)
def list_proposals(
    context: CommandContext,
    *,
    council: CouncilFilterOption = None,
    only_waiting: Annotated[
        bool, make_flag("--waiting", "Only those that wait for your vote.")
    ] = False,
    include_expired: Annotated[bool, make_flag("--all", "Include expired proposals.")] = False,
    wait_seconds: Annotated[
        float | None,
        make_wait_option("Wait this long for one that needs your vote."),
    ] = None,
    excluded_ids: Annotated[
        list[str] | None,
        make_option("--exclude", "ID", "Omit this proposal, as already seen. Repeatable."),
    ] = None,
    limit: LimitOption = 50,
    unlock: UnlockOption = False,
    offline: OfflineOption = False,
) -> None:
    """List the proposals of trusted councils, the newest first.

    --wait and --exclude imply --waiting.
    """
    context.unlock_for_reading(unlock)
    sync_error = refresh_node(context, offline=offline).pull_error
    node = context.get_node()
    if only_waiting or wait_seconds is not None or excluded_ids:
        council_id = node.councils.find_council(council).id if council else None
        decisions = _list_waiting_decisions(node, council_id, excluded_ids or [])
        if wait_seconds and not decisions:

            def has_decisions(report: SyncReport) -> bool:
                decisions.extend(_list_waiting_decisions(node, council_id, excluded_ids or []))
                return bool(decisions or (report.pull_error and report.pull_error.is_alarm))

            report = node.sync_until(has_decisions, wait_seconds, offline=offline)
            sync_error = report.pull_error
    else:
        # Fetch `limit + 1` decisions to detect whether the list is truncated.
        decisions = node.councils.list_decisions(council, past=include_expired, limit=limit + 1)
    now = get_time_ms()
    if len(decisions) > limit:
        context.output.print_warning("there are older proposals", "raise --limit")
    entries = [
        serialize_decision(decision, node.key, now)
        | {"summary": _serialize_summary(node, decision)}
        for decision in decisions[:limit]
    ]
    if entries:
        header = ("PROPOSAL", "STATE", "YES", "YOU", "RULE", "REQUEST (UNTRUSTED)")
        lines = format_table(header, map(_create_proposal_row, entries))
        has_unreadable_action = not all(entry["summary"]["readable"] for entry in entries)
        if has_unreadable_action and not node.identity.is_signer_loaded:
            lines.append("The key is locked, so a private action shows its title. Add --unlock.")
    elif node.councils.list_trusted_ids():
        lines = ["No proposals."]
    else:
        lines = ["No council is trusted here."]
    context.print_result(entries, lines, sync_error)


def _list_waiting_decisions(
    node: Node, council_id: str | None, excluded_ids: list[str]
) -> list[Decision]:
    decisions = [
        decision
        for decision in node.councils.list_waiting_decisions(excluded_ids)
        if council_id in (None, decision.proposal.council)
    ]
    return sorted(decisions, key=lambda decision: -decision.proposal.ts)


def _create_proposal_row(entry: dict[str, Json]) -> tuple[str, ...]:
    own_vote = entry["your_vote"] or "-"
    state = Reason.WITHDRAWN if entry["reason"] == Reason.WITHDRAWN else entry["state"]
    return (
        entry["proposal"][:16],
        "executed" if entry["executed_at"] else state,
        f"{entry['approvals']} of {entry['needed']}",
        "WAITING" if entry["waiting"] else own_vote,
        entry["rule"],
        f"{entry['summary']['who']}: {entry['summary']['what']}",
    )


def _serialize_summary(node: Node, decision: Decision) -> dict[str, Json]:
    summary = node.councils.summarize_decision(decision)
    who, what = format_headline(decision, summary, node.lookup.get_name)
    return {"who": who, "what": what, "readable": summary.is_readable}
