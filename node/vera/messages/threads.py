"""Builds the thread of a message: the oldest stored ancestor and all of its descendants."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from vera import limits
from vera.log.entries import Entry
from vera.log.index import Index
from vera.log.store import Store
from vera.messages.message import Message
from vera.messages.query import MessageQuery
from vera.wire.envelope import Envelope


@dataclass(frozen=True)
class Thread:
    root: str  # The id of the oldest stored ancestor.
    messages: list[Message]  # In order of arrival, but a reply always follows its parent.
    cursor: int | None  # Continues with the later messages, if there are any.
    held: int  # The number of messages from keys that are not allowed.
    previous_cursor: int | None = None  # Starts the previous page, if there is one.


class _ThreadEntry(NamedTuple):
    """The first two fields are the sort key that places a reply after its parent."""

    latest_position: int  # The highest log position among the message and its ancestors.
    depth: int
    entry: Entry
    sender: str


def build_thread(
    query: MessageQuery,
    index: Index,
    envelope: Envelope,
    limit: int,
    cursor: int | None,
    *,
    seek: bool = False,
) -> Thread:
    """Return up to `limit` messages, from `cursor` on, of the thread that contains `envelope`.

    With `seek` and no `cursor`, return the page that has `envelope`, and not the first page.
    """
    root = _find_root(query.store, index, envelope)
    entries, held_count = _list_visible_entries(query, index, root)
    positions = [entry.position for entry in entries]
    # If the cursor's message is no longer visible, repeat messages rather than skip any.
    start = positions.index(cursor) if cursor in positions else 0
    if seek and cursor is None:
        position = next(index.find_by_id(envelope.digest.hex())).position
        start = positions.index(position) // limit * limit if position in positions else 0
    previous_cursor = positions[max(start - limit, 0)] if start else None
    stored_messages = list(islice(query.read_messages(entries[start:]), limit + 1))
    messages, next_cursor = query.build_page(stored_messages, limit)
    return Thread(root.id, messages, next_cursor, held_count, previous_cursor)


def _find_root(store: Store, index: Index, envelope: Envelope) -> Envelope:
    for _ in range(limits.MAX_THREAD_MESSAGES):
        if not envelope.parent:
            break
        parent_entry = next(index.find_by_id(envelope.parent), None)
        parent = store.read_envelope(parent_entry) if parent_entry else None
        if parent is None or parent.is_record:
            break
        envelope = parent
    return envelope


def _list_visible_entries(
    query: MessageQuery, index: Index, root: Envelope
) -> tuple[list[Entry], int]:
    """Return the thread's visible entries in display order, and the number of held ones."""
    root_entry = next(index.find_by_id(root.digest.hex()))
    # The message index omits some envelopes, such as retractions, which can still have replies.
    is_root_listed = index.messages.get_message(root_entry.position) is not None
    visible: list[_ThreadEntry] = []
    held_count = 0
    queue = deque([_ThreadEntry(root_entry.position, 0, root_entry, root.sender)])
    while queue and len(visible) < limits.MAX_THREAD_MESSAGES:
        current = queue.popleft()
        if not query.is_visible(current.sender):
            held_count += 1
            if held_count > limits.MAX_THREAD_MESSAGES:
                continue  # Bound the work that keys which are not allowed can cause.
        elif current.depth > 0 or is_root_listed:
            visible.append(current)
        for sender, reply in index.messages.list_replies(current.entry.id):
            latest_position = max(reply.position, current.latest_position)
            queue.append(_ThreadEntry(latest_position, current.depth + 1, reply, sender))
    return [thread_entry.entry for thread_entry in sorted(visible)], held_count
