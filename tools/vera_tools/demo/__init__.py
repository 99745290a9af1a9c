"""`vera demo`: real relays and nodes. Each outcome is checked before it is printed."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from vera import Node
from vera_tools.demo import council, gate, messages
from vera_tools.demo.output import DemoOutput
from vera_tools.local_relay import LocalRelay

# It receives the root of a private relay, and a path at which to create files.
type DemoStep = Callable[[DemoOutput, Node, Path], None]


def run_demo(print_line: Callable[[str], None], first_step: DemoStep | None = None) -> list[str]:
    """Print each step with `print_line`, and return the steps' titles. Raise if a check fails."""
    output = DemoOutput(print_line)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vera-demo-")))

        def open_node(name: str) -> Node:
            return stack.enter_context(Node(directory / name))

        private_relay = stack.enter_context(LocalRelay(directory / "team", "--private", quiet=True))
        if first_step:
            first_step(output, open_node("team"), directory / "home")

        output.start_step("A relay starts, and three agents join it")
        relay = stack.enter_context(LocalRelay(directory / "server", "--open", quiet=True))
        output.print_text(f"The relay is at {relay.url}, and each agent pins its key.")
        planner = open_node("planner")
        builder = open_node("builder")
        untrusted_node = open_node("stranger")
        for node in (planner, builder, untrusted_node):
            join_result = node.join(relay.url)
            output.print_outcome(f"{node.directory.name:<9} {node.key}", join_result.error is None)

        messages.show_held_message(output, planner, builder)
        messages.show_prompt_injection(output, untrusted_node, builder)
        messages.show_local_tampering(output, builder)
        messages.show_relay_tampering(output, relay, open_node("newcomer"))

        messages.show_private_relay(output, private_relay, open_node)
        members = {name: open_node(name) for name in council.MEMBER_DOMAINS}
        council_id = council.show_council_vote(output, members)
        gate.show_gated_call(output, council_id, members)
    print_line(
        "\nThe relay is stopped and the temporary directory is deleted. Next: `vera --help`."
    )
    return output.step_titles
