"""The cost of recording a call, the bytes that it adds to the log, and a query for one day."""

import random
import time
from collections.abc import Iterator
from itertools import batched

from bench.harness import (
    UNLIMITED_RELAY_OPTIONS,
    BenchmarkContext,
    measure_command,
    measure_median_ms,
    print_row,
    require_count,
    require_true,
)
from vera import AwaitingAssent, Node, guarded, limits
from vera.activity.batches import build_batch_drafts
from vera.activity.entries import Entry
from vera.policy.config import GateConfig
from vera.policy.model import Allow
from vera.system.clock import get_time_ms
from vera.text.formatting import format_timestamp
from vera_tools.local_relay import LocalRelay

CALLS_PER_MESSAGE = 10  # The default `--messages` gives 1,000,000 calls.
DAY_COUNT = 30
CALLS_PER_BATCH = 50
APPROVED_CALL_COUNT = 100
RECORDED_CALL_COUNT = 1_000
_CHARTER = """name = "bench"
proposers = ["{gate}"]
[members]
voter = {{ key = "{voter}", domain = "staff" }}
[rules.deploy]
approvals = 1
"""


def benchmark_activity(context: BenchmarkContext) -> None:
    home = context.work_directory / "activity"
    call_count = context.message_count * CALLS_PER_MESSAGE
    with (
        LocalRelay(home / "relay", *UNLIMITED_RELAY_OPTIONS) as relay,
        Node(home / "voter") as voter,
        Node(home / "gate") as gate,
    ):
        voter.join(relay.url)
        gate.join(relay.url)
        council_id = voter.councils.create(_CHARTER.format(gate=gate.key, voter=voter.key)).council
        start_ms = get_time_ms()
        _run_approved_calls(gate, voter, council_id)
        approved_period = ("--since", str(start_ms), "--decision", "approved")

        log_path = gate.directory / "log.jsonl"
        initial_bytes = log_path.stat().st_size
        first_ms = (start_ms // limits.DAY_MS - DAY_COUNT) * limits.DAY_MS
        charter_digest = gate.councils.find_council(council_id).charter.digest
        drafts = (
            draft
            for entries in batched(
                _build_entries(call_count, first_ms), CALLS_PER_BATCH, strict=False
            )
            for draft in build_batch_drafts(
                gate.identity.signer, council_id, charter_digest, entries
            )
        )
        for draft_group in batched(drafts, limits.MAX_ARCHIVE_REQUEST_ENVELOPES, strict=False):
            gate.sync_service.publish_drafts(draft_group)
        bytes_per_call = (log_path.stat().st_size - initial_bytes) / call_count
        print_row(
            f"Log bytes for a call, in batches of {CALLS_PER_BATCH}", f"{bytes_per_call:.0f}", ""
        )

        voter.sync()
        day = format_timestamp(first_ms).partition("T")[0]
        day_period = ("--since", day, "--until", day)
        day_call_count = len(range(0, call_count, DAY_COUNT))
        label = f"`vera activity`, one day of {day_call_count:,} among {call_count:,} calls"
        for description, options in (
            (f"{label}, first query after the sync", day_period),
            ("The same with --json", (*day_period, "--json")),
            ("The same with --format csv", (*day_period, "--format", "csv")),
            (f"{APPROVED_CALL_COUNT} approved calls, with --json", (*approved_period, "--json")),
        ):
            usage = measure_command(voter.directory, "activity", *options)
            print_row(description, f"{usage.seconds:.2f} s, {usage.peak_megabytes:.0f} MB", "1 s")

        start_cpu_seconds = time.process_time()
        report = voter.activity.list_calls(since=day, until=day)
        cpu_seconds = time.process_time() - start_cpu_seconds
        require_count(len(report.calls), day_call_count, "calls")
        require_true(report.is_complete, "report.is_complete")
        print_row("`list_calls` for that day", f"{cpu_seconds:.2f} s of CPU", "1 s")
        _report_recording_time(gate, council_id)


def _run_approved_calls(gate: Node, voter: Node, council_id: str) -> None:
    @guarded(gate, council=council_id, rule="deploy", wait_seconds=0, name="restart")
    def restart_service(index: int) -> None:
        pass

    for index in range(APPROVED_CALL_COUNT):
        try:
            restart_service(index)
        except AwaitingAssent as pending:
            voter.vote(pending.proposal or "", "yes")
        restart_service(index)
    gate.activity.publish_spool()


def _build_entries(call_count: int, first_ms: int) -> Iterator[Entry]:
    generator = random.Random(0)
    for index in range(call_count):
        path = f"src/{generator.randbytes(4).hex()}/test_{generator.randbytes(6).hex()}.py"
        yield {
            "id": generator.randbytes(8).hex(),
            "ts": first_ms + index * DAY_COUNT * limits.DAY_MS // call_count,
            "tool": "shell",
            "arguments": {"command": f"pytest -q {path} | tail -{index % 100}"},
            "policy": "allow",
            "cwd": "/home/agent/project",
            "outcome": "succeeded",
        }


def _report_recording_time(gate: Node, council_id: str) -> None:
    config = GateConfig(council_id, {})
    arguments = {"command": "git status --short && npm test -- --watch=false | tail -20"}

    def record_call() -> None:
        record = gate.activity.recorder.record_call(config, "shell", arguments, Allow(None))
        record.save_outcome("succeeded")

    duration_ms = measure_median_ms(record_call, RECORDED_CALL_COUNT)
    print_row("Recording a call and its outcome", f"{duration_ms:.3f} ms", "")
