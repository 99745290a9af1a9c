"""Decides which keys may read, write and act as operators. Levels are computed as on a node."""

import asyncio
import logging
from enum import StrEnum

from vera.directory.trust_cache import TrustCache
from vera.directory.trust_files import TrustFiles
from vera.errors import StoreError
from vera.log.index import Extent
from vera.system.clock import get_time_ms
from vera.trust.access_policy import AccessPolicy
from vera.trust.key_records import KEY_TOPIC, KeyRecord, read_key_record
from vera.trust.levels import Level
from vera.trust.permits import RECEIPT_TOPIC, InviteReceipt, read_permit_records
from vera.wire.envelope import Envelope
from vera_relay.errors import RequestError
from vera_relay.key_checks import find_refusal_reason, has_key_record
from vera_relay.settings import AccessMode
from vera_relay.storage.factory import RelayStorage

logger = logging.getLogger("vera.relay")


class DenialReason(StrEnum):
    NOT_PERMITTED = "not_permitted"
    REVOKED = "revoked"
    RETIRED = "retired"


class AccessControl:
    def __init__(self, node_key: str, storage: RelayStorage) -> None:
        self.relay_key = storage.signer.key
        self._mode_store = storage.mode_store
        self._log = storage.log.local
        self._trust_files = TrustFiles(storage.trust_directory)
        self.trust_cache = TrustCache(
            self._trust_files, node_key, self._log, self._log.directory, lambda: [self.relay_key]
        )
        self._cached_extent: Extent | None = None
        self._last_error: str | None = None
        # This raises if a trust file is unreadable, so that the relay does not start.
        self._policy = self.trust_cache.get_policy(get_time_ms())

    @property
    def mode(self) -> AccessMode:
        """On a shared log, another process may change the mode between any two requests."""
        return self._mode_store.access_mode

    def get_policy(self) -> AccessPolicy:
        """Return the policy for the current permits and trust files.

        Raises `RequestError` with status 503 while a trust file is unreadable.
        """
        if self._cached_extent is self._log.extent:
            return self._policy
        try:
            self._policy = self.trust_cache.get_policy(get_time_ms())
        except (OSError, StoreError) as error:
            if self._last_error != str(error):
                logger.error("refusing requests: %s", error)
            self._last_error = str(error)
            detail = "the relay cannot read its access policy"
            raise RequestError(503, "unavailable", detail, retry_after_seconds=5) from None
        self._last_error = None
        # The requests of one event loop iteration share one check of the trust files.
        # That check costs 10 microseconds of CPU, which is about 5% of the cost of a post.
        self._cached_extent = self._log.extent
        asyncio.get_running_loop().call_soon(self._expire_cached_policy)
        return self._policy

    def get_envelope_denial(self, policy: AccessPolicy, envelope: Envelope) -> DenialReason | None:
        """Return why `envelope` may not be appended, or None if it may."""
        # Another relay's receipt is accepted, because it proves the membership that it granted.
        if envelope.topic == RECEIPT_TOPIC and self._is_receipt_for_admin_invite(policy, envelope):
            return None
        if envelope.topic == KEY_TOPIC:
            return self._get_key_record_denial(policy, envelope)
        denial = self.get_sender_denial(policy, envelope.sender)
        if denial and self._is_for_poster(policy, envelope):
            return None
        return denial

    def get_sender_denial(self, policy: AccessPolicy, sender: str) -> DenialReason | None:
        """Return why the key `sender` may not post, or None if it may."""
        if sender == self.relay_key or policy.can_post(sender):
            return None
        if policy.is_retired(sender):
            return DenialReason.RETIRED
        if policy.is_revoked(sender):
            return DenialReason.REVOKED
        if self.mode is AccessMode.OPEN:
            return None
        return DenialReason.NOT_PERMITTED

    def is_admitted(self, key: str) -> bool:
        """Return whether the key `key` is a member, or needs no membership."""
        policy = self.get_policy()
        return policy.is_member(key) or self.get_sender_denial(policy, key) is None

    def find_key_record_refusal(self, record: KeyRecord) -> str | None:
        """Return why `record` may not be appended, or None if it may."""
        return find_refusal_reason(self.trust_cache, self.get_policy(), record, self.is_admitted)

    def require_member(self, key: str) -> None:
        """Raise `RequestError` unless `key` is a member's key or a member's recovery key."""
        policy = self.get_policy()
        key = policy.get_recoverable_key(key) or key
        if policy.is_retired(key):
            raise RequestError(403, "retired", "this key has been replaced by another")
        if policy.is_revoked(key):
            raise RequestError(403, "not_a_member", "this key was revoked")
        if not policy.is_member(key):
            raise RequestError(403, "not_a_member", "this relay is for members only")

    def require_operator(self, key: str) -> None:
        """Raise `RequestError` unless `key` is an admin or an operator in the trust files."""
        policy = self.get_policy()
        anchors = self._trust_files.anchors.read()
        if key in policy.select_usable_keys(anchors.operators | anchors.legacy_operators):
            return
        if policy.trust.get_level(key) is not Level.ADMIN:
            raise RequestError(401, "operator_only", "this route is for admins and operators only")

    def _expire_cached_policy(self) -> None:
        self._cached_extent = None

    def _get_key_record_denial(
        self, policy: AccessPolicy, envelope: Envelope
    ) -> DenialReason | None:
        """Anyone may carry a lineage's next record, as from another relay, but no conflict."""
        for record, carrier in read_key_record(envelope):
            if has_key_record(self.trust_cache, record):
                return self.get_sender_denial(policy, carrier)
            if self.find_key_record_refusal(record) is None:
                return None
        return DenialReason.NOT_PERMITTED

    def _is_for_poster(self, policy: AccessPolicy, envelope: Envelope) -> bool:
        """Return whether `envelope` is a poster's earlier history, or its recovery key's record."""
        if tip := policy.successions.tips.get(envelope.sender):
            return envelope.seq <= tip.seq and envelope.sender in policy.former_posters
        key = policy.get_recoverable_key(envelope.sender)
        return key is not None and envelope.is_record and policy.can_post(key)

    def _is_receipt_for_admin_invite(self, policy: AccessPolicy, envelope: Envelope) -> bool:
        invites = self.trust_cache.get_ledger().invites
        for record in read_permit_records(envelope):
            if not isinstance(record, InviteReceipt):
                continue
            for invite in invites.get((record.relay, record.invite), ()):
                if policy.trust.get_level(invite.issuer) is Level.ADMIN:
                    return True
        return False
