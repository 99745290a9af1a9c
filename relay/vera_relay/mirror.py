"""Copies another relay's log with the node's client, subject to this relay's access policy."""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from typing import Any

from vera.directory.identity import Identity
from vera.directory.state import StateDatabase
from vera.errors import Refused, VeraError
from vera.leases.records import is_lease_record
from vera.log.ingest import parse_lines
from vera.sync.client.connection import Connection
from vera.sync.client.protocol import Page
from vera.sync.pull import pull_pages
from vera.sync.relay_registry import Relay, RelayRegistry
from vera.sync.restore import batch_until_each_record
from vera.sync.session import create_client
from vera.system.backoff import Backoff
from vera.trust.erasure import ERASURE_TOPIC, Erasure, parse_erasure
from vera.wire.envelope import Envelope
from vera.wire.tombstone import Target, Tombstone, is_placeholder, parse_tombstone
from vera_relay.access import AccessControl
from vera_relay.errors import RequestError
from vera_relay.sequencer import Sequencer
from vera_relay.settings import AccessMode, RelaySettings
from vera_relay.storage.protocol import RelayLog
from vera_relay.storage.skipped_senders import SkippedSenders

# This is also the longest delay before a skipped sender that became a poster is fetched again.
_LONG_POLL_SECONDS = 2
_LEGACY_POLL_SECONDS = 30
_INITIAL_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 30

logger = logging.getLogger("vera.relay")


class Mirror:
    """The client blocks, so it runs in a thread. Writes and policy checks run on the event loop."""

    def __init__(
        self,
        url: str,
        settings: RelaySettings,
        log: RelayLog,
        access: AccessControl,
        sequencer: Sequencer,
    ) -> None:
        self.url = url
        self.last_error: str | None = f"{url} has not been contacted yet"
        self._directory = settings.directory
        self._log = log
        self._access = access
        self._sequencer = sequencer
        self._loop = asyncio.get_running_loop()
        self._stop_event = threading.Event()
        self._backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        self._needs_reset = url in settings.reset_mirrors
        self._is_source_private = True
        self._served_erasures: defaultdict[Target, list[Erasure]] = defaultdict(list)  # of one pull

    def start_thread(self) -> None:
        threading.Thread(target=self._run_until_stopped, name="vera-mirror", daemon=True).start()

    def request_stop(self) -> None:
        """Signal the thread to stop. An interrupted page is fetched again at the next start."""
        self._stop_event.set()

    def _run_until_stopped(self) -> None:
        with closing(StateDatabase(self._directory / "relay")) as state:
            while not self._stop_event.is_set():
                try:
                    with Connection(self.url, Identity(self._directory)) as connection:
                        self._follow_source(connection, state)
                except (VeraError, RequestError, OSError, CancelledError, RuntimeError) as error:
                    if self._stop_event.is_set():
                        return
                    if self.last_error != str(error):
                        logger.warning("not mirroring: %s", error)
                    self.last_error = str(error)
                    self._stop_event.wait(self._backoff.get_next_delay())

    def _follow_source(self, connection: Connection, state: StateDatabase) -> None:
        registry = RelayRegistry(state, self._log.local)
        source = self._register_source(connection, registry)
        self._is_source_private = connection.has_private_relay()
        client = create_client(connection, source, registry)
        skipped_senders = SkippedSenders(state, source.number)
        while not self._stop_event.is_set():
            self._check_access_mode()
            # A sender's permit can arrive after its envelopes. The log is then read from the start.
            if self._run_on_loop(self._has_permitted_sender(skipped_senders.list_keys())):
                registry.save_cursor(source, None, None)
                skipped_senders.clear_keys()
            wait_seconds = 0 if self.last_error else _LONG_POLL_SECONDS
            store_page = partial(self._store_page, skipped_senders)
            pull_pages(client, registry, source, store_page, self._find_unconfirmed, wait_seconds)
            self._served_erasures.clear()
            self.last_error = None
            self._backoff.reset_delay()
            if not source.native:
                self._stop_event.wait(_LEGACY_POLL_SECONDS)

    def _register_source(self, connection: Connection, registry: RelayRegistry) -> Relay:
        if self._needs_reset:
            existing_source = registry.find_by_url(connection.url)
            if existing_source:
                registry.reset_relay(existing_source, connection.fetch_discovery())
            self._needs_reset = False
        return registry.add_relay(connection.url, connection.fetch_discovery(), None, also=True)

    def _check_access_mode(self) -> None:
        if self._is_source_private and self._access.mode is not AccessMode.PRIVATE:
            raise Refused(f"{self.url} is private and this relay is not")

    def _store_page(self, skipped_senders: SkippedSenders, page: Page) -> list[Tombstone]:
        """Append the permitted envelopes of `page`, and return its tombstones.

        Those are not copied. This relay derives its own from the records that it authorizes.
        """
        envelopes = [item for item in parse_lines(page.lines) if isinstance(item, Envelope)]
        denied_senders: set[str] = set()
        for batch in batch_until_each_record(envelopes):
            denied_senders |= self._run_on_loop(self._submit_batch(batch))
            erasure = parse_erasure(batch[-1], 0)
            if erasure and erasure.envelope.has_valid_signature():
                self._served_erasures[erasure.target].append(erasure)
        skipped_senders.add_keys(denied_senders)
        tombstones = filter(None, map(parse_tombstone, page.lines))
        return [tombstone for tombstone in tombstones if not is_placeholder(tombstone)]

    def _find_unconfirmed(self, tombstones: list[Tombstone]) -> list[Tombstone]:
        """The source may have other admins than this relay, so any signed record suffices."""
        unconfirmed = self._list_uncovered(tombstones)
        if unconfirmed:  # A record that preceded its line may have come in an earlier pull.
            for erasure in self._run_on_loop(self._read_stored_erasures()):
                self._served_erasures[erasure.target].append(erasure)
        return self._list_uncovered(unconfirmed)

    def _list_uncovered(self, tombstones: list[Tombstone]) -> list[Tombstone]:
        return [
            tombstone
            for tombstone in tombstones
            if not any(
                erasure.covers_tombstone(tombstone)
                for erasure in self._served_erasures[tombstone.target]
            )
        ]

    async def _read_stored_erasures(self) -> list[Erasure]:
        records = self._log.local.read_positioned_records([ERASURE_TOPIC])
        return list(filter(None, (parse_erasure(record, position) for position, record in records)))

    async def _submit_batch(self, batch: list[Envelope]) -> set[str]:
        await self._log.refresh_view()  # Another process may have changed the access mode.
        self._check_access_mode()
        policy = self._access.get_policy()
        permitted_envelopes = []
        denied_senders = set()
        for envelope in batch:
            # The relay that signed a lease record is no poster, and readers need every record.
            if self._access.get_envelope_denial(policy, envelope) and not is_lease_record(envelope):
                denied_senders.add(envelope.sender)
            else:
                permitted_envelopes.append(envelope)
        await self._sequencer.submit_envelopes(permitted_envelopes, may_fork=permitted_envelopes)
        return denied_senders

    async def _has_permitted_sender(self, senders: list[str]) -> bool:
        policy = self._access.get_policy()
        return any(self._access.get_sender_denial(policy, sender) is None for sender in senders)

    def _run_on_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._stop_event.is_set():
            coroutine.close()
            raise CancelledError
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
