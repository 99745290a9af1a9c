"""Attachments between nodes, through real relays."""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest

from support.attachments import (
    compute_sha256,
    download_blob,
    get_total_usage,
    join_pair,
    list_files_containing,
    sign_attachment,
)
from support.error_kinds import expect_error_kind
from support.malicious_relay import MaliciousRelay
from support.nginx import start_nginx
from support.peers import Sender, upload_envelopes
from support.polling import wait_until
from support.servers import InterceptingProxy, forward_response
from vera import AsyncNode, InputError, Level, Misconduct, Node, Refused, Unreachable, limits
from vera.system import files

CONTENT = os.urandom(limits.MIB + 12_345)
DIGEST = compute_sha256(CONTENT)
SOURCES = [("secret-name.bin", CONTENT)]


def fail_uploads(proxy, response):
    """Make `proxy` answer each upload with `response`, without forwarding it."""
    forward = proxy.respond
    failing = {"is_active": True}

    def respond(request):
        is_upload = request.route == "/attachment" and request.body is not None
        return response if is_upload and failing["is_active"] else forward(request)

    proxy._server.respond = respond
    return failing


@pytest.mark.slow
def test_private_attachment_reaches_only_recipient(team, tmp_path):
    reader, bystander = team.add_member("reader"), team.add_member("bystander")
    posted = team.root.post("file", to=[reader.key], attachments=SOURCES)
    assert posted.published
    assert posted.attachment_error is None
    attachment = reader.attachments.save_file(DIGEST, tmp_path / "output")
    assert attachment.to_json() == {"digest": DIGEST, "name": SOURCES[0][0], "size": len(CONTENT)}
    assert (tmp_path / "output").read_bytes() == CONTENT
    for secret in (CONTENT[:64], DIGEST.encode(), b"secret-name"):
        assert list_files_containing(team.root.directory, secret) == []
    with expect_error_kind("unknown_attachment", InputError):
        bystander.attachments.read_bytes(DIGEST)
    assert download_blob(team.relay, posted.id, attachment.blob.digest).status == 401


@pytest.mark.slow
def test_public_attachment_is_fetched_on_demand(relay, node):
    sender, reader = join_pair(node, relay)
    sender.post("files", attachments=[*SOURCES, ("empty", b"")])
    [message] = reader.inbox().messages
    assert list_files_containing(reader.directory, CONTENT[:64]) == []

    async def read_contents():
        async with AsyncNode(reader.directory) as other:
            return [await other.attachments.read_bytes(item.digest) for item in message.attachments]

    assert asyncio.run(read_contents()) == [CONTENT, b""]
    reader.allow(sender.key, None)
    with expect_error_kind("unknown_attachment", InputError):
        reader.attachments.read_bytes(DIGEST)


@pytest.mark.slow
def test_locked_key_is_needed_only_for_private_attachment(team):
    reader = team.add_member("reader")
    team.root.post("file", to=[reader.key], attachments=SOURCES)
    reader.identity.lock_key("a passphrase")
    with Node(reader.directory) as locked:
        with expect_error_kind("key_locked", Refused):
            locked.attachments.read_bytes(DIGEST)
        team.root.post("file", attachments=[("public", b"text")])
        assert locked.attachments.read_bytes(compute_sha256(b"text")) == b"text"
    with Node(reader.directory, passphrase=lambda: "a passphrase") as locked:
        assert locked.attachments.read_bytes(DIGEST) == CONTENT


@pytest.mark.slow
def test_killed_post_leaves_no_staged_file(relay, node):
    sender, _ = join_pair(node, relay)
    script = """
import io, os, sys, vera
class KillingFile(io.BytesIO):
    def read(self, size):
        if self.tell() > 6_000_000:
            os.kill(os.getpid(), 9)
        return super().read(size)
vera.Node(sys.argv[1]).post("file", attachments=[("a", KillingFile(bytes(9_000_000)))])
"""
    subprocess.run([sys.executable, "-c", script, sender.directory], check=False)
    assert list(sender.directory.glob("vera-attachments/staging/*"))
    sender.sync()
    assert not list(sender.directory.glob("vera-attachments/*/*"))
    assert sender.verify().messages == 0


