"""`index.sqlite` is a cache: it is rebuilt when unusable, and it avoids scans of the log."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from support.log_edits import MESSAGE_COUNT, append_unsigned_envelope, populate_log
from support.peers import Sender, import_envelopes
from vera import Level, limits
from vera.log.entries import Entry
from vera.log.index import Index
from vera.log.line_reader import LineReader, ignore_progress


def delete_file(path):
    path.unlink()


def overwrite_file(path):
    path.write_bytes(b"not a database" * 500)


def overwrite_all_but_first_pages(path):
    content = path.read_bytes()
    path.write_bytes(content[:8192].ljust(len(content), b"\xff"))


def set_newer_schema_version(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("DELETE FROM envelopes; PRAGMA user_version = 99")


@pytest.fixture
def index_path(node):
    """The path of `index.sqlite` in a node that was populated and then closed."""
    with populate_log(node()) as reader:
        return reader.directory / "index.sqlite"


@pytest.mark.parametrize(
    "damage_index",
    [delete_file, overwrite_file, overwrite_all_but_first_pages, set_newer_schema_version],
)
def test_unusable_index_is_rebuilt(index_path, node, damage_index):
    damage_index(index_path)
    assert len(node().inbox().messages) == MESSAGE_COUNT


def test_index_of_another_log_is_rebuilt(index_path, node):
    with node("other") as other_node:
        import_envelopes(other_node, Sender("other").sign_messages(3))
    shutil.copy(other_node.directory / "index.sqlite", index_path)
    assert len(node().inbox().messages) == MESSAGE_COUNT


def test_rebuild_accepts_envelope_vouched_for_in_later_batch(node, monkeypatch):
    sender = Sender()
    with node() as reader:
        import_envelopes(reader, [append_unsigned_envelope(sender), sender.sign_message()])
    (reader.directory / "index.sqlite").unlink()
    monkeypatch.setattr(limits, "MAX_BATCH_LINES", 1)
    inbox = node().inbox()
    assert inbox.held == 2
    assert not inbox.damaged


def test_common_operations_read_bounded_number_of_entries(node, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COUNTED_UNREAD_MESSAGES", 10)
    allowed_sender = Sender("allowed")
    with node() as reader:
        reader.allow(allowed_sender.key, Level.POSTER)
        import_envelopes(reader, allowed_sender.sign_messages(30))
        import_envelopes(reader, Sender("held").sign_messages(30))

    rows = []
    make_entry = Entry._make

    def record_row(row):
        rows.append(row)
        return make_entry(row)

    monkeypatch.setattr(Entry, "_make", record_row)
    monkeypatch.setattr(LineReader, "__iter__", lambda self: pytest.fail("the log was scanned"))
    reader = node()
    assert len(reader.inbox(5).messages) == 5
    reader.post("hello")
    assert reader.status().messages == 61
    assert 0 < len(rows) < 10 + limits.MAX_COUNTED_UNREAD_MESSAGES


def test_append_survives_failed_index_commit(node, monkeypatch):
    def fail_commit(index):
        raise sqlite3.OperationalError("database or disk is full")

    reader = populate_log(node())
    with monkeypatch.context() as patch:
        patch.setattr(Index, "commit", fail_commit)
        reader.node_directory.store.append_envelopes([Sender("held").sign_message()])
    assert reader.inbox().held == 1


def test_interrupted_rebuild_is_completed_by_next_query(index_path, node):
    def interrupt_rebuild(completed, total):
        raise InterruptedError

    index_path.unlink()
    reader = node()
    store = reader.node_directory.store
    store.progress = interrupt_rebuild
    with pytest.raises(InterruptedError):
        store.is_damaged()
    store.progress = ignore_progress
    assert len(reader.inbox().messages) == MESSAGE_COUNT
