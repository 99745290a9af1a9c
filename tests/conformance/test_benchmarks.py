"""Each benchmark runs on a minimal workload and prints its rows. No duration is asserted."""

import shutil

import pytest

from bench import (
    activity,
    approvals,
    attachments,
    councils,
    erasure,
    gate_scaling,
    harness,
    hook,
    http_load,
    interfaces,
    latency,
    leases,
    mcp_proxy,
    member_scaling,
    permits,
    postgres,
    relays,
    speed,
    workload,
)
from support.requirements import require_dependency

pytestmark = pytest.mark.slow

MINIMAL_SETTINGS = {
    councils: {"LARGE_COUNCIL_SIZE": 5, "SMALL_COUNCIL_REPEAT_COUNT": 1},
    gate_scaling: {"LIVE_PROPOSAL_COUNT": 2, "CAPABILITY_COUNT": 2, "CALL_COUNT": 1},
    harness: {"BASELINE_VERIFICATION_COUNT": 10},
    hook: {"CALL_COUNT": 1, "PEER_PROGRAM": "not-installed"},
    http_load: {"FAN_OUT_POLL_DELAY_SECONDS": 0},
    interfaces: {
        "CALL_REPEAT_COUNT": 1,
        "SLOW_OPERATION_REPEAT_COUNT": 1,
        "PAGE_REPEAT_COUNT": 1,
        "WAKE_UP_REPEAT_COUNT": 1,
        "ECHO_REPEAT_COUNT": 1,
    },
    attachments: {"SIZE_MIB": 1},
    activity: {"APPROVED_CALL_COUNT": 1, "RECORDED_CALL_COUNT": 1},
    approvals: {"CALL_COUNT": 1},
    mcp_proxy: {"CALL_COUNT": 2, "MEMORY_CALL_COUNT": 2},
    erasure: {"ERASURE_COUNT": 1},
    latency: {"VOTE_COUNT": 1, "COMMAND_REPEAT_COUNT": 1, "MESSAGE_COUNT": 1},
    leases: {"CALL_COUNT": 1, "HISTORY_LEASE_COUNT": 2},
    member_scaling: {"GRANT_COUNT": 2, "EXPIRED_KEY_COUNT": 2, "REPEAT_COUNT": 1},
    permits: {"PERMIT_COUNT": 3},
    relays: {
        "UNBATCHED_CHAIN_LENGTH": 2,
        "BATCHED_CHAIN_LENGTH": 2,
        "BATCH_SIZE": 2,
        "READER_COUNT": 3,
        "STALLED_READER_COUNT": 1,
        "FAN_OUT_POST_COUNT": 1,
        "OTHER_WORKLOADS": [
            variant._replace(connection_count=1, envelopes_per_connection=2)
            for variant in relays.OTHER_WORKLOADS
        ],
    },
    workload: {"CACHE_GROWTH_PER_SENDER": 1},
}
EXPECTED_ROW_COUNTS = {
    "acks": 5 if postgres.LocalPostgres.find_program_directory() else 3,
    "nostr": 4,
    "intake": 2,
    "checks": 2,
    "feed": 1,
    "memory": 1,
    "readers": 1,
    "permits": 1,
    "councils": 4,
    "gate-scaling": 6,
    "policy": 4,
    "unusual": 11,
    "hook": 4,
    "mcp-proxy": 5,
    "activity": 7,
    "approvals": 3,
    "attachments": 7,
    "erasure": 2,
    "deciding-vote": 1,
    "start-up": 3,
    "leases": 4,
    "member-scaling": 11,
    "interfaces": 41,
}
NON_RESULT_ROW_PREFIXES = ("| Work |", "| Milliseconds, median |", "| Milliseconds of CPU |")


@pytest.fixture
def minimal_workload(monkeypatch, tmp_path):
    for module, settings in MINIMAL_SETTINGS.items():
        for name, value in settings.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(workload.platformdirs, "user_cache_path", lambda *_, **__: tmp_path)
    # The fan-out benchmark would lower the file descriptor limit of the test process.
    monkeypatch.setattr(http_load.resource, "setrlimit", lambda *_: None)


@pytest.mark.usefixtures("minimal_workload")
@pytest.mark.parametrize("benchmark_name", speed.BENCHMARKS)
def test_benchmark_prints_all_its_rows(benchmark_name, capsys):
    if benchmark_name == "nostr":
        pytest.importorskip("nostr_sdk", reason="the `bench` extra is not installed")
    if benchmark_name == "approvals":
        require_dependency(shutil.which("chromium"), "Chromium")
    speed.main(["--messages", "64", "--runs", "1", "--only", benchmark_name])
    lines = capsys.readouterr().out.splitlines()
    table_rows = [line for line in lines if line.startswith("| ")]
    result_rows = [row for row in table_rows if not row.startswith(NON_RESULT_ROW_PREFIXES)]
    assert len(result_rows) == EXPECTED_ROW_COUNTS[benchmark_name]
