"""SIGKILL at a random time loses no acknowledged post, and repeats no post or approved call.

The environment variable `KILLS` sets the total number of kills.
"""

import os
import random
import time
from collections import Counter
from math import ceil

import pytest

from support.faults import PostingProcess, kill_process, start_gated_command
from support.log_consistency import assert_logs_consistent, fetch_log_bodies
from vera import AwaitingAssent
from vera.policy.config import GateConfig
from vera_tools.gate.command import run_guarded

KILLS_PER_TEST = ceil(int(os.environ.get("KILLS", "9")) / 3)
COMMAND_TIMEOUT_SECONDS = 60

pytestmark = [pytest.mark.slow, pytest.mark.timeout(150 + 15 * KILLS_PER_TEST)]


@pytest.fixture
def start_posters(relay, node, cleanup):
    """Starts one process for each directory name. Equal names select the same directory."""

    def start_processes(*directory_names):
        nodes = {name: node(name) for name in directory_names}
        for poster_node in nodes.values():
            poster_node.join(relay.url)
        return [
            cleanup.enter_context(PostingProcess(nodes[name], f"{name}{index}"))
            for index, name in enumerate(directory_names)
        ]

    return start_processes


def kill_at_random_time(process, rng, max_delay_seconds):
    """Return whether `process` was still running."""
    time.sleep(rng.uniform(0, max_delay_seconds))
    return kill_process(process)


def assert_posts_published_once(relay, posters, reader):
    for poster in posters:
        poster.wait_for_publication()
        assert kill_process(poster.process)

    # The reader joins before the posters sync again, because their sync could hide a loss.
    assert reader.join(relay.url).error is None
    expected_bodies = set()
    for poster in posters:
        for number, result in enumerate(poster.read_results()):
            body = f"{poster.name} {number}"
            expected_bodies.add(body)
            assert result.error_kind in (None, "unreachable")
            if result.is_published:
                envelope = reader.node_directory.lookup.find_envelope(result.id)
                assert envelope is not None
                assert envelope.fields["body"] == body

    assert_logs_consistent(relay, *(poster.node for poster in posters), reader)
    body_counts = Counter(body for body in fetch_log_bodies(relay) if isinstance(body, str))
    assert set(body_counts.values()) == {1}
    assert expected_bodies <= set(body_counts)
    print(f"{KILLS_PER_TEST} kills, {len(body_counts)} posts")


def test_relay_retains_acknowledged_posts_after_sigkill(relay, start_posters, node):
    rng = random.Random(1)
    posters = start_posters("first", "second")
    for _ in range(KILLS_PER_TEST):
        rng.choice(posters).wait_for_publication()
        assert kill_at_random_time(relay.process, rng, max_delay_seconds=0.1)
        relay.start()
    assert_posts_published_once(relay, posters, node("reader"))


def test_post_is_published_exactly_once_after_sigkill(relay, start_posters, node):
    rng = random.Random(2)
    posters = start_posters("shared", "shared", "separate")
    for _ in range(KILLS_PER_TEST):
        poster = rng.choice(posters)
        # Sometimes skip this wait, so that a kill can interrupt recovery from the previous kill.
        if rng.random() < 0.8:
            poster.wait_for_publication()
        assert kill_at_random_time(poster.process, rng, max_delay_seconds=0.2)
        poster.start_process()
    assert_posts_published_once(relay, posters, node("reader"))


class ApprovedCommands:
    """Creates approved shell commands. Each appends its index to a file when it is executed."""

    def __init__(self, ops, directory):
        self.proposals = []
        self._ops = ops
        self._output_path = directory / "executions"
        self._config_path = directory / "gate.toml"
        self._config_path.write_text(
            f'council = "{ops.id}"\nwait_seconds = 0\nmax_pending = 1000\n'
            '[tools]\nrun = { rule = "deploy" }'
        )

    def approve_next_command(self):
        """Return the arguments for `start_gated_command`."""
        gate_node = self._ops.gate
        config = GateConfig.from_toml(self._config_path.read_text())
        argv = ["sh", "-c", f'echo {len(self.proposals)} >> "$0"', str(self._output_path)]
        with pytest.raises(AwaitingAssent) as raised:
            run_guarded(
                gate_node,
                config,
                argv,
                protected_paths=[],
                stdout_to_stderr=False,
                on_change=pytest.fail,
            )
        self.proposals.append(raised.value.proposal)
        self._ops.approve_proposal(raised.value.proposal)
        return ["--dir", gate_node.directory, "--config", self._config_path, "--", *argv]

    def count_executions(self):
        return Counter(int(index) for index in self._output_path.read_text().split())


def measure_run_seconds(arguments):
    with start_gated_command(*arguments) as process:
        start_time = time.monotonic()
        assert process.wait(COMMAND_TIMEOUT_SECONDS) == 0
        return time.monotonic() - start_time


def retry_command(arguments):
    """Rerun the command. It executes, or requests a new approval if the first was consumed."""
    with start_gated_command(*arguments) as process:
        _, stderr = process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)
        if process.returncode != 0:
            assert "waits for" in stderr.decode()


def test_approval_is_used_at_most_once_after_sigkill(ops, start_posters, node, tmp_path):
    rng = random.Random(3)
    commands = ApprovedCommands(ops, tmp_path)
    posters = start_posters("load")
    run_seconds = measure_run_seconds(commands.approve_next_command())
    kill_count = 0
    while kill_count < KILLS_PER_TEST:
        arguments = commands.approve_next_command()
        with start_gated_command(*arguments) as process:
            if kill_at_random_time(process, rng, run_seconds):
                kill_count += 1
            else:
                run_seconds *= 0.8
        retry_command(arguments)

    assert_logs_consistent(ops.relay, ops.gate)
    assert_posts_published_once(ops.relay, posters, node("reader"))
    execution_counts = commands.count_executions()
    outcome_counts = Counter()
    for index, proposal in enumerate(commands.proposals):
        receipts = ops.gate.capabilities.get_history(proposal).read_receipts()
        events = [receipt.event for receipt in receipts]
        assert events.count("started") == 1
        assert execution_counts[index] <= 1
        assert events.count("succeeded") <= execution_counts[index]
        outcome_counts[events[-1], execution_counts[index]] += 1
    print(f"commands by last receipt and execution count: {dict(outcome_counts)}")
