"""Publishes envelopes of a key other than the node's own, such as a recovery key.

These envelopes have no outbox, so they are stored only after a relay has acknowledged them. A
failed call therefore leaves no envelope with which a later call could fork the key's chain.
"""

from collections.abc import Sequence

from vera.directory.node_directory import NodeDirectory
from vera.log.line_reader import ignore_progress
from vera.sync.chain_tip import find_log_tip, sign_chain
from vera.sync.client.pool import ConnectionPool
from vera.sync.relay_registry import Relay
from vera.sync.results import SyncReport
from vera.sync.session import open_sessions
from vera.system import files
from vera.wire.envelope import Draft, Envelope
from vera.wire.keys import Signer


def publish_with_signer(
    node_directory: NodeDirectory,
    relays: list[Relay],
    pool: ConnectionPool,
    signer: Signer,
    drafts: Sequence[Draft],
) -> tuple[list[Envelope], SyncReport]:
    """See `SyncService.publish_as`. The connections of `pool` sign requests with `signer`."""
    store = node_directory.store
    with (
        files.acquire_file_lock(node_directory.path / "signer.lock"),
        open_sessions(node_directory, relays, pool, ignore_progress) as (sessions, report),
    ):
        for session in sessions:
            session.pull_log()  # Another directory may have extended the chain.
        report.raise_any_error()  # The chain's tip may be at only one relay.
        envelopes = sign_chain(drafts, signer, find_log_tip(store, signer.key))
        for session in sessions:
            session.push_envelopes(envelopes)
        if report.error:
            raise report.error
        with store.lock_for_writing():
            store.append_envelopes(envelopes)
    return envelopes, report
