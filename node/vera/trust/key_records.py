"""Signs and verifies the records that commit to a recovery key or replace a key.

See `spec/keys.md`. `key_lineage.py` decides which of them take effect.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from vera import limits
from vera.errors import Invalid
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, to_safe_integer
from vera.wire.envelope import Envelope
from vera.wire.signed_documents import is_signed_statement, sign_statement
from vera.wire.validators import has_exact_fields, is_digest, raise_ill_formed

KEY_TOPIC = "vera/key"
_KIND = "vera/key-record"
_FIELD_NAMES = frozenset(
    ("kind", "type", "first", "signer", "successor", "recovery", "counter", "tips", "roots", "sigs")
)


class KeyRecordType(StrEnum):
    COMMIT = "commit"
    ROTATE = "rotate"
    RECOVER = "recover"


class AcceptedTip(NamedTuple):
    """The last envelope of a retired key that its successor accepts as its own."""

    key: str
    seq: int
    link: str


class KeyRecord(NamedTuple):
    type: str  # A `KeyRecordType` value.
    first_key: str  # Identifies the lineage.
    signer: str  # The present key, or in a recovery the present recovery key.
    successor: str  # The key afterwards. In a commitment it is `signer`.
    recovery_key: str | None  # The recovery key afterwards.
    counter: int = 0  # The number of recoveries afterwards.
    tips: tuple[AcceptedTip, ...] = ()
    roots: tuple[str, ...] = ()  # The roots that a recovered node will trust.

    @property
    def signing_keys(self) -> set[str]:
        """The keys that must sign. Each thereby consents to being part of the lineage."""
        signing_keys = {self.signer, self.successor}
        if self.recovery_key and self.type != KeyRecordType.ROTATE:
            signing_keys.add(self.recovery_key)
        return signing_keys


class CarriedKeyRecord(NamedTuple):
    record: KeyRecord
    carrier: str  # The sender of the envelope. A relay carries the records that it has checked.

    @classmethod
    def from_row(cls, row: Json) -> CarriedKeyRecord:
        """Convert the nested arrays in which JSON stores this tuple."""
        (*fields, tip_rows, roots), carrier = row
        record = KeyRecord._make([*fields, tuple(map(AcceptedTip._make, tip_rows)), tuple(roots)])
        return cls(record, carrier)


def sign_key_record(record: KeyRecord, signers: Iterable[keys.Signer]) -> dict[str, Json]:
    """Return the signed document. `signers` must have the keys of `record.signing_keys`."""
    fields: dict[str, Json] = {
        "kind": _KIND,
        "type": str(record.type),
        "first": record.first_key,
        "signer": record.signer,
        "successor": record.successor,
        "recovery": record.recovery_key,
        "counter": record.counter,
        "tips": [list(tip) for tip in record.tips],
        "roots": list(record.roots),
    }
    statement = encode_canonical(fields)
    return fields | {"sigs": {signer.key: sign_statement(signer, statement) for signer in signers}}


def verify_key_record(document: Json) -> KeyRecord:
    """Verify the format and every signature of `document`. Raises `Invalid`."""
    if not _is_well_formed(document):
        raise_ill_formed("the key record")
    record = KeyRecord(
        type=document["type"],
        first_key=document["first"],
        signer=document["signer"],
        successor=document["successor"],
        recovery_key=document["recovery"],
        counter=int(document["counter"]),
        tips=tuple(AcceptedTip(key, int(seq), link) for key, seq, link in document["tips"]),
        roots=tuple(document["roots"]),
    )
    signatures = document["sigs"]
    if not _fits_its_type(record) or not has_exact_fields(signatures, record.signing_keys):
        raise_ill_formed(f"the key record of type {record.type}")
    statement = encode_canonical({name: document[name] for name in _FIELD_NAMES - {"sigs"}})
    for key, signature in signatures.items():
        if not is_signed_statement(key, statement, signature):
            raise Invalid("bad_sig", f"the key record has no valid signature by {key}")
    return record


def read_key_record(envelope: Envelope) -> Iterator[CarriedKeyRecord]:
    """Yield the record in `envelope`, if it is valid."""
    with suppress(Invalid):
        yield CarriedKeyRecord(verify_key_record(envelope.fields["body"]), envelope.sender)


def _is_well_formed(document: Json) -> bool:
    return (
        has_exact_fields(document, _FIELD_NAMES)
        and document["kind"] == _KIND
        and document["type"] in tuple(KeyRecordType)
        and all(keys.is_key(document[name]) for name in ("first", "signer", "successor"))
        and (document["recovery"] is None or keys.is_key(document["recovery"]))
        and _is_count(document["counter"])
        and type(document["tips"]) is list
        and len(document["tips"]) <= limits.MAX_ROTATIONS + 1
        and all(map(_is_tip, document["tips"]))
        and type(document["roots"]) is list
        and len(document["roots"]) <= limits.MAX_RECOVERY_ROOTS
        and all(map(keys.is_key, document["roots"]))
    )


def _is_count(value: Json) -> bool:
    return to_safe_integer(value) is not None and value >= 0


def _is_tip(value: Json) -> bool:
    if type(value) is not list or len(value) != len(AcceptedTip._fields):
        return False
    key, seq, link = value
    return keys.is_key(key) and _is_count(seq) and is_digest(link)


def _fits_its_type(record: KeyRecord) -> bool:
    if record.recovery_key in (record.successor, record.first_key):
        return False
    if record.type == KeyRecordType.ROTATE:
        has_only_own_tip = [tip.key for tip in record.tips] in ([], [record.signer])
        return record.successor != record.signer and has_only_own_tip and not record.roots
    if record.recovery_key is None:
        return False
    if record.type == KeyRecordType.COMMIT:
        return record.successor == record.signer and record.counter == 0 and not record.tips
    return record.successor != record.signer and record.counter > 0
