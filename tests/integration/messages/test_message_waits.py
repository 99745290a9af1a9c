"""Waiting for and following messages."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cli import PROGRAM_DIRECTORY
from support.malicious_relay import MaliciousRelay
from support.peers import Sender, import_envelopes, list_bodies, upload_envelopes
from support.polling import read_metric, wait_until
from support.sync_scenarios import allow_senders, join_peers
from vera import AsyncNode, Misconduct, Unreachable
from vera.messages.follower import Follower
from vera.system.clock import get_time_ms

pytestmark = pytest.mark.slow


@pytest.fixture
def peers(relay, node):
    ana, bob = node("ana"), node("bob")
    join_peers(relay, ana, bob)
    return ana, bob


@pytest.fixture
def stub_relay():
    with MaliciousRelay() as relay:
        yield relay


@pytest.fixture
def disconnected_node(node):
    """A node whose only relay has stopped."""
    reader = node()
    with MaliciousRelay() as relay:
        reader.join(relay.url)
        reader.close()  # The stopped relay would still serve a pooled connection.
    return node()


def wait_for_reader_count(relay, expected_count):
    wait_until(lambda: read_metric(relay, "vera_waiting_readers") == expected_count)


def test_wait_returns_empty_inbox_after_timeout(stub_relay, node, cli):
    node().join(stub_relay.url)
    assert cli()("inbox", "--wait", "0.2")["messages"] == []


def test_wait_returns_matching_message_without_blocking_writers(peers, relay, cli):
    ana, bob = peers
    with ThreadPoolExecutor() as executor:
        inbox_future = executor.submit(bob.inbox, wait=60, topic="builds")
        wait_for_reader_count(relay, 1)
        assert bob.post("from another thread").published
        assert cli("bob")("post", "from another process")["published"]
        ana.post("no topic")
        ana.post("match", topic="builds")
        assert list_bodies(inbox_future.result()) == ["match"]
    wait_for_reader_count(relay, 0)


def test_wait_fails_if_relay_is_unreachable(disconnected_node, cli):
    output = cli()("inbox", "--wait", "0.3", code=3)
    assert "could not sync (last synced" in output["error"]["message"]


def test_iterating_inbox_raises_if_relay_is_unreachable(disconnected_node):
    with pytest.raises(Unreachable):
        list(disconnected_node.inbox())


def test_hook_reports_unreachable_relay(disconnected_node, cli):
    assert cli().run_text("hook").stdout == "vera: could not sync (unreachable)\n"


def test_follow_delivers_each_message_once_across_relay_restart(peers, relay, cleanup):
    ana, bob = peers
    ana.post("read")
    bob.ack(*bob.inbox())
    ana.post("unread")
    arguments = ["inbox", "--follow", "--json", "--raw", "--dir", bob.directory]
    process = subprocess.Popen(
        [PROGRAM_DIRECTORY / "vera", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    cleanup.enter_context(process)
    cleanup.callback(process.kill)

    def read_next_body():
        return json.loads(process.stdout.readline())["untrusted_body"]

    assert read_next_body() == "unread"
    relay.stop()
    assert b"could not sync" in process.stderr.readline()
    ana.post("expired", expires=get_time_ms() - 1)
    ana.post("during the outage")
    relay.start()
    ana.post("after the outage")
    assert read_next_body() == "during the outage"
    assert read_next_body() == "after the outage"

    new_sender = Sender()
    upload_envelopes(relay, [new_sender.sign_message("initially held")])
    ana.post("last")
    assert read_next_body() == "last"
    allow_senders(bob, new_sender)
    assert read_next_body() == "initially held"


def test_follow_without_backlog_skips_messages_already_at_relay(stub_relay, node):
    sender = Sender()
    reader = allow_senders(node(), sender)
    reader.join(stub_relay.url)
    stub_relay.log.append(sender.sign_message("old"))
    messages = reader.follow(backlog=False)
    stub_relay.log.append(sender.sign_message("new"))
    assert next(messages).untrusted_body == "new"


@pytest.mark.embedded
def test_follow_raises_if_relay_loses_its_log(peers, relay):
    ana, bob = peers
    ana.post("first")
    messages = bob.follow(on_error=lambda error: None)
    assert next(messages).untrusted_text == "first"
    relay.stop()
    for path in relay.log.parent.iterdir():
        if path.name != "identity.json":
            path.unlink()
    relay.start()
    with pytest.raises(Misconduct, match="now signs for 0"):
        next(messages)


def test_async_waits_run_concurrently_until_cancelled(peers, relay):
    ana, bob = peers

    async def answer_requests(responder):
        async for request in responder.follow():
            await responder.post(request.untrusted_body * 2, reply_to=request.id)

    async def collect_replies():
        async with AsyncNode(ana.directory) as requester, AsyncNode(bob.directory) as responder:
            responder_task = asyncio.create_task(answer_requests(responder))
            results = await asyncio.gather(*(requester.ask(number) for number in range(12)))
            responder_task.cancel()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(requester.inbox(wait=1000), 0.1)
        return [result.reply.untrusted_body for result in results]

    assert asyncio.run(collect_replies()) == list(range(0, 24, 2))
    wait_for_reader_count(relay, 0)


def test_follower_resumes_without_repeats_when_key_is_allowed_again(node):
    sender = Sender()
    reader = allow_senders(node(), sender)
    import_envelopes(reader, [sender.sign_message("backlog")])
    follower = Follower(reader.node_directory, None, include_backlog=True)

    def read_new_bodies():
        return [message.untrusted_body for message in follower.read_new_messages()]

    assert read_new_bodies() == ["backlog"]
    reader.allow(sender.key, None)
    import_envelopes(reader, [sender.sign_message("while held")])
    assert read_new_bodies() == []
    allow_senders(reader, sender)
    assert read_new_bodies() == ["while held"]
