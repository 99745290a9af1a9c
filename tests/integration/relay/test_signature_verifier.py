"""The relay's signature workers, on uvloop and on the standard event loop."""

import asyncio
import os
import signal
import sys
from contextlib import closing

import pytest
import uvloop

from support.peers import Sender, forge_envelope
from vera.log import signature_worker
from vera_relay.signature_verifier import SignatureVerifier

VALID_ENVELOPE = Sender().sign_message()
FORGED_ENVELOPES = [forge_envelope(VALID_ENVELOPE, body=f"forged {index}") for index in range(40)]


@pytest.fixture(params=[uvloop.new_event_loop, asyncio.new_event_loop], ids=["uvloop", "asyncio"])
def run_with_verifier(request, monkeypatch):
    monkeypatch.setattr(signature_worker, "WORKER_COUNT", 2)
    monkeypatch.setattr(signature_worker, "SIGNATURES_BEFORE_PROCESS", 1)

    async def call_with_verifier(function):
        with closing(SignatureVerifier()) as verifier:
            await function(verifier)

    return lambda function: asyncio.run(call_with_verifier(function), loop_factory=request.param)


async def assert_forgery_is_found(verifier, index=4):
    """Each `index` gives another batch size, and another position of the forgery."""
    forged = FORGED_ENVELOPES[index]
    batch = [VALID_ENVELOPE] * index + [forged] + [VALID_ENVELOPE] * (index % 7)
    assert await verifier.find_bad_signatures(batch) == {forged}


def start_checks(verifier):
    indexes = range(len(FORGED_ENVELOPES))
    return [asyncio.create_task(assert_forgery_is_found(verifier, index)) for index in indexes]


def list_worker_pids(verifier):
    return [worker._transport.get_pid() for worker in verifier._workers]


def test_cancelled_caller_does_not_shift_other_results(run_with_verifier):
    async def cancel_some_checks(verifier):
        await assert_forgery_is_found(verifier)
        assert len(list_worker_pids(verifier)) == 2
        tasks = start_checks(verifier)
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        await asyncio.gather(*tasks[1::2])

    run_with_verifier(cancel_some_checks)


@pytest.mark.slow
def test_worker_killed_with_pending_requests_is_replaced(run_with_verifier):
    async def kill_worker(verifier):
        await assert_forgery_is_found(verifier)
        killed_pid = list_worker_pids(verifier)[0]
        os.kill(killed_pid, signal.SIGSTOP)
        tasks = start_checks(verifier)
        await asyncio.sleep(0)
        os.kill(killed_pid, signal.SIGKILL)
        await asyncio.gather(*tasks)
        await assert_forgery_is_found(verifier)
        assert len(set(list_worker_pids(verifier)) - {killed_pid}) == 2

    run_with_verifier(kill_worker)


@pytest.mark.parametrize(
    "command",
    [
        ["/missing/python"],
        [sys.executable, "-IS", "-c", "pass"],
        [sys.executable, "-IS", "-c", "print('\\1' * 99, flush=True); open(0, 'rb').read()"],
    ],
    ids=["missing", "exits", "no ready line"],
)
def test_unusable_worker_accepts_no_forgery(run_with_verifier, monkeypatch, command):
    monkeypatch.setattr(signature_worker, "COMMAND", command)
    run_with_verifier(assert_forgery_is_found)
