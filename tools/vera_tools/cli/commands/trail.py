"""The command that shows or exports what a gate has executed under one proposal."""

import shlex
from typing import Annotated

from vera import Decision
from vera.gate.trail import list_runs
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted
from vera.text.formatting import format_timestamp
from vera_tools.cli.context import STANDARD_STREAM, CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import OfflineOption, ProposalArgument, make_output_option
from vera_tools.cli.output_files import write_json
from vera_tools.cli.sync_output import refresh_node
from vera_tools.cli.tables import format_columns

app = create_app()


@register_command(app, "trail", "vera trail 3f2a91c0", "vera trail 3f2a91c0 --out trail.json")
def show_trail(
    context: CommandContext,
    *,
    proposal: ProposalArgument,
    output_file: Annotated[
        str | None, make_output_option("Export it for an auditor. This discloses the action.")
    ] = None,
    offline: OfflineOption = False,
) -> None:
    """Show or export a proposal, its approval and the calls that a gate ran."""
    node = context.get_node()
    node.identity.load_signer()
    if sync_error := refresh_node(context, offline=offline).pull_error:
        sync_error.hint = "a receipt may be missing; to use what is stored, add --offline"
        raise sync_error
    history = node.trails.find_history(proposal)
    runs = list_runs(list(history.read_receipts()))
    decision = node.trails.get_executed_decision(history)
    run_rows = [
        (
            format_timestamp(run.started.ts),
            node.lookup.format_key(run.started.caller or ""),
            run.outcome,
        )
        for run in runs
    ]
    lines = [
        "PROPOSED",
        node.councils.framed(decision, mask=True),
        "",
        _format_approval(decision, is_single_call=history.is_call),
        "",
        "EXECUTED" if runs else "EXECUTED: nothing",
        *format_columns(run_rows),
    ]
    if output_file:
        write_json(context, output_file, node.trails.export_trail(proposal))
        rule = shlex.quote(escape_untrusted(history.proposal.rule))
        recount_command = (
            f"vera-recount {output_file} --council {history.proposal.council} "
            f"--gate {history.root.audience} --rule {rule}"
        )
        lines += ["", f"Wrote {output_file}. To check it:  {recount_command}"]
    if output_file != STANDARD_STREAM:
        result = {
            **decision.to_json(get_time_ms()),
            "executed": [run.to_json() for run in runs],
            "out": output_file,
        }
        context.print_result(result, lines)


def _format_approval(decision: Decision, *, is_single_call: bool) -> str:
    outcome = "APPROVED" if decision.approved else "NOT APPROVED"
    line = f"{outcome}: {decision.count.tally.approvals:,} of {len(decision.charter.electorate):,}"
    latest = decision.latest
    # Ballots cast after the execution affect only a standing capability.
    if decision.approved and not latest.approved and not is_single_call:
        line += f"; but now {latest.explain_reason(latest.reason)}"
    return line
