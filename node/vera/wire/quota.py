"""A relay's quota for attachments. The relay enforces it, and a node checks it before signing."""

from typing import NamedTuple

from vera import limits
from vera.errors import Refused

QUOTA_EXCEEDED = "quota_exceeded"


class Usage(NamedTuple):
    key_bytes: int  # Charged to one sender.
    total_bytes: int


class Quota(NamedTuple):
    key_bytes: int = limits.DEFAULT_KEY_QUOTA_BYTES
    total_bytes: int = limits.DEFAULT_TOTAL_QUOTA_BYTES

    def check_capacity(self, usage: Usage, *blob_sizes: int) -> None:
        """Raise `Refused` unless blobs of `blob_sizes` fit in addition to `usage`."""
        needed_bytes = sum(max(size, limits.MIN_CHARGED_BLOB_BYTES) for size in blob_sizes)
        scopes = ("each key", "all keys together")
        for scope, quota_bytes, used_bytes in zip(scopes, self, usage, strict=True):
            if used_bytes + needed_bytes > quota_bytes:
                raise Refused(
                    f"the attachment quota for {scope} is {quota_bytes:,} bytes, "
                    f"{used_bytes:,} are in use, and {needed_bytes:,} more are needed",
                    kind=QUOTA_EXCEEDED,
                )
