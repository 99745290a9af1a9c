"""Full-text search of messages."""

import pytest

from support.peers import Sender, encode_ndjson, import_envelopes, list_bodies
from support.sync_scenarios import allow_senders
from vera import InputError


def count_matches(reader, query, **options):
    return len(reader.search(query, **options).messages)


@pytest.fixture
def reader(node):
    return node("reader")


@pytest.fixture
def writer(node, reader):
    """A node whose public, private and retracted messages are in the log of `reader`."""
    writer = node("writer")
    writer.post({"text": "The Café deploys release 1.4"}, topic="builds")
    writer.post({"status": "東京で会いましょう", "build": 412})
    writer.post({"text": "the password is swordfish"}, to=[reader.key])
    writer.post({"text": "swordfish for others"}, to=[Sender("other").key])
    writer.retract(writer.post({"text": "a swordfish mistake"}).id)
    import_envelopes(reader, (writer.directory / "log.jsonl").read_bytes().splitlines())
    allow_senders(reader, writer)
    return writer


def test_query_matches_normalized_terms(reader, writer):
    expected_counts = {
        "CAFE release": 1,
        '"release 1.4"': 1,
        '"1.4 release"': 0,
        "builds": 1,
        "東京": 1,
        "412": 1,
        "cafe swordfish": 0,
        'NOT OR * ( " public: ^': 0,
    }
    assert {query: count_matches(reader, query) for query in expected_counts} == expected_counts


def test_topic_restricts_matches(reader, writer):
    assert count_matches(reader, "release", topic="builds") == 1
    assert count_matches(reader, "release", topic="other") == 0


def test_search_finds_only_readable_messages(reader, writer):
    assert list_bodies(reader.search("swordfish")) == [{"text": "the password is swordfish"}]
    assert count_matches(writer, "swordfish") == 2


def test_held_message_is_found_once_sender_is_allowed(reader):
    sender = Sender()
    import_envelopes(reader, [sender.sign_message("swordfish")])
    assert count_matches(reader, "swordfish") == 0
    allow_senders(reader, sender)
    assert count_matches(reader, "swordfish") == 1


def test_search_index_stores_no_private_plaintext(reader, writer):
    assert count_matches(reader, "password") == 1
    for path in reader.directory.glob("search.*"):
        assert b"password" not in path.read_bytes()


def test_damaged_search_index_is_rebuilt(reader, writer):
    reader.search("swordfish")
    (reader.directory / "search.sqlite").write_bytes(b"damaged" * 1000)
    assert count_matches(reader, "swordfish") == 1


def test_search_index_is_rebuilt_after_log_repair(reader):
    sender = Sender()
    allow_senders(reader, sender)
    first, second = sender.sign_message("apple"), sender.sign_message("banana")
    import_envelopes(reader, [first, second])
    reader.search("apple")
    (reader.directory / "log.jsonl").write_bytes(encode_ndjson([second]))
    reader.repair_log()
    assert count_matches(reader, "apple") == 0
    assert list_bodies(reader.search("banana")) == ["banana"]


@pytest.mark.parametrize(
    ("query", "expected_text"), [("*", "no word"), ("x" * 10_000, "at most")], ids=["empty", "long"]
)
def test_invalid_query_is_rejected(reader, query, expected_text):
    with pytest.raises(InputError, match=expected_text):
        reader.search(query)


@pytest.mark.slow
def test_private_message_is_found_once_key_is_unlocked(reader, writer, cli, tmp_path):
    passphrase_path = tmp_path / "passphrase"
    passphrase_path.write_text("correct horse")
    reader.node_directory.identity.lock_key("correct horse")
    assert cli("reader")("search", "swordfish")["messages"] == []
    output = cli("reader")("search", "swordfish", "--passphrase-file", passphrase_path)
    assert len(output["messages"]) == 1


@pytest.fixture
def long_log(node, monkeypatch):
    """A node whose 40 messages count as too many to index at once. Every tenth has `needle`."""
    monkeypatch.setattr("vera.messages.search._BATCH_LINES", 7)
    monkeypatch.setattr("vera.limits.MAX_LINES_INDEXED_BY_SEARCH", 14)
    monkeypatch.setattr("vera.limits.DEFAULT_SEARCH_INDEXING_SECONDS", 0)
    reader, sender = node("long"), Sender()
    allow_senders(reader, sender)
    bodies = [f"{'needle' if index % 10 == 0 else 'hay'} {index}" for index in range(40)]
    import_envelopes(reader, map(sender.sign_message, bodies))
    return reader, sender


def test_incomplete_search_says_so_and_cursor_continues(long_log):
    reader, sender = long_log
    page = reader.search("needle")
    assert (list_bodies(page), page.complete, page.cursor) == ([], False, 32)

    import_envelopes(reader, [sender.sign_message("needle 40"), *sender.sign_messages(20)])
    page = reader.search("needle")
    bodies = list_bodies(page)
    while page.cursor is not None:
        page = reader.search("needle", cursor=page.cursor)
        bodies = list_bodies(page) + bodies
    assert bodies == [f"needle {index}" for index in range(0, 41, 10)]
    page = reader.search("needle")
    assert (list_bodies(page), page.complete, page.cursor) == (bodies, True, None)


def test_search_indexes_only_until_page_is_full(long_log):
    reader, _ = long_log
    page = reader.search("hay", 3, wait=60)
    assert (list_bodies(page), page.complete) == (["hay 37", "hay 38", "hay 39"], True)
    assert not reader.search("needle").complete
    assert len(reader.search("needle", wait=60).messages) == 4


def test_index_is_updated_only_after_first_search(long_log):
    reader, _ = long_log
    assert reader.messages.update_search_index(60, may_create=False)
    assert not reader.search("needle").complete
    assert reader.messages.update_search_index(60, may_create=False)
    assert reader.search("needle", wait=0).complete
