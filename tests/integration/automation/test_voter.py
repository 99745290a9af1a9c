"""`vera voter`, with stub commands and with the example."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import PROGRAM_DIRECTORY, Cli
from support.gates import GateHarness
from support.polling import wait_until
from vera import Refused
from vera.capability.sealed_limits import build_sealed_action
from vera.system.clock import get_time_ms
from vera_tools.voter import Voter, VoterSettings

EXAMPLE_PATH = Path(__file__).parents[3] / "examples" / "voter.py"


def vote_once(ops, script, **settings):
    argv = [sys.executable, "-I", "-S", "-c", script]
    return Voter(ops.ci, VoterSettings(argv, **settings), lambda *_: None).vote_once()


def get_ballot(ops, proposal):
    return ops.sync_decision(ops.ana, proposal).count.effective_ballots.get(ops.ci.key)


def test_exit_code_selects_vote_and_restart_adds_none(ops):
    proposals = [ops.propose(exit_code) for exit_code in (0, 1, 2)]
    script = "import json, sys; print('x' * 10**6); sys.exit(json.load(sys.stdin)['action'])"
    assert vote_once(ops, script, rule="other") == []
    assert get_ballot(ops, proposals[0]) is None
    for _ in range(2):
        assert vote_once(ops, script) == proposals[2:]
    yes, no, undecided = (get_ballot(ops, proposal) for proposal in proposals)
    assert (yes.vote, yes.counter, yes.untrusted_reason) == ("yes", 0, None)
    assert (no.vote, no.counter, no.untrusted_reason) == ("no", 0, "x" * 500)
    assert undecided is None


@pytest.mark.slow
def test_approval_gets_no_yes_until_its_call_arrives(ops):
    call = GateHarness(ops).propose_call(to="a")
    call_action = ops.gate.capabilities.get_history(call).action
    known, missing = (
        ops.propose(build_sealed_action(digest, call_action, [], 5, get_time_ms() + 10**6))
        for digest in (call, "0" * 64)
    )
    assert vote_once(ops, "raise SystemExit(1)") == [missing]
    ops.ana.vote(known, "yes")
    with pytest.raises(Refused, match="has not arrived"):
        ops.ana.vote(missing, "yes")


@pytest.mark.slow
def test_timeout_votes_nothing(ops):
    proposal = ops.propose()
    assert vote_once(ops, "import signal; signal.pause()", timeout_seconds=0.1) == [proposal]
    assert get_ballot(ops, proposal) is None


@pytest.mark.slow
def test_key_without_seat_or_unknown_rule_is_refused(ops):
    arguments = ("voter", "--json", "--once")
    Cli(ops.gate.directory).run_text(*arguments, "--", sys.executable, code=1)
    Cli(ops.ci.directory).run_text(*arguments, "--rule", "typo", "--", sys.executable, code=2)


@pytest.fixture
def start_voter(ops, cleanup):
    def start_process(*argv):
        options = ["--json", "--dir", ops.ci.directory, "--", sys.executable, *argv]
        process = subprocess.Popen(
            [PROGRAM_DIRECTORY / "vera", "voter", *options], stdout=subprocess.PIPE
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start_process


@pytest.mark.slow
def test_example_retries_until_it_can_decide(ops, start_voter, tmp_path):
    versions_path = tmp_path / "passed.txt"
    gate = GateHarness(ops, tools={"deploy": "deploy"})
    passed, failed = (gate.attempt_call(tool="deploy", version=v).proposal for v in ("1", "2"))
    argv = ("voter", "--json", "--once", "--", sys.executable, EXAMPLE_PATH, versions_path)
    assert len(json.loads(Cli(ops.ci.directory).run_text(*argv, code=1).stdout)["undecided"]) == 2
    process = start_voter(EXAMPLE_PATH, versions_path)
    versions_path.write_text("1\n")
    wait_until(lambda: get_ballot(ops, passed) and get_ballot(ops, failed))
    assert get_ballot(ops, passed).vote == "yes"
    assert get_ballot(ops, failed).untrusted_reason == "CI has not passed this version"
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0


@pytest.mark.slow
def test_undecided_command_runs_again_and_sigterm_kills_it(ops, start_voter, tmp_path):
    pid_path = tmp_path / "pid"
    script = (
        "import os, pathlib, signal, sys; path = pathlib.Path(sys.argv[1])\n"
        "if not path.exists(): path.touch(); sys.exit(75)\n"
        "path.write_text(str(os.getpid())); signal.pause()"
    )
    process = start_voter("-c", script, pid_path)
    proposal = ops.propose()
    wait_until(lambda: pid_path.exists() and pid_path.read_text())
    process.send_signal(signal.SIGTERM)
    assert json.loads(process.communicate()[0]) == {"ok": True, "votes": [], "undecided": []}
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_path.read_text()), 0)
    assert get_ballot(ops, proposal) is None
