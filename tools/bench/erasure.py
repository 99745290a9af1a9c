"""The time to erase one message, in an empty log and in the large log."""

from statistics import median

from bench.harness import (
    UNLIMITED_RELAY_OPTIONS,
    BenchmarkContext,
    measure_seconds,
    print_row,
    require_true,
)
from vera import Node
from vera_tools.local_relay import LocalRelay

ERASURE_COUNT = 15


def benchmark_erasure(context: BenchmarkContext) -> None:
    """Each erasure covers the node, its search index, the relay and the check of the relay."""
    with context.create_temporary_directory() as directory:
        with (
            LocalRelay(directory / "server", *UNLIMITED_RELAY_OPTIONS) as relay,
            Node(directory / "small") as node,
        ):
            print_row("Erase a message, empty log", _measure_erasures(node, relay), "")
        with context.start_full_relay() as relay, Node(directory / "large") as node:
            print_row("Erase a message, large log", _measure_erasures(node, relay), "the same")


def _measure_erasures(node: Node, relay: LocalRelay) -> str:
    node.join(relay.url)

    def measure_erasure() -> float:
        message_id = node.post("a pasted secret").id
        node.search("secret")
        return measure_seconds(
            lambda: require_true(node.erase(message_id).error is None, "erase().error is None")
        )

    return f"{1000 * median(measure_erasure() for _ in range(ERASURE_COUNT)):.0f} ms"
