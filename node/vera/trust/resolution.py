"""Resolves trust roots and permits to the level of each key.

The result depends neither on the issue dates of the permits nor on their order of arrival. The
rank of a key is its distance from a root, and the permits of a lower rank take precedence.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from vera.text.formatting import MAX_TIMESTAMP_MS
from vera.trust.levels import Level
from vera.trust.permits import InviteReceipt, Permit, PermitType

# The key of a relay, and the key of an invite to it.
type _InviteId = tuple[str | None, str]


class InviteState(StrEnum):
    OPEN = "open"
    SPENT = "spent"
    WITHDRAWN = "withdrawn"
    EXPIRED = "expired"


@dataclass(frozen=True)
class Redemptions:
    """The receipts that are within the expiry and the use count of one invite."""

    redeemers: frozenset[str]
    taken_uses: frozenset[int]
    # The earliest receipt for each use. A use with receipts to several keys admits none of them.
    admitting_receipts: Sequence[InviteReceipt]

    @cached_property
    def sorted_redeemers(self) -> Sequence[str]:
        return sorted(self.redeemers)

    @classmethod
    def from_receipts(cls, invite: Permit, receipts: Iterable[InviteReceipt]) -> Redemptions:
        expires_at_ms = invite.not_after or 0
        receipts = [item for item in receipts if item.redeemed_at_ms <= expires_at_ms]
        if invite.uses:
            receipts = [item for item in receipts if 1 <= item.use <= invite.uses]
        else:
            receipts = [item._replace(use=1) for item in receipts]
        receipts_by_use: dict[int, InviteReceipt] = {}
        void_uses = set()
        for receipt in receipts:
            other_receipt = receipts_by_use.setdefault(receipt.use, receipt)
            if other_receipt.member != receipt.member:
                void_uses.add(receipt.use)
            elif receipt.redeemed_at_ms < other_receipt.redeemed_at_ms:
                receipts_by_use[receipt.use] = receipt
        return cls(
            frozenset(receipt.member for receipt in receipts),
            frozenset(receipts_by_use),
            [receipt for use, receipt in receipts_by_use.items() if use not in void_uses],
        )


class PermitLedger:
    """All permits and receipts with valid signatures, whether or not their issuers are trusted."""

    def __init__(self, records: Iterable[Permit | InviteReceipt] = ()) -> None:
        self.invites: defaultdict[_InviteId, set[Permit]] = defaultdict(set)
        self._receipts: defaultdict[_InviteId, set[InviteReceipt]] = defaultdict(set)
        self._permits_by_issuer: defaultdict[str, set[Permit]] = defaultdict(set)
        # Each with the number of receipts from which it was computed.
        self._cached_redemptions: dict[Permit, tuple[int, Redemptions]] = {}
        self.extend(records)

    def __iter__(self) -> Iterator[Permit | InviteReceipt]:
        return chain(*self._permits_by_issuer.values(), *self._receipts.values())

    def __contains__(self, record: Permit | InviteReceipt) -> bool:
        if isinstance(record, Permit):
            return record in self.get_permits_by_issuer(record.issuer)
        return record in self._receipts.get((record.relay, record.invite), ())

    def extend(self, records: Iterable[Permit | InviteReceipt]) -> None:
        for record in records:
            if isinstance(record, Permit):
                self._permits_by_issuer[record.issuer].add(record)
                if record.type == PermitType.INVITE:
                    self.invites[record.relay, record.subject].add(record)
            else:
                self._receipts[record.relay, record.invite].add(record)

    def get_permits_by_issuer(self, issuer: str) -> set[Permit]:
        return self._permits_by_issuer.get(issuer, set())

    def get_redeemers(self, invite: Permit) -> frozenset[str]:
        """Return the keys that redeemed `invite` before its expiry, according to its relay."""
        return self.get_redemptions(invite).redeemers

    def get_redemptions(self, invite: Permit) -> Redemptions:
        receipts = self._receipts.get((invite.relay, invite.subject), ())
        cached = self._cached_redemptions.get(invite)
        if cached is None or cached[0] != len(receipts):
            snapshot = list(receipts)  # Another thread may extend the ledger.
            cached = len(snapshot), Redemptions.from_receipts(invite, snapshot)
            self._cached_redemptions[invite] = cached
        return cached[1]

    def select_records(self, keys: Set[str]) -> list[Permit | InviteReceipt]:
        """Return the receipts of `keys`, and the permits for `keys` and for their invites."""
        all_receipts = chain.from_iterable(self._receipts.values())
        receipts = [receipt for receipt in all_receipts if receipt.member in keys]
        subjects = keys | {receipt.invite for receipt in receipts}
        all_permits = chain.from_iterable(self._permits_by_issuer.values())
        return [*receipts, *(permit for permit in all_permits if permit.subject in subjects)]


class EffectiveGrant(NamedTuple):
    """The grant that determines a key's level. `trust.cache` stores the fields in this order."""

    level: int
    rank: int  # 0 for a root, and otherwise the issuer's rank plus 1.
    issuer: str | None = None
    not_after: float | None = None
    invite: str | None = None  # The key of the invite that the grantee redeemed, if any.


