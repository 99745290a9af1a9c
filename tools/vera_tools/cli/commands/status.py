"""Commands that describe the node and its peers."""

from collections.abc import Iterator
from typing import Annotated

from vera.status import Peer, Status, format_unread_count
from vera.sync.results import format_last_sync
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_count, format_timestamp
from vera.wire import keys
from vera.wire.canonical import to_safe_integer
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import OfflineOption, make_option
from vera_tools.cli.sync_output import format_witness_status, refresh_node
from vera_tools.cli.tables import format_columns, format_table
lazy from vera_tools.cli.discovery import escape_relay_claim, fetch_discovery

app = create_app()


@register_command(app, "id", "vera id", "vera id --dir ./bob --json")
def show_identity(context: CommandContext) -> None:
    """Show this node's public key, and create one if there is none."""
    node = context.get_node()
    result = {
        "agentId": node.key,
        "short": keys.abbreviate_key(node.key),
        "dir": str(node.directory),
        "locked": node.identity.is_locked,
    }
    rows = [("key", node.key), ("directory", str(node.directory))]
    context.print_result(result, format_columns(rows))


@register_command(app, "status", "vera status")
def show_status(context: CommandContext) -> None:
    """Show the log, the outbox and each relay's last sync. Uses no network."""
    node = context.get_node()
    status = node.status()
    # Avoid importing the council modules if this node trusts no council.
    suspensions = node.suspensions.list_suspensions() if node.trust.get_anchors().councils else []
    rows = [*_create_node_rows(status), *_create_relay_rows(status)]
    if status.name:
        rows.insert(0, ("name", status.name))
    for council_id in dict.fromkeys(item.council for item in suspensions):
        rows.append(("SUSPENDED", f"guarded calls of {council_id[:16]}; see `vera council show`"))
    entries = [item.to_json() for item in suspensions]
    result = status.to_json() | {"suspended": bool(entries), "suspensions": entries}
    context.print_result(result, format_columns(rows))


def _create_node_rows(status: Status) -> Iterator[tuple[str, str]]:
    yield "key", status.key
    yield "directory", str(status.directory)
    senders = format_count(status.senders, "sender")
    yield "log", f"{format_count(status.messages, 'message')} from {senders}"
    yield "head", f"{format_count(status.head.size, 'line')}, root {status.head.root[:16]}"
    if status.damaged:
        yield "DAMAGED", "run `vera verify`"
    if status.stranded:
        yield "FORKED", f"{format_count(status.stranded, 'message')} stranded; run `vera recover`"
    if status.unread:
        yield "inbox", format_unread_count(status.unread)
    if status.held:
        yield "held", f"{format_count(status.held, 'message')}; see `vera inbox`"
    if status.quarantined:
        yield "quarantine", format_count(status.quarantined, "envelope")
    if status.evidence:
        evidence_directory = status.evidence[0].parent
        yield "EVIDENCE", f"{format_count(len(status.evidence), 'file')} in {evidence_directory}"


def _create_relay_rows(status: Status) -> Iterator[tuple[str, str]]:
    if not status.relays:
        yield "relay", "none; run `vera join --url URL`"
    for relay_status in status.relays:
        relay, checkpoint = relay_status.relay, relay_status.checkpoint
        yield "relay", f"{relay.url}, {format_last_sync(relay.last_sync)}"
        yield "  outbox", format_count(relay_status.waiting, "message")
        if checkpoint:
            yield "  checkpoint", format_count(checkpoint.size, "line")
            if relay_status.witnessed:
                yield "  witnesses", format_witness_status(relay_status.witnessed, checkpoint.size)
        if relay_status.refused:
            refused_messages = format_count(relay_status.refused, "message")
            yield "  refused", f"{refused_messages}; see `vera recover --help`"
        if relay.out_of_reach:
            yield "  history", f"incomplete: {relay.out_of_reach}"
        if relay.last_error:
            yield "  FAILED", relay.last_error


@register_command(
    app,
    "peers",
    "vera peers",
    "vera peers --skill review",
    "vera peers --url http://127.0.0.1:8787",
)
def list_peers(
    context: CommandContext,
    *,
    url: Annotated[
        str | None, make_option("--url", "URL", "List the senders that this relay claims instead.")
    ] = None,
    skill: Annotated[
        str | None, make_option("--skill", "WORD", "Only the allowed keys that claim this skill.")
    ] = None,
    offline: OfflineOption = False,
) -> None:
    """List the keys that this node knows, with their levels."""
    if url is not None:
        _list_claimed_peers(context, url)
        return
    report = refresh_node(context, offline=offline)
    peers = context.get_node().peers(skill)
    if error := report.pull_error:
        message = f"could not sync, so this is as of the last time: {error.message}"
        context.output.print_warning(message, error.hint)
    header = ("NAME", "KEY", "LEVEL", "MESSAGES", "LATEST", "CHAIN", "CLAIMS (UNTRUSTED)")
    result = {"peers": [peer.to_json() for peer in peers], "synced": report.pulled}
    context.print_result(result, format_table(header, map(_create_peer_row, peers)))


def _format_level(peer: Peer) -> str:
    if peer.successor:
        return "retired"
    return "revoked" if peer.revoked else str(peer.level)


def _create_peer_row(peer: Peer) -> tuple[object, ...]:
    return (
        f"{peer.name} (you)" if peer.is_self and peer.name != "you" else peer.name or "-",
        peer.key,
        _format_level(peer),
        peer.messages,
        "-" if peer.last_ts is None else format_timestamp(peer.last_ts),
        _format_chain_state(peer),
        _format_claims(peer),
    )


def _format_chain_state(peer: Peer) -> str:
    if peer.forked_at:
        return f"forked at seq {peer.forked_at}"
    return f"{peer.missing:,} missing" if peer.missing else "whole"


def _format_claims(peer: Peer) -> str:
    if peer.profile is None:
        return "-"
    claims = list(peer.profile.claimed_skills)
    if peer.profile.claimed_name:
        claims.insert(0, quote_untrusted(peer.profile.claimed_name))
    return " ".join(claims) or "-"


def _list_claimed_peers(context: CommandContext, url: str) -> None:
    entries = []
    rows = []
    for peer in fetch_discovery(context, url).document["peers"]:
        if not isinstance(peer, dict) or not keys.is_key(peer.get("agentId")):
            continue
        level = escape_relay_claim(peer.get("level"))
        message_count = to_safe_integer(peer.get("messages")) or 0
        entries.append({"agentId": peer["agentId"], "level": level, "messages": message_count})
        rows.append((peer["agentId"], level or "-", message_count))
    lines = [f"The relay claims {format_count(len(rows), 'sender')}; this is not verified."]
    lines += format_table(("KEY", "LEVEL THERE", "MESSAGES"), rows)
    context.print_result({"peers": entries, "verified": False}, lines)
