"""The service that lists, waits for, follows, acknowledges and searches a node's messages."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
lazy import logging

from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused, VeraError
from vera.log.entries import Entry
from vera.log.index import Index
from vera.messages.message import Message
from vera.messages.query import Listing, MessageQuery, Selection
from vera.messages.read_markers import ReadMarkers
from vera.remedies import Remedy
from vera.sync.results import Posted, SyncReport, format_last_sync
from vera.sync.service import SyncService
from vera.text.formatting import format_timestamp
from vera.wire.envelope import Envelope
from vera.wire.tombstone import Tombstone
lazy from vera.messages.follower import Follower
lazy from vera.messages.search import SearchIndex
lazy from vera.messages.threads import Thread, build_thread
lazy from vera.sync.erasures import create_authority

type _ErrorHandler = Callable[[VeraError | None], None]


@dataclass(frozen=True)
class Inbox(Listing):
    sync: SyncReport
    damaged: bool  # Whether the log is damaged, in which case messages may be missing.
    complete: bool = True  # False if a search stopped before the older messages.

    def __iter__(self) -> Iterator[Message]:
        """Yield the messages, then raise `error`, so a sync failure is not an empty inbox."""
        yield from self.messages
        if self.error:
            raise self.error

    @property
    def error(self) -> VeraError | None:
        return self.sync.pull_error

    @property
    def sync_failure_text(self) -> str:
        relays = [result.relay for result in self.sync.relay_results]
        last_sync = max((relay.last_sync for relay in relays if relay.last_sync), default=None)
        return f"could not sync ({format_last_sync(last_sync)})"


@dataclass(frozen=True)
class Asked:
    posted: Posted
    reply: Message | None  # None if no reply arrived before the timeout.
    error: VeraError | None  # The reason why a reply may have been missed.
    held: int  # The number of replies from keys that are not allowed.


class MessageService:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self._node_directory = node_directory
        self._store = node_directory.store
        self._sync_service = sync_service
        node_directory.purge_message = self._purge_message

    def read_inbox(self, selection: Selection, wait_seconds: float, *, offline: bool) -> Inbox:
        """Sync and list `selection`, waiting up to `wait_seconds` for it to match a message."""
        _validate_limit(selection.limit)
        listing = Listing([], None, 0, {})

        def is_finished(report: SyncReport) -> bool:
            nonlocal listing
            listing = MessageQuery(self._node_directory).list_messages(selection)
            return bool(listing.messages) or _has_alarm(report)

        report = self._sync_service.wait_until(is_finished, wait_seconds, offline=offline)
        return self._build_inbox(listing, report)

    def follow_messages(
        self, topic: str | None, on_error: _ErrorHandler, *, backlog: bool, offline: bool = False
    ) -> Generator[Message]:
        """Return an endless generator of new messages. With `backlog`, unread ones come first.

        `on_error` receives each new kind of sync error, and None when syncing works again. The
        generator raises alarms and `Refused` errors, because retrying cannot resolve them.
        """
        if not backlog and not offline:
            self._sync_service.sync_relays(push=False)  # Messages already at a relay are backlog.
        # This method is not a generator, so that the follower starts now, not at the first `next`.
        follower = Follower(self._node_directory, topic, include_backlog=backlog)
        return self._generate_messages(follower, on_error, offline=offline)

    def wait_for_reply(self, posted: Posted, timeout_seconds: float) -> Asked:
        """Wait for the first reply to `posted` from an allowed key, and mark it as read.

        Only a recipient can reply to a private request.
        """
        if isinstance(posted.attachment_error, Refused):
            return Asked(posted, None, posted.attachment_error, 0)
        post_error = posted.sync.error
        # Exit code 1 is a refusal or misconduct. An unreachable relay may still recover.
        if post_error and post_error.exit_code == 1 and not posted.published:
            return Asked(posted, None, post_error, 0)
        reply: Message | None = None
        held_count = 0

        def is_finished(report: SyncReport) -> bool:
            nonlocal reply, held_count
            reply, held_count = self._find_reply(posted)
            return reply is not None or _has_alarm(report)

        report = self._sync_service.wait_until(is_finished, timeout_seconds)
        if reply is None:
            error = report.error or replace(posted, sync=report).attachment_error
            return Asked(posted, None, error, held_count)
        self.mark_read([reply.id])
        return Asked(posted, reply, None, held_count)

    def count_unread(self) -> int:
        return MessageQuery(self._node_directory).count_unread()

    def count_held(self) -> int:
        return MessageQuery(self._node_directory).count_held()

    def list_held_senders(self, start: int, count: int, *, only_unread: bool) -> dict[str, int]:
        """Return the message counts of a range of the held senders, the most recent first."""
        query = MessageQuery(self._node_directory)
        markers = ReadMarkers(self._node_directory)

        def count_messages(index: Index) -> dict[str, int]:
            senders = query.list_held_senders(index)
            if only_unread:
                senders = (
                    sender
                    for sender in senders
                    if not query.policy.is_revoked(sender.key)
                    and not markers.is_read(sender.key, sender.last_message_seq)
                )
            return {item.key: item.message_count for item in islice(senders, start, start + count)}

        return self._store.query_index(count_messages)

    def mark_sender_read(self, key: str) -> int:
        """Mark every stored message of `key` as read, and return how many were unread."""
        senders = self._store.query_index(lambda index: list(index.select_senders([key])))
        return ReadMarkers(self._node_directory).mark_all_read(senders)

    def update_search_index(self, timeout_seconds: float, *, may_create: bool = True) -> bool:
        """Return whether nothing is left to index. `may_create` starts a new index."""
        search_index = SearchIndex(self._node_directory)
        if not may_create and not search_index.exists():
            return True
        return search_index.update_index(timeout_seconds)

    def mark_read(self, message_ids: Sequence[str]) -> int:
        """Return how many of the messages were unread. Marks none if an id is unknown."""
        envelopes = [self.find_envelope(message_id, may_pull=False) for message_id in message_ids]
        return ReadMarkers(self._node_directory).mark_read(envelopes)

    def mark_all_read(self) -> int:
        """Mark the messages of all allowed keys as read, and return how many were unread."""
        query = MessageQuery(self._node_directory)
        senders = self._store.query_index(lambda index: list(query.list_allowed_senders(index)))
        return ReadMarkers(self._node_directory).mark_all_read(senders)

    def read_thread(
        self, message_id: str, limit: int, cursor: int | None, *, seek: bool = False
    ) -> Thread:
        _validate_limit(limit)
        envelope = self.find_envelope(message_id, may_pull=False)
        query = MessageQuery(self._node_directory)
        return self._store.query_index(
            lambda index: build_thread(query, index, envelope, limit, cursor, seek=seek)
        )

    def convert_to_inbox(self, thread: Thread, report: SyncReport) -> Inbox:
        return self._build_inbox(Listing(thread.messages, thread.cursor, thread.held, {}), report)

    def read_message(self, message_id: str, *, include_held: bool = False) -> Message:
        """Return the message with `message_id`. Raises `Refused` if it is not visible."""
        envelope = self.find_envelope(message_id, may_pull=False)
        query = MessageQuery(self._node_directory)
        entry = self._store.query_index(lambda index: next(index.find_by_id(envelope.digest.hex())))
        selection = Selection(held=include_held and not query.is_visible(envelope.sender))
        message = query.read_first_message(self._select_entries(query, [entry.position], selection))
        if message is None:
            reason = f"message {envelope.id} is held, withdrawn or private to others"
            raise Refused(reason, kind="not_shown")
        return message

    def search_messages(
        self,
        search_text: str,
        selection: Selection,
        report: SyncReport,
        index_timeout_seconds: float | None = None,
    ) -> Inbox:
        """Return the newest visible messages that contain every term of `search_text`.

        Messages are indexed as the search reaches them, for about `index_timeout_seconds`. If that
        ends before the page is full, the result is not `complete`, and its cursor continues.
        """
        _validate_limit(selection.limit)
        search_index = SearchIndex(self._node_directory)
        query = MessageQuery(self._node_directory)
        end = self._store.extent.line_count
        if selection.cursor is not None:
            end = min(end, selection.cursor + 1)
        # This validates `search_text` now, but reads the index only when it is iterated.
        positions = search_index.find_matches(search_text, end, index_timeout_seconds)
        with closing(positions):
            matches = query.read_messages(self._select_entries(query, positions, selection))
            if selection.topic is not None:
                matches = (match for match in matches if match.envelope.topic == selection.topic)
            page = list(islice(matches, selection.limit + 1))
            messages, cursor = query.build_page(page, selection.limit)
        is_complete = search_index.unsearched_end == 0
        if not is_complete:
            cursor = search_index.unsearched_end - 1
        messages.reverse()
        return self._build_inbox(query.build_listing(messages, cursor), report, is_complete)

    def find_envelope(self, message_id: str, *, may_pull: bool) -> Envelope:
        """Return the message whose id starts with `message_id`, or raise `InputError`.

        With `may_pull`, pull and repeat the lookup if the message is not stored locally.
        """
        lookup = self._node_directory.lookup
        envelope = lookup.find_envelope(message_id)
        not_found_text = f"no message here has the id {message_id.strip()}"
        if envelope is None and may_pull and self._sync_service.relays.list_relays():
            if error := self._sync_service.sync_relays(push=False).error:
                message = f"{not_found_text}, and {error.message}"
                raise InputError(message, "nothing was signed", kind="unknown_target")
            envelope = lookup.find_envelope(message_id)
        if envelope is None and (tombstone := lookup.find_tombstone(message_id)):
            raise InputError(self._describe_erasure(tombstone), kind="erased")
        if envelope is None or envelope.is_record:
            raise InputError(not_found_text, Remedy.LIST_MESSAGES, kind="unknown_target")
        return envelope

    def _describe_erasure(self, tombstone: Tombstone) -> str:
        text = f"message {tombstone.id} was erased"
        erasures = self._store.read_erasures(tombstone.target)
        if not erasures:
            return text
        erasure = max(erasures, key=create_authority(self._node_directory).find_authority)
        eraser = self._node_directory.lookup.format_key(erasure.eraser)
        record = erasure.envelope
        return f"{text} by {eraser}, in record {record.id} dated {format_timestamp(record.ts)}"

    def _purge_message(self, envelope: Envelope, position: int) -> bool:
        SearchIndex(self._node_directory).delete_message(envelope, position)
        return ReadMarkers(self._node_directory).delete_topic_markers(envelope.topic)

    def _generate_messages(
        self, follower: Follower, on_error: _ErrorHandler, *, offline: bool
    ) -> Generator[Message]:
        previous_error_kind = None
        has_seen_relay = False
        with closing(self._sync_service.watch_changes(None, offline=offline)) as reports:
            for report in reports:
                error = report.pull_error
                if report.relay_results:
                    has_seen_relay = True
                elif has_seen_relay:
                    message = f"{self._node_directory.path} has left its last relay"
                    error = VeraError(message, Remedy.JOIN_RELAY, kind="not_joined")
                error_kind = error.kind if error else None
                if error_kind != previous_error_kind:
                    if error and (error.is_alarm or isinstance(error, Refused)):
                        raise error
                    on_error(error)
                previous_error_kind = error_kind
                yield from follower.read_new_messages()

    def _find_reply(self, posted: Posted) -> tuple[Message | None, int]:
        """Return the first visible reply to `posted`, if any, and the number of held replies."""
        query = MessageQuery(self._node_directory)
        replies = self._store.query_index(
            lambda index: list(index.messages.list_replies(posted.id))
        )
        visible_entries = []
        held_count = 0
        for sender, entry in replies:
            is_addressed = not posted.to or any(
                query.is_same_party(sender, key) for key in posted.to
            )
            if sender == self._node_directory.key or not is_addressed:
                continue
            if query.is_visible(sender):
                visible_entries.append(entry)
            else:
                held_count += 1
        return query.read_first_message(visible_entries), held_count

    def _select_entries(
        self, query: MessageQuery, positions: Iterable[int], selection: Selection
    ) -> Iterator[Entry]:
        for position in positions:
            if row := query.find_message_entry(position):
                sender, entry = row
                is_held = not query.is_visible(sender)
                if is_held == selection.held and query.is_same_party(
                    sender, selection.sender or sender
                ):
                    yield entry

    def _build_inbox(self, listing: Listing, report: SyncReport, is_complete: bool = True) -> Inbox:
        return Inbox(
            messages=listing.messages,
            cursor=listing.cursor,
            held=listing.held,
            held_senders=listing.held_senders,
            sync=report,
            damaged=self._store.is_damaged(),
            complete=is_complete,
        )


def log_outage(error: VeraError | None) -> None:
    """Log that syncing has started to fail or, if `error` is None, that it works again."""
    logger = logging.getLogger("vera")
    if error is None:
        logger.warning("syncing again")
    else:
        logger.warning("cannot sync, and still trying: %s", error.message)


def _has_alarm(report: SyncReport) -> bool:
    error = report.error
    return error is not None and error.is_alarm


def _validate_limit(limit: int) -> None:
    if limit < 1:
        raise InputError(f"the limit must be 1 or more, not {limit}")
