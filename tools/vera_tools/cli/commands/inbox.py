"""Commands that read messages."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from vera import Inbox
from vera.errors import InputError, VeraError
from vera.messages.query import Selection
from vera.text.formatting import format_count
from vera.wire.canonical import MAX_SAFE_INTEGER, Json
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    MessageIdArgument,
    OfflineOption,
    RawBodyOption,
    make_argument,
    make_flag,
    make_option,
    make_wait_option,
)
from vera_tools.cli.sync_output import format_witness_status, print_sync_warnings, refresh_node

_DEFAULT_PAGE_SIZE = 20

TopicOption = Annotated[str | None, make_option("--topic", "TOPIC", "Only this topic.")]
PageSizeOption = Annotated[int, make_option("--limit", "N", "The most to list.", min=1, max=10**9)]
CursorOption = Annotated[
    int | None, make_option("--cursor", "N", "Continue a listing.", min=0, max=MAX_SAFE_INTEGER)
]
UnlockOption = Annotated[
    bool, make_flag("--unlock", "Ask for the passphrase, to open private messages.")
]

app = create_app()


@register_command(
    app,
    "inbox",
    "vera inbox",
    "vera inbox --unread --topic ci --json",
    "vera inbox --wait 60",
    "vera inbox --follow",
)
def show_inbox(
    context: CommandContext,
    *,
    topic: TopicOption = None,
    unread: Annotated[
        bool, make_flag("--unread", "The oldest that `vera ack` has not marked as read.")
    ] = False,
    wait_seconds: Annotated[float, make_wait_option("Wait this long for an unread message.")] = 0.0,
    follow: Annotated[
        bool, make_flag("--follow", "Keep printing new messages; as JSON, one on each line.")
    ] = False,
    held: Annotated[
        bool, make_flag("--held", "Show the messages of keys that are not allowed.")
    ] = False,
    withdrawn: Annotated[bool, make_flag("--withdrawn", "Show retracted messages too.")] = False,
    limit: PageSizeOption = _DEFAULT_PAGE_SIZE,
    cursor: CursorOption = None,
    offline: OfflineOption = False,
    unlock: UnlockOption = False,
    raw: RawBodyOption = False,
) -> None:
    """Sync, then show the newest messages, framed as untrusted data.

    It shows messages from allowed keys, and marks nothing as read. --follow starts with the unread
    ones, and skips expired requests.
    """
    context.unlock_for_reading(unlock)
    if follow:
        if wait_seconds or held or withdrawn or cursor is not None:
            message = "--follow takes no --wait, --held, --withdrawn or --cursor"
            raise InputError(message, kind="usage")
        _follow_messages(context, topic, offline=offline, raw=raw)
        return
    page = context.get_node().inbox(
        limit,
        topic=topic,
        unread=unread,
        wait=wait_seconds,
        cursor=cursor,
        held=held,
        withdrawn=withdrawn,
        offline=offline,
    )
    print_sync_warnings(context, page.sync, page.error)
    _print_page(context, page, raw=raw, is_oldest_first=unread or wait_seconds > 0)


@register_command(
    app, "search", "vera search staging password", "vera search '\"release 1.4\"' --topic ci"
)
def search_messages(
    context: CommandContext,
    *,
    terms: Annotated[tuple[str, ...], make_argument("WORDS", "Double quotes make a phrase.")],
    topic: TopicOption = None,
    limit: PageSizeOption = _DEFAULT_PAGE_SIZE,
    cursor: CursorOption = None,
    offline: OfflineOption = False,
    unlock: UnlockOption = False,
    raw: RawBodyOption = False,
    wait_seconds: Annotated[
        float | None, make_wait_option("Index older messages for up to this long.")
    ] = None,
) -> None:
    """Find the newest messages that contain every word."""
    context.unlock_for_reading(unlock)
    selection = Selection(limit, topic, cursor=cursor)
    report = refresh_node(context, offline=offline)
    node = context.get_node()
    if not node.identity.is_signer_loaded:
        context.output.print_warning(
            "the key is locked, so private messages are not searched", "add --unlock"
        )
    page = node.messages.search_messages(" ".join(terms), selection, report, wait_seconds)
    _print_page(context, page, raw=raw, is_oldest_first=False, complete=page.complete)


@register_command(app, "thread", "vera thread 3f2a91c0")
def show_thread(
    context: CommandContext,
    *,
    message_id: MessageIdArgument,
    limit: PageSizeOption = _DEFAULT_PAGE_SIZE,
    cursor: CursorOption = None,
    offline: OfflineOption = False,
    unlock: UnlockOption = False,
    raw: RawBodyOption = False,
) -> None:
    """Show the conversation that a message is part of, with your own messages."""
    context.unlock_for_reading(unlock)
    report = refresh_node(context, offline=offline)
    node = context.get_node()
    thread = node.thread(message_id, limit, cursor=cursor)
    page = node.messages.convert_to_inbox(thread, report)
    _print_page(context, page, raw=raw, is_oldest_first=True, root=thread.root)


@register_command(app, "ack", "vera ack 3f2a91c0 9b3cdd5f", "vera ack --all")
def mark_messages_read(
    context: CommandContext,
    *,
    message_ids: Annotated[tuple[str, ...], make_argument("ID", "The messages to mark.")] = (),
    mark_all: Annotated[
        bool, make_flag("--all", "Every stored message of an allowed key.")
    ] = False,
) -> None:
    """Mark messages as read, on this node only."""
    if bool(message_ids) == mark_all:
        raise InputError("give either ids or --all", kind="usage")
    node = context.get_node()
    marked_count = node.messages.mark_all_read() if mark_all else node.ack(*message_ids)
    summary = f"Marked {format_count(marked_count, 'message')} as read."
    context.print_result({"acked": marked_count}, [summary])


def _follow_messages(
    context: CommandContext, topic: str | None, *, offline: bool, raw: bool
) -> None:
    output = context.output

    def report_sync_state(error: VeraError | None) -> None:
        if error:
            output.print_warning(f"could not sync: {error.message}", "still trying")
        else:
            output.print_notice("Syncing again.")

    messages = context.get_node().messages.follow_messages(
        topic, report_sync_state, backlog=True, offline=offline
    )
    for message in messages:
        if output.as_json:
            typer.echo(json.dumps(message.to_json(raw=raw)))
        else:
            typer.echo(message.framed + "\n")


def _print_page(
    context: CommandContext, page: Inbox, *, raw: bool, is_oldest_first: bool, **extra_fields: Json
) -> None:
    if page.damaged:
        context.output.print_warning(
            "the log is damaged; altered lines are not shown", "run `vera verify`"
        )
    held_senders = [
        {"agentId": key, "messages": count, "allow": _format_allow_command(context, key)}
        for key, count in page.held_senders.items()
    ]
    result = {
        "messages": [message.to_json(raw=raw) for message in page.messages],
        "more": page.more,
        "cursor": page.cursor,
        "held": page.held,
        "held_senders": held_senders,
        "synced": page.sync.pulled and not page.error,
        "damaged": page.damaged,
        "relays": [relay_result.to_json() for relay_result in page.sync.relay_results],
        **extra_fields,
    }
    if error := page.error:
        error.message = f"{page.sync_failure_text}: {error.message}"
    context.print_result(result, _format_page(context, page, is_oldest_first), error)


def _format_page(context: CommandContext, page: Inbox, is_oldest_first: bool) -> Iterator[str]:
    if not page.complete:
        yield f"Older messages were not searched; add --cursor {page.cursor}, or --wait 10m.\n"
    elif page.more and not is_oldest_first:
        yield f"There are older messages; add --cursor {page.cursor}, or raise --limit.\n"
    for message in page.messages:
        yield message.framed + "\n"
    if page.more and is_oldest_first:
        yield f"There are later messages; add --cursor {page.cursor}, or raise --limit."
    if page.error:
        yield "Could not sync, so newer messages may be missing."
    elif not page.messages:
        yield "No messages to show."
    for relay_result in page.sync.relay_results:
        witness_status, checkpoint = relay_result.witnessed, relay_result.checkpoint
        if witness_status and checkpoint and witness_status.size < checkpoint.size:
            status_text = format_witness_status(witness_status, checkpoint.size)
            yield f"{relay_result.relay.url}: {status_text}"
    if page.held:
        yield from _format_held_senders(context, page)


def _format_held_senders(context: CommandContext, page: Inbox) -> Iterator[str]:
    node = context.get_node()
    yield f"{format_count(page.held, 'message')} held, from keys that you have not allowed."
    for key, count in page.held_senders.items():
        allow_command = _format_allow_command(context, key)
        state = "retired" if node.trust.get_policy().is_retired(key) else "revoked"
        yield f"  {count:>5,} from {node.lookup.format_key(key)}:  {allow_command or state}"
    if node.members.has_local_relay():
        yield "An allowed key can also read and post on the relay in this directory."
    yield f"To look before you allow: {context.format_command('inbox --held')}"


def _format_allow_command(context: CommandContext, key: str) -> str | None:
    """Return the command that allows `key`, or None if `key` is revoked."""
    if context.get_node().trust.get_policy().is_revoked(key):
        return None
    return context.format_command(f"allow --agent {key} --level poster")
