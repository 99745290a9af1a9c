"""The accuracy of the default packs, and the time of one decision. No command is executed.

A model wrote and labelled `policy_commands.ndjson` from the packs' categories, without seeing the
packs. After changing a pack to fit it, measure accuracy on a new set.
"""

import json
import time
from collections import Counter
from pathlib import Path
from statistics import median, quantiles

from bench.harness import BenchmarkContext, print_row
from vera.gate.call_context import build_call_context
from vera.policy.config import read_call_policy
from vera.policy.evaluation import evaluate_call
from vera.policy.model import SHELL_TOOL, Allow, CallContext, ToolCall
from vera.policy.rules import CallPolicy

RULE_COUNT = 200
_TARGETS = {"high_impact": "at least 95%", "routine": "at most 4%", "read_only": "at most 0.3%"}


def read_labelled_commands() -> list[tuple[str, str]]:
    lines = Path(__file__).with_name("policy_commands.ndjson").read_text().splitlines()
    return [(row["label"], row["command"]) for row in map(json.loads, lines)]


def count_stopped_commands() -> dict[str, tuple[int, int]]:
    """Return the stopped and the total number of commands for each label."""
    policy = read_call_policy("", "the default policy", for_hook=True)
    call_context = build_call_context("/home/dev/project", variables={"HOME": "/home/dev"})
    stopped_counts: Counter[str] = Counter()
    total_counts: Counter[str] = Counter()
    for label, command in read_labelled_commands():
        decision = evaluate_call(policy, ToolCall(SHELL_TOOL, {"command": command}, call_context))
        total_counts[label] += 1
        stopped_counts[label] += not isinstance(decision, Allow)
    return {label: (stopped_counts[label], total_counts[label]) for label in _TARGETS}


def benchmark_policy(context: BenchmarkContext) -> None:
    for label, (stopped_count, total_count) in count_stopped_commands().items():
        result = f"{stopped_count / total_count:.1%} ({stopped_count} of {total_count})"
        print_row(f"Commands labelled {label} that are stopped", result, _TARGETS[label])
    policy = _build_large_policy()
    with context.create_temporary_directory() as directory:
        call_context = build_call_context(str(directory), variables={"HOME": "/home/dev"})
        durations = []
        for _ in range(context.run_count):
            durations += _measure_decisions(policy, call_context)
    percentile_99 = quantiles(durations, n=100)[-1]
    result = f"{median(durations) * 1e6:.0f} µs; 99% under {percentile_99 * 1e6:,.0f} µs"
    print_row(f"A decision on a shell line, {len(policy.rules)} rules", result, "150 µs")


def _build_large_policy() -> CallPolicy:
    """Return the default packs with enough of a team's own rules to make `RULE_COUNT`."""
    builtin_count = len(read_call_policy("", "the default policy", for_hook=True).rules)
    programs = ("git", "kubectl", "docker", "aws", "npm", "terraform", "make", "curl")
    rules = [
        f'[[policy.rules]]\ncommand = ["{programs[index % len(programs)]}", "task{index}"]\n'
        'decision = "deny"\n'
        for index in range(RULE_COUNT - builtin_count)
    ]
    return read_call_policy("".join(rules), "the benchmark's policy", for_hook=True)


def _measure_decisions(policy: CallPolicy, call_context: CallContext) -> list[float]:
    durations = []
    for _, command in read_labelled_commands():
        start = time.perf_counter()
        evaluate_call(policy, ToolCall(SHELL_TOOL, {"command": command}, call_context))
        durations.append(time.perf_counter() - start)
    return durations
