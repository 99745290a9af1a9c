"""The indexes on ids and topics are partitioned by segment, and a lookup covers every segment."""

from contextlib import closing

import pytest

from support.peers import Sender
from vera.log.entries import SEGMENT_SIZE
from vera.log.index import Index

POSITIONS = [
    0,
    SEGMENT_SIZE - 1,
    SEGMENT_SIZE,
    SEGMENT_SIZE + 1,
    3 * SEGMENT_SIZE,
    9 * SEGMENT_SIZE,
]
TOPICS = ["even", "odd"] * 3


@pytest.fixture(scope="module")
def envelopes():
    sender = Sender()
    return [sender.sign_message(topic=topic) for topic in TOPICS]


@pytest.fixture
def index(tmp_path, envelopes):
    with closing(Index(tmp_path, "owner")) as index:
        index.add_envelopes(
            (position, 0, 0, envelope)
            for position, envelope in zip(POSITIONS, envelopes, strict=True)
        )
        index.commit()
        yield index


def test_id_is_found_in_every_segment(index, envelopes):
    for position, envelope in zip(POSITIONS, envelopes, strict=True):
        assert index.has_digest(envelope.digest)
        for prefix in (envelope.id[:8], envelope.id):
            assert [entry.position for entry in index.find_by_id(prefix)] == [position]
    assert not index.has_digest(envelopes[0].digest[:16] + bytes(16))


@pytest.mark.parametrize("max_position", [SEGMENT_SIZE, POSITIONS[-1]])
def test_topic_is_listed_newest_first_across_segments(index, envelopes, max_position):
    sender = index.get_sender(envelopes[0].sender)
    for topic, positions in (("even", POSITIONS[::2]), ("odd", POSITIONS[1::2]), ("unused", [])):
        entries = index.messages.list_newest(sender, topic, max_position)
        expected = [position for position in reversed(positions) if position <= max_position]
        assert [entry.position for entry in entries] == expected


def test_duplicate_is_detected_on_both_branches_of_a_fork(index, envelopes):
    other_branch = Sender().sign_message("other branch")
    assert other_branch.seq == envelopes[0].seq
    assert not index.has_item_digest(other_branch)
    index.add_envelopes([(10 * SEGMENT_SIZE, 0, 0, other_branch)])
    assert index.has_item_digest(other_branch)
    assert index.has_item_digest(envelopes[0])

    index.mark_erased(POSITIONS[0], envelopes[0])
    assert not index.has_item_digest(envelopes[0])


def test_other_connection_finds_id_in_new_segment(index, tmp_path):
    envelope = Sender("other").sign_message()
    with closing(Index(tmp_path, "owner")) as other_index:
        assert not other_index.has_digest(envelope.digest)
        index.add_envelopes([(20 * SEGMENT_SIZE, 0, 0, envelope)])
        index.commit()
        assert other_index.has_digest(envelope.digest)


def test_lookups_seek_in_each_segment_and_do_not_sort(index, envelopes):
    connection = index._connection
    sender = index.get_sender(envelopes[0].sender)
    queries = []
    connection.set_trace_callback(queries.append)
    index.has_digest(envelopes[0].digest)
    list(index.find_by_id(envelopes[0].id))
    list(index.messages.list_newest(sender, "even", POSITIONS[-1]))
    connection.set_trace_callback(None)

    assert len(queries) == 3
    for query in queries:
        plan = " ".join(row[-1] for row in connection.execute(f"EXPLAIN QUERY PLAN {query}"))
        assert "<expr>=? AND" in plan
        assert "TEMP B-TREE" not in plan
