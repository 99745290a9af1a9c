"""Attachments after an erasure or a key's rotation."""

import shutil

import pytest

from support.attachments import (
    compute_sha256,
    download_blob,
    get_total_usage,
    join_pair,
    list_files_containing,
    upload_blob,
)
from support.polling import wait_until
from vera import Node

pytestmark = pytest.mark.slow

CONTENT = b"content that is erased later"
DIGEST = compute_sha256(CONTENT)
SOURCES = [("file", CONTENT)]


def test_erasure_spares_other_senders_copy_and_refuses_upload(relay, start_relay, node):
    mirror = start_relay("--open", "--mirror", relay.url, name="mirror")
    sender, other = join_pair(node, relay)
    erased = sender.post("file", attachments=SOURCES)
    kept = other.post("same file", attachments=SOURCES)
    envelope = sender.lookup.find_envelope(erased.id)
    full_usage = get_total_usage(relay, sender.key)
    wait_until(lambda: get_total_usage(mirror, sender.key) == full_usage)
    sender.erase(erased.id)
    for server in (relay, mirror):
        wait_until(lambda server=server: get_total_usage(server, sender.key) == full_usage // 2)
        assert upload_blob(server, envelope, CONTENT).json["reason"] == "erased"
        assert download_blob(server, erased.id, DIGEST).status == 404
        assert download_blob(server, kept.id, DIGEST).body == CONTENT


def test_erased_message_in_outbox_is_not_uploaded(relay, node, tmp_path):
    sender, _ = join_pair(node, relay)
    sender.erase(sender.post("file", attachments=SOURCES, push=False).id)
    assert sender.sync().to_json()["complete"]
    assert list_files_containing(tmp_path, CONTENT) == []


@pytest.mark.embedded
def test_restored_blob_of_erased_message_is_deleted(relay, node, tmp_path):
    sender, _ = join_pair(node, relay)
    posted = sender.post("file", attachments=SOURCES)
    blob_directory = relay.directory / "relay" / "vera-attachments"
    shutil.copytree(blob_directory, tmp_path / "backup")
    sender.erase(posted.id)
    relay.stop()
    shutil.copytree(tmp_path / "backup", blob_directory, dirs_exist_ok=True)
    relay.start()
    wait_until(lambda: not list(blob_directory.iterdir()))


def test_private_attachment_is_readable_after_both_keys_rotate(team):
    sender, reader = team.add_member("sender"), team.add_member("reader")
    sender.post("file", to=[reader.key], attachments=SOURCES)
    sender.keys.rotate()
    reader.keys.rotate()
    with Node(reader.directory) as successor:
        assert successor.attachments.read_bytes(DIGEST) == CONTENT
