"""Resolves permits to the shared name of each key, whatever their order of arrival."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from vera.trust.name_syntax import compute_skeleton, is_valid_name
from vera.trust.permits import Permit, PermitType
from vera.trust.resolution import PermitLedger, ResolvedTrust
from vera.wire.keys import abbreviate_key


class NameAssignment(NamedTuple):
    """A name that an admin signed for a key. The lowest of a key's assignments applies."""

    issuer_rank: int
    negated_seq: int
    name: str  # Empty if the admin removed the name.


@dataclass(frozen=True)
class SharedNames:
    assigned_names: Mapping[str, str] = field(default_factory=dict)  # By key, conflicts included.
    keys_by_skeleton: Mapping[str, list[str]] = field(default_factory=dict)

    def get_name(self, key: str) -> str | None:
        """Return the name of `key`, unless it could be taken for another key."""
        name = self.assigned_names.get(key)
        return name if name and self.find_keys(name) == [key] else None

    def find_keys(self, name: str) -> list[str]:
        """Return the keys that `name` could be taken for. More than one is a conflict."""
        return self.keys_by_skeleton.get(compute_skeleton(name), [])


def resolve_names(ledger: PermitLedger, trust: ResolvedTrust) -> SharedNames:
    """Return the names that the admins of `trust` have signed in `ledger`."""
    assignments = select_assignments(ledger, trust)
    assigned_names = {key: item.name for key, item in assignments.items() if item.name}
    member_keys: defaultdict[str, list[str]] = defaultdict(list)
    revoked_keys: defaultdict[str, list[str]] = defaultdict(list)
    for key in sorted(assigned_names):
        holders = revoked_keys if key in trust.revoked else member_keys
        holders[compute_skeleton(assigned_names[key])].append(key)
    # A revoked key keeps its name only until another key gets it.
    keys_by_skeleton = {**revoked_keys, **member_keys}

    # Commands accept an abbreviated key where they accept a name, so those two also conflict.
    keys_by_abbreviation = defaultdict(set)
    for key in trust.effective_grants:
        keys_by_abbreviation[abbreviate_key(key).lower()].add(key)
    for name in assigned_names.values():
        if imitated_keys := keys_by_abbreviation.get(abbreviate_key(name).lower()):
            skeleton = compute_skeleton(name)
            keys_by_skeleton[skeleton] = sorted(imitated_keys.union(keys_by_skeleton[skeleton]))
    return SharedNames(assigned_names, keys_by_skeleton)


def select_assignments(ledger: PermitLedger, trust: ResolvedTrust) -> dict[str, NameAssignment]:
    """Return the assignment that applies to each key that has one."""
    assignments: dict[str, NameAssignment] = {}
    for admin_key in trust.list_admins():
        rank = trust.effective_grants[admin_key].rank
        for permit in ledger.get_permits_by_issuer(admin_key):
            is_withdrawn = permit.type == PermitType.INVITE and permit.subject in trust.revoked
            for key, name in _iterate_signed_names(ledger, permit):
                # The link may have leaked. A revoked key receives no message, so it keeps the name.
                if is_withdrawn and key not in trust.revoked:
                    continue
                assignment = NameAssignment(rank, -permit.seq, name)
                if key not in assignments or assignment < assignments[key]:
                    assignments[key] = assignment
    return assignments


def format_invite_name(invite: Permit, use: int) -> str:
    """Return the name of the key that has the 1-based `use` of `invite`."""
    return f"{invite.name}-{invite.name_offset + use}" if invite.uses else invite.name


def format_invite_names(invite: Permit) -> str:
    """Return the name or the range of names that `invite` gives, or "" if it gives none."""
    if not has_valid_names(invite):
        return ""
    first_name = format_invite_name(invite, 1)
    if invite.uses <= 1:
        return first_name
    return f"{first_name} to {format_invite_name(invite, invite.uses)}"


def has_valid_names(invite: Permit) -> bool:
    # The last use has the longest name.
    return is_valid_name(format_invite_name(invite, invite.uses))


def _iterate_signed_names(ledger: PermitLedger, permit: Permit) -> Iterator[tuple[str, str]]:
    if permit.type == PermitType.NAME and (not permit.name or is_valid_name(permit.name)):
        yield permit.subject, permit.name
    elif permit.type == PermitType.INVITE and has_valid_names(permit):
        for receipt in ledger.get_redemptions(permit).admitting_receipts:
            yield receipt.member, format_invite_name(permit, receipt.use)
