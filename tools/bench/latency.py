"""The time from a deciding vote to the action's start, and the start-up time of commands."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from statistics import median

from bench.harness import (
    VERA_EXECUTABLE,
    BenchmarkContext,
    measure_seconds,
    print_row,
    require_true,
)
from vera import Node
from vera.sync.client.transport import Transport
from vera.wire.http import NDJSON
from vera_tools.local_relay import LocalRelay

VOTE_COUNT = 40
COMMAND_REPEAT_COUNT = 21
MESSAGE_COUNT = 20

_IDLE_SECONDS = 0.15  # The gate reaches its long poll before the ballot is sent.
_COMMANDS = {"status": [], "inbox --offline": [], "post --no-push": ["hello"]}
_CHARTER_TEMPLATE = """
name = "c"
proposers = ["{agent_key}"]
[members]
voter = {{ key = "{voter_key}", domain = "d" }}
[rules.r]
approvals = 1
"""
# For each input line, prints the proposal's id and then the time at which the action starts.
_GATE_SCRIPT = """
import sys, time
from vera import Node
from vera.policy.config import GateConfig
with Node(sys.argv[1]) as node, node.open_gate(GateConfig(sys.argv[2], {"t": "r"}, 60), {}) as gate:
    for line in sys.stdin:
        print_proposal = lambda error: print(error.proposal, flush=True)
        started = gate.start_call(gate.authorize_call("t", {"n": line}, on_wait=print_proposal))
        start_time = time.monotonic()
        gate.finish_call(started, "succeeded")
        print(start_time, flush=True)
"""
_EMPTY_TYPER_SCRIPT = "import typer; typer.run(lambda: None)"


def benchmark_deciding_vote(context: BenchmarkContext) -> None:
    with _create_team(context) as (voter, agent, council_id):
        argv = [sys.executable, "-c", _GATE_SCRIPT, str(agent.directory), council_id]
        with (
            subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as gate,
            closing(Transport(voter.relays.list_relays()[0].url)) as transport,
        ):
            durations = [
                _measure_vote_seconds(gate, voter, transport, index) for index in range(VOTE_COUNT)
            ]
    label = "From the deciding vote to the action's start"
    print_row(label, f"{1000 * median(durations):.1f} ms", "15 ms")


def benchmark_start_up(context: BenchmarkContext) -> None:
    """Alternate each command with the empty program, so that both see the same load."""
    run_program = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    run_empty_program = partial(run_program, [sys.executable, "-c", _EMPTY_TYPER_SCRIPT])
    with _create_team(context) as (voter, agent, _):
        for _ in range(MESSAGE_COUNT):
            voter.post("hello")
        agent.sync()
        for command, arguments in _COMMANDS.items():
            argv = [VERA_EXECUTABLE, *command.split(), *arguments, "--dir", str(agent.directory)]
            differences = [
                measure_seconds(partial(run_program, argv)) - measure_seconds(run_empty_program)
                for _ in range(COMMAND_REPEAT_COUNT)
            ]
            label = f"`vera {command}`, over an empty typer program"
            print_row(label, f"{1000 * median(differences):.0f} ms", "40 ms")


@contextmanager
def _create_team(context: BenchmarkContext) -> Iterator[tuple[Node, Node, str]]:
    """Yield a voter, an agent that may propose, and the id of their council."""
    with (
        context.create_temporary_directory() as directory,
        LocalRelay(directory / "relay", "--rate-limit", "0") as relay,
        Node(relay.directory) as voter,
        Node(directory / "agent") as agent,
    ):
        agent.join(voter.members.invite().link.text())
        charter_toml = _CHARTER_TEMPLATE.format(agent_key=agent.key, voter_key=voter.key)
        council_id = voter.councils.create(charter_toml).council
        agent.sync()
        agent.councils.trust(council_id)
        yield voter, agent, council_id


def _measure_vote_seconds(
    gate: subprocess.Popen[bytes], voter: Node, transport: Transport, index: int
) -> float:
    assert gate.stdin and gate.stdout
    gate.stdin.write(b"%d\n" % index)
    gate.stdin.flush()
    proposal_id = gate.stdout.readline().decode().strip()
    voter.sync()
    posted = voter.councils.cast_vote(proposal_id, "yes", push=False)
    ballot = voter.lookup.find_envelope(posted.id)
    assert ballot is not None
    time.sleep(_IDLE_SECONDS)
    sent_at = time.monotonic()  # All processes read the same monotonic clock.
    response = transport.send_request("/log", ballot.line + b"\n", {"Content-Type": NDJSON})
    require_true(response.status == 200, "status == 200")
    return float(gate.stdout.readline()) - sent_at
