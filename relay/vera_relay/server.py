"""Starts a relay, and shuts it down in an order that leaves no request unanswered."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from vera.directory.node_directory import NodeDirectory
from vera.errors import Misconduct, Refused
from vera.sync.relay_registry import RelayRegistry
from vera.wire.discovery import Discovery
from vera.wire.url import is_loopback
from vera_relay.http.app import create_request_handler
from vera_relay.http.routes.discovery import ENDPOINTS
from vera_relay.http.runner import LOOPBACK_BY_WILDCARD_HOST, listen_on_port
from vera_relay.sequencer import Sequencer
from vera_relay.services import RelayServices
from vera_relay.settings import AccessMode, RelaySettings
from vera_relay.storage.access_mode import get_stricter_mode
from vera_relay.storage.factory import open_storage
lazy from vera_relay.storage.postgres_erasure import rewrite_periodically
lazy from vera_relay.storage.shared_rates import SharedRates


@dataclass(frozen=True)
class RelayInfo:
    url: str  # The URL at which this machine reaches the relay.
    key: str
    roots: list[str]
    member_count: int
    mode: AccessMode
    message_count: int
    is_joined: bool  # Whether the node in the relay's directory has joined this relay.


@asynccontextmanager
async def serve_relay(
    settings: RelaySettings, on_crash: Callable[[], None]
) -> AsyncIterator[RelayInfo]:
    """Run a relay until the context exits. `on_crash` is called if the sequencer exits."""
    with closing(NodeDirectory(settings.directory)) as node_directory:
        node_key = node_directory.key
    async with AsyncExitStack() as stack:
        storage = await stack.enter_async_context(open_storage(settings))
        mode_store = storage.mode_store
        chosen_mode = settings.chosen_mode
        # A stricter mode applies before the first request. A looser one waits until the port is
        # bound, so that a failed start does not loosen access for other processes that share the
        # database.
        if chosen_mode and get_stricter_mode(chosen_mode, mode_store.access_mode) is chosen_mode:
            await mode_store.set_access_mode(chosen_mode)
        services = stack.enter_context(closing(RelayServices(settings, node_key, storage)))
        await services.eraser.apply_erasures()  # A crash may have interrupted one.
        sequencer = services.sequencer
        follow_task = asyncio.create_task(storage.log.follow_changes(sequencer.wake_readers))
        stack.callback(follow_task.cancel)
        if storage.database:
            shared_rates = SharedRates(storage.database, services.rate_limiters)
            await shared_rates.exchange_charges()
            stack.callback(asyncio.create_task(shared_rates.exchange_periodically()).cancel)
            stack.callback(asyncio.create_task(rewrite_periodically(storage.database)).cancel)

        # Shutdown reverses these steps: long polls end, requests finish, the last round is written.
        await stack.enter_async_context(_run_sequencer(sequencer, on_crash))
        handler = create_request_handler(settings, services)
        url = await stack.enter_async_context(listen_on_port(handler, settings.host, settings.port))
        stack.callback(sequencer.drain_readers)

        if chosen_mode:
            await mode_store.set_access_mode(chosen_mode)
            await storage.log.refresh_view()  # This saves the mode in a replica.
        _start_cosigner_and_mirrors(services, stack)
        stack.callback(asyncio.create_task(services.blobs.sweep_periodically()).cancel)
        if services.base_url is None and settings.host not in LOOPBACK_BY_WILDCARD_HOST:
            services.base_url = url
        is_joined = _join_local_node(settings, url, storage.signer.key)
        yield RelayInfo(
            url=url,
            key=storage.signer.key,
            roots=sorted(services.access.trust_cache.get_roots()),
            member_count=len(services.access.get_policy().levels),
            mode=services.access.mode,
            message_count=storage.log.local.size,
            is_joined=is_joined,
        )


@asynccontextmanager
async def _run_sequencer(sequencer: Sequencer, on_crash: Callable[[], None]) -> AsyncIterator[None]:
    task = asyncio.create_task(sequencer.run_until_stopped())
    task.add_done_callback(lambda _: on_crash())
    try:
        yield
    finally:
        sequencer.request_stop()
        await task


def _start_cosigner_and_mirrors(services: RelayServices, stack: AsyncExitStack) -> None:
    for witness in services.cosigner.witnesses:
        task = asyncio.create_task(services.cosigner.collect_cosignatures(witness))
        stack.callback(task.cancel)
    for mirror in services.mirrors:
        mirror.start_thread()
        stack.callback(mirror.request_stop)
    if services.mirrors:
        stack.callback(services.blob_mirror.cancel_copies)
        stack.callback(asyncio.create_task(services.blob_mirror.follow_log()).cancel)


def _join_local_node(settings: RelaySettings, url: str, relay_key: str) -> bool:
    """Register the relay with the node in its directory. Return False if the node refuses it."""
    # A client sends a token without TLS only to a loopback address, even on its own machine.
    token = settings.token if is_loopback(urlsplit(url).hostname or "") else None
    discovery = Discovery(relay_key, {"endpoints": ENDPOINTS})
    with closing(NodeDirectory(settings.directory)) as node_directory:
        try:
            registry = RelayRegistry(node_directory.state, node_directory.store)
            registry.add_relay(url, discovery, token, also=False)
        except Refused, Misconduct:
            # The node belongs to another commons, whose history must not be published here.
            return False
    return True
