"""Returns to a promoted database what it lacks. See `spec/store.md`, Failover.

A promoted standby may lack acknowledged lines, so the database is *fenced*, and no process appends
or serves, until it is resumed. Each such line is in the replica of the process that acknowledged
it, and the fence keeps every replica a prefix of one history.
"""

import logging
from contextlib import closing
from pathlib import Path

from vera import limits
from vera.errors import Refused, StoreError
from vera.log.head import read_recorded_frontier
from vera.wire.keys import Signer
from vera.wire.tombstone import is_placeholder
from vera_relay.storage.blob_tables import DatabaseBlobStore
from vera_relay.storage.embedded import EmbeddedLog
from vera_relay.storage.postgres import Database, Round, connect_to_database
from vera_relay.storage.postgres_erasure import overwrite_line, rewrite_tables
from vera_relay.storage.shared_trust import load_access_state

logger = logging.getLogger("vera.relay")


async def resume_relay(directory: Path, url: str, expected_size: int) -> int:
    """Lift the fence of the database at `url` if it has `expected_size` lines. Return its size."""
    async with connect_to_database(url) as database:
        await database.apply_migrations()
        timeline = (await database.fetch_head()).fenced_timeline
        if timeline is None:
            raise Refused("that database is not waiting to be resumed", kind="not_fenced")
        relay_key = Signer((await database.fetch_identity()).seed).key
        await restore_from_idle_replicas(database, directory / "relay", relay_key)
        size = (await database.fetch_head()).size
        if size < expected_size:
            raise Refused(
                f"the database has {size} lines, and --size is {expected_size}",
                "start the process that has the other lines, which then restores them",
                kind="lines_missing",
            )
        await database.resume_timeline(timeline)
        return size


def build_fenced_error(size: int) -> StoreError:
    return StoreError(
        f"the database was promoted or recovered, and may lack acknowledged lines; it has {size}",
        "stop the old primary, let every relay process connect, and run `vera resume-relay`",
        kind="failed_over",
    )


async def restore_from_idle_replicas(
    database: Database, relay_directory: Path, relay_key: str
) -> None:
    for log_path in sorted(relay_directory.glob("replica-*/log.jsonl")):
        try:
            replica = EmbeddedLog(log_path.parent, is_replica=True)
        except StoreError as error:
            if error.kind == "locked":
                continue  # The process that holds the lock restores from it.
            raise
        with closing(replica):
            await restore_from_replica(database, replica, relay_key)


async def restore_from_replica(database: Database, replica: EmbeddedLog, relay_key: str) -> None:
    """Copy the lines, erasures and access state that `replica` has and the database lacks."""
    state = load_access_state(replica.directory, relay_key)
    if state is None:
        return  # The replica has never been served, or belongs to another relay.
    await database.restore_access_state(state)  # No line is restored under an older mode.
    await _upload_lines(replica, database)
    if not await database.has_round(replica.size, replica.root):
        return
    blobs = DatabaseBlobStore(database, replica.directory)
    for entry, tombstone in replica.list_tombstones():
        if not is_placeholder(tombstone):
            await blobs.delete_blobs(tombstone.id)
            await overwrite_line(database, entry, tombstone.line)
    await rewrite_tables(database)


async def _upload_lines(log: EmbeddedLog, database: Database) -> None:
    """Extend the database's log to `log`. Do nothing unless it is a prefix of `log`."""
    while (head := await database.fetch_head()).size < log.size and not head.is_closed:
        tree = read_recorded_frontier(log.directory, head.size)
        if tree.root != head.root:
            return
        end = log.find_page_end(head.size, log.size, limits.MAX_BATCH_BYTES)
        lines = log.read_lines(head.size, end)
        tree.extend(lines.split(b"\n")[:-1])
        new_round = Round(head.size, end, log.get_offset(head.size), tree.root, lines)
        if await database.insert_round(new_round, head.root, ignore_fence=True):
            logger.warning("restored lines %d to %d from %s", head.size + 1, end, log.directory)
