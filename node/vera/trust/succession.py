"""Applies lineages to permits, so that a successor has the level and the authority of its key."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from vera.trust.key_lineage import Lineage
from vera.trust.key_records import AcceptedTip
from vera.trust.permits import InviteReceipt, Permit, PermitType


@dataclass(frozen=True)
class Successions:
    """The part of all lineages on which access depends."""

    current_keys: Mapping[str, str] = field(default_factory=dict)  # By retired key.
    # By current key. The first key is first.
    retired_keys: Mapping[str, list[str]] = field(default_factory=dict)
    tips: Mapping[str, AcceptedTip] = field(default_factory=dict)  # By retired key.
    recovery_keys: Mapping[str, str] = field(default_factory=dict)  # By current key.
    recoverable_keys: Mapping[str, str] = field(default_factory=dict)  # By recovery key.
    placeholder_keys: frozenset[str] = frozenset()  # The current keys of contested lineages.

    @classmethod
    def from_lineages(cls, lineages: Mapping[str, Lineage]) -> Self:
        current_keys = {}
        retired_keys: dict[str, list[str]] = {}
        tips = {}
        recovery_keys = {}
        # Two contested lineages can share a key, so they are applied in a fixed order.
        for _, lineage in sorted(lineages.items()):
            for key in (lineage.first_key, *sorted(lineage.all_keys - {lineage.first_key})):
                if key == lineage.current_key:
                    continue
                retired_keys.setdefault(lineage.current_key, []).append(key)
                current_keys[key] = lineage.current_key
                if key in lineage.tips and lineage.tips[key].seq:
                    tips[key] = lineage.tips[key]
            if lineage.recovery_key:
                recovery_keys[lineage.current_key] = lineage.recovery_key
        placeholder_keys = [item.current_key for item in lineages.values() if item.is_contested]
        recoverable_keys = {recovery_key: key for key, recovery_key in recovery_keys.items()}
        return cls(
            current_keys,
            retired_keys,
            tips,
            recovery_keys,
            recoverable_keys,
            frozenset(placeholder_keys),
        )

    def get_current_key(self, key: str) -> str:
        return self.current_keys.get(key, key)

    def rewrite_records(
        self, records: Iterable[Permit | InviteReceipt]
    ) -> Iterator[Permit | InviteReceipt]:
        """Yield `records` in terms of current keys, without the permits of retired issuers."""
        for record in records:
            if isinstance(record, InviteReceipt):
                yield record._replace(member=self.get_current_key(record.member))
                continue
            issuer = self.get_current_key(record.issuer)
            # A contested admin cannot sign its revocations again, and they must stay in force.
            stays_in_force = record.type == PermitType.REVOKE and issuer in self.placeholder_keys
            if issuer != record.issuer and not stays_in_force:
                continue
            is_invite = record.type == PermitType.INVITE
            subject = record.subject if is_invite else self.get_current_key(record.subject)
            yield record._replace(issuer=issuer, subject=subject)


NO_SUCCESSIONS = Successions()
