"""Export and import of NDJSON files and bundles."""

import io
import json
import random
from itertools import batched

import pytest

from support.log_edits import MESSAGE_COUNT, populate_log
from support.peers import Sender, encode_ndjson, forge_envelope, import_envelopes
from vera import InputError, limits

LAST_MILLISECOND_OF_YEAR_9999 = 253_402_300_799_999


@pytest.mark.parametrize("is_bundle", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_import_of_export_reproduces_log(node, is_bundle, encoding):
    source = populate_log(node())
    source.post({"é": [1.5, "\U0001f600", "]}"]})
    envelope_count = MESSAGE_COUNT + 1
    exported_file = io.BytesIO()
    assert source.export_to(exported_file, bundle=is_bundle) == envelope_count

    content = exported_file.getvalue().decode().replace("\n", "\r\n").encode(encoding)
    destination = node("destination")
    assert destination.import_from(io.BytesIO(content)).accepted == envelope_count
    assert destination.import_from(io.BytesIO(content)).duplicates == envelope_count
    assert destination.status().head.root == source.status().head.root


def test_bundle_of_several_batches_is_valid_json(node, monkeypatch):
    source = populate_log(node())
    monkeypatch.setattr(limits, "MAX_BATCH_LINES", 2)
    exported_file = io.BytesIO()
    source.export_to(exported_file, bundle=True)
    assert len(json.loads(exported_file.getvalue())["messages"]) == MESSAGE_COUNT


@pytest.mark.parametrize("indent", [None, 2])
def test_import_accepts_single_envelope_without_line_feed(node, indent):
    content = json.dumps(Sender().sign_message().fields, indent=indent).encode()
    assert node().import_from(io.BytesIO(content)).accepted == 1


def test_import_accepts_any_order(node):
    envelopes = []
    for name in ("first", "second", "third"):
        envelopes += Sender(name).sign_messages(15)
    shuffled_envelopes = envelopes * 2
    random.Random(1).shuffle(shuffled_envelopes)

    reader = node()
    accepted_count = 0
    for batch in batched(shuffled_envelopes, 7, strict=False):
        accepted_count += import_envelopes(reader, batch).accepted
    report = reader.verify()
    assert accepted_count == len(envelopes)
    assert report.ok
    assert report.findings.total_count == 0


def test_import_accepts_any_timestamp(node):
    reader = node()
    sender = Sender()
    envelopes = [sender.sign_message(ts=0), sender.sign_message(ts=LAST_MILLISECOND_OF_YEAR_9999)]
    assert import_envelopes(reader, envelopes).accepted == 2
    assert reader.verify().ok
    assert "9999-12-31" in reader.inbox(held=True).messages[1].framed


@pytest.mark.parametrize("is_bundle", [False, True])
def test_import_rejects_only_invalid_envelopes(node, is_bundle):
    first, second = Sender().sign_messages(2)
    lone_surrogate_line = b'{"a":"\\udc00"}'
    deeply_nested_line = b'{"body":' + b"[" * 5000 + b"]" * 5000 + b"}"
    forged_line = forge_envelope(second, body=1).line
    lines = [lone_surrogate_line, first.line, deeply_nested_line, b"null", forged_line, second.line]
    content = b'{"v":1,"messages":[%s]}' % b",".join(lines) if is_bundle else encode_ndjson(lines)

    reader = node()
    counts = reader.import_from(io.BytesIO(content))
    assert counts.accepted == 2
    assert counts.rejected == 4
    assert len(reader.node_directory.quarantine) == 4


@pytest.mark.parametrize("first_line", [b"[oops", b"{"])
def test_import_continues_after_invalid_first_line(node, first_line):
    counts = import_envelopes(node(), [first_line, *Sender().sign_messages(3)])
    assert counts.accepted == 3
    assert counts.rejected == 1


@pytest.mark.parametrize(
    "content",
    [b'{\n"v": 1\n}', b'{"v":1,"messages":[{"a":', b"[" * 10**5],
    ids=["no messages", "truncated", "deeply nested"],
)
def test_import_error_names_invalid_file(node, content):
    with pytest.raises(InputError, match=r"x\.json"):
        node().import_from(io.BytesIO(content), "x.json")


def test_quarantine_stores_repeated_line_once(node):
    reader = node()
    import_envelopes(reader, [b"invalid"])
    import_envelopes(reader, [b"invalid"])
    assert len(reader.node_directory.quarantine) == 1


def test_quarantine_size_is_bounded(node):
    reader = node()
    import_envelopes(reader, [b"invalid"])
    line_count = 2 * limits.MAX_QUARANTINE_ENTRIES
    import_envelopes(reader, [b"%d%s" % (number, b"x" * 5000) for number in range(line_count)])
    entries = reader.node_directory.quarantine.path.read_bytes().splitlines()
    assert len(entries) == limits.MAX_QUARANTINE_ENTRIES
    assert len(json.loads(entries[-1])["raw"]) == limits.MAX_QUARANTINE_EXCERPT_BYTES
