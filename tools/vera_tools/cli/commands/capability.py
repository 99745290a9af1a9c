"""`vera capability`: approvals that cover several calls."""

from typing import Annotated

from vera import limits
from vera.capability.constraints import validate_limits
from vera.system.clock import get_time_ms
from vera.text.formatting import format_timestamp
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera_tools.cli.context import CommandContext, describe_source
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import (
    CouncilOption,
    OfflineOption,
    TitleOption,
    UnlockOption,
    make_argument,
    make_duration_option,
    make_option,
)
from vera_tools.cli.sync_output import print_published_result, refresh_node
from vera_tools.cli.tables import format_table

_MAX_TOOL_NAME_LENGTH = 60
_LIMITS_FILE_OPTION = make_option(
    "--limits-file", "FILE", 'JSON, such as {"path": {"one_of": ["a", "b"]}}; - for stdin.'
)

HolderOption = Annotated[str, make_option("--holder", "KEY", "A full key, or its name.")]
CapabilityArgument = Annotated[
    str, make_argument("CAPABILITY", "A capability's digest, or a unique prefix.")
]

app = create_app()
capability_app = add_group(
    app,
    "capability",
    "Approve several calls at once; delegate and revoke.",
    "vera capability list",
    "vera capability delegate 3f2a91c0 --holder helper --uses 2 --expires 1h",
    "vera capability revoke 3f2a91c0",
)


@register_command(
    capability_app,
    "propose",
    "vera capability propose --gate KEY --bundle DIGEST --holder ci --tool restart \\",
    "    --limits-file limits.json --uses 20 --expires 7d",
)
def propose_capability(
    context: CommandContext,
    *,
    council: CouncilOption = None,
    rule: Annotated[
        str | None, make_option("--rule", "NAME", "The rule that the gate has for this tool.")
    ] = None,
    gate: Annotated[str, make_option("--gate", "KEY", "From `vera gate show`.")],
    bundle: Annotated[str, make_option("--bundle", "DIGEST", "From `vera gate show`.")],
    holder: HolderOption,
    tool: Annotated[str, make_option("--tool", "NAME", "The tool that the holder may call.")],
    limits_file: Annotated[str, _LIMITS_FILE_OPTION],
    use_count: Annotated[int, make_option("--uses", "N", "The number of calls.")] = 1,
    lifetime_ms: Annotated[
        int, make_duration_option("--expires", "How long it lasts. Default: 24h.")
    ] = limits.DAY_MS,
    title: TitleOption = None,
) -> None:
    """Ask a council to let one key make several calls, within limits."""
    posted = context.get_node().capabilities.propose_capability(
        council,
        rule,
        gate=gate,
        bundle=bundle.strip().lower(),
        holder=holder,
        tool=tool,
        arguments=_read_argument_limits(context, limits_file),
        uses=use_count,
        lifetime_ms=lifetime_ms,
        title=title,
    )
    result = {"proposal": posted.digest, "capability": posted.digest}
    print_published_result(context, posted, result, f"Proposed {posted.digest}")


@register_command(capability_app, "list", "vera capability list")
def list_capabilities(
    context: CommandContext, *, unlock: UnlockOption = False, offline: OfflineOption = False
) -> None:
    """List the standing capabilities, with their remaining uses."""
    context.unlock_for_reading(unlock)
    sync_error = refresh_node(context, offline=offline).pull_error
    node = context.get_node()
    entries = [status.to_json(get_time_ms()) for status in node.capabilities.list_capabilities()]
    rows = [
        (
            entry["capability"][:16],
            node.lookup.format_key(entry["holder"]),
            entry["state"],
            entry["uses_left"],
            format_timestamp(entry["expires"]),
            entry["tool"][:_MAX_TOOL_NAME_LENGTH],
        )
        for entry in entries
    ]
    header = ("CAPABILITY", "HOLDER", "STATE", "LEFT", "UNTIL", "TOOL (UNTRUSTED)")
    lines = format_table(header, rows) or ["No standing capabilities."]
    if node.identity.is_locked and not node.identity.is_signer_loaded:
        context.output.print_warning(
            "the key is locked, so time-limited approvals are not listed", "add --unlock"
        )
    context.print_result({"capabilities": entries}, lines, sync_error)


@register_command(
    capability_app,
    "delegate",
    "vera capability delegate 3f2a91c0 --holder helper --uses 2 --expires 1h",
)
def delegate_capability(
    context: CommandContext,
    *,
    capability: CapabilityArgument,
    holder: HolderOption,
    limits_file: Annotated[str | None, _LIMITS_FILE_OPTION] = None,
    use_count: Annotated[
        int | None, make_option("--uses", "N", "The number of calls. They count against yours.")
    ] = None,
    lifetime_ms: Annotated[
        int | None, make_duration_option("--expires", "How long it lasts. Default: as yours.")
    ] = None,
) -> None:
    """Give a narrower form of your capability to another key."""
    argument_limits = _read_argument_limits(context, limits_file) if limits_file else None
    posted = context.get_node().capabilities.delegate_capability(
        capability, holder, arguments=argument_limits, uses=use_count, lifetime_ms=lifetime_ms
    )
    result = {"capability": posted.digest}
    print_published_result(context, posted, result, f"Delegated {posted.digest}")


@register_command(capability_app, "revoke", "vera capability revoke 3f2a91c0")
def revoke_capability(context: CommandContext, *, capability: CapabilityArgument) -> None:
    """Permanently revoke a capability, and all that was delegated from it."""
    posted = context.get_node().capabilities.revoke_capability(capability)
    print_published_result(context, posted, {}, "Revoked it")


def _read_argument_limits(context: CommandContext, file_name: str) -> Json:
    return validate_limits(ConfigValue(context.read_json(file_name), describe_source(file_name)))
