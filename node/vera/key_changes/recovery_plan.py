"""Decides which of a lost or stolen key's acts its recovered successor keeps."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from vera.directory.node_directory import NodeDirectory
from vera.log.entries import Entry
from vera.log.index import Index
from vera.log.store import Store
from vera.trust import permits
from vera.trust.access_policy import AccessPolicy
from vera.trust.key_lineage import Lineage
from vera.trust.key_records import KEY_TOPIC, AcceptedTip, KeyRecord, read_key_record
from vera.trust.permits import Permit, PermitType
from vera.trust.resolution import PermitLedger
from vera.wire.envelope import Envelope
from vera.wire.keys import Signer

_LEVEL_PERMIT_TYPES = (PermitType.GRANT, PermitType.REVOKE)


@dataclass(frozen=True)
class KeyAct:
    """The first publication of a rotation or a permit, by the owner or by a thief."""

    envelope_id: str
    position: int  # In the local log.
    ts: int
    content: KeyRecord | Permit

    @property
    def is_rotation(self) -> bool:
        return isinstance(self.content, KeyRecord)


@dataclass(frozen=True)
class RecoveryPlan:
    lineage: Lineage
    recovery_signer: Signer
    acts: list[KeyAct]  # In the log's order.
    discarded_acts: list[KeyAct]  # Those of `acts` that the recovery undoes.
    tips: tuple[AcceptedTip, ...]
    permits: list[Permit]  # The successor signs these as its own.
    suspended_keys: list[str]  # They lose their grant, but are not revoked.
    still_revoked_keys: list[str]  # Their revocation is disputed, and is kept.


def plan_recovery(
    node_directory: NodeDirectory,
    lineage: Lineage,
    recovery_signer: Signer,
    theft_position: int | None,
    served_digests: Container[bytes],
) -> RecoveryPlan:
    """Plan a recovery that keeps what is in the log before `theft_position`.

    Without `theft_position`, it is unknown who signed the rotations that the code has not
    confirmed. The plan then discards them, and admits no key whose level was changed after the
    first of them. That is safe whether the owner or a thief changed it.
    """
    store, trust_cache = node_directory.store, node_directory.trust_cache
    origins = _find_origins(store, lineage)
    acts = sorted(dict.fromkeys(origins.values()), key=lambda act: act.position)
    end_position = theft_position
    if end_position is None:
        rotation_positions = (act.position for act in acts if act.is_rotation)
        end_position = next(rotation_positions, store.extent.line_count)

    def is_kept(content: KeyRecord | Permit) -> bool:
        return content not in origins or origins[content].position < end_position

    last_key = lineage.confirmed_key or lineage.first_key
    tips: list[AcceptedTip] = []
    for rotation in takewhile(is_kept, lineage.unconfirmed_rotations):
        tips += rotation.tips
        last_key = rotation.successor
    # The recovery pushes this directory's outbox, but relays refuse the local branch of a fork.
    is_linear = store.has_linear_chain(last_key)

    def is_acceptable(entry: Entry) -> bool:
        return entry.position < end_position and (is_linear or entry.digest in served_digests)

    if last_tip := find_chain_tip(store, last_key, is_acceptable):
        tips.append(last_tip)

    kept_permits = list(filter(is_kept, trust_cache.list_signed_permits(last_key)))
    later_acts = [act for act in acts if act.position >= end_position]
    disputed_permits = []
    if theft_position is None:
        disputed_permits = [act.content for act in later_acts if isinstance(act.content, Permit)]
    policy, ledger = node_directory.get_policy(), trust_cache.get_ledger()
    revocations = _select_needed_revocations(policy, ledger, lineage, disputed_permits)
    kept_permits, suspended_keys = _suspend_keys(policy, ledger, kept_permits, disputed_permits)
    still_revoked_keys = {policy.get_current_key(permit.subject) for permit in revocations}
    still_revoked_keys -= {invite_key for _, invite_key in ledger.invites}
    return RecoveryPlan(
        lineage,
        recovery_signer,
        acts,
        discarded_acts=[act for act in later_acts if act.content not in revocations],
        tips=lineage.complete_tips(tips),
        permits=[*kept_permits, *revocations],
        suspended_keys=[key for key in suspended_keys if key not in still_revoked_keys],
        still_revoked_keys=sorted(still_revoked_keys),
    )


def find_chain_tip(
    store: Store, key: str, predicate: Callable[[Entry], bool] | None = None
) -> AcceptedTip | None:
    """Return the envelope of `key` with the highest `seq`, of those that satisfy `predicate`."""

    def find_envelope(index: Index) -> Envelope | None:
        entries = filter(predicate, index.list_chain(key, 1, newest_first=True))
        return next(store.read_records(entries), None)

    envelope = store.query_index(find_envelope)
    return AcceptedTip(key, envelope.seq, envelope.link) if envelope else None


def _select_needed_revocations(
    policy: AccessPolicy, ledger: PermitLedger, lineage: Lineage, disputed_permits: list[Permit]
) -> list[Permit]:
    """Return the revocations of keys that another issuer admits: no expired grant stops those."""
    revocations = [permit for permit in disputed_permits if permit.type == PermitType.REVOKE]
    if not revocations:
        return []
    admitted_keys = set()
    for record in ledger:
        if not isinstance(record, Permit) or record.issuer == lineage.current_key:
            continue
        if record.type in (PermitType.GRANT, PermitType.INVITE):
            admitted_keys |= {record.subject, *ledger.get_redeemers(record)}
    return [
        permit
        for permit in revocations
        if (key := policy.get_current_key(permit.subject)) in admitted_keys
        and key in policy.trust.revoked
    ]


def _suspend_keys(
    policy: AccessPolicy,
    ledger: PermitLedger,
    kept_permits: list[Permit],
    disputed_permits: list[Permit],
) -> tuple[list[Permit], list[str]]:
    """Make `kept_permits` admit no subject of `disputed_permits`. Also list the affected keys."""
    disputed_keys = {
        policy.get_current_key(permit.subject)
        for permit in disputed_permits
        if permit.type in _LEVEL_PERMIT_TYPES
    }
    remaining_permits = []
    admitted_keys = set()
    for permit in kept_permits:
        if permit.type == PermitType.GRANT:
            admitted_keys.add(policy.get_current_key(permit.subject))
        elif permit.type == PermitType.INVITE:
            redeemers = ledger.get_redeemers(permit)
            admitted_keys |= redeemers
            if permit.subject in disputed_keys:  # The invite was withdrawn.
                disputed_keys |= redeemers
                if not redeemers:
                    continue
        remaining_permits.append(permit)
    suspended_keys = sorted(admitted_keys & disputed_keys)
    next_seq = max((permit.seq for permit in kept_permits), default=0) + 1
    # An expired grant overrides the issuer's earlier grants, and a later grant overrides it.
    expired_grants = [
        Permit(PermitType.GRANT, "", next_seq, key, not_after=0) for key in suspended_keys
    ]
    return remaining_permits + expired_grants, suspended_keys


def _find_origins(store: Store, lineage: Lineage) -> dict[KeyRecord | Permit, KeyAct]:
    """Return the act behind each unconfirmed rotation, and each permit that a recovery could keep.

    A permit that is in the log before its issuer took over is a copy, and has its original's act.
    """
    origins: dict[KeyRecord | Permit, KeyAct] = {}
    originals: dict[Permit, KeyAct] = {}
    activated_keys = {lineage.first_key}
    topics = [KEY_TOPIC, permits.PERMITS_TOPIC]
    for entry in store.query_index(lambda index: index.records.list_records(topics, 0)):
        for envelope in store.read_records([entry]):
            build_act = partial(KeyAct, envelope.id, entry.position, envelope.ts)
            if envelope.topic == KEY_TOPIC:
                for record, _ in read_key_record(envelope):
                    activated_keys.add(record.successor)
                    if record in lineage.unconfirmed_rotations:
                        origins.setdefault(record, build_act(record))
                continue
            for permit in permits.filter_valid_permits(permits.read_permit_documents(envelope)):
                if permit.issuer in lineage.all_keys:
                    act = build_act(permit)
                    original = originals.setdefault(_strip_issuer(permit), act)
                    origins.setdefault(permit, act if permit.issuer in activated_keys else original)

    issuers = {lineage.confirmed_key, *(item.successor for item in lineage.unconfirmed_rotations)}
    return {
        content: act
        for content, act in origins.items()
        if isinstance(content, KeyRecord) or content.issuer in issuers
    }


def _strip_issuer(permit: Permit) -> Permit:
    """Return `permit` in a form that equals that of its copy by a successor."""
    return permit._replace(issuer="")
