"""Replaces a node's key, by a rotation or by a recovery. See `spec/keys.md`.

Every step can be repeated. The new key is stored first, and becomes the node's key last.
"""

from dataclasses import astuple, dataclass, replace

from vera.directory.node_directory import NodeDirectory
from vera.directory.pending_key_change import (
    SUCCESSOR_FILE_NAME,
    PendingKeyChange,
    PendingKeyChangeFile,
)
from vera.errors import Refused, VeraError
from vera.governance.seats import SeatAmendment
from vera.governance.service import CouncilService
from vera.key_changes.recovery_codes import find_own_lineage
from vera.key_changes.recovery_plan import RecoveryPlan, find_chain_tip
from vera.remedies import Remedy
from vera.sync.key_registration import KeyRecordRefused, register_key_record, sync_for_key_change
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.trust import permits
from vera.trust.key_lineage import Lineage
from vera.trust.key_records import (
    AcceptedTip,
    KeyRecord,
    KeyRecordType,
    sign_key_record,
    verify_key_record,
)
from vera.trust.permits import Permit
from vera.wire.canonical import Json
from vera.wire.envelope import Draft
from vera.wire.keys import Signer


@dataclass(frozen=True)
class ReplacementResult:
    key: str  # The new key.
    amendments: list[SeatAmendment]
    refusals: list[VeraError]  # Those of some relays, although another has accepted the record.


