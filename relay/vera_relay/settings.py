"""The configuration of a relay process."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from vera import limits
from vera.wire.quota import Quota
from vera.wire.url import is_loopback

OWN_LEASES = "self"


class AccessMode(StrEnum):
    PRIVATE = "private"
    PUBLIC = "public"
    OPEN = "open"


@dataclass(frozen=True)
class RelaySettings:
    directory: Path  # The node directory. The relay's files are in its subdirectory `relay`.
    host: str = "127.0.0.1"
    port: int = 8787
    chosen_mode: AccessMode | None = None  # None keeps the stored mode.
    root: str | None = None
    public_url: str | None = None
    witnesses: tuple[str, ...] = ()  # Each has the form VERIFIER_KEY@URL.
    mirrors: tuple[str, ...] = ()
    reset_mirrors: tuple[str, ...] = ()  # Mirrored URLs whose pinned key and checkpoint are reset.
    lease_relay: str | None = None  # A URL or `OWN_LEASES`. The default is a mirror's source.
    token: str | None = field(default=None, repr=False)
    database: str | None = field(default=None, repr=False)
    auto_resume: bool = False  # Whether only synchronous standbys of `database` are promoted.
    trusted_proxies: frozenset[str] = frozenset()  # Addresses whose X-Forwarded-For is trusted.
    key_rate: float = limits.DEFAULT_KEY_ENVELOPES_PER_SECOND
    address_rate: float = limits.DEFAULT_ADDRESS_ENVELOPES_PER_SECOND
    attachment_quota: Quota = field(default_factory=Quota)

    @property
    def is_exposed(self) -> bool:
        return self.public_url is not None or not is_loopback(self.host)
