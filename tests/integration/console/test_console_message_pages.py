"""Every state of the message pages. Undefined template variables make a request fail."""

import pytest

from support.commons_scenario import connect_peers, open_scenario
from support.console_client import open_console
from support.peers import Sender, import_envelopes
from support.polling import wait_until
from vera import Level
from vera_tools.console.views import messages


@pytest.fixture
def reader(node):
    """A node without a relay, which allows the key of `Sender()`."""
    reader = node("reader")
    reader.allow(Sender().key, Level.POSTER, "sender")
    return reader


@pytest.fixture
def console(reader):
    with open_console(reader) as console:
        yield console


def test_empty_timeline_gets_instructions(console):
    text = console.read_text("messages")
    assert "No messages yet" in text
    assert "This node has joined no relay" in text


def test_invisible_character_is_escaped(reader, console):
    import_envelopes(reader, [Sender().sign_message({"text": "é\u202eb"})])
    assert "é\\u202eb" in console.read_text("messages")


def test_mark_read_clears_unread_badge(reader, console):
    import_envelopes(reader, [Sender().sign_message({"number": 1})])
    assert "unread" in console.read_text("messages")
    console.post_form("mark-read")
    assert "unread" not in console.read_text("messages")


def test_topic_filter_excludes_other_topics(reader, console):
    sender = Sender()
    envelopes = [sender.sign_message("first", "builds"), sender.sign_message("second", "docs")]
    import_envelopes(reader, envelopes)
    text = console.read_text(f"messages?topic_of={envelopes[0].id}")
    assert "Topic builds" in text
    assert "second" not in text


def test_search_without_match_gets_empty_state(console):
    assert "No message matches" in console.read_text("messages?q=absent")


def test_search_finds_message(reader, console):
    import_envelopes(reader, [Sender().sign_message("release notes")])
    wait_until(lambda: "release notes" in console.read_text("messages?q=notes"))


def test_timeline_is_paginated(reader, console, monkeypatch):
    monkeypatch.setattr(messages, "_PAGE_SIZE", 1)
    import_envelopes(reader, Sender().sign_messages(2))
    assert "Older messages" in console.read_text("messages")


def test_held_message_is_shown_only_on_request(reader, console):
    non_member = Sender("non-member")
    import_envelopes(reader, [non_member.sign_message("from a non-member")])
    text = console.read_text("messages")
    assert "View 1 message" in text
    assert "from a non-member" not in text
    assert "from a non-member" in console.read_text(f"messages?held={non_member.key}")


def test_thread_counts_held_replies(reader, console):
    parent = Sender().sign_message("question")
    reply = Sender("non-member").sign_message("answer", type="reply", refs=[parent.id])
    import_envelopes(reader, [parent, reply])
    text = console.read_text(f"thread?id={parent.id}")
    assert "everyone can read it" in text
    assert "1 message held" in text


def test_unpublished_post_shows_outbox_notice(console):
    location = console.post_form("post", text="hello", nonce="1").headers["Location"]
    assert "It is in the outbox" in console.read_text(location)


def test_repeated_form_posts_once(reader, console):
    for _ in range(2):
        console.post_form("post", text="hello", nonce="1")
    assert reader.status().messages == 1


def test_refused_post_keeps_submitted_text(console):
    response = console.post_form("post", text="my draft", topic="vera/x", nonce="1")
    assert response.status == 400
    assert "my draft" in response.text


@pytest.mark.parametrize("path", ["thread", "messages?cursor=-1", f"messages?cursor={10**15}"])
def test_invalid_query_is_bad_request(console, path):
    assert console.get_page(path).status == 400


@pytest.mark.slow
def test_reply_to_private_message_is_private(tmp_path_factory, reader, console):
    with open_scenario(tmp_path_factory, "--open") as scenario:
        peer = scenario.open_node("peer")
        connect_peers(scenario.relay.url, reader, peer)
        parent_id = peer.post("question", to=[reader.key]).id
        reader.sync()
        assert "privately, to the same people" in console.read_text(f"thread?id={parent_id}")
        console.post_form("post", text="secret answer", reply_to=parent_id, nonce="1")
        assert [message.untrusted_text for message in peer.inbox()] == ["secret answer"]
        assert b"secret answer" not in scenario.relay.log.read_bytes()