@dataclass
class ResolvedTrust:
    effective_grants: Mapping[str, EffectiveGrant] = field(default_factory=dict)
    revoked: Mapping[str, str] = field(default_factory=dict)  # Maps a revoked key to its revoker.

    def get_level(self, key: str) -> Level:
        grant = self.effective_grants.get(key)
        return Level.OBSERVER if grant is None else Level(grant.level)

    def walk_tree(self) -> Iterator[tuple[str, EffectiveGrant]]:
        """Yield each key and its grant depth first, so that grantees follow their issuer."""
        grants = self.effective_grants
        grantees_by_issuer: dict[str | None, list[str]] = {}
        for key in sorted(grants, key=lambda key: (grants[key].level, key)):
            grantees_by_issuer.setdefault(grants[key].issuer, []).append(key)
        stack = list(grantees_by_issuer.get(None, []))
        while stack:
            key = stack.pop()
            stack += grantees_by_issuer.get(key, [])
            yield key, grants[key]

    def list_admins(self) -> list[str]:
        return [key for key, grant in self.effective_grants.items() if grant.level == Level.ADMIN]


def resolve_trust(ledger: PermitLedger, roots: Iterable[str], now_ms: int) -> ResolvedTrust:
    """Apply the permits of the admins one rank at a time, starting with `roots`."""
    issuers = sorted(roots)
    grants = {root: EffectiveGrant(Level.ADMIN, rank=0) for root in issuers}
    revoked: dict[str, str] = {}
    trust = ResolvedTrust(grants, revoked)
    redeemers_by_invite: dict[str, list[str]] = {}
    grantee_rank = 1
    while issuers:
        _apply_revocations(ledger, issuers, grants, revoked, redeemers_by_invite)
        new_grants = _select_new_grants(ledger, issuers, trust, grantee_rank, now_ms)
        grants |= new_grants
        for key, grant in new_grants.items():
            if grant.invite:
                redeemers_by_invite.setdefault(grant.invite, []).append(key)
        issuers = sorted(key for key, grant in new_grants.items() if grant.level == Level.ADMIN)
        grantee_rank += 1
    return trust


def find_next_expiry(ledger: PermitLedger, trust: ResolvedTrust, now_ms: int) -> float | None:
    """Return the last time in milliseconds at which `trust` is certainly still valid.

    Returns None if only a new permit can change it.
    """
    expiry_times_ms = []
    for admin_key in trust.list_admins():
        for permit in ledger.get_permits_by_issuer(admin_key):
            if permit.not_after and permit.not_after >= now_ms and permit.type == PermitType.GRANT:
                expiry_times_ms.append(permit.not_after)
            elif permit.uses:
                active_keys = _list_unexpired_keys(ledger, permit, now_ms)
                expiry_times_ms += [not_after for _key, not_after in active_keys]
    return min(expiry_times_ms, default=None)


def get_invite_state(
    ledger: PermitLedger, trust: ResolvedTrust, invite: Permit, now_ms: int
) -> InviteState:
    if invite.subject in trust.revoked or trust.get_level(invite.issuer) is not Level.ADMIN:
        return InviteState.WITHDRAWN
    if len(ledger.get_redemptions(invite).taken_uses) == (invite.uses or 1):
        return InviteState.SPENT
    if now_ms > (invite.not_after or 0):
        return InviteState.EXPIRED
    return InviteState.OPEN


def compute_key_expiry(invite: Permit, redeemed_at_ms: int) -> int:
    """Return the last time in milliseconds at which the multi-use `invite` admits a redeemer."""
    return min(redeemed_at_ms + invite.key_lifetime_ms, MAX_TIMESTAMP_MS)


