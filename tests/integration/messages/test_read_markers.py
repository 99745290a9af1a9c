"""Which messages count as unread, and where a listing resumes."""

import random
from itertools import batched
from unittest.mock import patch

import pytest

from support.peers import Sender, import_envelopes, list_bodies
from support.sync_scenarios import allow_senders
from vera import InputError


def list_ids(items):
    return [item.id for item in items]


def list_unread_ids(reader, topic=None):
    return list_ids(reader.inbox(1000, unread=True, topic=topic).messages)


@pytest.fixture
def sender():
    return Sender()


@pytest.fixture
def reader(node, sender):
    return allow_senders(node(), sender)


@pytest.fixture
def message_ids(reader, sender):
    """The ids of three unread messages in the log of `reader`."""
    envelopes = sender.sign_messages(3)
    import_envelopes(reader, envelopes)
    return list_ids(envelopes)


def test_listing_does_not_mark_messages_read(reader, message_ids):
    assert list_unread_ids(reader) == message_ids
    assert list_unread_ids(reader) == message_ids


def test_ack_counts_only_unread_messages(reader, message_ids):
    assert reader.ack(message_ids[1]) == 1
    assert reader.ack(message_ids[1][:8]) == 0


def test_markers_survive_index_rebuild(node, reader, message_ids):
    reader.ack(message_ids[1])
    reader.close()
    (reader.directory / "index.sqlite").unlink()
    assert list_unread_ids(node()) == [message_ids[0], message_ids[2]]
    assert [message.unread for message in node().inbox().messages] == [True, False, True]


def test_ack_with_unknown_id_marks_nothing(reader, message_ids):
    with pytest.raises(InputError):
        reader.ack(message_ids[0], "ffff")
    assert reader.status().unread == 3


def test_unread_count_stops_at_limit(reader, message_ids, monkeypatch):
    monkeypatch.setattr("vera.limits.MAX_COUNTED_UNREAD_MESSAGES", 2)
    assert reader.messages.count_unread() == 2


def test_held_messages_are_not_unread(reader, sender, message_ids):
    reader.allow(sender.key, None)
    assert reader.status().unread == 0
    assert reader.messages.mark_all_read() == 0
    allow_senders(reader, sender)
    assert list_unread_ids(reader) == message_ids


def test_retracted_message_is_not_unread(reader, sender, message_ids):
    import_envelopes(reader, [sender.sign_message({"retracts": message_ids[0]}, type="revoke")])
    assert reader.status().unread == 2
    assert list_unread_ids(reader) == message_ids[1:]


@pytest.mark.parametrize("seed", range(4))
def test_unread_listing_matches_model_when_gap_is_filled_late(reader, sender, seed):
    rng = random.Random(seed)
    envelopes = [sender.sign_message(index, topic=rng.choice("aab")) for index in range(40)]
    envelopes.insert(30, envelopes.pop(9))
    ack_probabilities = {"a": 0.8, "b": 0.1}
    unread = []
    for batch in batched(envelopes, 3, strict=False):
        import_envelopes(reader, batch)
        unread = sorted([*unread, *batch], key=lambda envelope: envelope.seq)
        acknowledged = [item for item in unread if rng.random() < ack_probabilities[item.topic]]
        assert reader.ack(*list_ids(acknowledged)) == len(acknowledged)
        unread = [item for item in unread if item not in acknowledged]
        for topic in (None, "a", "b"):
            expected_ids = [item.id for item in unread if topic in (None, item.topic)]
            assert list_unread_ids(reader, topic) == expected_ids


@pytest.mark.parametrize("seed", range(5, 9))
def test_unread_listing_matches_model_in_any_arrival_order(node, seed):
    rng = random.Random(seed)
    senders = [Sender("a"), Sender("b")]
    reader = allow_senders(node(), *senders)
    topics = ["x", "y", "vera/z"]
    envelopes = [rng.choice(senders).sign_message(index, rng.choice(topics)) for index in range(50)]
    rng.shuffle(envelopes)
    unread_topics = {}  # Maps each unread message's id to its topic.
    for batch in batched(envelopes, 5, strict=True):
        import_envelopes(reader, batch)
        unread_topics |= {item.id: item.topic for item in batch if not item.is_record}
        assert sorted(list_unread_ids(reader)) == sorted(unread_topics)
        expected_ids = [message_id for message_id, topic in unread_topics.items() if topic == "x"]
        assert sorted(list_unread_ids(reader, "x")) == sorted(expected_ids)
        if rng.random() < 0.2:
            assert reader.messages.mark_all_read() == len(unread_topics)
            unread_topics.clear()
        for message_id in rng.sample(list(unread_topics), len(unread_topics) // 2):
            assert reader.ack(message_id) == 1
            del unread_topics[message_id]
    reader.messages.mark_all_read()
    merged_ranges = reader.node_directory.state.fetch_rows("SELECT * FROM read")
    assert len(merged_ranges) == len(senders)


def test_topic_listing_does_not_scan_unread_ranges_of_other_topics(reader, sender):
    envelopes = [sender.sign_message(index, topic="ab"[index % 2]) for index in range(201)]
    import_envelopes(reader, envelopes)
    topic_ids = [envelope.id for envelope in envelopes if envelope.topic == "a"]
    reader.ack(*topic_ids[:-1])
    state = reader.node_directory.state
    with patch.object(state, "fetch_rows", wraps=state.fetch_rows) as fetch_rows:
        assert list_bodies(reader.inbox(unread=True, topic="a")) == [200]
    assert fetch_rows.call_count < 30


@pytest.mark.parametrize("is_unread_only", [False, True])
def test_pagination_yields_each_message_once(node, is_unread_only):
    senders = [Sender("a"), Sender("b")]
    reader = allow_senders(node(), *senders)
    envelopes = [sender.sign_message() for sender in senders * 9]
    import_envelopes(reader, envelopes[4:])
    import_envelopes(reader, envelopes[:4])
    page = reader.inbox(4, unread=is_unread_only)
    listed_ids = list_ids(page)
    while page.more:
        page = reader.inbox(4, unread=is_unread_only, cursor=page.cursor)
        listed_ids += list_ids(page)
    assert sorted(listed_ids) == sorted(list_ids(envelopes))


def test_cursor_at_hidden_message_skips_nothing(node):
    ana, bob = Sender("ana"), Sender("bob")
    reader = allow_senders(node(), ana, bob)
    root = ana.sign_message(0)
    replies = [bob.sign_message(1, refs=[root.id]), ana.sign_message(2, refs=[root.id])]
    import_envelopes(reader, [root, *replies])
    cursor = reader.inbox(1, unread=True).cursor
    assert list_bodies(reader.inbox(unread=True, cursor=cursor)) == [1, 2]
    assert list_bodies(reader.thread(root.id, cursor=cursor)) == [1, 2]
    reader.allow(bob.key, None)
    assert list_bodies(reader.inbox(unread=True, cursor=cursor)) == [0, 2]
    assert list_bodies(reader.thread(root.id, cursor=cursor)) == [0, 2]