@pytest.mark.slow
def test_altered_content_is_never_written(relay, node, cleanup, tmp_path):
    proxy = cleanup.enter_context(InterceptingProxy(relay))
    sender, reader = join_pair(node, relay, proxy)
    public = sender.post("file", attachments=SOURCES)
    private = sender.post("file", to=[reader.key], attachments=SOURCES)
    output = tmp_path / "output" / "file"
    output.parent.mkdir()
    output.write_text("previous")
    for alter in (lambda body: body[:-1], lambda body: body + b"x", lambda body: body[::-1]):

        def alter_blob(request, response, alter=alter):
            if request.route == "/attachment":
                response.body = alter(response.body)
            return response

        proxy.transform_response = alter_blob
        for posted in (public, private):
            with expect_error_kind("bad_attachment", Misconduct):
                reader.attachments.save_file(DIGEST, output, message_id=posted.id)
    assert [path.read_text() for path in output.parent.iterdir()] == ["previous"]
    proxy.transform_response = forward_response
    reader.attachments.save_file(DIGEST, output)
    assert output.read_bytes() == CONTENT


@pytest.mark.slow
def test_claim_of_same_digest_does_not_hide_content(relay, node):
    sender, reader = join_pair(node, relay)
    sender.post("file", attachments=SOURCES)
    claimant = Sender()
    reader.allow(claimant.key, Level.POSTER)
    claim = sign_attachment(claimant, CONTENT)
    assert upload_envelopes(relay, [claim]) == [None]
    assert reader.attachments.read_bytes(DIGEST) == CONTENT
    with expect_error_kind("attachment_not_stored", Refused):
        reader.attachments.read_bytes(DIGEST, message_id=claim.id)


@pytest.mark.slow
def test_interrupted_upload_waits_in_outbox_and_blocks_nothing(relay, node, cleanup):
    proxy = cleanup.enter_context(InterceptingProxy(relay))
    sender, reader = join_pair(node, proxy, relay)
    failing = fail_uploads(proxy, None)
    posted = sender.post("file", attachments=SOURCES)
    assert not posted.published
    assert isinstance(posted.attachment_error, Unreachable)
    later = sender.post("later")
    assert later.published
    assert posted.id in later.sync.attachment_errors[0].message
    assert [message.id for message in reader.inbox().messages] == [later.id]

    failing["is_active"] = False
    assert sender.sync().to_json()["complete"]
    assert reader.attachments.read_bytes(DIGEST) == CONTENT
    assert sender.sync_if_joined().attachment_errors == []


@pytest.mark.slow
def test_refused_upload_is_reported_until_it_succeeds(relay, node, cleanup):
    proxy = cleanup.enter_context(InterceptingProxy(relay))
    sender, reader = join_pair(node, proxy, relay)
    failing = fail_uploads(proxy, (413, b"<html>"))
    posted = sender.post("file", attachments=SOURCES)
    assert posted.published
    assert "client_max_body_size" in posted.attachment_error.hint
    retracted = sender.post("other", attachments=[("other", b"x")])
    assert len(sender.post("later").sync.attachment_errors) == 2
    assert len(sender.retract(retracted.id).sync.attachment_errors) == 1

    failing["is_active"] = False
    assert sender.sync_if_joined().attachment_errors  # Only an explicit sync retries at once.
    assert sender.sync().attachment_errors == []
    assert reader.attachments.read_bytes(DIGEST) == CONTENT


@pytest.mark.slow
def test_upload_by_other_process_does_not_block_post(relay, node):
    sender, reader = join_pair(node, relay)
    sender.post("file", attachments=SOURCES, push=False)
    with files.acquire_file_lock(sender.directory / "vera-attachments" / "upload-1.lock"):
        later = sender.post("later")
    assert [message.id for message in reader.inbox().messages] == [later.id]
    sender.sync_if_joined()
    assert reader.attachments.read_bytes(DIGEST) == CONTENT


