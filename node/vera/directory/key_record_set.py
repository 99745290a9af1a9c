"""The verified key records of a log, and the lineages to which they resolve."""

from collections.abc import Iterable

import orjson

from vera.trust.key_lineage import Lineage, resolve_lineages
from vera.trust.key_records import CarriedKeyRecord


class KeyRecordSet:
    """Decodes and resolves only on demand, because most commands need only the cached result."""

    def __init__(self, encoded_records: bytes = b"") -> None:
        """`encoded_records` is a result of `encode_records`."""
        self._encoded_records = encoded_records
        self._records: set[CarriedKeyRecord] = set()
        self._lineages: dict[str, Lineage] | None = None
        self._relay_keys: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._records or self._encoded_records)

    def add_records(self, records: Iterable[CarriedKeyRecord]) -> None:
        self._records.update(records)
        self._lineages = None

    def list_records(self) -> list[CarriedKeyRecord]:
        if self._encoded_records:
            rows = orjson.loads(self._encoded_records)
            self._records.update(map(CarriedKeyRecord.from_row, rows))
            self._encoded_records = b""
        return list(self._records)

    def encode_records(self) -> bytes:
        # orjson rejects a named tuple, so `default` converts each one to a plain tuple.
        return orjson.dumps(self.list_records(), default=tuple) if self else b""

    def get_lineages(self, relay_keys: list[str]) -> dict[str, Lineage]:
        if self._lineages is None or relay_keys != self._relay_keys:
            self._lineages = resolve_lineages(self.list_records(), relay_keys)
            self._relay_keys = relay_keys
        return self._lineages