def _apply_revocations(
    ledger: PermitLedger,
    issuers: list[str],
    grants: dict[str, EffectiveGrant],
    revoked: dict[str, str],
    redeemers_by_invite: dict[str, list[str]],
) -> None:
    """Update `grants` and `revoked` with the revocations by `issuers`, who have one rank."""
    for issuer in issuers:
        for permit in ledger.get_permits_by_issuer(issuer):
            if permit.type != PermitType.REVOKE:
                continue
            # Each admin so far is at least as close to a root as `issuer`, so `issuer` cannot
            # revoke it.
            if permit.subject in grants and grants[permit.subject].level == Level.ADMIN:
                continue
            revoked.setdefault(permit.subject, issuer)
            grants.pop(permit.subject, None)
            # Revoking an invite's key also removes the grant of each member who redeemed it.
            for member_key in redeemers_by_invite.pop(permit.subject, ()):
                grants.pop(member_key, None)


def _select_new_grants(
    ledger: PermitLedger, issuers: list[str], trust: ResolvedTrust, grantee_rank: int, now_ms: int
) -> dict[str, EffectiveGrant]:
    """Return the grants by `issuers` to keys that `trust` neither grants a level nor revokes.

    If several issuers grant a level to one key, the least privileged grant takes precedence.
    """
    new_grants: dict[str, EffectiveGrant] = {}
    for issuer in issuers:
        for key, grant in _iterate_active_grants(
            ledger, issuer, trust.revoked, grantee_rank, now_ms
        ):
            if key in trust.effective_grants or key in trust.revoked:
                continue
            if key in new_grants:
                new_grants[key] = min(grant, new_grants[key], key=_get_privilege_order)
            else:
                new_grants[key] = grant
    return new_grants


def _iterate_active_grants(
    ledger: PermitLedger, issuer: str, revoked_keys: Collection[str], grantee_rank: int, now_ms: int
) -> Iterator[tuple[str, EffectiveGrant]]:
    """Yield each key with the highest-`seq` grant to it by `issuer`, unless that has expired."""

    def get_precedence(seq: int, grant: EffectiveGrant) -> tuple[object, ...]:
        # For equal `seq`, an expired grant takes precedence, and then the least privileged one.
        return -seq, _is_active(grant, now_ms), _get_privilege_order(grant)

    latest_grants: dict[str, tuple[int, EffectiveGrant]] = {}
    for permit in ledger.get_permits_by_issuer(issuer):
        invite_key = permit.subject if permit.type == PermitType.INVITE else None
        if invite_key and invite_key in revoked_keys:
            continue
        for key, not_after in _list_grantees(ledger, permit, now_ms):
            grant = EffectiveGrant(permit.level, grantee_rank, issuer, not_after, invite_key)
            previous = latest_grants.get(key)
            if previous is None or get_precedence(permit.seq, grant) < get_precedence(*previous):
                latest_grants[key] = permit.seq, grant
    for key, (_, grant) in latest_grants.items():
        if _is_active(grant, now_ms):
            yield key, grant


def _list_grantees(
    ledger: PermitLedger, permit: Permit, now_ms: int
) -> Sequence[tuple[str, float | None]]:
    """Return each key to which `permit` gives its level, and the expiry of that level."""
    if permit.type == PermitType.GRANT:
        return [(permit.subject, permit.not_after)]
    if permit.type != PermitType.INVITE:
        return []
    if permit.uses:
        return _list_unexpired_keys(ledger, permit, now_ms)
    return [(receipt.member, None) for receipt in ledger.get_redemptions(permit).admitting_receipts]


def _list_unexpired_keys(
    ledger: PermitLedger, invite: Permit, now_ms: int
) -> list[tuple[str, int]]:
    """Return the keys that the multi-use `invite` admits at `now_ms`, each with its expiry."""
    if now_ms > compute_key_expiry(invite, int(invite.not_after or 0)):
        return []
    earliest_redemption_ms = now_ms - invite.key_lifetime_ms
    return [
        (receipt.member, compute_key_expiry(invite, receipt.redeemed_at_ms))
        for receipt in ledger.get_redemptions(invite).admitting_receipts
        if receipt.redeemed_at_ms >= earliest_redemption_ms
    ]


def _is_active(grant: EffectiveGrant, now_ms: int) -> bool:
    return grant.not_after is None or now_ms <= grant.not_after


def _get_privilege_order(grant: EffectiveGrant) -> tuple[int, float, str]:
    """Return a sort key that puts the least privileged grant first.

    It includes the expiry and the invite, so that neither depends on the order of arrival.
    """
    not_after = math.inf if grant.not_after is None else grant.not_after
    return grant.level, not_after, grant.invite or ""
