"""The time to acquire a lease through MCP, before and after a long history of leases."""

import asyncio
import time
from pathlib import Path
from statistics import median

from mcp import Client, StdioServerParameters

from bench.harness import (
    VERA_EXECUTABLE,
    BenchmarkContext,
    measure_seconds,
    print_row,
    require_true,
)
from vera import Node
from vera_tools.local_relay import LocalRelay

CALL_COUNT = 100
HISTORY_LEASE_COUNT = 2_000
_HELD_LEASE_COUNT = 20


def benchmark_leases(context: BenchmarkContext) -> None:
    directory = context.work_directory / "leases"
    with (
        LocalRelay(directory / "relay", "--rate-limit", "0") as relay,
        Node(relay.directory) as root,
        Node(directory / "agent") as agent,
    ):
        agent.join(root.members.invite().link.text())
        for index in range(_HELD_LEASE_COUNT):
            root.leases.acquire(f"package-{index}/**", ttl=3600)
        for history_count in (0, HISTORY_LEASE_COUNT):
            for _ in range(history_count):
                agent.leases.acquire("task:history")
                agent.leases.release("task:history")
            history = f"after {history_count:,} leases"
            acquire_ms = asyncio.run(_measure_acquire_ms(agent.directory))
            print_row(f"MCP `lease` acquire, {history}", f"{acquire_ms:.1f} ms", "10 ms")
            with Node(agent.directory) as new_node:
                seconds = measure_seconds(new_node.leases.list_known_leases)
            print_row(f"First read of the leases, {history}", f"{1000 * seconds:.1f} ms", "")


async def _measure_acquire_ms(node_directory: Path) -> float:
    arguments = ["mcp", "--dir", str(node_directory)]
    resource = {"resource": "src/**/*.py"}
    durations = []
    async with Client(StdioServerParameters(command=VERA_EXECUTABLE, args=arguments)) as client:
        for _ in range(CALL_COUNT):
            start_time = time.perf_counter()
            result = await client.call_tool("lease", {"action": "acquire", **resource})
            durations.append(time.perf_counter() - start_time)
            require_true(not result.is_error, "a granted lease")
            await client.call_tool("lease", {"action": "release", **resource})
    return 1000 * median(durations)