class KeyReplacement:
    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, councils: CouncilService
    ) -> None:
        self._node_directory = node_directory
        self._store = node_directory.store
        self._sync_service = sync_service
        self._councils = councils
        self._pending_file = PendingKeyChangeFile(node_directory.identity, SUCCESSOR_FILE_NAME)

    def rotate_key(self) -> ReplacementResult:
        self._node_directory.identity.load_signer()
        change = self._pending_file.load_change()
        if change and change.record:
            if verify_key_record(change.record).type != KeyRecordType.ROTATE:
                message = "a recovery of this key has not finished"
                raise Refused(message, Remedy.FINISH_KEY_REPLACEMENT, kind="retired")
            return self._finish_rotation(change, must_reindex=True)

        own_key = self._node_directory.key
        sync_for_key_change(self._sync_service)
        lineage = find_own_lineage(self._node_directory)
        successor = self._stage_successor(change)
        amendments = self._councils.replace_seats([own_key], successor.key)
        while True:
            own_permits = self._node_directory.trust_cache.list_signed_permits(own_key)
            if drafts := self._copy_permits(own_permits, lineage, successor):
                self._sync_service.publish_drafts(drafts, push=False)
            tip = find_chain_tip(self._store, own_key)
            sync_for_key_change(self._sync_service)
            with self._store.lock_for_writing():
                # Another process may have signed meanwhile, and no node would accept that later.
                latest_permits = self._node_directory.trust_cache.list_signed_permits(own_key)
                if tip == find_chain_tip(self._store, own_key) and own_permits == latest_permits:
                    record = self._sign_rotation(lineage, successor, tip)
                    rows = [astuple(replace(item, charter=None)) for item in amendments]
                    change = PendingKeyChange(successor.seed, record, rows)
                    self._pending_file.save_change(change)
                    return self._finish_rotation(change, must_reindex=False)

    def recover_key(self, plan: RecoveryPlan) -> ReplacementResult:
        """Execute `plan`. The sync service must sign its requests with `plan.recovery_signer`."""
        # The last step needs this directory's key, and must not fail after the record is sent.
        self._node_directory.identity.load_signer()
        recovery_signer = plan.recovery_signer
        lineage = plan.lineage
        change = self._pending_file.load_change()
        if change is None or not self._is_in_effect(change):
            if change and not self._can_reuse_successor(Signer(change.secret).key, plan):
                change = None
            successor = self._stage_successor(change)
            if drafts := self._copy_permits(plan.permits, lineage, successor):
                self._sync_service.publish_as(recovery_signer, drafts)
            record = KeyRecord(
                KeyRecordType.RECOVER,
                lineage.first_key,
                recovery_signer.key,
                successor.key,
                recovery_signer.key,
                lineage.recovery_count + 1,
                plan.tips,
                lineage.roots,
            )
            document = sign_key_record(record, [recovery_signer, successor])
            change = PendingKeyChange(successor.seed, document)
            self._pending_file.save_change(change)

        successor = Signer(change.secret)
        refusals = self._register_record(change)
        sync_for_key_change(self._sync_service, push=False)
        old_keys = lineage.all_keys - {successor.key}
        amendments = self._councils.replace_seats(old_keys, successor.key, recovery_signer)
        self._switch_key(successor, must_reindex=True)
        return ReplacementResult(successor.key, amendments, refusals)

    def _sign_rotation(self, lineage: Lineage, successor: Signer, tip: AcceptedTip | None) -> Json:
        record = KeyRecord(
            KeyRecordType.ROTATE,
            lineage.first_key,
            self._node_directory.key,
            successor.key,
            lineage.recovery_key,
            lineage.recovery_count,
            tips=(tip,) if tip else (),
        )
        return sign_key_record(record, [self._node_directory.signer, successor])

    def _finish_rotation(
        self, change: PendingKeyChange, *, must_reindex: bool
    ) -> ReplacementResult:
        successor = Signer(change.secret)
        refusals = self._register_record(change)
        self._switch_key(successor, must_reindex=must_reindex)
        amendments = [SeatAmendment(*row) for row in change.amendments]
        return ReplacementResult(successor.key, amendments, refusals)

    def _stage_successor(self, change: PendingKeyChange | None) -> Signer:
        successor = Signer(change.secret if change else None)
        self._pending_file.save_change(PendingKeyChange(successor.seed))
        return successor

    def _is_in_effect(self, change: PendingKeyChange) -> bool:
        """Return whether `change` is an interrupted recovery that is already in the log."""
        if change.record is None:
            return False
        record = verify_key_record(change.record)
        lineage = self._node_directory.trust_cache.get_lineages().get(record.first_key)
        return (
            lineage is not None and lineage.confirmed_key == lineage.current_key == record.successor
        )

    def _can_reuse_successor(self, key: str, plan: RecoveryPlan) -> bool:
        """Relays refuse a used key, and no key can withdraw a permit of an earlier plan."""
        expected_permits = {permit._replace(issuer=key) for permit in plan.permits}
        signed_permits = self._node_directory.trust_cache.list_signed_permits(key)
        policy = self._node_directory.get_policy()
        is_used = policy.is_revoked(key) or policy.is_member(key) or key in plan.lineage.all_keys
        return not is_used and expected_permits.issuperset(signed_permits)

    def _copy_permits(
        self, originals: list[Permit], lineage: Lineage, successor: Signer
    ) -> list[Draft]:
        """Return drafts of the copies of `originals` that `successor` has not published yet."""
        if not self._node_directory.get_policy().can_post(lineage.current_key):
            return []  # A demoted admin's permits have no effect, and it cannot publish copies.
        published = set(self._node_directory.trust_cache.list_signed_permits(successor.key))
        copies = [permit._replace(issuer=successor.key) for permit in originals]
        documents: list[Json] = [
            permits.sign_permit(successor, copy, get_time_ms())
            for copy in copies
            if copy not in published
        ]
        return permits.build_permit_drafts(documents)

    def _register_record(self, change: PendingKeyChange) -> list[VeraError]:
        try:
            return register_key_record(self._sync_service, change.record)
        except KeyRecordRefused:
            # The secret is kept, because an amendment may have given its key a seat.
            self._pending_file.save_change(PendingKeyChange(change.secret))
            raise

    def _switch_key(self, successor: Signer, *, must_reindex: bool) -> None:
        """With `must_reindex`, the log may have messages for `successor` that the index omits."""
        with self._store.lock_for_writing():
            # A crash after this step only makes the old key send its envelopes again.
            self._sync_service.reset_own_chain()
            if must_reindex:
                self._store.clear_index()
            self._node_directory.identity.switch_to_successor(successor)
            self._pending_file.delete_change()
