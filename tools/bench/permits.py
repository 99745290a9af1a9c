"""The time to compute the access policy from many permits, without and with the trust cache."""

from pathlib import Path

from bench import workload
from bench.harness import BenchmarkContext, measure_seconds, print_row, require_count
from vera import Node
from vera.wire.keys import Signer

PERMIT_COUNT = 10_000


def benchmark_permits(context: BenchmarkContext) -> None:
    with context.create_temporary_directory() as directory:
        with Node(directory) as root:
            workload.publish_grants(root, [Signer().key for _ in range(PERMIT_COUNT)])
        uncached_seconds = context.compute_median(lambda: _measure_uncached_policy(directory))
        cached_seconds = context.compute_median(lambda: _measure_policy(directory))
    result = f"{uncached_seconds:.2f} s, then {cached_seconds:.3f} s in each later command"
    print_row(f"Verifying and resolving {PERMIT_COUNT:,} permits", result, "1 s")


def _measure_uncached_policy(directory: Path) -> float:
    (directory / "trust.cache").unlink(missing_ok=True)
    return _measure_policy(directory)


def _measure_policy(directory: Path) -> float:
    def load_policy() -> None:
        levels = node.node_directory.get_policy().levels
        require_count(len(levels), PERMIT_COUNT + 1, "keys with a level, the root included")

    with Node(directory) as node:
        return measure_seconds(load_policy)
