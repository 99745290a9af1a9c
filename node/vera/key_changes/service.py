"""`KeyService`: recovery codes, rotation and recovery for one node."""

from collections.abc import Callable

from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused
from vera.governance.seats import SeatAmendment
from vera.governance.service import CouncilService
from vera.key_changes.recovery_codes import commit_recovery_code
from vera.key_changes.recovery_plan import RecoveryPlan, plan_recovery
from vera.key_changes.replacement import KeyReplacement, ReplacementResult
from vera.remedies import Remedy
from vera.sync.key_registration import check_recovery_key, sync_for_key_change
from vera.sync.served_digests import ServedDigests
from vera.sync.service import SyncService
from vera.trust.key_lineage import Lineage
from vera.trust.recovery_code import RecoveryCode
from vera.wire.url import normalize_relay_url


def _ignore_code(code: str) -> None:
    pass


class KeyService:
    """After `rotate` or `recover`, open a new `Node`: the present one has the retired key."""

    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, councils: CouncilService
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils

    def has_recovery_code(self) -> bool:
        own_key = self._node_directory.key
        return self._node_directory.get_policy().get_recovery_key(own_key) is not None

    def create_recovery_code(
        self, present_code: str | None = None, show_code: Callable[[str], None] = _ignore_code
    ) -> str:
        """Commit to a new recovery code, and return it. Only `present_code` replaces a code.

        If the process ends before `show_code` has returned, the next call returns the same code.
        """
        code = None if present_code is None else RecoveryCode.from_text(present_code)
        return commit_recovery_code(self._node_directory, self._sync_service, code, show_code)

    def record_recovery_key(self) -> list[SeatAmendment]:
        """Propose that each council in which this key has a seat records its recovery key."""
        own_key = self._node_directory.key
        return self._councils.replace_seats([own_key], own_key)

    def rotate(self) -> ReplacementResult:
        """Transfer this key's level, name, permits and seats to a new key. It is idempotent."""
        return KeyReplacement(self._node_directory, self._sync_service, self._councils).rotate_key()

    def plan_recovery(
        self,
        url: str,
        code: str,
        *,
        token: str | None = None,
        stolen_since: str | None = None,
        keep_all: bool = False,
    ) -> RecoveryPlan:
        """Join and pull the relay at `url`, and return what `recover` would keep. Signs nothing.

        `stolen_since` is the id of the first envelope that a thief signed. `keep_all` states that
        there was no thief.
        """
        if stolen_since is not None and keep_all:
            raise InputError("a recovery cannot both keep everything and start at a theft")
        recovery_signer = RecoveryCode.from_text(code).derive_signer()
        check_recovery_key(url, recovery_signer)
        self._check_directory_is_usable(recovery_signer.key)
        with self._sync_service.borrow_identity(recovery_signer) as sync_service:
            sync_service.select_or_join_relays(normalize_relay_url(url), token)
            sync_for_key_change(sync_service, push=False)
        lineage = self._find_lineage(recovery_signer.key)
        if lineage is None:
            message = f"the log of {url} has no commitment to this recovery code"
            raise Refused(message, kind="unknown_recovery_code")
        if not self._node_directory.trust_files.anchors.read().roots:
            # The recovery key signed these roots, so the relay cannot choose them.
            for root in lineage.roots:
                self._node_directory.trust_files.add_trust_anchor("roots", root)

        store = self._node_directory.store
        theft_position = store.extent.line_count if keep_all else None
        if stolen_since is not None:
            envelope = self._node_directory.lookup.find_envelope(stolen_since)
            if envelope is None:
                raise InputError(f"the log has no envelope with the id {stolen_since.strip()}")
            theft_position = store.find_position(envelope.digest.hex())
        served_digests = {
            digest
            for relay in self._sync_service.relays.list_relays()
            for digest in ServedDigests(self._node_directory.path, relay).read_digests()
        }
        return plan_recovery(
            self._node_directory, lineage, recovery_signer, theft_position, served_digests
        )

    def recover(self, plan: RecoveryPlan) -> ReplacementResult:
        """Make a new key the successor of the key that `plan` recovers. It is idempotent."""
        with self._sync_service.borrow_identity(plan.recovery_signer) as sync_service:
            councils = CouncilService(self._node_directory, sync_service)
            return KeyReplacement(self._node_directory, sync_service, councils).recover_key(plan)

    def _find_lineage(self, recovery_key: str) -> Lineage | None:
        lineages = self._node_directory.trust_cache.get_lineages().values()
        return next((item for item in lineages if item.recovery_key == recovery_key), None)

    def _check_directory_is_usable(self, recovery_key: str) -> None:
        """Refuse to overwrite the key of another party."""
        own_key = self._node_directory.key
        lineage = self._find_lineage(recovery_key)
        if lineage and own_key in lineage.all_keys:
            return
        store = self._node_directory.store
        has_signed = store.query_index(lambda index: index.get_sender(own_key)) is not None
        grant = self._node_directory.get_policy().trust.effective_grants.get(own_key)
        if has_signed or (grant and grant.issuer) or self._node_directory.has_local_relay():
            raise Refused(
                f"{self._node_directory.path} has a key that is in use, and that this recovery "
                "code does not belong to",
                Remedy.USE_OWN_DIRECTORY,
                kind="directory_in_use",
            )
