"""Validation of the trust files, and the stored format of `trust.cache`."""

import json

import pytest

from support.peers import Sender
from vera import Level, Node, StoreError
from vera.directory.sharded_table import ShardedTable, encode_table
from vera.directory.trust_cache_file import (
    CacheContent,
    Resolution,
    append_records,
    decode_records,
    read_cache_file,
    write_cache_file,
)
from vera.directory.trust_files import TrustFiles
from vera.log.index import Extent
from vera.trust.key_records import AcceptedTip
from vera.trust.permits import InviteReceipt, Permit, build_permit_drafts, sign_permit
from vera.trust.resolution import EffectiveGrant, ResolvedTrust
from vera.trust.shared_names import SharedNames
from vera.trust.succession import Successions
from vera.wire.keys import Signer

KEY = Sender().key
RECORDS = [
    Permit("grant", "issuer", 1, "subject", 2, 3, "relay"),
    InviteReceipt("relay", "invite", "member", 4),
]
TRUST = ResolvedTrust({"key": EffectiveGrant(2, 1, "issuer", 9, "invite")}, {"revoked": "issuer"})
NAMES = SharedNames({"key": "bob"}, {"bob": ["key"]})
SUCCESSIONS = Successions(
    {"old": "key"},
    {"key": ["old"]},
    {"old": AcceptedTip("old", 3, "link")},
    {"key": "recovery"},
    {"recovery": "key"},
    frozenset(["placeholder"]),
)
CACHE_CONTENT = CacheContent(
    Extent("content id", 5, 600, 0),
    "fingerprint",
    Resolution(TRUST, ["root"], 7, 9, SUCCESSIONS, ["relay"], NAMES),
    append_records(b"", RECORDS),
    b"[]",
)


@pytest.mark.parametrize("content", ["", "{", "[]", '{"bob": "poster"}', f'{{"{KEY}": "owner"}}'])
def test_invalid_allowlist_raises_without_being_overwritten(node, content):
    reader = node()
    path = reader.node_directory.trust_files.allowlist.path
    path.write_text(content)
    with pytest.raises(StoreError, match=r"allowlist\.json"):
        reader.inbox()
    with pytest.raises(StoreError, match=r"allowlist\.json"):
        reader.allow(KEY, Level.POSTER)
    assert path.read_text() == content


@pytest.mark.parametrize(
    ("document", "expected_message"),
    [
        ({"v": 2}, "format version"),
        ({"extension": 1}, "unknown field"),
        ({"roots": [], "council": []}, "unknown field"),
        ({"roots": KEY}, "`roots` must be a list"),
        ({"operators": ["bob"]}, "is not a key"),
        ({"councils": [KEY]}, "is not a council id"),
        ({"witnesses": [1]}, "`witnesses` must be a list"),
        ({"witnesses": ["invalid"]}, r"trust\.json"),
    ],
)
def test_invalid_trust_anchors_are_rejected(tmp_path, document, expected_message):
    (tmp_path / "trust.json").write_text(json.dumps(document))
    with pytest.raises(StoreError, match=expected_message) as raised:
        TrustFiles(tmp_path).anchors.read()
    assert raised.value.kind == "bad_trust_file"


def test_anchor_update_preserves_field_of_other_implementation(tmp_path):
    path = tmp_path / "trust.json"
    path.write_text(json.dumps({"roots": [KEY], "extension": 1}))
    trust_files = TrustFiles(tmp_path)
    trust_files.remove_trust_anchor(KEY)
    assert trust_files.anchors.read().roots == frozenset()
    assert json.loads(path.read_text())["extension"] == 1


@pytest.fixture
def cache_path(tmp_path):
    path = tmp_path / "trust.cache"
    write_cache_file(path, CACHE_CONTENT)
    return path


def test_trust_cache_has_version_3_layout(cache_path):
    _, header_line, *table_lines, key_records_line, records_line = cache_path.read_bytes().split(
        b"\n"
    )
    assert json.loads(header_line) == [
        3,
        ["content id", 5, 600, 0],
        "fingerprint",
        ["root"],
        [7, 9],
        ["relay"],
        ["placeholder"],
    ]
    assert table_lines == [
        b'1\t{"key":[2,1,"issuer",9,"invite"]}',
        b'1\t{"revoked":"issuer"}',
        b'1\t{"key":"bob"}',
        b'1\t{"bob":["key"]}',
        b'1\t{"old":"key"}',
        b'1\t{"key":["old"]}',
        b'1\t{"old":["old",3,"link"]}',
        b'1\t{"key":"recovery"}',
        b'1\t{"recovery":"key"}',
    ]
    assert key_records_line == b"[]"
    assert json.loads(records_line) == [
        ["grant", "issuer", 1, "subject", 2, 3, "relay", "", 0, 0, 0],
        ["relay", "invite", "member", 4, 1],
    ]


def test_sharded_table_decodes_only_shard_of_requested_key():
    rows = {f"key\t{index}": index for index in range(1_000)}
    decoded_values = []
    table = ShardedTable(encode_table(rows), lambda value: decoded_values.append(value) or value)
    assert (len(table), table["key\t7"], table.get("missing")) == (1_000, 7, None)
    assert len(decoded_values) < 200
    assert dict(table) == rows


def test_trust_cache_round_trips(cache_path):
    assert read_cache_file(cache_path) == CACHE_CONTENT


def test_cached_record_type_follows_field_count():
    records = decode_records(append_records(b"", RECORDS))
    assert records == RECORDS
    assert [type(record) for record in records] == [Permit, InviteReceipt]


def test_edited_trust_cache_is_ignored(cache_path):
    cache_path.write_bytes(cache_path.read_bytes().replace(b"subject", b"attacker"))
    assert read_cache_file(cache_path) is None


def test_trust_cache_of_another_version_is_ignored(cache_path, monkeypatch):
    monkeypatch.setattr("vera.directory.trust_cache_file.FORMAT_VERSION", 0)
    assert read_cache_file(cache_path) is None


def test_cache_has_each_permit_once_after_saves_by_several_processes(tmp_path):
    member_keys = [Signer().key for _ in range(20)]
    # The first group has enough envelopes to be verified on threads. The second repeats a permit.
    for indexes in (range(19), range(18, 20)):
        with Node(tmp_path) as root:
            documents = [
                sign_permit(
                    root.identity.signer,
                    Permit("grant", root.key, index + 1, member_keys[index], Level.POSTER),
                    0,
                )
                for index in indexes
            ]
            documents.append(documents[0] | {"grantee": KEY})  # Its signature is invalid.
            drafts = [draft for item in documents for draft in build_permit_drafts([item])]
            root.sync_service.publish_drafts(drafts, push=False)
            assert root.trust.get_policy().can_post(member_keys[indexes[-1]])
    records = decode_records(read_cache_file(tmp_path / "trust.cache").encoded_records)
    assert sorted(record.subject for record in records) == sorted(member_keys)
