"""Describes how a change to the permits or the allow-list affects the access of one key."""

from dataclasses import dataclass
from typing import Self

from vera.trust.access_policy import AccessPolicy
from vera.trust.levels import Level
from vera.wire.canonical import Json


@dataclass(frozen=True)
class KeyAccess:
    """The access of a key to this node, and to a relay that runs in its directory."""

    level: Level | None  # With the allow-list applied. None if the key is not a member.
    granted_level: Level | None  # From permits alone, which is the level that other nodes see.

    @classmethod
    def from_policy(cls, policy: AccessPolicy, key: str) -> Self:
        level = policy.get_level(key) if policy.is_member(key) else None
        has_grant = key in policy.trust.effective_grants
        granted_level = policy.trust.get_level(key) if has_grant else None
        return cls(level, granted_level)

    @property
    def can_read(self) -> bool:
        return self.level is not None

    @property
    def can_post(self) -> bool:
        return self.level is not None and self.level >= Level.POSTER


@dataclass(frozen=True)
class AccessChange:
    key: str
    before: KeyAccess
    after: KeyAccess
    has_local_relay: bool  # A relay in this node's directory also applies the allow-list.

    @classmethod
    def from_policies(
        cls, key: str, before: AccessPolicy, after: AccessPolicy, has_local_relay: bool
    ) -> Self:
        access_before = KeyAccess.from_policy(before, key)
        access_after = KeyAccess.from_policy(after, key)
        return cls(key, access_before, access_after, has_local_relay)

    @property
    def has_relay_access_changed(self) -> bool:
        has_read_changed = self.before.can_read != self.after.can_read
        has_post_changed = self.before.can_post != self.after.can_post
        return self.has_local_relay and (has_read_changed or has_post_changed)

    def format_levels(self, arrow: str = "->") -> str:
        return f"{_format_level(self.before.level)} {arrow} {_format_level(self.after.level)}"

    def describe_override(self) -> str | None:
        """Describe how the allow-list overrides the new granted level. None if it does not."""
        after = self.after
        if after.level == after.granted_level:
            return None
        scope = "to this node"
        if self.has_local_relay:
            scope += " and on the relay in this directory"
        if not after.can_post:
            effect = "it cannot post"
        elif self.before.can_post:
            effect = "it will still post"
        else:
            effect = "it can post"
        return (
            f"Permits give it {_format_level(after.granted_level)}, but this node's allow-list "
            f"makes it {_format_level(after.level)}: {effect} {scope}."
        )

    def describe_relay_access(self) -> str | None:
        """Describe the new access to the local relay in each access mode. None without a relay."""
        if not self.has_local_relay:
            return None
        if self.after.can_post:
            access = "can post, and can read the whole log even if the relay is private"
        elif self.after.can_read:
            access = "can read the whole log, and cannot post unless the relay is open"
        else:
            access = "cannot read if the relay is private, and cannot post unless it is open"
        return f"On the relay in this directory, this key {access}."

    def to_json(self) -> dict[str, Json]:
        return {
            "agentId": self.key,
            "before": _get_level_name(self.before.level),
            "after": _get_level_name(self.after.level),
            "granted": _get_level_name(self.after.granted_level),
            "may_read": self.after.can_read,
            "may_post": self.after.can_post,
        }


def _get_level_name(level: Level | None) -> str | None:
    return None if level is None else str(level)


def _format_level(level: Level | None) -> str:
    return "nothing" if level is None else str(level)
