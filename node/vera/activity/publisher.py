"""Moves the spool's entries into signed batches, and pushes those."""

from itertools import batched

from vera import limits
from vera.activity import batches
from vera.activity.entries import merge_entries
from vera.activity.spool import Spool, read_entries
from vera.directory.node_directory import NodeDirectory
from vera.governance.repository import Council, CouncilRepository
from vera.sync.credential_check import allow_credentials
from vera.sync.service import SyncService
from vera.system import files
from vera.wire.envelope import Draft, parse_records


class ActivityPublisher:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._spool = Spool(node_directory.path)
        self._repository = CouncilRepository(node_directory.store)

    def publish_spool(self) -> None:
        """Sync, sign the spool's entries and push them. Raises the error of a failed sync.

        Entries stay in the spool while the key is locked, no relay is joined, or their council's
        charter is not in the log.
        """
        if not self._node_directory.identity.is_signer_loaded:
            return
        # Pulling first gives the current charter, and keeps a restored node from forking its chain.
        report = self._sync_service.sync_relays(push=False)
        if any(result.pulled for result in report.relay_results):
            with files.acquire_file_lock(self._node_directory.path / "activity.lock"):
                for council_id in self._spool.list_councils():
                    if council := self._repository.find_council(council_id):
                        self._sign_segments(council)
            report = self._sync_service.sync_relays(pull=False)
        if report.error:
            raise report.error

    def _sign_segments(self, council: Council) -> None:
        signer = self._node_directory.signer
        for path in self._spool.close_segments(council.id):
            for entries in batched(read_entries(path), limits.MAX_BATCH_LINES, strict=False):
                drafts = self._build_missing_key_drafts(council)
                drafts += batches.build_batch_drafts(
                    signer, council.id, council.charter.digest, merge_entries(entries)
                )
                with allow_credentials():  # A ciphertext can resemble a token.
                    self._sync_service.publish_drafts(drafts, push=False)
            path.unlink()

    def _build_missing_key_drafts(self, council: Council) -> list[Draft]:
        signer, charter = self._node_directory.signer, council.charter
        topic = batches.get_key_topic(charter.digest)
        envelopes = self._node_directory.store.read_topic_records([topic], 0, [signer.key])
        missing_readers = {signer.key, *charter.recipients}
        for record in parse_records(envelopes, batches.parse_key_record):
            missing_readers.difference_update(record.readers)
        return list(batches.build_key_drafts(signer, charter.digest, sorted(missing_readers)))
