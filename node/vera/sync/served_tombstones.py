"""Requires an erasure record for each tombstone that a relay serves, so that it hides no line."""

from collections.abc import Sequence

from vera.directory.node_directory import NodeDirectory
from vera.log.tombstones import read_accepted_records, save_accepted_record
from vera.sync.client.connection import Connection
from vera.sync.erasures import apply_erasures, create_authority, create_planner
from vera.sync.provisional_tombstones import has_member_record, save_provisional
from vera.trust.erasure import Authority, Erasure
from vera.wire.tombstone import Tombstone


def find_unconfirmed(
    node_directory: NodeDirectory, connection: Connection, tombstones: Sequence[Tombstone]
) -> list[Tombstone]:
    """Return the `tombstones` for which the node's log has no valid record."""
    apply_erasures(node_directory, retry_deferred=True)
    store = node_directory.store
    discovery = connection.fetch_member_discovery()
    authorities = [create_authority(node_directory)]
    required = Authority.UNKNOWN_AUTHOR
    if not node_directory.trust_files.anchors.read().roots:
        # Such a node knows no admin. The relay's claim admits a gap, and erases nothing here.
        authorities.append(create_authority(node_directory, discovery.roots))
    elif discovery.document.get("access") != "open":
        required = Authority.MEMBER  # Otherwise the relay could sign with a key of its own.
    accepted_digests = read_accepted_records(node_directory.path)

    def has_compared_line(erasure: Erasure) -> bool:
        own_tombstone = store.find_tombstone(erasure.target)
        return own_tombstone is not None and own_tombstone.leaf == erasure.leaf

    def is_valid(erasure: Erasure, tombstone: Tombstone) -> bool:
        if not erasure.covers_tombstone(tombstone):
            return False
        stored = node_directory.lookup.find_envelope(tombstone.digest.hex())
        if stored and not erasure.is_true_of(stored):
            return False
        if has_compared_line(erasure):
            return erasure.envelope.digest.hex() in accepted_digests
        return any(item.find_authority(erasure, required) >= required for item in authorities)

    planner = create_planner(node_directory)
    unconfirmed = []
    for tombstone in tombstones:
        records = store.read_erasures(tombstone.target)
        erasure = next((record for record in records if is_valid(record, tombstone)), None)
        if erasure is None:
            unconfirmed.append(tombstone)
            continue
        if not has_compared_line(erasure) and not has_member_record(node_directory, tombstone):
            save_provisional(node_directory, tombstone)
        if placeholder := planner.plan_placeholder(erasure.target):
            save_accepted_record(node_directory.path, erasure.envelope.digest)
            store.append_envelopes([placeholder])
    return unconfirmed
