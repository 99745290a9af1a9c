"""Combines resolved permits with the local allow-list to give the level of each key."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from vera.trust.levels import Level
from vera.trust.resolution import ResolvedTrust
from vera.trust.succession import NO_SUCCESSIONS, Successions

# Indexing this tuple is faster than calling `Level(value)` for each key.
_LEVELS_BY_VALUE = tuple(Level)


class AccessPolicy:
    """The level of each key. The allow-list overrides a grant, but never a revocation."""

    def __init__(
        self,
        trust: ResolvedTrust,
        allowed: Mapping[str, Level],
        successions: Successions = NO_SUCCESSIONS,
    ) -> None:
        self.trust = trust
        self.successions = successions
        self.allow_list = allowed  # As it is stored.
        # A successor inherits the lowest level of its earlier keys, unless it is listed itself.
        entries = sorted(allowed.items(), key=lambda item: (not self.is_retired(item[0]), -item[1]))
        self.allowed = {self.get_current_key(key): level for key, level in entries}

    @cached_property
    def levels(self) -> dict[str, Level]:
        """This decodes every grant. For one key, call `get_level`."""
        allowed_keys = [key for key in self.allowed if key not in self.trust.revoked]
        return {key: self.get_level(key) for key in (*self.trust.effective_grants, *allowed_keys)}

    @cached_property
    def posters(self) -> frozenset[str]:
        return frozenset(filter(self.can_post, self.levels))

    @cached_property
    def former_posters(self) -> frozenset[str]:
        """The retired keys whose messages are shown, up to their accepted tips."""
        tips = self.successions.tips
        return frozenset(key for key in tips if self.can_post(self.get_current_key(key)))

    def get_level(self, key: str) -> Level:
        if key in self.allowed and key not in self.trust.revoked:
            return self.allowed[key]
        grant = self.trust.effective_grants.get(key)
        return Level.OBSERVER if grant is None else _LEVELS_BY_VALUE[grant.level]

    def can_post(self, key: str) -> bool:
        return self.get_level(key) >= Level.POSTER

    def is_member(self, key: str) -> bool:
        """Return whether `key` can read a private relay, which is all an observer grant allows."""
        return key in self.trust.effective_grants or self.can_post(key)

    def is_revoked(self, key: str) -> bool:
        """Return whether `key` has permanently lost its authority. A retired key has too."""
        return key in self.trust.revoked or self.is_retired(key)

    def is_retired(self, key: str) -> bool:
        """Return whether a rotation or a recovery has replaced `key`."""
        return key in self.successions.current_keys

    def get_current_key(self, key: str) -> str:
        """Return the key that has replaced `key`, or else `key`."""
        return self.successions.get_current_key(key)

    def select_usable_keys(self, keys: Iterable[str]) -> set[str]:
        """Return the current key of each of `keys` that is not revoked."""
        return {key for key in map(self.get_current_key, keys) if not self.is_revoked(key)}

    def list_party_keys(self, key: str) -> list[str]:
        """Return the keys of the party that has or had `key`, from the first to the current one."""
        current_key = self.get_current_key(key)
        return [*self.successions.retired_keys.get(current_key, ()), current_key]

    def get_recovery_key(self, key: str) -> str | None:
        """Return the recovery key of the party that has or had `key`."""
        return self.successions.recovery_keys.get(self.get_current_key(key))

    def get_recoverable_key(self, recovery_key: str) -> str | None:
        """Return the current key that `recovery_key` can replace."""
        return self.successions.recoverable_keys.get(recovery_key)
