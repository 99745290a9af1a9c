"""`vera key`: recovery codes, rotation and recovery."""

import sys
from collections.abc import Container
from typing import Annotated

from vera import Level, Node
from vera.errors import InputError, Refused
from vera.key_changes.recovery_plan import KeyAct, RecoveryPlan
from vera.key_changes.replacement import ReplacementResult
from vera.sync.key_registration import check_recovery_key
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_timestamp
from vera.trust.key_records import KeyRecord
from vera.trust.permits import PermitType
from vera.trust.recovery_code import RecoveryCode
from vera.wire.canonical import Json
from vera.wire.keys import abbreviate_key
from vera_tools.cli.approver_key import lock_approver_key
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import RequiredUrlOption, TokenOption, make_flag, make_option
from vera_tools.cli.recovery_code import format_recovery_code, read_recovery_code
from vera_tools.cli.tables import format_table

_MAX_PRINTED_ACTS = 20
_RESTART_NOTICE = "Restart each console, gate and MCP server that uses this directory."

app = create_app()
key_app = add_group(
    app,
    "key",
    "Replace this key, or prepare for its loss.",
    "vera key recovery-code",
    "vera key rotate",
    "vera key recover --url https://relay.example --code-file code.txt",
)


@register_command(
    key_app, "recovery-code", "vera key recovery-code", "vera key recovery-code --code-file old.txt"
)
def create_recovery_code(
    context: CommandContext,
    *,
    code_file: Annotated[
        str | None, make_option("--code-file", "FILE", "The present code, to replace it.")
    ] = None,
) -> None:
    """Create the code that replaces this key if it is lost or stolen, and print it once."""
    present_code = None if code_file is None else context.read_text(code_file)
    node = _get_existing_node(context)

    def show_code(code: str) -> None:
        amendments = node.keys.record_recovery_key()
        result = {"recovery_code": code, "amendments": [item.to_json() for item in amendments]}
        summaries = [amendment.format_summary() for amendment in amendments]
        context.print_result(result, [*format_recovery_code(code), *summaries])

    node.keys.create_recovery_code(present_code, show_code)


@register_command(key_app, "rotate", "vera key rotate")
def rotate_key(context: CommandContext) -> None:
    """Replace this key with a new one, which takes over its name, level, grants and seats.

    If it is interrupted, run it again.
    """
    node = _get_existing_node(context)
    result = node.keys.rotate()
    with Node(node.directory) as successor_node:
        successor_node.sync_if_joined(push=False)
    lines = [f"Your key is now {result.key}.", _RESTART_NOTICE]
    _print_replacement(context, result, {"retired": node.key}, lines)


@register_command(
    key_app,
    "recover",
    "vera key recover --url https://relay.example --code-file code.txt",
    "vera key recover --url https://relay.example --dry-run",
    "vera key recover --url https://relay.example --stolen-since 5f0c9a1e",
)
def recover_key(
    context: CommandContext,
    *,
    url: RequiredUrlOption,
    code_file: Annotated[
        str | None, make_option("--code-file", "FILE", "The recovery code. Default: ask for it.")
    ] = None,
    token: TokenOption = None,
    stolen_since: Annotated[
        str | None,
        make_option("--stolen-since", "ID", "Undo what the key signed from this envelope on."),
    ] = None,
    keep_all: Annotated[
        bool, make_flag("--keep-all", "There was no thief: keep all that the key signed.")
    ] = False,
    dry_run: Annotated[
        bool, make_flag("--dry-run", "Only list the key's rotations and permits.")
    ] = False,
) -> None:
    """Replace a lost or stolen key, with its recovery code.

    Rotations since the code was last used are undone, unless you confirm them. If it is
    interrupted, run it again.
    """
    code = read_recovery_code(context, code_file)
    # This comes before the node is opened, so that a wrong code creates no directory.
    check_recovery_key(url, RecoveryCode.from_text(code).derive_signer())
    node = context.get_node()
    plan = node.keys.plan_recovery(
        url, code, token=token, stolen_since=stolen_since, keep_all=keep_all
    )
    if dry_run:
        discarded_acts = set(plan.discarded_acts)
        acts = [_serialize_act(act, is_kept=act not in discarded_acts) for act in plan.acts]
        context.print_result({"acts": acts}, _format_acts(node, plan.acts, discarded_acts))
        return
    try:
        node.identity.load_signer()
    except Refused as error:
        error.hint = "if you have lost the passphrase, recover into an empty directory with --dir"
        raise
    if sys.stdin.isatty() and plan.acts and stolen_since is None and not keep_all:
        stolen_since = _ask_for_theft(context, node, plan)
        plan = node.keys.plan_recovery(
            url, code, token=token, stolen_since=stolen_since, keep_all=stolen_since is None
        )

    plan_lines = _format_plan(node, plan)  # The recovery removes the names that it undoes.
    result = node.keys.recover(plan)
    lines = [f"Your key is now {result.key}. The recovery code stays valid.", *plan_lines]
    fields = {
        "discarded": [_serialize_act(act, is_kept=False) for act in plan.discarded_acts],
        "suspended": plan.suspended_keys,
        "still_revoked": plan.still_revoked_keys,
    }
    _lock_if_approver(context, node)
    _print_replacement(context, result, fields, lines)