@pytest.mark.slow
def test_quota_refuses_before_signing(start_relay, node):
    relay = start_relay("--open", "--attachment-quota", "2", "--attachment-total-quota", "3")
    sender, reader = join_pair(node, relay)
    posted = sender.post("file", attachments=SOURCES, idempotency_key="key")
    assert sender.post("file", attachments=SOURCES, idempotency_key="key").id == posted.id
    with pytest.raises(Refused, match="quota for each key is 2,097,152 bytes"):
        sender.post("again", attachments=SOURCES)
    assert sender.post("later").seq == posted.seq + 1
    reader.post("file", attachments=SOURCES)
    third = node("third")
    with pytest.raises(Refused, match="quota for all keys together is 3,145,728 bytes"):
        third.post("file", attachments=SOURCES, url=relay.url)
    third.post("file", attachments=SOURCES, push=False)
    assert [error.kind for error in third.sync().attachment_errors] == ["quota_exceeded"]


def test_older_relay_is_refused_before_signing(node, cleanup):
    relay = cleanup.enter_context(MaliciousRelay())
    sender = node()
    with expect_error_kind("attachments_unsupported", Refused):
        sender.post("file", attachments=[("a", b"x")], url=relay.url)
    assert sender.post("text").seq == 1


@pytest.mark.slow
def test_recovered_message_keeps_attachment(relay, node, tmp_path):
    sender, reader = join_pair(node, relay)
    sender.close()
    shutil.copytree(sender.directory, tmp_path / "copy")
    node("sender").post("published")
    copy = node("copy")
    copy.post("file", to=[reader.key], attachments=SOURCES, push=False)
    copy.recover_chain()
    assert reader.attachments.read_bytes(DIGEST) == CONTENT


@pytest.mark.slow
@pytest.mark.embedded
def test_accept_uploads_what_restored_relay_lost(relay, node):
    sender, reader = join_pair(node, relay)
    sender.post("file", attachments=SOURCES)
    relay.stop()
    shutil.rmtree(relay.directory / "relay" / "vera-attachments")
    relay.start()
    with expect_error_kind("attachment_not_stored", Refused):
        reader.attachments.read_bytes(DIGEST)
    sender.accept_relay()
    assert reader.attachments.read_bytes(DIGEST) == CONTENT


@pytest.mark.slow
def test_mirror_serves_attachment_after_source_stops(relay, start_relay, node):
    mirror = start_relay("--open", "--mirror", relay.url, name="mirror")
    sender, reader = join_pair(node, relay, mirror)
    sender.post("file", attachments=SOURCES)
    wait_until(lambda: get_total_usage(mirror, sender.key) == len(CONTENT))
    relay.stop()
    assert reader.attachments.read_bytes(DIGEST) == CONTENT


@pytest.mark.slow
def test_mutual_mirrors_fetch_late_upload_on_demand(relay, start_relay, node, cleanup):
    mirror = start_relay("--open", "--mirror", relay.url, name="mirror")
    relay.stop()
    relay.options += ("--mirror", mirror.url)
    relay.start()
    proxy = cleanup.enter_context(InterceptingProxy(relay))
    sender, reader = join_pair(node, proxy, mirror)
    failing = fail_uploads(proxy, (413, b""))
    sender.post("file", attachments=SOURCES)
    wait_until(lambda: reader.inbox().messages)
    with expect_error_kind("attachment_not_stored", Refused):
        reader.attachments.read_bytes(DIGEST)
    failing["is_active"] = False
    sender.sync()
    assert reader.attachments.read_bytes(DIGEST) == CONTENT


@pytest.mark.slow
def test_documented_nginx_block_passes_largest_attachment(
    relay, node, cleanup, tmp_path, monkeypatch
):
    proxy = start_nginx(relay, tmp_path, cleanup)
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.certificate_path))
    sender, reader = join_pair(node, proxy)
    with open(tmp_path / "large", "wb") as file:
        file.truncate(limits.MAX_ATTACHMENT_BYTES)
    posted = sender.post("file", to=[reader.key], attachments=[tmp_path / "large"])
    assert posted.attachment_error is None
    reader.attachments.save_file(posted.attachments[0].digest, tmp_path / "output")
    assert (tmp_path / "output").stat().st_size == limits.MAX_ATTACHMENT_BYTES
