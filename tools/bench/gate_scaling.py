"""The CPU time of a gate call with many live proposals or many standing capabilities."""

import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench.harness import UNLIMITED_RELAY_OPTIONS, BenchmarkContext, print_row
from vera import AwaitingAssent, Node
from vera.gate.service import Gate
from vera.policy.config import GateConfig
from vera_tools.local_relay import LocalRelay

LIVE_PROPOSAL_COUNT = 5_000
CAPABILITY_COUNT = 300
CALL_COUNT = 30

_CHARTER = """
name = "bench"
[members]
gate = { key = "you", domain = "ops" }
[rules.r]
approvals = 1
"""


class _Workload:
    """A gate that is also its council's only member. Capability N covers `{"service": N}`."""

    def __init__(
        self, stack: ExitStack, directory: Path, proposal_count: int, capability_count: int
    ) -> None:
        relay = stack.enter_context(
            LocalRelay(directory / "relay", "--open", *UNLIMITED_RELAY_OPTIONS)
        )
        self.node = stack.enter_context(Node(directory / "gate"))
        self.node.join(relay.url)
        council_id = self.node.councils.create(_CHARTER).council
        self.config = GateConfig(council_id, {"tool": "r"}, 0)
        self.gate = stack.enter_context(self.node.open_gate(self.config, {}))
        for index in range(proposal_count):
            self.node.councils.propose_action(council_id, "r", "t", index, private=True, push=False)
        for index in range(capability_count):
            posted = self.node.capabilities.propose_capability(
                council_id,
                "r",
                gate=self.node.key,
                bundle=self.gate.store.bundle,
                holder=self.node.key,
                tool="tool",
                arguments={"service": {"equals": index}},
                uses=10_000,
                lifetime_ms=10**8,
            )
            self.node.vote(posted.digest, "yes")
        self.node.sync()
        self.gate.mint_capabilities()

    def measure_call_ms(self, service: int, *, reopen: bool) -> float:
        """With `reopen`, the call starts with empty caches, as each `vera run` does."""
        try:
            self.gate.authorize_call("tool", {"service": service})
        except AwaitingAssent as pending:
            self.node.vote(pending.proposal or "", "yes")
        start_time = time.process_time()
        if reopen:
            with Node(self.node.directory) as node, node.open_gate(self.config, {}) as gate:
                _execute_call(gate, service)
        else:
            _execute_call(self.gate, service)
        return 1000 * (time.process_time() - start_time)

    def measure_count_ms(self) -> float:
        """Time the count that `vera hook` reports, after one new proposal."""
        self.node.councils.propose_action(self.config.council, "r", "t", push=False)
        start_time = time.process_time()
        self.node.count_waiting()
        return 1000 * (time.process_time() - start_time)


def benchmark_gate_scaling(context: BenchmarkContext) -> None:
    with ExitStack() as stack:
        directory = stack.enter_context(context.create_temporary_directory())
        baseline = _Workload(stack, directory / "baseline", 0, 1)
        workloads = {
            f"{LIVE_PROPOSAL_COUNT:,} live proposals": _Workload(
                stack, directory / "proposals", LIVE_PROPOSAL_COUNT, 1
            ),
            f"{CAPABILITY_COUNT:,} capabilities": _Workload(
                stack, directory / "capabilities", 0, CAPABILITY_COUNT
            ),
        }
        for label, workload in workloads.items():
            count_ratio = median(
                workload.measure_count_ms() / baseline.measure_count_ms() for _ in range(CALL_COUNT)
            )
            print_row(f"CPU time of the waiting count with {label}", f"{count_ratio:.2f}x", "1.3x")
            for gate_label, reopen in (("a running gate", False), ("a newly opened gate", True)):
                ratios = [
                    _compare_workloads(workload, baseline, service, reopen=reopen)
                    for service in (-1, 0)
                ]
                result = (
                    f"{ratios[0]:.2f}x for an approved call, {ratios[1]:.2f}x for a covered one"
                )
                print_row(f"CPU time of {gate_label} with {label}", result, "1.3x")


def _compare_workloads(
    workload: _Workload, baseline: _Workload, service: int, *, reopen: bool
) -> float:
    """Return the ratio of the median call times. Calls alternate, so that load affects both."""
    durations_ms = []
    baseline_durations_ms = []
    for _ in range(CALL_COUNT):
        durations_ms.append(workload.measure_call_ms(service, reopen=reopen))
        baseline_durations_ms.append(baseline.measure_call_ms(service, reopen=reopen))
    return median(durations_ms) / median(baseline_durations_ms)


def _execute_call(gate: Gate, service: int) -> None:
    with gate.guard_call("tool", {"service": service}):
        pass
