"""Timing, table output and the large logs that the benchmarks share."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from nacl import bindings

from bench import workload
from vera import Level, Node
from vera_tools.local_relay import LocalRelay

UNLIMITED_RELAY_OPTIONS = ("--open", "--rate-limit", "0")
VERA_EXECUTABLE = str(Path(sys.executable).with_name("vera"))
BASELINE_VERIFICATION_COUNT = 5000

# A child process inherits its parent's peak memory, so this small script starts the command.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_MAXRSS_UNITS_PER_MEGABYTE = 1e6 if sys.platform == "darwin" else 1e3


class CommandUsage(NamedTuple):
    seconds: float
    peak_megabytes: float  # of the command's largest process


def measure_baseline_rate() -> float:
    """Return V: the number of Ed25519 signatures that one core verifies in a second."""
    public_key, secret_key = bindings.crypto_sign_keypair()
    signed_message = bindings.crypto_sign(b"x" * workload.BODY_BYTES, secret_key)

    def verify_signatures() -> None:
        for _ in range(BASELINE_VERIFICATION_COUNT):
            bindings.crypto_sign_open(signed_message, public_key)

    return BASELINE_VERIFICATION_COUNT / measure_seconds(verify_signatures)


def measure_seconds(operation: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def measure_median_ms(operation: Callable[[], object], repeat_count: int) -> float:
    """Return the median duration of `repeat_count` calls, after one warm-up call."""
    operation()
    return 1000 * median(measure_seconds(operation) for _ in range(repeat_count))


def measure_command(node_directory: Path, *arguments: str) -> CommandUsage:
    """Run `vera` with `arguments`, and return its duration and peak memory."""
    command = [VERA_EXECUTABLE, *arguments, "--dir", str(node_directory)]
    output = subprocess.check_output([sys.executable, "-c", _LAUNCHER_SCRIPT, *command])
    seconds, max_rss = output.split()
    return CommandUsage(float(seconds), int(max_rss) / _MAXRSS_UNITS_PER_MEGABYTE)


def require_true(result: object, description: str) -> None:
    """Raise RuntimeError if `result` is false, so that a failed operation is not reported."""
    if not result:
        raise RuntimeError(f"expected {description} to be true, got {result!r}")


def require_count(actual: int, expected: int, description: str) -> None:
    if actual != expected:
        raise RuntimeError(f"expected {expected} {description}, got {actual}")


@contextmanager
def run_server(*arguments: object) -> Iterator[dict[str, str]]:
    """Run a `vera` server command, and yield the JSON object that it prints at start-up."""
    command = [VERA_EXECUTABLE, *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            lines = takewhile(lambda line: line.rstrip() != b"}", process.stdout)
            yield json.loads(b"".join(lines) + b"}")
        finally:
            process.terminate()


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


class BenchmarkContext:
    """The options of one benchmark run, and the large log, which is built on first use."""

    def __init__(self, work_directory: Path, message_count: int, run_count: int) -> None:
        self.work_directory = work_directory
        self.message_count = message_count
        self.run_count = run_count

    def report_rate(self, label: str, measure_rate: Callable[[], float], target: str = "") -> None:
        """Print a row with the median result of `measure_rate`, per second and as a ratio to V.

        V is measured before and after each run, because the speed of a shared machine varies.
        """
        rates = []
        ratios = []
        baseline_before = measure_baseline_rate()
        for _ in range(self.run_count):
            rate = measure_rate()
            baseline_after = measure_baseline_rate()
            rates.append(rate)
            ratios.append(rate / ((baseline_before + baseline_after) / 2))
            baseline_before = baseline_after
        print_row(label, f"{median(rates):,.0f}/s = {median(ratios):.2f} V", target)

    def compute_median(self, measure: Callable[[], float]) -> float:
        """Return the median result of `run_count` calls to `measure`."""
        return median(measure() for _ in range(self.run_count))

    @contextmanager
    def create_temporary_directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.work_directory) as directory:
            yield Path(directory)

    def prepare_archive(self) -> Path:
        """Return the path of a file with `message_count` envelopes."""
        archive_path = self.work_directory / "archive.jsonl"
        if not archive_path.exists():
            workload.write_archive(self.message_count, archive_path)
        return archive_path

    def prepare_full_node(self) -> Path:
        """Return the directory of a node that stores the archive and allows half its senders."""
        directory = self.work_directory / "full"
        if not directory.exists():
            with Node(directory) as node, open(self.prepare_archive(), "rb") as archive:
                require_count(node.import_from(archive).rejected, 0, "rejected envelopes")
                for signer in workload.ALLOWED_SIGNERS:
                    node.allow(signer.key, Level.POSTER)
        return directory

    def start_full_relay(self) -> LocalRelay:
        """Start a relay whose log begins with the archive. Its log persists between calls."""
        directory = self.work_directory / "server"
        if not directory.exists():
            (directory / "relay").mkdir(parents=True)
            shutil.copy(self.prepare_archive(), directory / "relay" / "log.jsonl")
        return LocalRelay(directory, *UNLIMITED_RELAY_OPTIONS)
