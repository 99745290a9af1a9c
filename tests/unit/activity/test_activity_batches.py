import json
import os
import zlib
from contextlib import nullcontext
from dataclasses import replace

import pytest

from support.councils import NOW_MS, sign_record
from support.peers import Sender
from vera import InputError, limits
from vera.activity import batches
from vera.activity.entries import merge_entries
from vera.activity.model import parse_time_bound
from vera.errors import Invalid
from vera.wire import keys

COUNCIL, CHARTER = "c" * 64, "d" * 64
CALL = {"id": "1", "ts": NOW_MS, "tool": "shell", "arguments": {}, "policy": "allow"}
SENDER = Sender("gate")
BATCH_KEY = batches.derive_batch_key(SENDER.signer, CHARTER)


def sign_batches(entries):
    drafts = batches.build_batch_drafts(SENDER.signer, COUNCIL, CHARTER, entries)
    envelopes = [sign_record(SENDER, draft) for draft in drafts]
    return [batches.parse_batch(envelope, envelope.fields) for envelope in envelopes]


def test_entries_are_split_by_size_and_day():
    entries = [CALL | {"arguments": {"text": os.urandom(500).hex()}} for _ in range(60)]
    entries.append(CALL | {"ts": NOW_MS + limits.DAY_MS})
    signed = sign_batches(entries)
    assert len(signed) == 3
    assert [item for batch in signed for item in batches.decrypt_batch(batch, BATCH_KEY)] == entries


@pytest.mark.parametrize(
    "change", [{"sender": Sender("other").key}, {"council": CHARTER}, {"last_ms": 0}, {"box": "A"}]
)
def test_altered_batch_is_invalid(change):
    [batch] = sign_batches([CALL])
    with pytest.raises(Invalid):
        batches.decrypt_batch(replace(batch, **change), BATCH_KEY)


@pytest.mark.parametrize(
    "change",
    [{"agent": SENDER.key}, {"approvers": ["ana"]}, {"tool": 1}, {"caller": "x"}, {"outcome": "x"}],
)
def test_malformed_entry_invalidates_its_batch(change):
    [batch] = sign_batches([CALL, CALL | change])
    with pytest.raises(Invalid):
        batches.decrypt_batch(batch, BATCH_KEY)


def test_decompression_is_bounded(monkeypatch):
    [batch] = sign_batches([CALL | {"reason": "x" * 2000}])
    monkeypatch.setattr(limits, "MAX_ACTIVITY_BATCH_BYTES", 1000)
    with pytest.raises(Invalid):
        batches.decrypt_batch(batch, BATCH_KEY)


@pytest.mark.parametrize(("depth", "is_valid"), [(254, True), (256, False)])
def test_nesting_is_bounded(monkeypatch, depth, is_valid):
    nested_arrays = "[" * (depth - 3) + "]" * (depth - 3)
    text = json.dumps([CALL]).replace("{}", f'{{"a": {nested_arrays}}}')
    parts = [([NOW_MS], zlib.compress(text.encode()))]
    monkeypatch.setattr(batches, "_compress_entries", lambda entries: parts)
    [batch] = sign_batches([CALL])
    with nullcontext() if is_valid else pytest.raises(Invalid):
        batches.decrypt_batch(batch, BATCH_KEY)


def test_key_reaches_every_reader_of_a_large_council():
    readers = [keys.Signer() for _ in range(limits.MAX_RECIPIENTS + 1)]
    drafts = batches.build_key_drafts(SENDER.signer, CHARTER, [reader.key for reader in readers])
    envelopes = [sign_record(SENDER, draft) for draft in drafts]
    first, second = (batches.parse_key_record(item, item.fields) for item in envelopes)
    assert batches.decrypt_batch_key(first, readers[0]) == BATCH_KEY
    assert batches.decrypt_batch_key(second, readers[-1]) == BATCH_KEY
    with pytest.raises(Invalid):
        batches.decrypt_batch_key(first, keys.Signer())


def test_later_entry_adds_an_outcome_and_changes_nothing():
    later_entries = [CALL | {"tool": "other", "outcome": "failed"}, CALL | {"outcome": "succeeded"}]
    assert merge_entries([dict(CALL), *later_entries]) == [CALL | {"outcome": "failed"}]


@pytest.mark.parametrize(
    ("text", "name", "expected_ms"),
    [
        ("2h", "since", NOW_MS - 7_200_000),
        ("1970-01-02", "since", limits.DAY_MS),
        ("1970-01-02", "until", 2 * limits.DAY_MS),
        ("1970-01-02T00:00", "until", limits.DAY_MS),
        ("1970-01-02T01:00:00+01:00", "since", limits.DAY_MS),
        (str(NOW_MS), "until", NOW_MS),
    ],
)
def test_time_bound_is_parsed(text, name, expected_ms):
    assert parse_time_bound(text, name, NOW_MS) == expected_ms


def test_invalid_time_bound_names_its_parameter():
    with pytest.raises(InputError, match=r"`until` must be .* not \"yesterday\""):
        parse_time_bound("yesterday", "until", NOW_MS)
