"""The stored format of `trust.cache`. The file has thirteen lines.

1. The CRC-32 of the rest of the file, in hex.
2. `[version, extent, permits_fingerprint, roots, [resolved_at, expires_at], relay_keys,
   placeholder_keys]`.
3. to 6. Four `ShardedTable`s, of which a command decodes only what it looks up: the grants, the
   revoked keys, and the two mappings of `SharedNames`, which are empty lines until resolved.
7. to 11. The five mappings of `Successions`, likewise.
12. The verified key records, or an empty line.
13. The verified records, so that a new permit needs only its own signature verification.

An extent, a grant and a record are each an array of the fields of their named tuple, in order. A
record has no type tag, so its field count identifies it as a `Permit` or an `InviteReceipt`.

Increment `FORMAT_VERSION` after any change to the fields of these types.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import orjson

from vera.directory.sharded_table import ShardedTable, encode_table
from vera.log.index import Extent
from vera.system import files
from vera.trust.key_records import AcceptedTip
from vera.trust.permits import InviteReceipt, Permit
from vera.trust.resolution import EffectiveGrant, ResolvedTrust
from vera.trust.shared_names import SharedNames
from vera.trust.succession import Successions

FORMAT_VERSION = 3
_RECORD_TYPES_BY_FIELD_COUNT: dict[int, type[Permit | InviteReceipt]] = {
    len(Permit._fields): Permit,
    len(InviteReceipt._fields): InviteReceipt,
}


@dataclass(frozen=True, slots=True)
class Resolution:
    """A result of `resolve_trust`, with the roots and the time interval for which it is valid."""

    trust: ResolvedTrust
    roots: list[str]
    resolved_at: int
    expires_at: float | None
    successions: Successions
    relay_keys: list[str]  # those whose check decided a conflict between key records
    names: SharedNames | None = None  # Resolved on first use, because a relay needs none.


@dataclass(frozen=True, slots=True)
class CacheContent:
    extent: Extent  # the prefix of the log from which the records were read
    permits_fingerprint: str  # of `permits.json`
    resolution: Resolution
    encoded_records: bytes  # the argument for `decode_records`
    encoded_key_records: bytes  # the argument for `KeyRecordSet`


def read_cache_file(path: Path) -> CacheContent | None:
    """Return None if the file is missing, corrupt or of another version."""
    try:
        checksum, *lines = _read_lines(path)
        if checksum != _compute_checksum(lines):
            return None
        header, *tables, encoded_key_records, encoded_records = lines
        grants, revoked, assigned_names, name_keys, *succession_tables = tables
        current_keys, retired_keys, tips, recovery_keys, recoverable_keys = succession_tables
        version, extent_row, permits_fingerprint, roots, interval, relay_keys, placeholder_keys = (
            orjson.loads(header)
        )
    except OSError, ValueError:
        return None
    if version != FORMAT_VERSION:
        return None
    trust = ResolvedTrust(ShardedTable(grants, EffectiveGrant._make), ShardedTable(revoked, str))
    names = None
    if assigned_names:
        names = SharedNames(ShardedTable(assigned_names, str), ShardedTable(name_keys, list))
    resolved_at, expires_at = interval
    successions = Successions(
        ShardedTable(current_keys, str),
        ShardedTable(retired_keys, list),
        ShardedTable(tips, AcceptedTip._make),
        ShardedTable(recovery_keys, str),
        ShardedTable(recoverable_keys, str),
        frozenset(placeholder_keys),
    )
    resolution = Resolution(trust, roots, resolved_at, expires_at, successions, relay_keys, names)
    return CacheContent(
        Extent(*extent_row), permits_fingerprint, resolution, encoded_records, encoded_key_records
    )


def write_cache_file(path: Path, content: CacheContent) -> None:
    resolution = content.resolution
    names = resolution.names
    successions = resolution.successions
    header = [
        FORMAT_VERSION,
        content.extent,
        content.permits_fingerprint,
        resolution.roots,
        [resolution.resolved_at, resolution.expires_at],
        resolution.relay_keys,
        sorted(successions.placeholder_keys),
    ]
    lines = [
        _encode_json(header),
        encode_table(resolution.trust.effective_grants),
        encode_table(resolution.trust.revoked),
        encode_table(names.assigned_names) if names else b"",
        encode_table(names.keys_by_skeleton) if names else b"",
        encode_table(successions.current_keys),
        encode_table(successions.retired_keys),
        encode_table(successions.tips),
        encode_table(successions.recovery_keys),
        encode_table(successions.recoverable_keys),
        content.encoded_key_records,
        content.encoded_records,
    ]
    files.replace_file(path, b"\n".join([_compute_checksum(lines), *lines]))


def append_records(encoded_records: bytes, records: list[Permit | InviteReceipt]) -> bytes:
    """Extend the JSON array `encoded_records` without decoding it. No bytes are no records."""
    if not records:
        return encoded_records
    if encoded_records in (b"", b"[]"):
        return _encode_json(records)
    return b"%b,%b" % (encoded_records[:-1], _encode_json(records)[1:])


def decode_records(encoded_records: bytes) -> list[Permit | InviteReceipt]:
    records = []
    for row in orjson.loads(encoded_records or b"[]"):
        record_type = _RECORD_TYPES_BY_FIELD_COUNT[len(row)]
        records.append(record_type(*row))
    return records


def _encode_json(value: object) -> bytes:
    # orjson rejects a named tuple, so `default` converts each one to a plain tuple.
    return orjson.dumps(value, default=tuple)


def _read_lines(path: Path) -> list[bytes]:
    # `split` would scan each byte of the long lines, whereas `find` uses `memchr`.
    content = path.read_bytes()
    lines = []
    start = 0
    while (end := content.find(b"\n", start)) >= 0:
        lines.append(content[start:end])
        start = end + 1
    return [*lines, content[start:]]


def _compute_checksum(lines: list[bytes]) -> bytes:
    """Return the CRC-32 of `lines` joined by LF. Joining them would copy megabytes."""
    checksum = zlib.crc32(lines[0]) if lines else 0
    for line in lines[1:]:
        checksum = zlib.crc32(line, zlib.crc32(b"\n", checksum))
    return b"%08x" % checksum
