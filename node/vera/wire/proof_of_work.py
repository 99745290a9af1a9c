"""The stamp: a proof of work that every envelope carries in its `pow` field."""

from hashlib import sha256

from vera import limits

# Digests compare as big-endian integers. One below `TARGET` starts with `STAMP_BITS` zero bits.
TARGET = (1 << (256 - limits.STAMP_BITS)).to_bytes(32)

# `digest` leaves a hasher usable, so appending a zero is cheaper than copying it for each attempt.
_ZERO_COUNTS = range(1, 17)


def is_stamped(signed_bytes: bytes, stamp: str) -> bool:
    return sha256(signed_bytes + stamp.encode()).digest() < TARGET


def compute_stamp(signed_bytes: bytes) -> str:
    """Search for a hexadecimal stamp that satisfies `is_stamped` for `signed_bytes`."""
    content_hasher = sha256(signed_bytes)
    counter = 0
    while True:
        prefix = b"%03x" % counter
        hasher = content_hasher.copy()
        hasher.update(prefix)
        for zero_count in _ZERO_COUNTS:
            hasher.update(b"0")
            if hasher.digest() < TARGET:
                return prefix.decode() + "0" * zero_count
        counter += 1
