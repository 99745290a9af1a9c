"""Commands that vote on a proposal, and count its ballots."""

import sys
from collections.abc import Iterator
from typing import Annotated, Literal
lazy import shutil

from vera import limits
from vera.council.decision import Decision, DecisionState
from vera.council.tally import YES
from vera.errors import InputError, Refused
from vera.governance.rendering import format_headline
from vera.sync.results import SyncReport
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera_tools.cli.approver_key import lock_approver_key
from vera_tools.cli.context import CommandContext
from vera_tools.cli.decision_output import serialize_decision
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    OfflineOption,
    ProposalArgument,
    PushOption,
    UnlockOption,
    YesOption,
    make_argument,
    make_duration_option,
    make_flag,
    make_option,
)
from vera_tools.cli.recovery_option import CodeFileOption, read_recovery_signer
from vera_tools.cli.sync_output import print_published_result, refresh_node
from vera_tools.cli.tables import format_table

_MAX_NAMES_PRINTED = 8
_REVEAL_HINT = "To show the masked credentials, add --reveal."
# The columns of `vera tally`, by vote status. An optional column appears only if it has a member.
_REQUIRED_COLUMNS = {"yes": "APPROVED", "no": "REFUSED", "silent": "MISSING"}
_OPTIONAL_COLUMNS = {"abstain": "ABSTAINED", "void": "VOID", "revoked": "REVOKED"}

VoteName = Literal["yes", "no", "abstain"]
RevealOption = Annotated[bool, make_flag("--reveal", "Show the credentials that are masked.")]
type NamesByStatus = dict[str, list[str]]

app = create_app()


