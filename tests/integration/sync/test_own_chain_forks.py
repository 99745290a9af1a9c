"""One key in two directories: avoiding a fork of its chain, and recovering from one."""

import io
import shutil

import pytest

from support.malicious_relay import MaliciousRelay
from support.peers import Sender, import_envelopes, list_bodies, upload_envelopes
from support.servers import InterceptingProxy, forward_response
from support.sync_scenarios import (
    allow_senders,
    copy_node_directory,
    fetch_relay_bodies,
    list_stub_bodies,
)
from vera import Refused, StoreError
from vera.audit import audit_relays

pytestmark = pytest.mark.slow

PUBLISHED_BODIES = ["shared", "published 1", "published 2"]
STRANDED_BODIES = ["stranded 1", "stranded 2", "stranded 3"]


def create_fork(relay, node):
    """Return a copy that signed three messages offline while the node `writer` published two."""
    original = node("writer")
    original.post("shared", url=relay.url)
    copy_node_directory(original, "copy")
    copy, original = node("copy"), node("writer")
    original.post("published 1")
    original.post("published 2")
    first_stranded = copy.post("stranded 1", push=False)
    copy.post("stranded 2", reply_to=first_stranded.id, push=False)
    copy.post("stranded 3", push=False)
    return copy


def copy_identity(source, node):
    """Return a node whose directory contains only the key of `source`."""
    directory = source.directory.with_name("key_only")
    directory.mkdir()
    shutil.copy(source.directory / "identity.json", directory)
    return node(directory.name)


@pytest.fixture
def stub_relay():
    """A relay that accepts forks, so only the node's checks prevent publishing a fork."""
    with MaliciousRelay() as relay:
        yield relay


@pytest.fixture
def forked_node(stub_relay, node):
    return create_fork(stub_relay, node)


def test_restored_backup_pulls_own_chain_before_signing(relay, node):
    writer = node("writer")
    writer.post("one", url=relay.url)
    copy_node_directory(writer, "restored")
    node("writer").post("two")
    posted = node("restored").post("three")
    assert posted.seq == 3
    assert posted.published
    assert audit_relays(relay.url).report.findings.total_count == 0


def test_copied_key_pulls_own_chain_before_signing(stub_relay, node):
    writer = node("writer")
    writer.post("one", url=stub_relay.url)
    assert copy_identity(writer, node).post("two", url=stub_relay.url).seq == 2
    assert list_stub_bodies(stub_relay) == ["one", "two"]


def test_damage_to_pulled_own_line_does_not_cause_fork(relay, node):
    writer = node("writer")
    writer.post("one", url=relay.url)
    writer.post("two")
    restored = copy_identity(writer, node)
    restored.join(relay.url)
    log_path = restored.directory / "log.jsonl"
    log_path.write_bytes(log_path.read_bytes().replace(b'"two"', b'"owt"'))
    assert restored.post("three").published
    assert fetch_relay_bodies(relay) == ["one", "two", "three"]


def test_sync_reports_fork_without_publishing_it(stub_relay, forked_node):
    error = forked_node.sync().error
    assert error.kind == "own_fork"
    assert "seq 2" in error.message
    assert "recover" in error.hint
    assert list_stub_bodies(stub_relay) == PUBLISHED_BODIES
    assert forked_node.status().stranded == 3


def test_post_is_refused_until_fork_is_recovered(forked_node):
    forked_node.sync()
    with pytest.raises(Refused, match="forks"):
        forked_node.post("before recovery")
    forked_node.recover_chain()
    assert forked_node.post("after recovery").published


def test_recovery_publishes_stranded_messages(relay, node):
    forked_node = create_fork(relay, node)
    replacements, report = forked_node.recover_chain()
    assert report.error is None
    assert [posted.seq for posted in replacements.values()] == [4, 5, 6]
    assert all(posted.published for posted in replacements.values())
    assert forked_node.post("after").published
    assert fetch_relay_bodies(relay) == [*PUBLISHED_BODIES, *STRANDED_BODIES, "after"]
    assert audit_relays(relay.url).report.findings.total_count == 0


def test_recovered_reply_refers_to_recovered_parent(stub_relay, forked_node, node):
    forked_node.recover_chain()
    reader = allow_senders(node("reader"), forked_node)
    reader.join(stub_relay.url)
    inbox = reader.inbox()
    assert list_bodies(inbox) == PUBLISHED_BODIES + STRANDED_BODIES
    parent, reply = inbox.messages[3:5]
    assert reply.refs == (parent.id,)


def test_second_recovery_signs_nothing(forked_node):
    forked_node.recover_chain()
    replacements, _ = forked_node.recover_chain()
    assert replacements == {}


def test_export_omits_abandoned_branch_of_fork(forked_node):
    forked_node.recover_chain()
    assert forked_node.export_to(io.BytesIO()) == 6


def test_interrupted_recovery_publishes_each_message_once(stub_relay, forked_node, monkeypatch):
    def fail_append(lines):
        raise StoreError("the disk is full")

    forked_node.sync()
    with monkeypatch.context() as patch:
        patch.setattr(forked_node.node_directory.store.journal, "append_lines", fail_append)
        with pytest.raises(StoreError):
            forked_node.recover_chain()
    with pytest.raises(Refused, match="interrupted"):
        forked_node.post("before recovery")
    forked_node.recover_chain()
    assert list_stub_bodies(stub_relay) == PUBLISHED_BODIES + STRANDED_BODIES


def test_fork_that_starts_during_push_is_recovered(relay, node, cleanup):
    proxy, writer = cleanup.enter_context(InterceptingProxy(relay)), node()
    writer.join(proxy.url)
    other_copy = Sender()
    other_copy.signer = writer.node_directory.signer
    writer.post("local", push=False)

    def publish_after_chain_check(request, response):
        if request.route == "/chain":
            upload_envelopes(relay, [other_copy.sign_message("concurrent")])
        return response

    proxy.transform_response = publish_after_chain_check
    assert writer.sync(pull=False).error.kind == "own_fork"
    proxy.transform_response = forward_response
    writer.recover_chain()
    assert fetch_relay_bodies(relay) == ["concurrent", "local"]


def test_importing_fork_strands_only_unpublished_branch(stub_relay, forked_node, node):
    original = node("writer")
    import_envelopes(original, (forked_node.directory / "log.jsonl").read_bytes().splitlines())
    assert original.status().stranded == 3
    original.recover_chain()
    assert list_stub_bodies(stub_relay) == PUBLISHED_BODIES + STRANDED_BODIES
