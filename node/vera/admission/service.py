"""Connects an applicant or an examiner to a relay."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vera.admission.applicant import Application, ApplicationStatus
from vera.admission.examiner import Applicant, Examiner
from vera.admission.solver import Solver
from vera.challenge import Bank
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused, Unreachable
from vera.remedies import Remedy
from vera.sync.change_listener import get_connection_settings
from vera.sync.relay_registry import Relay
from vera.sync.service import SyncService

_POLL_INTERVAL_SECONDS = 1


class AdmissionService:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service

    def advance_application(
        self,
        url: str,
        solver: Solver | None,
        note: str | None,
        timeout_seconds: float,
        *,
        restart: bool,
    ) -> ApplicationStatus:
        with self._sync_service.open_connection(url) as connection:
            application = Application(self._node_directory, connection, restart=restart)
            return application.advance_stages(solver, note, timeout_seconds)

    def select_relay(self, url: str | None) -> Relay:
        """Return the relay at `url`, or the only joined one. Syncs to refresh the admin list."""
        relays = self._sync_service.select_or_join_relays(url)
        if len(relays) != 1:
            message = f"admission needs exactly one relay, but {len(relays)} are joined"
            raise InputError(message, Remedy.NAME_RELAY)
        self._sync_service.sync_relays(relays, push=False)
        return relays[0]

    @contextmanager
    def open_examiner(self, url: str) -> Iterator[Examiner]:
        with self._sync_service.open_connection(url) as connection:
            yield Examiner(self._node_directory, connection)

    def watch_applications(
        self,
        relay: Relay,
        bank: Bank | None,
        window_ms: int,
        on_error: Callable[[Unreachable], None],
    ) -> Iterator[list[Applicant]]:
        """Process applications indefinitely, and yield the applicants whenever one has advanced.

        An unreachable relay is retried. `on_error` receives each error that differs from the last.
        """
        last_error_message = None
        while True:
            relay = self._reload_relay(relay)
            settings = get_connection_settings(relay)
            try:
                with self.open_examiner(relay.url) as examiner:
                    # Reconnect when another process changes the relay's URL, key or token.
                    while get_connection_settings(self._reload_relay(relay)) == settings:
                        if examiner.process_applications(bank, window_ms):
                            yield examiner.list_applicants()
                        last_error_message = None
                        time.sleep(_POLL_INTERVAL_SECONDS)
            except Unreachable as error:
                if error.message != last_error_message:
                    on_error(error)
                last_error_message = error.message
                time.sleep(_POLL_INTERVAL_SECONDS)

    def _reload_relay(self, relay: Relay) -> Relay:
        """Return the current registry entry of `relay`, which another process may have changed."""
        for joined_relay in self._sync_service.relays.list_relays():
            if joined_relay.number == relay.number or joined_relay.url == relay.url:
                return joined_relay
        message = f"{self._node_directory.path} has left {relay.url}"
        raise Refused(message, Remedy.LIST_RELAYS, kind="not_joined")