def _print_action(context: CommandContext, decision: Decision, *, reveal: bool) -> None:
    """Print the framed summary. If that is long, repeat its two lines next to the prompt."""
    node = context.get_node()
    frame = node.councils.framed(decision, mask=not reveal)
    context.output.print_notice(frame)
    if approval := node.timed_approvals.get_approval(decision.proposal.digest):
        context.output.print_notice("\n".join(approval.scope.sentences))
    summary = node.councils.summarize_decision(decision, mask=not reveal)
    columns, rows = shutil.get_terminal_size()
    line_count = sum(len(line) // columns + 1 for line in frame.split("\n"))
    if line_count >= rows:
        who, what = format_headline(decision, summary, node.lookup.get_name)
        context.output.print_notice(
            f"The {line_count:,} lines above exceed this screen; scroll up to read them. In short:"
            f"\n| {who}\n| {what}"
        )
    if summary.masked_kinds:
        context.output.print_notice(_REVEAL_HINT)


@register_command(
    app,
    "vote",
    "vera vote 3f2a91c0 yes",
    'vera vote 3f2a91c0 no --reason "not on a Friday"',
    "vera vote 3f2a91c0 yes --for 30m",
)
def cast_vote(
    context: CommandContext,
    *,
    proposal: ProposalArgument,
    vote: Annotated[VoteName, make_argument("VOTE", "Your vote.", case_sensitive=False)],
    reason: Annotated[
        str | None, make_option("--reason", "TEXT", "Shown with your vote. It is public.")
    ] = None,
    duration_ms: Annotated[
        int | None,
        make_duration_option("--for", "Also approve calls like this one for so long, as in 30m."),
    ] = None,
    varying_names: Annotated[
        list[str] | None,
        make_option("--vary", "NAME", "With --for, let this argument have any value. Repeatable."),
    ] = None,
    code_file: CodeFileOption = None,
    reveal: RevealOption = False,
    yes: YesOption = False,
    push: PushOption = True,
) -> None:
    """Show a proposal's exact action, confirm, and sign a ballot.

    A later ballot replaces an earlier one.
    """
    if duration_ms is not None and vote != YES:
        raise InputError(f"--for approves calls, so it needs the vote `yes`, not `{vote}`")
    if duration_ms is not None and not push:
        raise InputError("--for needs the relay, so it cannot be used with --no-push")
    if varying_names and duration_ms is None:
        raise InputError("--vary needs --for")
    node = context.get_node()
    councils = node.councils
    recovery_signer = read_recovery_signer(context, code_file, push=push)
    if recovery_signer is None:
        node.identity.load_signer()
    report = refresh_node(context, offline=not push)
    decision = councils.get_decision(proposal, report)
    councils.check_ballot(decision, vote, recovery_signer=recovery_signer)
    scope = None
    if duration_ms is not None:
        scope = node.timed_approvals.require_scope(decision, duration_ms, varying_names or [])
    if not yes and not sys.stdin.isatty():
        hint = "the key's owner votes at a terminal, or in `vera console`"
        raise InputError("a vote needs a person's confirmation", hint)
    if councils.has_human_seat() or decision.charter.has_human_seat(node.key):
        lock_approver_key(context, node.identity)
    _warn_about_clock_skew(context, report)
    if not yes:
        _print_action(context, decision, reveal=reveal)
        question = f"Vote {vote}?"
        if scope is not None:
            context.output.print_notice("\n".join(scope.sentences))
            question = "Vote yes on this call, and on calls like it?"
        if not context.confirm_action(question):
            raise Refused("nothing was signed", kind="declined")

    digest = decision.proposal.digest
    approval = None
    if duration_ms is None:
        posted = councils.cast_vote(
            digest, vote, reason, push=push, recovery_signer=recovery_signer
        )
    else:
        approval, posted = node.timed_approvals.approve_similar_calls(
            digest, duration_ms, varying_names or [], reason
        )
    decision, now = councils.get_decision(digest), get_time_ms()
    result = serialize_decision(decision, node.key, now) | {"vote": vote, "id": posted.id}
    heading = f"Voted {vote} on {digest[:16]}"
    lines = [_format_outcome(decision, now)]
    if approval is not None:
        result["approval"] = approval.to_json()
        lines += [
            f"The approval of calls like it is {approval.state}.",
            *approval.scope.sentences,
            f"To end it: vera capability revoke {approval.id[:16]}",
        ]
    print_published_result(context, posted, result, heading, "\n".join(lines))


def _warn_about_clock_skew(context: CommandContext, report: SyncReport) -> None:
    for relay_result in report.relay_results:
        skew_ms = relay_result.clock_skew_ms
        if abs(skew_ms) > limits.MAX_CLOCK_SKEW_MS:
            direction = "ahead of" if skew_ms > 0 else "behind"
            context.output.print_warning(
                f"this machine's clock is {abs(skew_ms) // 1000:,} s {direction} "
                f"that of {relay_result.relay.url}, so a gate may not count the ballot",
                "correct the clock, then vote again",
            )


@register_command(app, "tally", "vera tally 3f2a91c0", "vera tally 3f2a91c0 --json --raw")
def show_tally(
    context: CommandContext,
    *,
    proposal: ProposalArgument,
    raw: Annotated[
        bool, make_flag("--raw", "With --json, add the action as untrusted_action.")
    ] = False,
    unlock: UnlockOption = False,
    reveal: RevealOption = False,
    offline: OfflineOption = False,
) -> None:
    """Show a proposal, and each member's vote by domain."""
    context.unlock_for_reading(unlock)
    node = context.get_node()
    report = refresh_node(context, offline=offline)
    decision, now = node.councils.get_decision(proposal, report), get_time_ms()
    framed_proposal = node.councils.framed(decision, mask=not reveal)
    domains = _group_names_by_domain(decision)
    result = serialize_decision(decision, node.key, now)
    result |= {"domains": domains, "framed": framed_proposal}
    if raw:
        action = node.councils.action(decision)
        result["untrusted_action"] = action.get("value") if action else None
    lines = [
        framed_proposal,
        "",
        *_format_domains(decision, domains),
        "",
        _format_outcome(decision, now),
    ]
    if node.councils.summarize_decision(decision, mask=not reveal).masked_kinds:
        lines.insert(1, _REVEAL_HINT)
    context.print_result(result, lines, report.pull_error)


def _format_outcome(decision: Decision, now: int) -> str:
    member_count = format_count(len(decision.charter.electorate), "member")
    approvals = f"{decision.count.tally.approvals:,} of {member_count}"
    if decision.executed_at is not None:
        line = f"APPROVED by {approvals}, and EXECUTED at {format_timestamp(decision.executed_at)}."
        latest = decision.latest
        if not (decision.proposal.sealed or latest.approved):
            line += f" No further call runs under it: {latest.explain_reason(latest.reason)}."
        return line
    state = decision.get_state(now)
    if state is DecisionState.APPROVED and decision.proposal.is_amendment:
        return f"APPROVED by {approvals}: the charter is amended."
    if state is DecisionState.APPROVED:
        expiry = format_timestamp(decision.proposal.expires)
        return f"APPROVED by {approvals}, until {expiry} at the latest."
    explanation = decision.explain_reason(decision.get_denial_reason(now) or decision.reason)
    if state is DecisionState.OPEN:
        return f"OPEN: {explanation}. It can still pass."
    if state is DecisionState.EXPIRED and decision.approved:
        return f"EXPIRED: it was approved by {approvals}, and {explanation}."
    return f"{state.upper()}: {explanation}. It cannot pass."


def _group_names_by_domain(decision: Decision) -> dict[str, NamesByStatus]:
    """Return the members' names by domain and vote status. Names and domains are escaped."""
    member_names = decision.charter.names
    domains = {}
    for domain, keys_by_status in decision.group_votes_by_domain().items():
        names_by_status: NamesByStatus = {}
        for status, keys in keys_by_status.items():
            names_by_status[status] = [escape_untrusted(member_names[key]) for key in keys]
        domains[escape_untrusted(domain)] = names_by_status
    return domains


def _format_domains(decision: Decision, domains: dict[str, NamesByStatus]) -> Iterator[str]:
    rule = decision.count.tally.rule
    minimums = {
        escape_untrusted(domain): minimum for domain, minimum in rule.domain_minimums.items()
    }
    columns = dict(_REQUIRED_COLUMNS)
    for status, title in _OPTIONAL_COLUMNS.items():
        if any(names_by_status[status] for names_by_status in domains.values()):
            columns[status] = title
    rows = []
    for domain, names_by_status in domains.items():
        name_cells = [_format_names(names_by_status[status]) for status in columns]
        rows.append((domain, minimums.get(domain, 0), *name_cells))
    yield from format_table(("DOMAIN", "NEEDS", *columns.values()), rows)
    if not rule.proposer_votes:
        yield "The proposer's own vote does not count."


def _format_names(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_NAMES_PRINTED])
    if len(names) > _MAX_NAMES_PRINTED:
        text += f" and {len(names) - _MAX_NAMES_PRINTED:,} more"
    return text or "-"
