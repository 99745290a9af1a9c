"""One sync with one joined relay: the pull, the push and the result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import Misconduct, Refused, StoreError, Unreachable, VeraError
from vera.log.entries import Entry
from vera.log.line_reader import ProgressCallback
from vera.remedies import Remedy
from vera.sync.blob_uploads import BlobUploader
from vera.sync.chain_writer import ChainWriter
from vera.sync.client.connection import BODY_LIMIT_HINT, REQUEST_TOO_LARGE, Connection
from vera.sync.client.legacy import LegacyClient
from vera.sync.client.pool import ConnectionPool
from vera.sync.client.protocol import Page, PublishResult, RelayClient
from vera.sync.client.verifying import VerifyingClient
from vera.sync.outbox import Outbox
from vera.sync.pull import pull_pages
from vera.sync.receiver import receive_lines
from vera.sync.relay_registry import Relay, RelayRegistry
from vera.sync.results import RelayResult, SyncReport
from vera.sync.served_digests import NULL_DIGEST, ServedDigests
from vera.system.clock import get_time_ms
from vera.text.formatting import format_count
from vera.wire.canonical import to_safe_integer
from vera.wire.envelope import Envelope
from vera.wire.tombstone import Tombstone
lazy from vera.sync.erasures import apply_erasures
lazy from vera.sync.served_tombstones import find_unconfirmed

# `last_sync` is displayed to the second, and each update costs an fsync.
_LAST_SYNC_RESOLUTION_MS = 1000


class Session:
    """The first relay error is stored in `result.error`, and the later steps then do nothing."""

    def __init__(
        self,
        node_directory: NodeDirectory,
        relay: Relay,
        pool: ConnectionPool,
        report_progress: ProgressCallback,
    ) -> None:
        self._node_directory = node_directory
        self._chain_writer = ChainWriter(node_directory)
        self._registry = RelayRegistry(node_directory.state, node_directory.store)
        self._outbox = Outbox(node_directory)
        self._relay = relay
        self._report_progress = report_progress
        self._pool = pool
        self._connection = pool.acquire_connection(relay)
        self._client = create_client(self._connection, relay, self._registry)
        self._is_own_chain_current = False
        self.result = RelayResult(relay)

    def pull_log(self) -> None:
        self._run_step(self._pull_log)
        # A permit or a line may have arrived for a record, or a crash may have interrupted one.
        if self._node_directory.store.has_open_erasures(include_deferred=True):
            apply_erasures(self._node_directory, retry_deferred=True)

    def update_own_chain(self) -> None:
        """Pull if the relay may have envelopes that this key signed in another directory."""
        self._run_step(self._update_own_chain)

    def push_outbox(self, *, is_urgent: bool = False) -> None:
        """With `is_urgent`, failed uploads of attachments are retried without delay."""
        uploader = BlobUploader(self._node_directory, self._relay, self._connection, is_urgent)
        self.result.attachment_errors = uploader.errors
        self._run_step(lambda: self._push_outbox(uploader))
        self._run_step(uploader.retry_uploads)

    def push_envelopes(self, envelopes: Sequence[Envelope]) -> None:
        """Upload `envelopes` of another key, which are not in the outbox."""
        self._run_step(lambda: self._push_envelopes(envelopes))

    def close(self) -> None:
        """Release the connection, save the sync status and complete `result`."""
        # A legacy relay proves its key only in the discovery document, so each sync reconnects.
        if self._relay.native and not self.result.error:
            self._pool.release_connection(self._relay, self._connection)
        else:
            self._connection.close()
        self._save_sync_status()
        self.result.relay = self._reload_relay()
        self.result.checkpoint = self._registry.get_checkpoint(self._relay)
        self.result.waiting = self._outbox.count_waiting(self._relay)

    def _reload_relay(self) -> Relay:
        return self._registry.find_by_url(self._relay.url) or self._relay

    def _save_sync_status(self) -> None:
        stored_relay = self._reload_relay()
        error_message = self.result.error.message if self.result.error else None
        has_changed = error_message != stored_relay.last_error
        synced_at = None
        if self.result.pulled:
            synced_at = get_time_ms()
            if abs(synced_at - (stored_relay.last_sync or 0)) >= _LAST_SYNC_RESOLUTION_MS:
                has_changed = True
        if has_changed:
            self._registry.save_sync_status(self._relay, synced_at, error_message)

    def _run_step(self, step: Callable[[], None]) -> None:
        if self.result.error is not None:
            return
        try:
            discovery = self._connection.fetch_discovery()
            self._registry.check_pinned_key(self._relay, discovery)
            if issued_at := to_safe_integer(discovery.document.get("issuedAt")):
                self.result.clock_skew_ms = get_time_ms() - issued_at
            step()
        except (Unreachable, Misconduct, Refused) as error:
            self.result.error = error
            if error.kind == "unsigned_checkpoint":
                self._detect_key_change()

    def _detect_key_change(self) -> None:
        """Replace `result.error` with `key_changed` if a new connection shows a different key.

        Behind a proxy, a pooled connection can outlive the relay process whose key it cached.
        """
        with (
            suppress(VeraError),  # A failed request must not replace the alarm.
            Connection(self._relay.url, self._node_directory.identity) as connection,
        ):
            discovery = connection.fetch_discovery()
            try:
                self._registry.check_pinned_key(self._relay, discovery)
            except Misconduct as error:
                self.result.error = error

    def _pull_log(self) -> None:
        self._verify_witnesses()
        pull_pages(
            self._client, self._registry, self._relay, self._receive_page, self._check_tombstones
        )
        self.result.pulled = True
        self._is_own_chain_current = True

    def _verify_witnesses(self) -> None:
        quorum = self._node_directory.trust_files.anchors.read().quorum
        if not quorum:
            return
        if not isinstance(self._client, VerifyingClient):
            message = f"{self._relay.url} has no checkpoints for {quorum} to cosign"
            raise Refused(message, "leave it, or drop the witnesses", kind="not_witnessed")
        self.result.witnessed = self._client.verify_witnesses(quorum, get_time_ms())

    def _receive_page(self, page: Page) -> list[Tombstone]:
        tombstones = self._store_page(page) if page.lines else []
        self._report_progress(page.fetched_count, page.total_count)
        return tombstones

    def _check_tombstones(self, tombstones: list[Tombstone]) -> list[Tombstone]:
        return find_unconfirmed(self._node_directory, self._connection, tombstones)

    def _store_page(self, page: Page) -> list[Tombstone]:
        """Store the envelopes of `page`, and return its tombstones."""
        counts, parse_results = receive_lines(self._node_directory, page.lines, self._relay.url)
        self.result.received.add_counts(counts)
        own_key = self._node_directory.key
        digests = []
        own_envelopes = []
        tombstones = []
        for parsed in parse_results:
            if not isinstance(parsed, Envelope):
                digests.append(NULL_DIGEST)
                if isinstance(parsed, Tombstone):
                    tombstones.append(parsed)
                continue
            digests.append(parsed.digest)
            if parsed.sender == own_key:
                own_envelopes.append(parsed)
        if page.position is not None:
            served_digests = ServedDigests(self._node_directory.path, self._relay)
            served_digests.save_digests(page.position, digests)
        self._outbox.mark_settled(self._relay, own_envelopes)
        return tombstones

    def _update_own_chain(self) -> None:
        if self._is_own_chain_current:
            return
        next_seq = self._registry.get_acknowledged_seq(self._relay) + 1
        if self._client.may_have_chain(self._node_directory.key, next_seq):
            self._pull_log()
        self._is_own_chain_current = True

    def _push_outbox(self, uploader: BlobUploader) -> None:
        # After a crash, the outbox may hold both a message and the record that erases it.
        if self._node_directory.store.has_open_erasures(include_deferred=False):
            apply_erasures(self._node_directory, retry_deferred=False)
        if self._outbox.list_waiting(self._relay, 1):
            self._update_own_chain()
        self._chain_writer.check_unforked()
        total_count = self._outbox.count_waiting(self._relay)
        permanent_refusals: list[PublishResult] = []
        deferred_digests: set[bytes] = set()  # These envelopes wait for their attachments.
        while entries := self._list_next_batch(deferred_digests):
            items = list(map(self._node_directory.store.read_item, entries))
            # An erased line is not sent. The relay derives a placeholder from its record.
            if tombstones := [item for item in items if isinstance(item, Tombstone)]:
                self._outbox.mark_settled(self._relay, tombstones)
                continue
            envelopes = [item for item in items if isinstance(item, Envelope)]
            if not envelopes:
                message = f"message {entries[0].id} in the outbox has been altered"
                raise StoreError(message, Remedy.VERIFY_LOG)
            deferred_digests |= {
                item.digest for item in envelopes if not uploader.upload_blobs(item)
            }
            if ready := [item for item in envelopes if item.digest not in deferred_digests]:
                permanent_refusals += self._push_batch(ready)
            self._report_progress(self.result.pushed + self.result.skipped, total_count)
        if permanent_refusals:
            raise Refused(
                f"{self._relay.url} permanently refused "
                f"{format_count(len(permanent_refusals), 'message')}: "
                f"{permanent_refusals[0].detail}",
                Remedy.RECOVER_REFUSED,
                kind="refused_for_good",
            )

    def _list_next_batch(self, deferred_digests: set[bytes]) -> list[Entry]:
        limit = limits.MAX_ARCHIVE_REQUEST_ENVELOPES + len(deferred_digests)
        entries = self._outbox.list_waiting(self._relay, limit)
        return [entry for entry in entries if entry.digest not in deferred_digests]

    def _push_envelopes(self, envelopes: Sequence[Envelope]) -> None:
        for result in self._client.publish_envelopes(envelopes):
            if not result.is_acknowledged:
                raise Refused(
                    f"{self._relay.url} refused a record of the key {envelopes[0].sender}: "
                    f"{result.detail}",
                    kind="revoked" if result.reason == "revoked" else "not_permitted",
                )
            self.result.pushed += 1

    def _push_batch(self, envelopes: list[Envelope]) -> list[PublishResult]:
        """Settle every one of `envelopes`, or raise. Returns the permanent refusals."""
        acknowledged: list[Envelope] = []
        permanent_refusals: list[PublishResult] = []
        size_refusals: list[PublishResult] = []
        is_fork_confirmed = False
        try:
            results = self._client.publish_envelopes(envelopes)
            for envelope, result in zip(envelopes, results, strict=True):
                if result.reason is None:
                    acknowledged.append(envelope)
                    self.result.pushed += 1
                elif result.is_acknowledged:
                    acknowledged.append(envelope)
                    self.result.skipped += 1
                elif result.reason == REQUEST_TOO_LARGE:
                    size_refusals.append(result)  # It stays in the outbox; others may be smaller.
                else:
                    is_permanent = result.is_permanent
                    if result.reason == "fork":
                        if not is_fork_confirmed:
                            is_fork_confirmed = self._confirm_fork(acknowledged)
                        is_permanent = is_fork_confirmed
                    if not is_permanent:
                        raise self._build_refusal_error(result)
                    self._outbox.mark_settled(self._relay, [envelope], result.detail)
                    permanent_refusals.append(result)
        finally:
            self._outbox.mark_settled(self._relay, acknowledged)
        if size_refusals:
            raise Refused(
                f"the request size limit at {self._relay.url} blocks "
                f"{format_count(len(size_refusals), 'message')}: {size_refusals[0].detail}",
                BODY_LIMIT_HINT,
                kind=REQUEST_TOO_LARGE,
            )
        return permanent_refusals

    def _confirm_fork(self, acknowledged: list[Envelope]) -> bool:
        """Pull, and return whether the log shows the fork that the relay reported.

        Raises `Refused` if the local branch is unpublished, because a recovery can then replace it.
        A result of True therefore means that another relay has the local branch.
        """
        self._outbox.mark_settled(self._relay, acknowledged)
        self._pull_log()
        self._chain_writer.check_unforked()
        return self._chain_writer.has_forked()

    def _build_refusal_error(self, result: PublishResult) -> Refused:
        url = self._relay.url
        if result.reason == "revoked":
            return Refused(
                f"{url} reports that this key was revoked",
                Remedy.REPLACE_KEY,
                kind="revoked",
            )
        if result.reason == "retired":
            message = f"{url} reports that this key has been replaced by another"
            return Refused(message, Remedy.FINISH_KEY_REPLACEMENT, kind="retired")
        if result.reason == "not_permitted":
            return Refused(
                f"{url} does not let this key post; the message waits in the outbox",
                self._connection.format_membership_hint(),
                kind="not_permitted",
            )
        return Refused(
            f"{url} refused a message: {result.detail}",
            "it stays in the outbox, and is sent again at the next sync",
        )


def create_client(connection: Connection, relay: Relay, registry: RelayRegistry) -> RelayClient:
    if relay.native:
        return VerifyingClient(connection, relay, registry)
    return LegacyClient(connection)


@contextmanager
def open_sessions(
    node_directory: NodeDirectory,
    relays: Sequence[Relay],
    pool: ConnectionPool,
    report_progress: ProgressCallback,
) -> Iterator[tuple[list[Session], SyncReport]]:
    """Yield a session for each of `relays`, and a report that is complete after the block exits."""
    with ExitStack() as stack:
        sessions = []
        for relay in relays:
            session = Session(node_directory, relay, pool, report_progress)
            sessions.append(stack.enter_context(closing(session)))
        yield sessions, SyncReport([session.result for session in sessions])
