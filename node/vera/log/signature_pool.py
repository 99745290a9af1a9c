"""A pool of threads that verifies envelope signatures on every core, for blocking callers.

Under sustained load, each thread delegates to a child process: see `signature_worker`.
"""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
lazy from concurrent.futures import Executor, Future, ThreadPoolExecutor
lazy from subprocess import PIPE, Popen

from vera.log import signature_worker
from vera.log.signature_worker import WORKER_COUNT, verify_in_thread
from vera.wire.envelope import Envelope

_MIN_ENVELOPES_PER_TASK = 32


def find_bad_signatures(envelopes: Sequence[Envelope]) -> set[Envelope]:
    """Return the members of `envelopes` whose signature is invalid."""
    if not signature_worker.should_use_pool(envelopes):
        return verify_in_thread(envelopes)
    invalid_envelopes: set[Envelope] = set()
    for future in submit_checks(envelopes):
        invalid_envelopes |= future.result()
    return invalid_envelopes


def submit_checks(
    envelopes: Sequence[Envelope], max_tasks: int = WORKER_COUNT
) -> list[Future[set[Envelope]]]:
    """Split `envelopes` into at most `max_tasks` tasks. Each returns its invalid envelopes."""
    task_count = max(1, min(max_tasks, len(envelopes) // _MIN_ENVELOPES_PER_TASK))
    executor = _get_executor()
    return [
        executor.submit(_worker.find_bad_signatures, envelopes[index::task_count])
        for index in range(task_count)
    ]


class _Worker(threading.local):
    """A pool thread's child process. Without a working process, verification runs in the thread."""

    signature_count = 0
    process: Popen[bytes] | None = None

    def find_bad_signatures(self, envelopes: Sequence[Envelope]) -> set[Envelope]:
        previous_count = self.signature_count
        self.signature_count += len(envelopes)
        if previous_count < signature_worker.SIGNATURES_BEFORE_PROCESS <= self.signature_count:
            self.process = _start_process()
        if self.process is None:
            return verify_in_thread(envelopes)
        try:
            return _verify_in_process(self.process, envelopes)
        except OSError, EOFError:
            _kill_process(self.process)
            self.process = None
            self.signature_count = 0
            return verify_in_thread(envelopes)


_worker = _Worker()


def _verify_in_process(process: Popen[bytes], envelopes: Sequence[Envelope]) -> set[Envelope]:
    assert process.stdin and process.stdout
    process.stdin.write(signature_worker.encode_request(envelopes))
    process.stdin.flush()
    return signature_worker.decode_response(envelopes, process.stdout.read(len(envelopes)))


def _start_process() -> Popen[bytes] | None:
    with suppress(OSError):
        process = Popen(signature_worker.COMMAND, stdin=PIPE, stdout=PIPE)
        if process.stdout and process.stdout.readline() == signature_worker.READY_LINE:
            return process
        _kill_process(process)
    return None


def _kill_process(process: Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


@cache
def _get_executor() -> Executor:
    return ThreadPoolExecutor(WORKER_COUNT, "vera-verify")


if sys.platform != "win32":
    # A forked child has none of the executor's threads.
    os.register_at_fork(after_in_child=_get_executor.cache_clear)
