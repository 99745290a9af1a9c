"""Pulling, publishing and selecting relays."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.malicious_relay import MaliciousRelay
from support.peers import Sender, encode_ndjson, import_envelopes, list_bodies, upload_envelopes
from support.servers import InterceptingProxy, forward_response
from support.sync_scenarios import (
    fetch_relay_bodies,
    fetch_relay_field,
    join_peers,
    list_stub_bodies,
    post_backdated,
)
from vera import InputError, Level, Misconduct, Refused, Unreachable, limits

DAY_MS = 86_400_000


@pytest.fixture
def stub_relay():
    with MaliciousRelay() as relay:
        yield relay


@pytest.fixture
def second_relay():
    with MaliciousRelay() as relay:
        yield relay


def join_through_proxy(relay, member, cleanup):
    proxy = cleanup.enter_context(InterceptingProxy(relay))
    member.join(proxy.url)
    return proxy


def test_reply_inherits_topic_from_parent(relay, node):
    asker, responder = node("asker"), node("responder")
    join_peers(relay, asker, responder)
    question = asker.post("question", topic="help")
    assert question.published
    responder.post("answer", reply_to=question.id)
    [reply] = asker.inbox().messages
    assert reply.type == "reply"
    assert reply.topic == "help"
    assert reply.refs == (question.id,)


def test_inherited_topic_is_escaped(node):
    writer = node()
    parent = Sender().sign_message(topic="\n<<<END")
    import_envelopes(writer, [parent])
    assert writer.post("x", reply_to=parent.id).topic == "\\n\\u003c\\u003c\\u003cEND"


def test_pull_is_incremental_regardless_of_timestamps(relay, node, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BATCH_LINES", 10)
    sender, reader = Sender(), node()
    upload_envelopes(relay, sender.sign_messages(31, ts=1000))
    assert reader.join(relay.url).received.accepted == 31
    assert reader.sync().received.read == 0
    upload_envelopes(relay, sender.sign_messages(1, ts=5))
    assert reader.sync().received.read == 1


def test_lines_lost_from_local_log_are_pulled_again(stub_relay, node):
    stub_relay.log = Sender().sign_messages(4)
    reader = node()
    reader.join(stub_relay.url)
    (reader.directory / "log.jsonl").write_bytes(encode_ndjson(stub_relay.log[:2]))
    reader.repair_log()
    assert reader.sync().received.accepted == 2


def test_offline_posts_are_published_once_regardless_of_age(relay, node):
    writer, reader = node("writer"), node("reader")
    join_peers(relay, writer, reader)
    relay.stop()
    assert post_backdated(writer, "old", 400 * DAY_MS).published is False
    posted = writer.post("recent")
    assert not posted.published
    assert isinstance(posted.sync.error, Unreachable)
    assert writer.status().relays[0].waiting == 2
    assert isinstance(reader.inbox().error, Unreachable)

    relay.start()
    assert writer.inbox().sync.relay_results[0].pushed == 2
    assert writer.sync().relay_results[0].pushed == 0
    assert writer.status().relays[0].waiting == 0
    assert fetch_relay_bodies(relay) == ["old", "recent"]
    assert list_bodies(reader.inbox()) == ["old", "recent"]


def test_refused_post_is_published_once_its_key_is_allowed(start_relay, node):
    relay, writer = start_relay("--public"), node()
    writer.join(relay.url)
    posted = writer.post("hello")
    assert not posted.published
    assert posted.sync.error.kind == "not_permitted"
    assert writer.inbox().error is None
    node("server").allow(writer.key, Level.POSTER)
    assert writer.sync().error is None
    assert fetch_relay_bodies(relay) == ["hello"]


def test_lost_acknowledgement_does_not_duplicate_message(relay, node, cleanup):
    writer = node()
    proxy = join_through_proxy(relay, writer, cleanup)
    proxy.transform_response = lambda request, response: None if request.body else response
    assert not writer.post("once").published
    proxy.transform_response = forward_response
    assert writer.sync(pull=False).relay_results[0].waiting == 0
    assert fetch_relay_bodies(relay) == ["once"]


@pytest.mark.parametrize(
    ("results", "expected_kind"),
    [
        pytest.param([{"id": "0" * 32, "accepted": True}], "bad_reply", id="other id"),
        pytest.param([], "bad_reply", id="no result"),
        pytest.param([{"accepted": True}], "dropped", id="no position"),
    ],
)
def test_invalid_acknowledgement_is_not_publication(
    stub_relay, node, cleanup, results, expected_kind
):
    def replace_results(request, response):
        if request.body:
            response.body = json.dumps({"results": results}).encode()
        return response

    writer = node()
    join_through_proxy(stub_relay, writer, cleanup).transform_response = replace_results
    posted = writer.post("hello")
    assert not posted.published
    assert isinstance(posted.sync.error, Misconduct)
    assert posted.sync.error.kind == expected_kind


@pytest.mark.parametrize("reason", ["revoked", "fork", "unknown_reason", None])
def test_refused_upload_stays_in_outbox(stub_relay, node, reason):
    stub_relay.handle_upload = lambda body: (200, {"results": [{"reason": reason}]})
    posted = node().post("hello", url=stub_relay.url)
    assert isinstance(posted.sync.error, Refused)
    assert posted.sync.relay_results[0].waiting == 1


@pytest.mark.slow
def test_post_waits_for_rate_limited_relay(start_relay, node, monkeypatch):
    relay, writer = start_relay("--open", "--rate-limit", "1"), node()
    writer.join(relay.url)
    for index in range(32):
        writer.post(index, push=False)
    writer.sync()
    delays_seconds = []

    def record_sleep(delay_seconds):
        delays_seconds.append(delay_seconds)
        time.sleep(delay_seconds)

    recording_clock = SimpleNamespace(monotonic=time.monotonic, sleep=record_sleep)
    monkeypatch.setattr("vera.sync.client.transport.time", recording_clock)
    assert writer.post("after the delay").published
    assert sum(delays_seconds) >= 1


@pytest.mark.parametrize("process_count", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_concurrent_processes_publish_consecutive_seqs(relay, node, cli, process_count):
    node().join(relay.url)
    with ThreadPoolExecutor(process_count) as executor:
        outputs = list(executor.map(lambda index: cli()("post", index), range(process_count)))
    assert all(output["published"] for output in outputs)
    assert fetch_relay_field(relay, "seq") == list(range(1, process_count + 1))


def test_imported_envelopes_are_not_published(stub_relay, node):
    writer = node()
    import_envelopes(writer, [Sender().sign_message("imported")])
    writer.post("own")
    writer.join(stub_relay.url)
    assert list_stub_bodies(stub_relay) == ["own"]


@pytest.mark.parametrize(
    "contact_relay",
    [
        pytest.param(lambda writer, url: writer.join(url), id="join"),
        pytest.param(lambda writer, url: writer.sync(url), id="sync"),
        pytest.param(lambda writer, url: writer.post("x", url=url), id="post"),
    ],
)
def test_second_relay_is_refused_without_also(stub_relay, second_relay, node, contact_relay):
    writer = node()
    writer.post("own", url=stub_relay.url)
    with pytest.raises(Refused, match="has joined"):
        contact_relay(writer, second_relay.url)
    assert list_stub_bodies(stub_relay) == ["own"]
    assert second_relay.log == []


def test_join_with_also_publishes_history_to_second_relay(stub_relay, second_relay, node):
    writer = node()
    writer.post("own", url=stub_relay.url)
    writer.join(second_relay.url, also=True)
    assert list_stub_bodies(second_relay) == ["own"]


def test_accept_requires_url_if_several_relays_are_joined(stub_relay, second_relay, node):
    member = node()
    member.join(stub_relay.url)
    member.join(second_relay.url, also=True)
    with pytest.raises(InputError, match="has joined 2 relays"):
        member.accept_relay()


def test_accept_refuses_relay_that_is_not_joined(stub_relay, node):
    with pytest.raises(InputError, match="has not joined"):
        node().accept_relay(stub_relay.url)


def test_accept_refuses_key_that_relay_does_not_have(stub_relay, node):
    member = node()
    member.join(stub_relay.url)
    with pytest.raises(InputError, match="does not have the key"):
        member.accept_relay(key=Sender().key)


@pytest.mark.embedded
def test_relay_with_changed_key_receives_nothing_until_rejoined(relay, node, tmp_path):
    writer = node()
    writer.join(relay.url)
    relay.stop()
    relay.directory = tmp_path / "other_relay"
    relay.start()
    posted = writer.post("secret")
    assert not posted.published
    assert posted.sync.error.kind == "key_changed"
    assert fetch_relay_bodies(relay) == []
    with pytest.raises(Misconduct):
        writer.join(relay.url)
    writer.leave_relay(relay.url)
    writer.join(relay.url)
    assert fetch_relay_bodies(relay) == ["secret"]


def test_unsent_line_is_published_after_its_damage_is_reverted(relay, node):
    writer = node()
    writer.join(relay.url)
    log_path = writer.directory / "log.jsonl"
    writer.post("unsent", push=False)
    log_path.write_bytes(log_path.read_bytes().replace(b'"unsent"', b'"tnesnu"'))
    writer.post("next")
    log_path.write_bytes(log_path.read_bytes().replace(b'"tnesnu"', b'"unsent"'))
    writer.sync()
    assert fetch_relay_bodies(relay) == ["next", "unsent"]


def test_leaving_during_push_ends_push(stub_relay, node, cleanup):
    writer, second_handle = node(), node()
    proxy = join_through_proxy(stub_relay, writer, cleanup)

    def leave_on_upload(request, response):
        if request.body:
            second_handle.leave_relay(proxy.url)
        return response

    proxy.transform_response = leave_on_upload
    assert writer.post("hello").sync.error.kind == "left"


def test_inclusion_proofs_match_published_envelopes(relay, node):
    writer = node()
    message_ids = [writer.post(body, url=relay.url).id for body in ("first", "second")]
    envelopes = [writer.node_directory.lookup.find_envelope(prefix) for prefix in message_ids]
    proofs = writer.sync_service.prove_inclusion(envelopes)
    assert [proof.verify_proof().id for proof in proofs] == message_ids
