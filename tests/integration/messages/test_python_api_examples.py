"""The programs in `examples/`, and the council calls of the Python API that they use."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.paths import REPOSITORY_DIRECTORY
from support.sync_scenarios import join_peers
from vera import Refused, verify_attestation

EXAMPLES_DIRECTORY = REPOSITORY_DIRECTORY / "examples"


def test_worker_example_answers_only_unexpired_requests(relay, node, cli, cleanup):
    requester, worker = node("asker"), node("worker")
    join_peers(relay, requester, worker)
    run_command = cli("asker")
    expired = run_command("ask", "--topic", "sum", "no worker yet", "--wait", "0.2", code=1)
    assert expired["error"]["kind"] == "no_reply"

    command = [sys.executable, EXAMPLES_DIRECTORY / "worker.py", worker.directory]
    process = cleanup.enter_context(subprocess.Popen(command))
    cleanup.callback(process.kill)
    body = json.dumps({"numbers": [1, 2]})
    reply = run_command("ask", "--topic", "sum", "--body", body, "--to", "worker", "--raw")["reply"]
    assert reply["untrusted_body"] == {"sum": 3}
    assert reply["to"]
    assert requester.inbox(unread=True).messages == []
    assert len(requester.thread(expired["id"]).messages) == 1


@pytest.mark.slow
def test_council_example_prints_both_decisions():
    command = [sys.executable, EXAMPLES_DIRECTORY / "council.py"]
    output = subprocess.check_output(command, text=True, timeout=100)
    assert output.splitlines() == ["1.4: deploy", "1.5: do not deploy"]


def test_api_takes_proposal_to_verified_attestation(ops):
    digest = ops.bot.propose("Deploy", {"release": 1}).digest
    assert [decision.proposal.digest for decision in ops.ana.proposals()] == [digest]
    with ThreadPoolExecutor() as executor:
        decision_future = executor.submit(ops.bot.tally, digest, wait=60)
        ops.approve_proposal(digest)
        assert decision_future.result().approved
    assert not ops.ana.proposals()
    document = ops.bot.attest(digest)
    assert verify_attestation(json.dumps(document), ops.id, action={"release": 1})
    assert verify_attestation(document, ops.id, action={"release": 2}).reason == "wrong_action"
    assert verify_attestation(b"{", ops.id).reason == "malformed"
    with pytest.raises(Refused):
        ops.gate.vote(digest, "yes")
