"""Durability and mutual exclusion of appends."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.log_edits import MESSAGE_COUNT, edit_log, make_line_edit, populate_log
from support.peers import Sender
from vera import StoreError
from vera.log.store import Store
from vera.system import files


def assert_log_is_intact(node, expected_message_count):
    report = node.verify()
    assert report.ok
    assert report.messages == expected_message_count


def test_append_moves_torn_tail_to_backup_file(node):
    writer = populate_log(node())
    partial_line = b'{"body":"partial'
    edit_log(writer, lambda lines: [*lines, partial_line])
    writer.post("complete")
    assert_log_is_intact(writer, MESSAGE_COUNT + 1)
    assert [path.read_bytes() for path in writer.directory.glob("log.torn-*")] == [partial_line]


def test_envelope_without_final_line_feed_is_preserved(node):
    writer = populate_log(node())
    edit_log(writer, make_line_edit(MESSAGE_COUNT - 1, bytes.rstrip))
    assert_log_is_intact(writer, MESSAGE_COUNT)
    writer.post("next")
    assert_log_is_intact(writer, MESSAGE_COUNT + 1)


def test_post_continues_chain_after_own_line_is_lost(node):
    writer = node()
    lookup = writer.node_directory.lookup
    writer.post("first")
    writer.post("second")
    lost_envelope = lookup.find_envelope(writer.post("third").id)
    edit_log(writer, lambda lines: lines[:2])
    next_envelope = lookup.find_envelope(writer.post("fourth").id)
    assert next_envelope.seq == 4
    assert next_envelope.prev == lost_envelope.link


def test_post_is_rolled_back_after_failed_sync(node, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    writer = node()
    writer.post("first")
    with monkeypatch.context() as patch:
        patch.setattr(files, "sync_file", fail_sync)
        with pytest.raises(OSError):
            writer.post("lost")
    assert writer.post("second").seq == 2
    assert_log_is_intact(writer, 2)


def test_append_refuses_log_modified_during_write_lock(node):
    writer = populate_log(node())
    edit_log(writer, lambda lines: lines[:4])
    with pytest.raises(StoreError, match="modified during the write lock"):
        writer.node_directory.store.journal.append_lines([Sender("other").sign_message().line])


def test_write_lock_excludes_other_store_until_released(tmp_path):
    other_store = Store(tmp_path, None)
    with (
        Store(tmp_path, None).lock_for_writing(),
        pytest.raises(StoreError, match="another process"),
        other_store.lock_for_writing(0),
    ):
        pass
    with other_store.lock_for_writing(0):
        pass


@pytest.mark.parametrize("process_count", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_concurrent_processes_get_consecutive_seq_values(cli, node, process_count):
    def post_message(number):
        return cli()("post", f"message {number}")["seq"]

    with ThreadPoolExecutor(process_count) as pool:
        seq_values = sorted(pool.map(post_message, range(process_count)))
    assert seq_values == list(range(1, process_count + 1))
    report = node().verify()
    assert report.ok
    assert report.messages == process_count
    assert report.senders == 1
    assert report.findings.total_count == 0


def test_concurrent_threads_get_consecutive_seq_values(node):
    writers = [node(), node()]  # Both use the same directory.

    def post_message(number):
        return writers[number % 2].post(number).seq

    with ThreadPoolExecutor(8) as pool:
        seq_values = sorted(pool.map(post_message, range(40)))
    assert seq_values == list(range(1, 41))
    assert writers[0].verify().findings.total_count == 0


@pytest.mark.skipif(os.name == "nt", reason="requires POSIX file modes")
def test_files_are_accessible_only_to_owner(node):
    writer = populate_log(node())
    writer.post("own message")
    paths = [writer.directory, *writer.directory.iterdir()]
    accessible_names = {path.name for path in paths if path.stat().st_mode & 0o77}
    assert accessible_names <= {"lock", "trust.lock"}


def test_extent_before_append_is_prefix_until_log_is_truncated(node):
    writer = populate_log(node())
    store = writer.node_directory.store
    prefix = store.extent[:3]
    writer.post("appended")
    assert store.has_prefix(*prefix)
    edit_log(writer, lambda lines: lines[:1])
    assert not store.has_prefix(*prefix)
