"""`EmbeddedLog`, without a relay process."""

import asyncio
from contextlib import closing

import pytest

from support.peers import Sender, encode_ndjson
from vera.errors import StoreError
from vera.system import files
from vera.transparency.checkpoint import Checkpoint
from vera.wire.keys import Signer
from vera_relay.storage import embedded
from vera_relay.storage.embedded import EmbeddedLog


@pytest.fixture
def log(tmp_path):
    with closing(EmbeddedLog(tmp_path)) as log:
        yield log


def append_envelopes(log, envelopes, may_fork=()):
    return asyncio.run(log.append_envelopes(envelopes, may_fork))


@pytest.mark.parametrize("max_inline_seconds", [1, 0], ids=["event_loop", "thread"])
def test_lines_are_not_visible_before_fsync(log, monkeypatch, max_inline_seconds):
    states_during_sync = []
    original_sync_file = files.sync_file

    def record_state_then_sync(descriptor):
        states_during_sync.append((log.size, log.root))
        original_sync_file(descriptor)

    monkeypatch.setattr(embedded, "_MAX_INLINE_SYNC_SECONDS", max_inline_seconds)
    monkeypatch.setattr(files, "sync_file", record_state_then_sync)
    initial_state = (log.size, log.root)
    append_envelopes(log, Sender().sign_messages(2))
    assert states_during_sync == [initial_state]
    assert log.size == 2


def test_may_fork_admits_only_second_side(log):
    branches = [Sender().sign_message(number) for number in range(3)]
    results = append_envelopes(log, branches, may_fork=branches)
    assert [results[branch].reason for branch in branches] == [None, None, "fork"]


def test_chain_page_is_limited_in_bytes(log):
    envelopes = Sender().sign_messages(3)
    append_envelopes(log, envelopes)
    expected_page = encode_ndjson(envelopes[:2])
    assert log.read_chain(envelopes[0].sender, 1, 10, len(expected_page)) == expected_page


def test_replicated_duplicate_is_not_appended(log):
    first, second = Sender().sign_messages(2)
    append_envelopes(log, [first])
    assert not asyncio.run(log.append_replicated([second, first]))
    assert log.size == 1


def test_locked_directory_cannot_be_opened(log, tmp_path):
    with pytest.raises(StoreError, match="already running"):
        EmbeddedLog(tmp_path)


def test_log_shorter_than_saved_checkpoint_cannot_be_opened(tmp_path):
    envelopes = Sender().sign_messages(3)
    with closing(EmbeddedLog(tmp_path)) as log:
        append_envelopes(log, envelopes)
        log.save_checkpoint(Checkpoint.sign(Signer(), log.size, log.root))
    (tmp_path / "log.jsonl").write_bytes(encode_ndjson(envelopes[:2]))
    for name in ("head.json", "log.tree", "index.sqlite"):
        (tmp_path / name).unlink()
    with pytest.raises(StoreError, match="signed for"):
        EmbeddedLog(tmp_path)
