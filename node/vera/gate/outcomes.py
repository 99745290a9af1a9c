"""`OutcomeRecorder`: signs at most one outcome for each started call, from any process."""

from contextlib import suppress

from vera.capability.enforcer import ReceiptEvent
from vera.capability.receipts import Receipt, build_outcome_draft, get_receipt_topic, parse_receipt
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, VeraError
from vera.gate.enforcer_store import LogEnforcerStore
from vera.sync.credential_check import allow_credentials
from vera.sync.service import SyncService
from vera.text.escaping import quote_untrusted
from vera.wire.envelope import parse_records
from vera.wire.validators import is_digest


class OutcomeRecorder:
    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, store: LogEnforcerStore
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._store = store

    def find_started_receipt(self, digest: str) -> Receipt:
        """Return this gate's `started` receipt with the full id `digest`, or raise `InputError`."""
        envelope = self._node_directory.lookup.find_envelope(digest) if is_digest(digest) else None
        for receipt in parse_records([envelope] if envelope else [], parse_receipt):
            is_own = receipt.enforcer == self._store.audience
            is_start = receipt.event == ReceiptEvent.STARTED and bool(receipt.chain)
            if is_own and is_start and receipt.bundle == self._store.bundle:
                return receipt
        raise InputError(
            f"{quote_untrusted(digest)} is not the id of a `started` receipt of this gate",
            kind="unknown_receipt",
        )

    def record_outcome(self, started: Receipt, outcome: ReceiptEvent, reason: str) -> bool:
        """Return whether `outcome` was signed. It is not if `started` already has one."""
        if not self._store.has_synced():
            # A gate that was restored from a backup must first receive its own later records.
            with suppress(VeraError):
                self._store.refresh_view()
        # Two outcomes for one use would make the trail invalid. Unlike the gate's lock, the log's
        # is never held during a request to a relay.
        with self._node_directory.store.lock_for_writing():
            if self._has_outcome(started):
                return False
            draft = build_outcome_draft(started, outcome, reason)
            with allow_credentials():  # It repeats the text of `started`.
                self._sync_service.publish_drafts([draft], push=False)
        if outcome != ReceiptEvent.NOT_RUN:
            self._store.pending.remove_call(started.chain[-1])
        self._sync_service.sync_relays(pull=False)  # After a failure, it stays in the outbox.
        return True

    def _has_outcome(self, started: Receipt) -> bool:
        store = self._node_directory.store
        envelopes = store.read_topic_records(
            [get_receipt_topic(started.chain[-1])],
            store.find_position(started.digest) or 0,
            [started.enforcer],
        )
        return any(item.use == started.digest for item in parse_records(envelopes, parse_receipt))
