"""Print the performance tables. V is one core's Ed25519 verifications per second in this run."""

import argparse
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from bench import (
    activity,
    approvals,
    attachments,
    councils,
    erasure,
    gate_scaling,
    hook,
    interfaces,
    large_log,
    latency,
    leases,
    mcp_proxy,
    member_scaling,
    nostr_relay,
    permits,
    policy,
    relays,
)
from bench.harness import BenchmarkContext, measure_baseline_rate, print_header

# The keys are the values of `--only`. Benchmarks run in this order, because those that append to
# the large log must follow those that expect exactly `--messages` envelopes in it.
BENCHMARKS = {
    "acks": relays.benchmark_acks,
    "nostr": nostr_relay.benchmark_acks,
    "intake": large_log.benchmark_ingest,
    "checks": large_log.benchmark_verification,
    "feed": large_log.benchmark_feed,
    "memory": large_log.benchmark_memory,
    "readers": relays.benchmark_fan_out,
    "permits": permits.benchmark_permits,
    "councils": councils.benchmark_councils,
    "gate-scaling": gate_scaling.benchmark_gate_scaling,
    "mcp-proxy": mcp_proxy.benchmark_mcp_proxy,
    "policy": policy.benchmark_policy,
    "unusual": relays.benchmark_other_workloads,
    "hook": hook.benchmark_hook,
    "activity": activity.benchmark_activity,
    "approvals": approvals.benchmark_approvals,
    "deciding-vote": latency.benchmark_deciding_vote,
    "start-up": latency.benchmark_start_up,
    "leases": leases.benchmark_leases,
    "member-scaling": member_scaling.benchmark_member_scaling,
    "attachments": attachments.benchmark_attachments,
    "erasure": erasure.benchmark_erasure,
    "interfaces": interfaces.benchmark_interfaces,
}
_BASELINE_SAMPLE_COUNT = 7


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000, help="the size of the large log")
    parser.add_argument("--runs", type=int, default=3, help="the number of runs for each median")
    parser.add_argument(
        "--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="the benchmarks to run"
    )
    options = parser.parse_args(arguments)

    baseline_rate = median(measure_baseline_rate() for _ in range(_BASELINE_SAMPLE_COUNT))
    print(f"V = {baseline_rate:,.0f}/s, {os.cpu_count()} cores, {options.messages:,} messages")
    print_header("Work", "Measured", "Target")
    with tempfile.TemporaryDirectory(prefix="vera-bench-") as work_directory:
        context = BenchmarkContext(Path(work_directory), options.messages, options.runs)
        for name, run_benchmark in BENCHMARKS.items():
            if name in options.only:
                run_benchmark(context)


if __name__ == "__main__":
    main()