def _get_existing_node(context: CommandContext) -> Node:
    if not context.has_identity():
        message = f"{context.resolve_directory()} has no key"
        raise InputError(message, "check --dir and $VERA_DIR")
    return context.get_node()


def _ask_for_theft(context: CommandContext, node: Node, plan: RecoveryPlan) -> str | None:
    """Return the id of the first act that the user disowns, if any."""
    earlier_rotations = [act for act in plan.acts[:-_MAX_PRINTED_ACTS] if act.is_rotation]
    shown_acts = [*earlier_rotations, *plan.acts[-_MAX_PRINTED_ACTS:]]
    table = "\n".join(_format_acts(node, shown_acts))
    context.output.print_notice(f"Your key's rotations and latest permits:\n{table}")
    if context.confirm_action("Did you sign all of these?"):
        return None
    return context.prompt_text("The id of the first that you did not sign")


def _lock_if_approver(context: CommandContext, retired_node: Node) -> None:
    """Lock the new key if it has a person's seat. Without a passphrase, its first vote does."""
    if sys.stdin.isatty() or context.passphrase_file is not None:
        with Node(retired_node.directory) as node:
            if node.councils.has_human_seat():
                lock_approver_key(context, node.identity)


def _print_replacement(
    context: CommandContext, result: ReplacementResult, fields: dict[str, Json], lines: list[str]
) -> None:
    for refusal in result.refusals:
        context.output.print_warning(refusal.message, "ask its admin to admit the new key")
    amendments = [amendment.to_json() for amendment in result.amendments]
    summaries = [amendment.format_summary() for amendment in result.amendments]
    document = {"agentId": result.key, "amendments": amendments, **fields}
    context.print_result(document, [*lines, *summaries])


def _serialize_act(act: KeyAct, *, is_kept: bool) -> dict[str, Json]:
    content = act.content
    return {
        "id": act.envelope_id,
        "ts": act.ts,
        "type": str(content.type),
        "key": content.successor if isinstance(content, KeyRecord) else content.subject,
        "kept": is_kept,
    }


def _format_plan(node: Node, plan: RecoveryPlan) -> list[str]:
    """Describe what `plan` undoes, and what the owner must still decide."""
    lines = []
    if plan.discarded_acts:
        shown_acts = plan.discarded_acts[:_MAX_PRINTED_ACTS]
        lines += ["These were undone:", *_format_acts(node, shown_acts)]
        if omitted_count := len(plan.discarded_acts) - len(shown_acts):
            lines.append(f"and {omitted_count:,} more")
    if labels := ", ".join(map(node.lookup.format_key, plan.suspended_keys)):
        lines.append(
            f"The undone permits changed the level of {labels}. They have no level from you until "
            "you run `vera grant` or `vera revoke` for each."
        )
    if labels := ", ".join(map(node.lookup.format_key, plan.still_revoked_keys)):
        first_id = plan.discarded_acts[0].envelope_id[:16]
        lines.append(
            f"The revocation of {labels} is kept. If a thief signed it, repeat this command now "
            f"with `--stolen-since {first_id}`."
        )
    return lines


def _format_acts(node: Node, acts: list[KeyAct], undone_acts: Container[KeyAct] = ()) -> list[str]:
    rows = []
    for act in acts:
        marker = " (undone)" if act in undone_acts else ""
        description = _describe_act(node, act) + marker
        rows.append((act.envelope_id[:16], format_timestamp(act.ts), description))
    return format_table(("ID", "DATED", "ACT"), rows)


def _describe_act(node: Node, act: KeyAct) -> str:
    content = act.content
    if isinstance(content, KeyRecord):
        return f"rotate to {abbreviate_key(content.successor)}"
    label = node.lookup.format_key(content.subject)
    if content.type == PermitType.GRANT:
        return f"grant {Level(content.level)!s} to {label}"
    if content.type == PermitType.INVITE:
        return f"invite {quote_untrusted(content.name)}" if content.name else "invite"
    if content.type == PermitType.NAME:
        return f"name {abbreviate_key(content.subject)} {quote_untrusted(content.name)}"
    return f"revoke {label}"
