"""Accepts a relay that was restored from a backup, and uploads the envelopes that it lost."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused
from vera.remedies import Remedy
from vera.sync.blob_uploads import schedule_all_uploads
from vera.sync.client.api import RelayApi
from vera.sync.client.connection import Connection
from vera.sync.relay_registry import Relay
from vera.sync.results import SyncReport
from vera.sync.served_digests import ServedDigests
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.wire.discovery import Discovery
from vera.wire.envelope import Envelope


@dataclass
class AcceptResult(SyncReport):
    republished: int = 0
    # Lost envelopes that the relay refused, by reason. A later `accept` uploads them again.
    refusals: Counter[str] = field(default_factory=Counter)

    @property
    def refused(self) -> int:
        return self.refusals.total()


def accept_relay(
    node_directory: NodeDirectory, sync_service: SyncService, url: str | None, key: str | None
) -> AcceptResult:
    """Accept the current log of the relay at `url`. If its key changed, `key` must confirm it."""
    relay = sync_service.get_relay(url)
    served_digests = ServedDigests(node_directory.path, relay)
    result = AcceptResult()
    with Connection(relay.url, node_directory.identity, relay.token) as connection:
        api = RelayApi(connection)
        discovery = connection.fetch_discovery()
        _check_relay_key(relay, discovery, key)
        served_digests.archive_digests(get_time_ms())
        relay = sync_service.relays.reset_relay(relay, discovery)
        schedule_all_uploads(node_directory, relay)
        # This pull may fail, because the relay may have lost this node's own admission.
        sync_service.sync_relays([relay], push=False)
        _republish_envelopes(api, _find_lost_envelopes(node_directory, served_digests), result)
        result.relay_results = sync_service.sync_relays([relay]).relay_results
        if result.refused:
            # That sync pushed this node's own permits, which may admit the refused senders.
            _republish_envelopes(api, _find_lost_envelopes(node_directory, served_digests), result)
    if not result.refused:
        served_digests.delete_archives()
    return result


def batch_until_each_record(envelopes: Iterable[Envelope]) -> Iterator[list[Envelope]]:
    """Yield batches that end at each record, since a permit affects the envelopes after it."""
    batch: list[Envelope] = []
    for envelope in envelopes:
        batch.append(envelope)
        if envelope.is_record or len(batch) == limits.MAX_ARCHIVE_REQUEST_ENVELOPES:
            yield batch
            batch = []
    if batch:
        yield batch


def _check_relay_key(relay: Relay, discovery: Discovery, expected_key: str | None) -> None:
    if expected_key is not None and discovery.key != expected_key:
        message = f"{relay.url} does not have the key {expected_key}"
        raise InputError(message, "ask its operator again")
    if relay.native and not (discovery.key and discovery.has_endpoint("log")):
        message = f"{relay.url} no longer signs checkpoints"
        raise Refused(message, Remedy.LEAVE_RELAY, kind="key_changed")
    if expected_key is None and discovery.key != relay.key:
        raise Refused(
            f"{relay.url} now has another key; accepting it would upload every envelope "
            "that was served under the pinned key",
            Remedy.GIVE_RELAY_KEY,
            kind="key_changed",
        )


def _find_lost_envelopes(
    node_directory: NodeDirectory, served_digests: ServedDigests
) -> Iterator[Envelope]:
    for digest in served_digests.list_possibly_lost():
        if envelope := node_directory.lookup.find_envelope(digest.hex()):
            yield envelope


def _republish_envelopes(
    api: RelayApi, envelopes: Iterable[Envelope], result: AcceptResult
) -> None:
    """Upload `envelopes`, add to `result.republished` and replace `result.refusals`."""
    result.refusals.clear()
    for batch in batch_until_each_record(envelopes):
        for publish_result in api.upload_envelopes(batch):
            if publish_result.reason is None:
                result.republished += 1
            elif not publish_result.is_acknowledged:
                result.refusals[publish_result.detail] += 1
