"""The service that pulls from, publishes to and waits on all of a node's relays."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from copy import copy
from dataclasses import replace
from typing import Self

from vera.directory.identity import Identity
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused, Unreachable
from vera.log.line_reader import ProgressCallback
from vera.remedies import Remedy
from vera.sync.chain_writer import ChainWriter
from vera.sync.idempotency import IdempotencyKey
from vera.sync.outbox import Outbox
from vera.sync.relay_registry import Relay, RelayRegistry
from vera.sync.results import Posted, SyncReport
from vera.text.escaping import escape_untrusted
from vera.trust.levels import Level
from vera.wire.envelope import Draft, Envelope
from vera.wire.keys import Signer
lazy from vera.sync.change_listener import watch_changes
lazy from vera.sync.client.connection import BorrowedIdentity, Connection
lazy from vera.sync.client.pool import ConnectionPool
lazy from vera.sync.client.verifying import VerifyingClient
lazy from vera.sync.external_signer import publish_with_signer
lazy from vera.sync.session import Session, open_sessions
lazy from vera.transparency.proofs import InclusionProof
lazy from vera.wire.url import normalize_relay_url


class SyncService:
    def __init__(self, node_directory: NodeDirectory, report_progress: ProgressCallback) -> None:
        self.relays = RelayRegistry(node_directory.state, node_directory.store)
        self._node_directory = node_directory
        self._chain_writer = ChainWriter(node_directory)
        self._outbox = Outbox(node_directory)
        self._report_progress = report_progress
        self._pool: ConnectionPool | None = None
        self._identity: Identity | BorrowedIdentity = node_directory.identity  # Signs requests.
        node_directory.store.get_abandoned_digests = self._outbox.list_abandoned

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    @contextmanager
    def borrow_identity(self, signer: Signer) -> Iterator[Self]:
        """Yield a service that signs requests with `signer`, for a node that no relay admits."""
        service = copy(self)
        service._identity = BorrowedIdentity(signer)
        service._pool = None
        with closing(service):
            yield service

    def reset_own_chain(self) -> None:
        """Clear the chain tip and every acknowledgement, before the node gets another key."""
        self._chain_writer.reset_chain()

    def open_connection(self, url: str, token: str | None = None) -> Connection:
        """Connect to any relay. For a joined one, check its key and default to its token."""
        relay = self.relays.find_by_url(normalize_relay_url(url))
        if not token:
            token = relay.token if relay else None
        connection = Connection(url, self._identity, token)
        if relay:
            self.relays.check_pinned_key(relay, connection.fetch_discovery())
        return connection

    @contextmanager
    def borrow_connection(self, relay: Relay) -> Iterator[Connection]:
        """Yield a pooled connection to `relay`. After an exception it is closed, not reused."""
        pool = self._get_pool()
        connection = pool.acquire_connection(relay)
        try:
            self.relays.check_pinned_key(relay, connection.fetch_discovery())
            yield connection
        except BaseException:
            connection.close()
            raise
        pool.release_connection(relay, connection)

    def get_relay(self, url: str | None) -> Relay:
        """Return the joined relay at `url`, or the only joined relay if `url` is None."""
        if url:
            url = normalize_relay_url(url)
            if relay := self.relays.find_by_url(url):
                return relay
            message = f"this directory has not joined {url}"
        else:
            relays = self.relays.list_relays()
            if len(relays) == 1:
                return relays[0]
            message = f"no relay URL was given, and this directory has joined {len(relays)} relays"
        raise InputError(message, Remedy.NAME_RELAY)

    def select_or_join_relays(self, url: str | None, token: str | None = None) -> list[Relay]:
        """Return the relay at `url`, or all joined relays if `url` is None.

        Joins `url` if no relay is joined yet. Saves `token` if exactly one relay is selected.
        """
        if url is None:
            relays = self.relays.list_relays()
            # With several relays, `token` is ignored, so that it is never sent to the wrong one.
            if token is None or len(relays) != 1:
                return relays
            url = relays[0].url
        url = normalize_relay_url(url)
        relay = self.relays.find_by_url(url)
        if relay and token in (None, relay.token):
            return [relay]
        with self.open_connection(url, token) as connection:
            discovery = connection.fetch_discovery()
            # Any server can serve a copy of the discovery document, so a matching key does not
            # prove that the relay's URL has changed.
            if relay is None and self.relays.find_by_key(discovery.key):
                raise Refused(
                    f"the key of {url} belongs to a relay that is joined at another address",
                    Remedy.REJOIN_RELAY.with_values(url=url),
                    kind="already_joined",
                )
            return [self.relays.add_relay(connection.url, discovery, token, also=False)]

    def require_relays(self, url: str | None = None, token: str | None = None) -> list[Relay]:
        """Like `select_or_join_relays`, but raise `InputError` if there is none."""
        relays = self.select_or_join_relays(url, token)
        if not relays:
            raise InputError("this directory has joined no relay", Remedy.JOIN_RELAY)
        return relays

    def sync_relays(
        self,
        relays: list[Relay] | None = None,
        *,
        pull: bool = True,
        push: bool = True,
        is_urgent: bool = False,
    ) -> SyncReport:
        """Sync `relays`, by default all. A relay's failure is reported, not raised.

        With `is_urgent`, failed uploads of attachments are retried without delay.
        """
        if relays is None:
            relays = self.relays.list_relays()
        if not relays:
            return SyncReport()
        with self._open_sessions(relays) as (sessions, report):
            if pull:
                for session in sessions:
                    session.pull_log()
            if push:
                for session in sessions:
                    session.push_outbox(is_urgent=is_urgent)
        return report

    def watch_changes(
        self, timeout_seconds: float | None, *, offline: bool = False
    ) -> Generator[SyncReport]:
        """Yield the report of a sync, then another whenever something may have changed.

        A `timeout_seconds` of None means no timeout. With `offline`, no relay is contacted.
        """
        if timeout_seconds == 0:
            yield SyncReport() if offline else self.sync_relays()
            return
        if timeout_seconds is not None and not timeout_seconds > 0:  # This also rejects NaN.
            raise InputError(f"the wait must be 0 or more seconds, not {timeout_seconds}")
        registry = None if offline else self.relays
        yield from watch_changes(self._node_directory, registry, self.sync_relays, timeout_seconds)

    def wait_until(
        self, predicate: Callable[[SyncReport], bool], timeout: float, *, offline: bool = False
    ) -> SyncReport:
        """Sync until `predicate` accepts a report or `timeout` seconds pass.

        `predicate` runs at least once. Returns the last report that it received.
        """
        with closing(self.watch_changes(timeout, offline=offline)) as reports:
            for report in reports:
                if predicate(report):
                    break
        return report

    def wait_for_result[T](
        self, read_result: Callable[[], T], is_final: Callable[[T], bool], timeout_seconds: float
    ) -> T:
        """Call `read_result` after each successful sync. Raise if the last sync failed."""
        result: T

        def update_result(report: SyncReport) -> bool:
            nonlocal result
            if report.pull_error:
                return report.pull_error.is_alarm
            result = read_result()
            return is_final(result)

        error = self.wait_until(update_result, timeout_seconds).pull_error
        if error:
            raise error
        return result

    def publish_drafts(
        self,
        drafts: Sequence[Draft],
        *,
        push: bool = True,
        idempotency_key: IdempotencyKey | None = None,
        before_append: Callable[[Envelope], None] | None = None,
    ) -> list[Posted]:
        """Sign `drafts` and, with `push`, send them to every relay. Reserved topics are allowed."""
        allowlist = self._node_directory.trust_files.allowlist.read()
        if allowlist.get(self._node_directory.key) is Level.OBSERVER:
            message = "this node's allow-list makes its own key an observer"
            raise Refused(message, kind="not_permitted")
        relays = self.relays.list_relays() if push else []
        if relays:
            with self._open_sessions(relays) as (sessions, report):
                for session in sessions:
                    session.update_own_chain()
                envelopes = self._chain_writer.sign_drafts(drafts, idempotency_key, before_append)
                has_attachments = any(draft.attachment_members for draft in drafts)
                for session in sessions:
                    session.push_outbox(is_urgent=has_attachments)
        else:
            envelopes = self._chain_writer.sign_drafts(drafts, idempotency_key, before_append)
            report = SyncReport()
        return [self.build_posted(envelope, report) for envelope in envelopes]

    def publish_as(self, signer: Signer, drafts: Sequence[Draft]) -> list[Posted]:
        """Pull, sign `drafts` and push them, all as `signer`, which is not this node's key.

        Raises, and stores nothing, unless every relay is read and one acknowledges them all. The
        others' errors are in each result's `sync`. With no joined relay, they are only stored.
        """
        relays = self.relays.list_relays()
        with self.borrow_identity(signer) as service:
            envelopes, report = publish_with_signer(
                self._node_directory, relays, service._get_pool(), signer, drafts
            )
        return [
            replace(self.build_posted(envelope, report), published=bool(relays))
            for envelope in envelopes
        ]

    def prove_inclusion(
        self, envelopes: Sequence[Envelope], url: str | None = None
    ) -> list[InclusionProof]:
        """Return proofs, all under one checkpoint, that a relay's log includes `envelopes`.

        `url` selects the relay. The default is the first one that signs checkpoints.
        """
        native_relays = [relay for relay in self.relays.list_relays() if relay.native]
        relay = native_relays[0] if url is None and native_relays else self.get_relay(url)
        if not relay.native:
            raise Refused(f"{relay.url} signs no checkpoints, so it has no inclusion proofs")
        with self.open_connection(relay.url) as connection:
            quorum = self._node_directory.trust_files.anchors.read().quorum
            client = VerifyingClient(connection, relay, self.relays)
            return client.prove_inclusion(envelopes, quorum)

    def recover_chain(self) -> tuple[dict[str, Posted | None], SyncReport]:
        """Sign again and push the envelopes that no relay accepts.

        Returns the replacement for each original id (None if it must not be repeated), and the
        report of the push.
        """
        # Every relay must respond, because only their logs show which fork branch is published.
        self.sync_relays(self.require_relays(), push=False).raise_any_error()
        pairs = self._chain_writer.recover_chain()
        report = self.sync_relays(pull=False)
        replacements = {
            original.id: self.build_posted(replacement, report) if replacement else None
            for original, replacement in pairs
        }
        return replacements, report

    def _open_sessions(
        self, relays: list[Relay]
    ) -> AbstractContextManager[tuple[list[Session], SyncReport]]:
        return open_sessions(self._node_directory, relays, self._get_pool(), self._report_progress)

    def _get_pool(self) -> ConnectionPool:
        if self._pool is None:
            self._pool = ConnectionPool(self._identity)
        return self._pool

    def build_posted(self, envelope: Envelope, report: SyncReport) -> Posted:
        results = report.relay_results
        stored_count = sum(
            self._outbox.is_acknowledged_by(result.relay, envelope) for result in results
        )
        is_published = stored_count > 0
        # A gate reads a majority of the relays, which must include one that has the record.
        if is_published and envelope.is_record and 2 * stored_count < len(results):
            is_published = False
            message = f"only {stored_count} of {len(results)} relays have the record {envelope.id}"
            hint = "a gate can miss it until half of them have it; the next sync sends it again"
            report = replace(report, failure=Unreachable(message, hint))
        return Posted(
            id=envelope.id,
            digest=envelope.digest.hex(),
            seq=envelope.seq,
            type=envelope.type,
            topic=None if envelope.topic is None else escape_untrusted(envelope.topic),
            to=envelope.to,
            published=is_published,
            sync=report,
        )
