"""Decides whether a key record may enter the log, so that an honest relay's log has no conflict."""

from collections.abc import Callable

from vera.directory.trust_cache import TrustCache
from vera.trust.access_policy import AccessPolicy
from vera.trust.key_lineage import Lineage, find_conflict_reason
from vera.trust.key_records import KeyRecord, KeyRecordType
from vera.trust.levels import Level
from vera.trust.permits import PermitType


def has_key_record(trust_cache: TrustCache, record: KeyRecord) -> bool:
    return any(carried.record == record for carried in trust_cache.list_key_records())


def find_refusal_reason(
    trust_cache: TrustCache,
    policy: AccessPolicy,
    record: KeyRecord,
    is_admitted: Callable[[str], bool],
) -> str | None:
    """Return why `record` may not be appended, or None if it may."""
    lineages = trust_cache.get_lineages()
    lineage = lineages.get(record.first_key) or Lineage.from_first_key(record.first_key)
    if not is_admitted(lineage.current_key):
        return "the key is not a member"
    if conflict_reason := find_conflict_reason(lineage, record):
        return conflict_reason
    signing_keys = _list_signing_keys(trust_cache)
    if record.first_key not in lineages and record.first_key in signing_keys:
        return "the key belongs to another lineage"
    for key in record.signing_keys - {lineage.current_key, lineage.recovery_key}:
        # A revoked successor would make the whole lineage revoked, and so prevent its recovery.
        if key in signing_keys or policy.is_revoked(key) or policy.is_member(key):
            return "the new key has been used before"
    if record.type == KeyRecordType.ROTATE and policy.trust.get_level(record.signer) is Level.ADMIN:
        revoked_keys = _list_revoked_keys(trust_cache, record.signer)
        if not revoked_keys <= _list_revoked_keys(trust_cache, record.successor):
            return "the new key has not signed the old key's revocations again"
    return None


def _list_revoked_keys(trust_cache: TrustCache, issuer: str) -> set[str]:
    signed_permits = trust_cache.list_signed_permits(issuer)
    return {permit.subject for permit in signed_permits if permit.type == PermitType.REVOKE}


def _list_signing_keys(trust_cache: TrustCache) -> set[str]:
    records = trust_cache.list_key_records()
    return {key for carried in records for key in carried.record.signing_keys}
