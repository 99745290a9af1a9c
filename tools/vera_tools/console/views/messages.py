"""The views for reading and writing messages."""

import secrets
from contextlib import ExitStack

from vera import InputError, Node
from vera.messages.query import Selection
from vera.messages.service import Inbox
from vera.sync.results import SyncReport
from vera.trust.access_policy import AccessPolicy
from vera.wire.validators import compute_digest
from vera_tools.console.responses import Form, Page, Response, redirect_after_publish, redirect_to

_PAGE_SIZE = 30
_THREAD_PAGE_SIZE = 100
_HELD_PAGE_SIZE = 20
_MAX_LISTED_RECIPIENTS = 200
_NONCE_BYTES = 16
_FILTER_FIELDS = ("q", "held", "topic_of")
# A search runs only one indexing step. `Monitor` indexes the remaining messages in the background.


def list_messages(node: Node, form: Form) -> Response:
    query = form.get_optional("q")
    held_sender = form.get_optional("held")
    held_key = node.lookup.find_key(held_sender, for_authority=False) if held_sender else None
    topic = None
    # The link names a message instead of its topic, which keeps a peer's text out of the URL.
    if topic_message_id := form.get_optional("topic_of"):
        topic = node.messages.find_envelope(topic_message_id, may_pull=False).topic
    selection = Selection(
        limit=_PAGE_SIZE,
        topic=topic,
        held=bool(held_sender),
        cursor=form.get_integer("cursor"),
        own=True,
        sender=held_key,
    )
    search_problem = None
    if query:
        try:
            inbox = node.messages.search_messages(query, selection, SyncReport())
        except InputError as error:
            search_problem = error.message
            inbox = Inbox([], None, 0, {}, SyncReport(), damaged=False)
    else:
        inbox = node.messages.read_inbox(selection, 0, offline=True)

    policy = node.trust.get_policy()
    filters = {name: form.get_optional(name) for name in _FILTER_FIELDS}
    has_filter = any(filters.values())
    held_start = form.get_integer("skip_held")
    held_senders, next_held_index = (
        _list_held_senders(node, held_start) if inbox.held and not has_filter else ({}, None)
    )
    values = {
        "inbox": inbox,
        "search_problem": search_problem,
        "held_senders": held_senders,
        "next_held_index": next_held_index,
        "is_held_list": held_start is not None,
        "query": query,
        "topic": topic,
        "held_key": held_key,
        "filters": {name: value for name, value in filters.items() if value},
        "recipients": _list_recipients(node, policy),
        "policy": policy,
        "nonce": secrets.token_hex(_NONCE_BYTES),
    }
    return Page("messages", values, auto_refresh=True)


def show_thread(node: Node, form: Form) -> Response:
    parent = node.messages.find_envelope(form.get_required("id"), may_pull=False)
    values = {
        "thread": node.messages.read_thread(
            parent.id, _THREAD_PAGE_SIZE, form.get_integer("cursor"), seek=True
        ),
        "parent": parent,
        "policy": node.trust.get_policy(),
        "nonce": secrets.token_hex(_NONCE_BYTES),
    }
    return Page("thread", values, auto_refresh=True)


def show_message(node: Node, form: Form) -> Response:
    message = node.messages.read_message(form.get_required("id"), include_held=True)
    return Page("message", {"message": message, "policy": node.trust.get_policy()})


def post_message(node: Node, form: Form) -> Response:
    recipient = form.get_optional("to")
    parent_id = form.get_optional("reply_to")
    # A double click submits the same nonce and fields twice, and must post only once.
    fields = [dict(form.values), [name for name, _ in form.attachments]]
    idempotency_key = form.get_required("nonce") + compute_digest(fields)[:32]
    with ExitStack() as stack:
        attachments = [(name, stack.enter_context(file)) for name, file in form.attachments]
        posted = node.post(
            {"text": form.get_required("text")},
            topic=" ".join((form.get_optional("topic") or "").split()) or None,
            to=[recipient] if recipient else [],
            reply_to=parent_id,
            idempotency_key=idempotency_key,
            attachments=attachments,
        )
    if parent_id:
        return redirect_after_publish(posted, "posted", "thread", id=posted.id)
    return redirect_after_publish(posted, "posted", "messages")


def retract_message(node: Node, form: Form) -> Response:
    posted = node.retract(form.get_required("id"))
    return redirect_after_publish(posted, "retracted", "messages")


def confirm_erasure(node: Node, form: Form) -> Response:
    envelope = node.messages.find_envelope(form.get_required("id"), may_pull=False)
    return Page("erase", {"envelope": envelope})


def erase_message(node: Node, form: Form) -> Response:
    erased = node.erase(form.get_digest("digest"))
    return redirect_to("messages", notice="erased_here" if erased.error else "erased")


def mark_all_read(node: Node, form: Form) -> Response:
    node.messages.mark_all_read()
    return redirect_to("messages")


def dismiss_sender(node: Node, form: Form) -> Response:
    key = node.lookup.find_key(form.get_required("key"), for_authority=False)
    node.messages.mark_sender_read(key)
    return redirect_to("messages")


def _list_held_senders(node: Node, start: int | None) -> tuple[dict[str, int], int | None]:
    """Return message counts by key, and the next `start`. Without one, omit dismissed senders."""
    list_senders = node.messages.list_held_senders
    if start is None:
        senders = list_senders(0, _HELD_PAGE_SIZE, only_unread=True)
        return senders, 0 if list_senders(len(senders), 1, only_unread=False) else None
    end = start + _HELD_PAGE_SIZE
    has_more = bool(list_senders(end, 1, only_unread=False))
    return list_senders(start, _HELD_PAGE_SIZE, only_unread=False), end if has_more else None


def _list_recipients(node: Node, policy: AccessPolicy) -> list[str]:
    """Return the other posters' keys, sorted by name. "~" sorts unnamed keys last."""
    poster_keys = sorted(policy.posters - {node.key})[:_MAX_LISTED_RECIPIENTS]
    return sorted(poster_keys, key=lambda key: (node.lookup.get_name(key) or "~", key))
