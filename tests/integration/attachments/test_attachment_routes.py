"""A relay's attachment routes and stores, as any HTTP client uses them."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.attachments import (
    compute_sha256,
    download_blob,
    get_total_usage,
    sign_attachment,
    start_upload,
    upload_blob,
)
from support.peers import Sender, forge_envelope, send_request, upload_envelopes
from support.polling import wait_until
from vera import limits

pytestmark = pytest.mark.slow

CONTENT = os.urandom(limits.MIB - 1)
DIGEST = compute_sha256(CONTENT)


def list_blob_files(relay):
    return list(relay.directory.glob("relay/vera-attachments/*"))


def publish_attachment(relay, sender):
    envelope = sign_attachment(sender, CONTENT)
    assert upload_blob(relay, envelope, CONTENT).status == 201
    assert upload_envelopes(relay, [envelope]) == [None]
    return envelope


def test_blob_is_served_only_with_its_message(relay):
    envelope = sign_attachment(Sender(), CONTENT)
    statuses = [upload_blob(relay, envelope, body).status for body in (b"", CONTENT, b"")]
    assert statuses == [202, 201, 200]
    assert download_blob(relay, envelope.id, DIGEST).status == 404
    upload_envelopes(relay, [envelope])
    response = download_blob(relay, envelope.id, DIGEST)
    assert response.body == CONTENT
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert download_blob(relay, envelope.id, "../identity.json").status == 404


def test_bad_upload_stores_nothing(relay):
    envelope = sign_attachment(Sender(), CONTENT)
    path = f"/attachment?digest={DIGEST}"
    responses = [
        upload_blob(relay, envelope, CONTENT[::-1]),
        upload_blob(relay, envelope, CONTENT + b"x"),
        upload_blob(relay, forge_envelope(envelope, seq=2), CONTENT),
        send_request(relay, path, b"x" * 200_000),
        send_request(relay, path, b"", {"Content-Length": "200000000"}),
    ]
    reasons = [response.json["reason"] for response in responses]
    assert reasons == ["bad_digest", "bad_request", "bad_sig", "too_large", "body_too_large"]
    assert get_total_usage(relay, envelope.sender) == 0
    assert list_blob_files(relay) == []


def test_upload_needs_token_and_permitted_sender(start_relay):
    relay = start_relay("--public", "--token", "write-token")
    envelope = sign_attachment(Sender(), b"x")
    assert upload_blob(relay, envelope, b"x").json["reason"] == "unauthorized"
    response = upload_blob(relay, envelope, b"x", {"Authorization": "Bearer write-token"})
    assert response.json["reason"] == "not_permitted"


@pytest.mark.embedded
def test_interrupted_upload_leaves_no_file(relay):
    envelope = sign_attachment(Sender(), CONTENT)
    with start_upload(relay, envelope, CONTENT):
        wait_until(lambda: list_blob_files(relay))
    wait_until(lambda: not list_blob_files(relay))
    with start_upload(relay, envelope, CONTENT):
        wait_until(lambda: list_blob_files(relay))
        relay.process.kill()
        relay.process.wait()
    relay.start()
    assert list_blob_files(relay) == []
    assert upload_blob(relay, envelope, CONTENT).status == 201


@pytest.mark.embedded
def test_old_blob_without_message_is_deleted(relay):
    published = publish_attachment(relay, Sender("published"))
    old, recent = (sign_attachment(Sender(name), CONTENT) for name in ("old", "recent"))
    upload_blob(relay, old, CONTENT)
    two_days_ago = time.time() - 2 * 24 * 60 * 60
    for path in list_blob_files(relay):
        os.utime(path, (two_days_ago, two_days_ago))
    upload_blob(relay, recent, CONTENT)
    relay.stop()
    relay.start()
    wait_until(lambda: len(list_blob_files(relay)) == 2)
    assert {path.name[:32] for path in list_blob_files(relay)} == {published.id, recent.id}


@pytest.mark.parametrize("is_shared", [False, True])
def test_concurrent_uploads_stay_within_quota(start_relay, request, is_shared):
    options = ["--open", "--attachment-quota", "3"]
    if is_shared:
        options += ["--database", request.getfixturevalue("postgres").create_database()]
    relays = [start_relay(*options) for _ in range(2 if is_shared else 1)]
    sender = Sender()
    envelopes = [sign_attachment(sender, CONTENT) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(upload_blob, relays * 8, envelopes, [CONTENT] * 8)
    statuses = [response.status for response in responses]
    assert sorted(statuses) == [201] * 3 + [403] * 5
    upload_envelopes(relays[0], envelopes)
    for relay in relays:
        assert download_blob(relay, envelopes[statuses.index(201)].id, DIGEST).body == CONTENT


@pytest.mark.embedded
def test_moved_relay_keeps_blobs(relay, start_relay, postgres, cli):
    first = publish_attachment(relay, Sender("first"))
    relay.stop()
    url = postgres.create_database()
    cli("server")("move-relay", "--to-database", url)
    assert list_blob_files(relay) == []
    shared_relay = start_relay("--database", url)
    assert download_blob(shared_relay, first.id, DIGEST).body == CONTENT
    second = publish_attachment(shared_relay, Sender("second"))
    shared_relay.stop()
    cli("server")("move-relay", "--from-database", url)
    relay.start()
    for envelope in (first, second):
        assert download_blob(relay, envelope.id, DIGEST).body == CONTENT
