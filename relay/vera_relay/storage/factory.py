"""Opens a relay's key, log, applications and access mode, from its directory or PostgreSQL."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from vera.directory.identity import Identity
from vera.directory.node_directory import NodeDirectory
from vera.errors import Refused
from vera.system.clock import get_time_ms
from vera.wire.keys import Signer
from vera_relay.settings import RelaySettings
from vera_relay.storage.access_mode import AccessModeFile, AccessModeStore
from vera_relay.storage.applications import ApplicationStore, SqliteExecutor
from vera_relay.storage.blob_files import FileBlobStore
from vera_relay.storage.blobs import BlobStore
from vera_relay.storage.protocol import RelayLog
from vera_relay.storage.relay_directory import (
    adopt_database_roots,
    create_database_marker,
    has_embedded_lines,
    open_embedded_log,
)
lazy from vera_relay.storage.blob_tables import DatabaseBlobStore
lazy from vera_relay.storage.postgres import Database, connect_to_database
lazy from vera_relay.storage.postgres_erasure import rewrite_tables
lazy from vera_relay.storage.replica import ReplicaLog
lazy from vera_relay.storage.shared_trust import TrustPublisher
lazy from vera_relay.storage.trust_entries import replace_roots


@dataclass(frozen=True)
class RelayStorage:
    signer: Signer
    log: RelayLog
    applications: ApplicationStore
    mode_store: AccessModeStore
    blobs: BlobStore
    trust_directory: Path  # It has the trust files that the relay enforces.
    database: Database | None = None

    def get_time_ms(self) -> int:
        """Return the time on the clock that all of the relay's processes share."""
        return get_time_ms() + (self.database.clock_offset_ms if self.database else 0)


@asynccontextmanager
async def open_storage(settings: RelaySettings) -> AsyncIterator[RelayStorage]:
    relay_directory = settings.directory / "relay"
    signer = Identity(relay_directory).signer
    async with AsyncExitStack() as stack:
        with closing(NodeDirectory(settings.directory)) as node_directory:
            root = None
            if settings.root:
                root = node_directory.lookup.find_key(settings.root, for_authority=True)
            if settings.database is None:
                storage = _open_embedded_storage(stack, relay_directory, signer)
                if root:
                    _set_root(node_directory, root)
            else:
                storage = await _open_database_storage(
                    stack, node_directory, settings, signer, settings.database, root
                )
        yield storage


def _open_embedded_storage(
    stack: AsyncExitStack, relay_directory: Path, signer: Signer
) -> RelayStorage:
    log = stack.enter_context(closing(open_embedded_log(relay_directory)))
    executor = stack.enter_context(closing(SqliteExecutor(relay_directory)))
    mode_store = AccessModeFile(relay_directory)
    blobs = FileBlobStore(relay_directory)
    applications = ApplicationStore(executor)
    return RelayStorage(signer, log, applications, mode_store, blobs, relay_directory.parent)


async def _open_database_storage(
    stack: AsyncExitStack,
    node_directory: NodeDirectory,
    settings: RelaySettings,
    local_signer: Signer,
    url: str,
    root: str | None,
) -> RelayStorage:
    """Open the storage in the database at `url`.

    The first process stores the key of its `local_signer`. Every process signs with that key.
    """
    relay_directory = settings.directory / "relay"
    if has_embedded_lines(relay_directory):
        raise Refused(
            f"{relay_directory} has a log of its own",
            "move it with `vera move-relay --to-database URL`",
        )
    database = await stack.enter_async_context(connect_to_database(url))
    initial_roots = [root] if root else sorted(node_directory.trust_cache.get_pinned_roots())
    async with database.create_relay(local_signer.seed, initial_roots):
        create_database_marker(relay_directory)
    await database.apply_migrations()
    identity = await database.fetch_identity()
    signer = Signer(identity.seed)
    # The roots in a directory that has served this relay may have been replaced by another.
    published = TrustPublisher(relay_directory, database, signer.key).read_published_entries()
    allow_mismatch = root is not None or published is not None
    adopt_database_roots(node_directory, identity.roots, allow_mismatch=allow_mismatch)
    if root:
        await database.update_trust(lambda entries: replace_roots(entries, root))
        _set_root(node_directory, root)

    log = ReplicaLog(relay_directory, database, signer.key, auto_resume=settings.auto_resume)
    stack.enter_context(closing(log))
    stack.push_async_callback(log.stop_writes)
    await log.refresh_view()
    await rewrite_tables(database)  # A crash may have followed an erasure.
    blobs = DatabaseBlobStore(database, relay_directory)
    applications = ApplicationStore(database)
    return RelayStorage(signer, log, applications, database, blobs, log.local.directory, database)


def _set_root(node_directory: NodeDirectory, root: str) -> None:
    """Add `root` to the trusted roots.

    If it was already a root, remove only the node's own key. Otherwise remove all other roots.
    """
    trust_files = node_directory.trust_files
    previous_roots = trust_files.anchors.read().roots
    trust_files.add_trust_anchor("roots", root)
    replaced_roots = {node_directory.key} if root in previous_roots else previous_roots
    for key in replaced_roots:
        if key != root:
            trust_files.remove_trust_anchor(key)
