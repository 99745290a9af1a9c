"""Commands that join relays and exchange envelopes with them."""

import sys
from itertools import islice
from typing import Annotated

from vera import Node, limits
from vera.errors import InputError
from vera.remedies import Remedy
from vera.sync.results import SyncReport
from vera.text.formatting import format_count, format_timestamp
from vera.trust.levels import Level
from vera.trust.resolution import EffectiveGrant
from vera.wire import keys
from vera.wire.canonical import Json
from vera.wire.url import normalize_relay_url
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.discovery import escape_relay_claim, fetch_discovery
from vera_tools.cli.options import (
    RequiredUrlOption,
    SingleUrlOption,
    TokenOption,
    make_argument,
    make_flag,
    make_option,
)
from vera_tools.cli.recovery_code import offer_recovery_code
from vera_tools.cli.sync_output import format_relay_results, print_sync_warnings
from vera_tools.cli.tables import format_columns, format_table

_MAX_ENDPOINTS_PRINTED = 50
_MAX_REFUSAL_REASONS_PRINTED = 3

UrlFilterOption = Annotated[
    str | None, make_option("--url", "URL", "The relay. Default: every joined one.")
]

app = create_app()


@register_command(
    app, "join", "vera join --url 'INVITE LINK'", "vera join --url http://127.0.0.1:8787 --root KEY"
)
def join_relay(
    context: CommandContext,
    *,
    url_argument: Annotated[str | None, make_argument("URL", "The same as --url.")] = None,
    url_option: Annotated[
        str | None, make_option("--url", "URL", "An invite link, or a relay's URL.")
    ] = None,
    root_key: Annotated[
        str | None, make_option("--root", "KEY", "Trust this key as a root. A link names its own.")
    ] = None,
    token: TokenOption = None,
    also: Annotated[
        bool, make_flag("--also", "Join an additional relay, and publish our history there.")
    ] = False,
) -> None:
    """Join a relay: pin its key, read its history, publish ours."""
    if (url_argument is None) == (url_option is None):
        raise InputError("name one invite link or relay", "give it as --url URL", kind="usage")
    node = context.get_node()
    report = node.join(url_argument or url_option or "", token=token, root=root_key, also=also)
    relay = report.relay
    grant = _get_own_grant(node)
    level = str(Level(grant.level)) if grant else None
    expires_at = grant.not_after if grant else None
    name = node.lookup.get_shared_name(node.key)
    pin_status = f"its key {relay.key} is pinned" if relay.key else "it has no key to pin"
    lines = [f"Joined {relay.url}; {pin_status}.", f"Your key is {node.key}."]
    if level:
        expiry = f", until {format_timestamp(int(expires_at))}" if expires_at else ""
        lines.append(f"You are a member, as {level}{expiry}.")
    if name:
        lines.append(f"Members know you as {name}.")
    if report.invite == "unspent":
        lines.append("This key was a member already, so the invite was not spent.")
    lines += format_relay_results(report, pull=True, push=True)
    trust_command = None
    if report.untrusted_root:
        trust_command = context.format_command(f"trust --root {report.untrusted_root}")
        lines += [
            f"The relay names {report.untrusted_root} as its root. That is only its claim.",
            "If that key's owner confirms it, this lets in the members whom it admits:",
            f"  {trust_command}",
        ]
    result = {
        "url": relay.url,
        "relay": relay.key,
        "agentId": node.key,
        "level": level,
        "name": name,
        "notAfter": expires_at,
        "invite": report.invite,
        "untrusted_root": report.untrusted_root,
        "trust_command": trust_command,
    }
    _print_sync_result(context, report, result, lines)
    if level and not report.error:
        offer_recovery_code(context, node)


def _get_own_grant(node: Node) -> EffectiveGrant | None:
    """Return the grant that another key has given to `node`. A root has no such grant."""
    grant = node.trust.get_policy().trust.effective_grants.get(node.key)
    return grant if grant and grant.issuer else None


@register_command(
    app, "accept", "vera accept", "vera accept --url https://relay.example --key NEW_KEY"
)
def accept_relay(
    context: CommandContext,
    *,
    url: SingleUrlOption = None,
    new_key: Annotated[
        str | None, make_option("--key", "KEY", "The relay's new key, from its operator.")
    ] = None,
) -> None:
    """Accept a restored relay's current state, and republish what it lost.

    A rollback, a rewrite or a new key stops every sync. Run this only once the relay's operator has
    explained it. The evidence stays, and so does every message on this node.
    """
    report = context.get_node().accept_relay(url, new_key)
    if report.refused:
        refusals = report.refusals.most_common(_MAX_REFUSAL_REASONS_PRINTED)
        reasons = "; ".join(f"{count:,}: {reason}" for reason, count in refusals)
        context.output.print_warning(
            f"the relay refused {format_count(report.refused, 'envelope')} "
            f"that it once served ({reasons})",
            "once that is resolved, this offers them again",
        )
    relay_url = report.relay_results[0].relay.url
    republished = format_count(report.republished, "envelope")
    lines = [f"Accepted {relay_url} anew, and gave it back {republished}."]
    lines += format_relay_results(report, pull=True, push=True)
    result = {"republished": report.republished, "refused": report.refused}
    _print_sync_result(context, report, result, lines)


