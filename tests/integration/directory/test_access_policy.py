"""The level of a sender determines whether its messages are shown or held."""

import random
from itertools import product

import pytest

from support.peers import Sender, import_envelopes
from vera import Level

SENDER_KEY = Sender().key


@pytest.fixture
def reader(node):
    """A node with two messages from the unknown sender `SENDER_KEY`."""
    reader = node()
    import_envelopes(reader, Sender().sign_messages(2))
    return reader


def test_messages_of_unknown_key_are_held(reader):
    inbox = reader.inbox()
    assert inbox.messages == []
    assert inbox.held == 2
    assert inbox.held_senders == {SENDER_KEY: 2}
    assert [message.held for message in reader.inbox(held=True).messages] == [True, True]


def test_messages_of_allowed_key_are_shown(reader):
    assert reader.inbox().held == 2
    reader.allow(SENDER_KEY, Level.POSTER, "sam")
    inbox = reader.inbox()
    assert [message.name for message in inbox.messages] == ["sam", "sam"]
    assert inbox.held == 0


def test_messages_of_demoted_key_are_held(reader):
    reader.allow(SENDER_KEY, Level.POSTER, "sam")
    assert reader.inbox().held == 0
    reader.allow("SAM", Level.OBSERVER)
    assert reader.inbox().messages == []


def test_inbox_matches_linear_scan(node):
    rng = random.Random(7)
    senders = [Sender(str(number)) for number in range(6)]
    envelopes = []
    for number in range(120):
        sender = rng.choice(senders)
        envelopes.append(sender.sign_message(number, rng.choice([None, "a", "b", "vera/x"])))
    reader = node()
    import_envelopes(reader, envelopes)
    allowed_keys = {reader.allow(sender.key, Level.POSTER) for sender in senders[:3]}

    def is_selected(envelope, is_held, topic):
        if envelope.is_record or topic not in (None, envelope.topic):
            return False
        return is_held == (envelope.sender not in allowed_keys)

    for is_held, topic, limit in product((False, True), (None, "a", "unused"), (1, 7, 500)):
        expected_ids = [
            envelope.id for envelope in envelopes if is_selected(envelope, is_held, topic)
        ]
        inbox = reader.inbox(limit, topic=topic, held=is_held)
        assert [message.id for message in inbox.messages] == expected_ids[-limit:]
        assert inbox.more == (len(expected_ids) > limit)
