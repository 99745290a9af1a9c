"""Moves a stopped relay between its directory and PostgreSQL. An interrupted move can be rerun."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from vera import limits
from vera.directory import blobs
from vera.directory.identity import Identity
from vera.directory.node_directory import NodeDirectory
from vera.directory.paths import has_identity
from vera.directory.trust_files import TrustFiles
from vera.errors import Refused
from vera.log.index import discard_index
from vera.log.tombstones import ACCEPTED_RECORDS_NAME
from vera.system import files
from vera.system.clock import get_time_ms
from vera.transparency.merkle import Frontier
from vera.wire.keys import Signer
from vera_relay.storage.access_mode import AccessModeFile
from vera_relay.storage.applications import ApplicationStore, SqliteExecutor
from vera_relay.storage.blob_files import FileBlobStore
from vera_relay.storage.blobs import copy_blobs
from vera_relay.storage.embedded import EmbeddedLog
from vera_relay.storage.relay_directory import (
    adopt_database_roots,
    create_database_marker,
    delete_database_marker,
    has_database_marker,
    has_embedded_lines,
    open_embedded_log,
)
lazy from vera_relay.storage.blob_tables import DatabaseBlobStore
lazy from vera_relay.storage.postgres import Database, Round, connect_to_database
lazy from vera_relay.storage.replica import ReplicaLog
lazy from vera_relay.storage.shared_trust import TrustPublisher
lazy from vera_relay.storage.trust_entries import read_entries, write_entries

_LOG_FILE_NAMES = ("log.jsonl", "log.tree", "head.json", "checkpoint", ACCEPTED_RECORDS_NAME)


class MoveResult(NamedTuple):
    size: int
    root: bytes


async def move_to_database(directory: Path, url: str) -> MoveResult:
    """Copy the relay to the database at `url`, and archive its log files in `moved-TIME`."""
    relay_directory = directory / "relay"
    if not has_identity(relay_directory):
        raise Refused(f"no relay has run in {directory}")
    is_resumed = has_database_marker(relay_directory) and has_embedded_lines(relay_directory)
    open_log = EmbeddedLog if is_resumed else open_embedded_log
    seed = Identity(relay_directory).signer.seed
    with (
        closing(NodeDirectory(directory)) as node_directory,
        closing(open_log(relay_directory)) as log,
    ):
        result = MoveResult(log.size, log.root)
        roots = sorted(node_directory.trust_cache.get_pinned_roots())
        async with (
            connect_to_database(url) as database,
            database.create_relay(seed, roots) as transaction,
        ):
            if transaction:
                await _copy_to_database(log, transaction)
                # Create the marker before the commit, so that a crash cannot leave two usable logs.
                create_database_marker(relay_directory)
            elif not is_resumed or not await _has_copy(database, seed, log):
                raise Refused("that database already has a relay", "use an empty one")
    # An archived copy of a blob would outlive its erasure.
    shutil.rmtree(relay_directory / blobs.DIRECTORY_NAME, ignore_errors=True)
    archive_directory = relay_directory / f"moved-{get_time_ms()}"
    files.make_directory(archive_directory)
    _move_log_files(relay_directory, archive_directory)
    return result


async def move_from_database(directory: Path, url: str) -> MoveResult:
    """Close the log at `url` to writes and copy it to `directory`. The database keeps its rows."""
    relay_directory = directory / "relay"
    identity = Identity(relay_directory)
    if has_embedded_lines(relay_directory) and not has_database_marker(relay_directory):
        raise Refused(f"{relay_directory} has a log of its own", "use another --dir")
    async with connect_to_database(url) as database:
        await database.apply_migrations()
        database_identity = await database.fetch_identity()
        relay_key = Signer(database_identity.seed).key
        publisher = TrustPublisher(relay_directory, database, relay_key)
        has_served = publisher.read_published_entries() is not None
        with closing(NodeDirectory(directory)) as node_directory:
            adopt_database_roots(node_directory, database_identity.roots, allow_mismatch=has_served)
        await publisher.publish_changes()
        create_database_marker(relay_directory)
        with closing(ReplicaLog(relay_directory, database, relay_key)) as replica:
            result = await _close_and_copy_log(database, replica)
        with closing(SqliteExecutor(relay_directory)) as executor:
            await ApplicationStore(database).copy_to(ApplicationStore(executor), get_time_ms())
        await copy_blobs(
            DatabaseBlobStore(database, relay_directory), FileBlobStore(relay_directory)
        )
        await AccessModeFile(relay_directory).set_access_mode(database.access_mode)
    write_entries(TrustFiles(directory), database.access_state.trust)
    publisher.clear_published_entries()
    identity.replace_key(Signer(database_identity.seed))
    _move_log_files(replica.local.directory, relay_directory)
    shutil.rmtree(replica.local.directory)
    delete_database_marker(relay_directory)
    return result


async def _copy_to_database(log: EmbeddedLog, database: Database) -> None:
    tree = Frontier()
    while tree.size < log.size:
        start = tree.size
        previous_root = tree.root
        end = log.find_page_end(start, log.size, limits.MAX_BATCH_BYTES)
        lines = log.read_lines(start, end)
        tree.extend(lines.split(b"\n")[:-1])
        new_round = Round(start, tree.size, log.get_offset(start), tree.root, lines)
        await database.insert_round(new_round, previous_root)
    with closing(SqliteExecutor(log.directory)) as executor:
        await ApplicationStore(executor).copy_to(ApplicationStore(database), get_time_ms())
    await copy_blobs(FileBlobStore(log.directory), DatabaseBlobStore(database, log.directory))
    await database.set_access_mode(AccessModeFile(log.directory).access_mode)
    local_entries = read_entries(TrustFiles(log.directory.parent), {})
    await database.update_trust(lambda entries: entries | local_entries)
    head = await database.fetch_head()
    if head.size != log.size or head.root != log.root:
        raise Refused("the copy does not have the log's root, so nothing was moved")


async def _has_copy(database: Database, seed: bytes, log: EmbeddedLog) -> bool:
    identity = await database.fetch_identity()
    return identity.seed == seed and await database.has_round(log.size, log.root)


async def _close_and_copy_log(database: Database, replica: ReplicaLog) -> MoveResult:
    """Insert the round that closes the log, and retry if another process appends first."""
    while True:
        head = await replica.copy_new_rounds()
        if head.is_closed:
            return MoveResult(head.size, head.root)
        closing_round = Round(head.size, head.size, replica.local.length_bytes, head.root, b"")
        await database.insert_round(closing_round, head.root)


def _move_log_files(source_directory: Path, target_directory: Path) -> None:
    discard_index(source_directory)
    discard_index(target_directory)
    for name in _LOG_FILE_NAMES:
        if (source_directory / name).exists():
            (source_directory / name).replace(target_directory / name)
        else:
            (target_directory / name).unlink(missing_ok=True)
    files.sync_directory(target_directory)
