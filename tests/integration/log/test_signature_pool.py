"""The worker pool that verifies signatures."""

import multiprocessing
import subprocess
import sys

import pytest

from support.peers import Sender, forge_envelope
from vera.log import signature_pool, signature_worker

VALID_ENVELOPE = Sender().sign_message()
FORGED_ENVELOPE = forge_envelope(VALID_ENVELOPE, body="forged")


def build_batch(size):
    return [VALID_ENVELOPE] * (size - 1) + [FORGED_ENVELOPE]


@pytest.mark.parametrize("batch_size", [1, 100, 2500])
def test_pool_finds_forged_envelope(batch_size):
    assert signature_pool.find_bad_signatures(build_batch(batch_size)) == {FORGED_ENVELOPE}


def test_killed_worker_process_is_replaced_without_changing_results(monkeypatch):
    monkeypatch.setattr(signature_worker, "SIGNATURES_BEFORE_PROCESS", 8)
    batch = build_batch(8)
    worker = signature_pool._Worker()
    assert worker.find_bad_signatures(batch) == {FORGED_ENVELOPE}
    first_process = worker.process
    first_process.kill()
    first_process.wait()
    assert worker.find_bad_signatures(batch) == {FORGED_ENVELOPE}
    assert worker.find_bad_signatures(batch) == {FORGED_ENVELOPE}
    with worker.process as second_process:
        assert second_process is not first_process
        assert second_process.poll() is None


def test_worker_verifies_in_thread_if_process_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setattr(signature_worker, "SIGNATURES_BEFORE_PROCESS", 8)
    monkeypatch.setattr(signature_worker, "COMMAND", [tmp_path / "missing"])
    assert signature_pool._Worker().find_bad_signatures(build_batch(8)) == {FORGED_ENVELOPE}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_pool_works_in_forked_process():
    def assert_forgery_is_found():
        assert signature_pool.find_bad_signatures(build_batch(160)) == {FORGED_ENVELOPE}

    assert_forgery_is_found()
    child = multiprocessing.get_context("fork").Process(target=assert_forgery_is_found, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_import_does_not_load_asyncio():
    program = "import sys, vera.log.signature_pool; sys.exit('asyncio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