@register_command(app, "leave", "vera leave --url http://127.0.0.1:8787")
def leave_relay(context: CommandContext, *, url: RequiredUrlOption) -> None:
    """Stop using a relay and forget its key. The messages stay."""
    context.get_node().leave_relay(url)
    relay_url = normalize_relay_url(url)
    context.print_result({"url": relay_url}, [f"Left {relay_url}."])


@register_command(app, "sync", "vera sync")
def sync_relays(
    context: CommandContext, *, url: UrlFilterOption = None, token: TokenOption = None
) -> None:
    """Pull, then push."""
    _exchange_envelopes(context, url, token, pull=True, push=True)


@register_command(app, "pull", "vera pull")
def pull_envelopes(
    context: CommandContext, *, url: UrlFilterOption = None, token: TokenOption = None
) -> None:
    """Fetch, verify and store new messages."""
    _exchange_envelopes(context, url, token, pull=True, push=False)


@register_command(app, "push", "vera push")
def push_outbox(
    context: CommandContext, *, url: UrlFilterOption = None, token: TokenOption = None
) -> None:
    """Send the messages in the outbox."""
    _exchange_envelopes(context, url, token, pull=False, push=True)


def _exchange_envelopes(
    context: CommandContext, url: str | None, token: str | None, *, pull: bool, push: bool
) -> None:
    report = context.get_node().sync(url, token=token, pull=pull, push=push)
    if push and url is None and not report.error:
        _publish_recorded_calls(context)
    lines = list(format_relay_results(report, pull=pull, push=push))
    _print_sync_result(context, report, {}, lines)
    if any(result.received.accepted for result in report.relay_results):
        messages = context.get_node().messages
        messages.update_search_index(limits.DEFAULT_SEARCH_INDEXING_SECONDS, may_create=False)


def _publish_recorded_calls(context: CommandContext) -> None:
    """Publish what a gate or a hook has left in the spool."""
    node = context.get_node()
    if not node.activity.has_spooled_calls():
        return
    context.unlock_for_reading(unlock=node.identity.is_locked and sys.stdin.isatty())
    if not node.identity.is_signer_loaded:
        message = "recorded calls are not published, because this key is locked"
        context.output.print_warning(message, Remedy.GIVE_PASSPHRASE)
    node.activity.publish_spool()


@register_command(app, "recover", "vera recover")
def recover_chain(context: CommandContext) -> None:
    """Re-sign the messages that a fork or a refusal keeps from being published.

    A key that signs in two places, or after a restore from backup, forks its chain. This keeps the
    branch that the relay has, and posts the other branch's messages on top of it, with new ids.
    """
    replacements, report = context.get_node().recover_chain()
    entries = []
    rows = []
    dropped_ids = []
    for original_id, posted in replacements.items():
        if posted is None:
            dropped_ids.append(original_id)
        else:
            entries.append({"was": original_id, **posted.to_json()})
            rows.append((original_id, posted.id, posted.seq))
    if replacements:
        lines = [f"Signed {format_count(len(rows), 'message')} again."]
    else:
        lines = ["Nothing to recover."]
    lines += format_table(("WAS", "IS NOW", "SEQ"), rows)
    if dropped_ids:
        lines.append(
            f"Dropped {format_count(len(dropped_ids), 'unpublished record')}: ballots, mints and "
            "receipts are never repeated. If this key voted, check `vera proposals` and vote again."
        )
    _print_sync_result(context, report, {"recovered": entries, "dropped": dropped_ids}, lines)


@register_command(app, "discover", "vera discover --url http://127.0.0.1:8787")
def discover_relay(context: CommandContext, *, url: RequiredUrlOption) -> None:
    """Show a relay's discovery document, and verify its signature."""
    discovery = fetch_discovery(context, url)
    document, relay_key = discovery.document, discovery.key
    endpoints = {
        escape_relay_claim(name): escape_relay_claim(path)
        for name, path in islice(document["endpoints"].items(), _MAX_ENDPOINTS_PRINTED)
    }
    result: dict[str, Json] = {
        "url": normalize_relay_url(url),
        "signed": relay_key is not None,
        "agentId": relay_key,
        "short": keys.abbreviate_key(relay_key) if relay_key else None,
        "access": escape_relay_claim(document.get("access")),
        "root": document["root"] if keys.is_key(document.get("root")) else None,
        "peers": len(document["peers"]),
        "baseUrl": escape_relay_claim(document.get("baseUrl")),
        "endpoints": endpoints,
        "powBits": document["pow"]["bits"],
    }
    rows = [
        ("relay", result["url"]),
        ("key", relay_key or "none: the document is unsigned"),
        ("access", result["access"] or "not stated"),
        ("root", result["root"] or "not stated"),
        ("peers", f"{result['peers']:,}"),
        ("routes", ", ".join(str(path) for path in endpoints.values())),
    ]
    context.print_result(result, format_columns(rows))


def _print_sync_result(
    context: CommandContext, report: SyncReport, result: dict[str, Json], lines: list[str]
) -> None:
    error = report.error or next(iter(report.attachment_errors), None)
    print_sync_warnings(context, report, error)
    context.print_result(result | report.to_json(), lines, error)
