"""An immutable, serialized mapping in which a lookup decodes only a few entries.

The encoding is the entry count and then the shards, separated by tabs. Each shard is a JSON object,
and the CRC-32 of a key selects its shard.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import orjson

_ENTRIES_PER_SHARD = 64


class ShardedTable[T](Mapping[str, T]):
    def __init__(self, encoded_table: bytes, parse_value: Callable[[Any], T]) -> None:
        self.encoded_table = encoded_table
        self._parse_value = parse_value
        self._shards: dict[int, dict[str, T]] = {}

    def __len__(self) -> int:
        return int(self.encoded_table[: self.encoded_table.index(b"\t")])

    def __iter__(self) -> Iterator[str]:
        for shard_index in range(len(self._encoded_shards)):
            yield from self._load_shard(shard_index)

    def __getitem__(self, key: str) -> T:
        return self._load_shard(_compute_shard_index(key, len(self._encoded_shards)))[key]

    @cached_property
    def _encoded_shards(self) -> list[bytes]:
        return self.encoded_table.split(b"\t")[1:]

    def _load_shard(self, shard_index: int) -> dict[str, T]:
        if shard_index not in self._shards:
            rows = orjson.loads(self._encoded_shards[shard_index])
            self._shards[shard_index] = {key: self._parse_value(row) for key, row in rows.items()}
        return self._shards[shard_index]


def encode_table(table: Mapping[str, object]) -> bytes:
    """Return the argument for `ShardedTable`. A named tuple is encoded as an array."""
    if isinstance(table, ShardedTable):
        return table.encoded_table
    shard_count = len(table) // _ENTRIES_PER_SHARD + 1
    shards: list[dict[str, object]] = [{} for _ in range(shard_count)]
    for key, value in table.items():
        shards[_compute_shard_index(key, shard_count)][key] = value
    encoded_shards = [orjson.dumps(shard, default=tuple) for shard in shards]
    return b"\t".join([b"%d" % len(table), *encoded_shards])


def _compute_shard_index(key: str, shard_count: int) -> int:
    return zlib.crc32(key.encode(errors="replace")) % shard_count
