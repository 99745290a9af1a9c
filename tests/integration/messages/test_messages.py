"""Threads, profiles, replies and idempotent posts."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.malicious_relay import MaliciousRelay
from support.peers import Sender, import_envelopes, list_bodies
from support.sync_scenarios import allow_senders, join_peers
from vera import InputError, Refused


@pytest.fixture
def stub_relay():
    with MaliciousRelay() as relay:
        yield relay


@pytest.fixture
def peers(stub_relay, node):
    ana, bob = node("ana"), node("bob")
    join_peers(stub_relay, ana, bob)
    return ana, bob


@pytest.fixture
def thread_ids(peers, stub_relay):
    ana, bob = peers
    root_id = ana.post("question").id
    answer_id = bob.post("answer", reply_to=root_id, to=["ana"]).id
    stub_relay.log.append(Sender().sign_message("spam", refs=[root_id]))
    last_id = ana.post("thanks", reply_to=answer_id).id
    ana.post("unrelated")
    return SimpleNamespace(root=root_id, last=last_id)


@pytest.mark.parametrize(
    ("node_name", "start"), [("ana", "root"), pytest.param("bob", "last", marks=pytest.mark.slow)]
)
def test_thread_command_lists_visible_messages_in_order(thread_ids, cli, node_name, start):
    output = cli(node_name)("thread", getattr(thread_ids, start)[:8], "--raw")
    bodies = [message["untrusted_body"] for message in output["messages"]]
    assert bodies == ["question", "answer", "thanks"]
    assert output["held"] == 1
    assert output["root"] == thread_ids.root


def test_thread_cursor_continues_with_later_messages(peers, thread_ids):
    _, bob = peers
    bob.sync()
    first_page = bob.thread(thread_ids.root, 2)
    [message] = bob.thread(thread_ids.root, 2, cursor=first_page.cursor).messages
    assert message.id == thread_ids.last


def test_reply_that_arrives_first_is_listed_after_parent(node):
    requester, responder = Sender("asker"), Sender("responder")
    reader = allow_senders(node(), requester, responder)
    parent = requester.sign_message("parent")
    reply = responder.sign_message("reply", refs=[parent.id])
    import_envelopes(reader, [reply])
    import_envelopes(reader, [parent])
    assert list_bodies(reader.thread(reply.id)) == ["parent", "reply"]


def test_message_is_readable_by_id_only_if_sender_is_allowed(node):
    reader, sender = node(), Sender()
    envelope = sender.sign_message("hello")
    import_envelopes(reader, [envelope])
    with pytest.raises(Refused, match="is held"):
        reader.messages.read_message(envelope.id)
    allow_senders(reader, sender)
    assert reader.messages.read_message(envelope.id).untrusted_text == "hello"


def test_withdrawal_json_identifies_retraction(node):
    sender = Sender()
    reader = allow_senders(node(), sender)
    envelope = sender.sign_message("mistake")
    retraction = sender.sign_message({"retracts": envelope.id, "reason": "typo"}, type="revoke")
    import_envelopes(reader, [envelope, retraction])
    [message] = reader.inbox(withdrawn=True).messages
    expected = {"id": retraction.id, "by": sender.key, "role": "author", "at": retraction.ts}
    assert message.to_json()["withdrawn"] == expected
    assert "typo" in message.framed


@pytest.mark.parametrize("options", [{"limit": 0}, {"wait": -1}, {"wait": float("nan")}])
def test_inbox_rejects_out_of_range_option(node, options):
    with pytest.raises(InputError, match="or more"):
        node().inbox(**options)


@pytest.mark.slow
def test_profile_command_keeps_skills_when_name_changes(peers, cli):
    cli("ana")("profile", "--name", "first", "--skill", "review", "--skill", "go")
    assert cli("ana")("profile", "--name", "Ana")["skills"] == ["go", "review"]


@pytest.fixture
def impersonator(peers, stub_relay, node):
    """A node, unknown to the peers, whose profile claims the name `ana`."""
    eve = node("eve")
    eve.join(stub_relay.url)
    eve.set_profile("ana\x1b[2J", ["Review"])
    return eve


def test_peers_command_filters_allowed_keys_by_skill(peers, impersonator, cli):
    ana, _ = peers
    ana.set_profile("Ana", ["go", "review"])
    [peer] = cli("bob")("peers", "--skill", "review")["peers"]
    assert peer["agentId"] == ana.key


def test_claimed_name_does_not_become_local_name(peers, impersonator):
    ana, bob = peers
    allow_senders(bob, impersonator)
    bob.sync()
    [peer] = bob.peers("review")
    assert peer.key == impersonator.key
    assert peer.name is None
    assert peer.profile.claimed_name == "ana\\u001b[2J"
    assert bob.post("hi", to=["ana"]).to == (ana.key,)


def test_profile_is_not_listed_in_inbox(peers):
    ana, bob = peers
    ana.set_profile("Ana", ["go"])
    assert bob.inbox().messages == []


@pytest.mark.parametrize(("name", "skills"), [("x", ["two words"]), ("x" * 1000, []), ("x", "go")])
def test_invalid_profile_is_rejected(node, name, skills):
    with pytest.raises(InputError):
        node().set_profile(name, skills)


def test_concurrent_posts_with_one_idempotency_key_sign_once(peers, node):
    ana, bob = peers

    def post_message(writer):
        return writer.post("once", to=["bob"], idempotency_key="key")

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(post_message, [ana, node("ana")] * 2))
    assert len({posted.id for posted in results}) == 1
    assert all(posted.published for posted in results)
    assert list_bodies(bob.inbox()) == ["once"]


def test_idempotency_key_cannot_be_reused_for_different_message(node):
    writer = node()
    writer.post("first", idempotency_key="key")
    with pytest.raises(InputError, match="another message"):
        writer.post("second", idempotency_key="key")


def test_different_idempotency_keys_sign_separate_messages(peers):
    ana, bob = peers
    ana.post("same", idempotency_key="first")
    ana.post("same", idempotency_key="second")
    assert list_bodies(bob.inbox()) == ["same", "same"]


@pytest.mark.parametrize("key", ["", "k" * 10_000], ids=["empty", "too long"])
def test_idempotency_key_of_invalid_length_is_rejected(node, key):
    with pytest.raises(InputError, match="characters"):
        node().post("hello", idempotency_key=key)


def test_only_recipient_can_answer_private_request(peers, stub_relay):
    ana, bob = peers
    other_sender = Sender()
    allow_senders(ana, other_sender)
    request = ana.post("secret?", to=["bob"], type="request")
    stub_relay.log.append(other_sender.sign_message("no", refs=[request.id]))
    assert ana.messages.wait_for_reply(request, 0).reply is None
    bob.post("yes", reply_to=request.id)
    assert ana.messages.wait_for_reply(request, 0).reply.untrusted_text == "yes"


def test_reply_from_key_that_is_not_allowed_is_counted_as_held(node):
    requester = node()
    request = requester.post("question", type="request")
    import_envelopes(requester, [Sender().sign_message("answer", refs=[request.id])])
    result = requester.messages.wait_for_reply(request, 0)
    assert result.reply is None
    assert result.held == 1


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"to": "bob"}, "list of recipients"),
        ({"topic": "vera/profile"}, "own records"),
        ({"type": "revoke"}, "is a retraction"),
    ],
)
def test_invalid_post_is_rejected(node, options, expected_text):
    with pytest.raises(InputError, match=expected_text):
        node().post({"retracts": "0" * 32}, **options)
