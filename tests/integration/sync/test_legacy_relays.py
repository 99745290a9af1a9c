"""Nodes against stubs of the two other implementations of agent-commons/1."""

import pytest

from support.peers import Sender, forge_envelope, list_bodies, list_problem_kinds
from support.servers import FeedEntry, NewestPageRelay, OldestPageRelay
from support.sync_scenarios import post_backdated
from vera import Refused
from vera.audit import audit_relays

TEN_MINUTES_MS = 600_000
TOKEN = "s3cret"


@pytest.fixture(params=[NewestPageRelay, OldestPageRelay])
def legacy_relay(request):
    with request.param() as relay:
        yield relay


@pytest.fixture
def newest_page_relay():
    with NewestPageRelay() as relay:
        yield relay


@pytest.fixture
def oldest_page_relay():
    with OldestPageRelay() as relay:
        yield relay


def list_audit_errors(relay):
    return list_problem_kinds(audit_relays(relay.url).report.errors)


def test_post_is_uploaded_once(legacy_relay, node):
    writer = node()
    assert writer.post("hello", url=legacy_relay.url).published
    writer.sync()
    assert [request.method for request in legacy_relay.requests].count("POST") == 1


def test_join_pulls_complete_history(legacy_relay, node):
    legacy_relay.store_envelopes(Sender().sign_messages(7))
    node("writer").post("hello", url=legacy_relay.url)
    report = node("reader").join(legacy_relay.url)
    assert report.received.accepted == 8
    assert report.to_json()["complete"] is True


def test_audit_accepts_complete_history(legacy_relay):
    legacy_relay.store_envelopes(Sender().sign_messages(8))
    report = audit_relays(legacy_relay.url).report
    assert report.ok
    assert report.messages == 8


@pytest.mark.parametrize(
    ("relay_class", "served_count"), [(NewestPageRelay, 10), (OldestPageRelay, 20)]
)
def test_partial_history_is_reported(node, relay_class, served_count):
    with relay_class() as relay:
        relay.store_envelopes(Sender().sign_messages(25))
        report = node().join(relay.url).to_json()
        assert report["accepted"] == served_count
        assert report["complete"] is False
        assert list_audit_errors(relay) == [("out_of_reach", None)]


def test_inbox_command_warns_about_partial_history(newest_page_relay, node, cli):
    newest_page_relay.store_envelopes(Sender().sign_messages(11))
    node().join(newest_page_relay.url)
    assert "out of reach" in cli().run_text("inbox").stderr


def test_message_with_old_timestamp_is_pulled(oldest_page_relay, node):
    oldest_page_relay.store_envelopes(Sender().sign_messages(6))
    reader = node()
    reader.join(oldest_page_relay.url)
    oldest_page_relay.store_envelopes([Sender("slow").sign_message("before the cursor", ts=5)])
    assert list_bodies(reader.inbox(held=True))[-1] == "before the cursor"


def test_invalid_envelopes_do_not_block_page(oldest_page_relay, node):
    valid_envelopes = Sender().sign_messages(2, ts=9)
    invalid_lines = [
        b'{"body":"\\ud800"}',
        b"[" * 3000 + b"]" * 3000,
        forge_envelope(valid_envelopes[0], body=0).line,
    ]
    for index, line in enumerate(invalid_lines):
        oldest_page_relay.entries.append(FeedEntry(index, f"{index:032x}", line))
    oldest_page_relay.store_envelopes(valid_envelopes)
    counts = node().join(oldest_page_relay.url).received
    assert counts.accepted == 2
    assert counts.rejected == 3
    expected_errors = [("corrupt_line", 1), ("corrupt_line", 2), ("altered", 3)]
    assert list_audit_errors(oldest_page_relay) == expected_errors


def test_too_old_post_does_not_block_later_post(newest_page_relay, node):
    writer = node()
    writer.join(newest_page_relay.url)
    post_backdated(writer, "old", TEN_MINUTES_MS)
    posted = writer.post("recent")
    assert posted.published
    assert "5 minutes" in posted.sync.error.message
    assert writer.status().relays[0].refused == 1


def test_recovery_publishes_too_old_post(newest_page_relay, node):
    writer = node()
    writer.join(newest_page_relay.url)
    original = post_backdated(writer, "old", TEN_MINUTES_MS)
    writer.post("recent")
    replacements, _ = writer.recover_chain()
    assert list(replacements) == [original.id]
    assert replacements[original.id].published
    assert writer.status().relays[0].refused == 0
    assert len(newest_page_relay.entries) == 2


def test_recovery_skips_post_that_may_be_in_unserved_history(newest_page_relay, node):
    writer = node()
    posted = post_backdated(writer, "old", TEN_MINUTES_MS)
    envelope = writer.node_directory.lookup.find_envelope(posted.id)
    newest_page_relay.store_envelopes([envelope, *Sender().sign_messages(12)])
    writer.join(newest_page_relay.url)
    replacements, _ = writer.recover_chain()
    assert replacements == {}


def test_inclusion_proof_is_refused(newest_page_relay, node):
    writer = node()
    posted = writer.post("hello", url=newest_page_relay.url)
    envelope = writer.node_directory.lookup.find_envelope(posted.id)
    with pytest.raises(Refused, match="signs no checkpoints"):
        writer.sync_service.prove_inclusion([envelope])


def test_token_is_sent_only_with_posts(node):
    with NewestPageRelay(TOKEN) as relay:
        writer = node()
        writer.join(relay.url, token=TOKEN)
        assert writer.post("hello").published
    for request in relay.requests:
        assert ("Authorization" in request.headers) == (request.method == "POST")


@pytest.mark.slow
@pytest.mark.parametrize("is_native", [False, True])
def test_token_option_is_stored_without_being_displayed(start_relay, node, cli, cleanup, is_native):
    if is_native:
        relay = start_relay("--open", "--token", TOKEN)
    else:
        relay = cleanup.enter_context(NewestPageRelay(TOKEN))
    writer, run_command = node(), cli()
    writer.join(relay.url)
    assert run_command("post", "hello", code=1)["error"]["kind"] == "unauthorized"
    assert run_command("push", "--token", TOKEN)["pushed"] == 1
    assert writer.post("again").published
    assert TOKEN not in str(run_command("status"))


@pytest.mark.parametrize(
    "response",
    [(200, {"ok": True}), (200, b"<html>"), (200, {"ok": False, "messages": []}), (404, {})],
)
def test_malformed_feed_is_not_treated_as_empty(node, response):
    class MalformedFeedRelay(OldestPageRelay):
        def respond(self, request):
            return response if request.route == "/messages" else super().respond(request)

    with MalformedFeedRelay() as relay:
        assert node().join(relay.url).error.kind == "bad_reply"
        assert list_audit_errors(relay) == [("bad_reply", None)]
