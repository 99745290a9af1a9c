"""A relay and a council of one member, in a temporary directory, for the framework examples."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from vera import Node
from vera_tools.local_relay import LocalRelay

CHARTER_TEMPLATE = """
name = "ops"
proposers = ["{gate_key}"]

[members]
reviewer = {{ key = "{reviewer_key}", domain = "agent" }}

[rules.deploy]
threshold = "1/1"
"""


@dataclass
class LocalCouncil:
    id: str
    gate: Node
    reviewer: Node

    def approve_proposals(self) -> None:
        """Vote yes on each open proposal. In production, members vote from their own machines."""
        for decision in self.reviewer.proposals():
            print("approving:", self.reviewer.councils.action(decision)["value"]["arguments"])
            self.reviewer.vote(decision.proposal.digest, "yes")


@contextmanager
def start_council() -> Iterator[LocalCouncil]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(LocalRelay(directory / "reviewer", "--private"))
        reviewer = stack.enter_context(Node(directory / "reviewer"))
        gate = stack.enter_context(Node(directory / "gate"))
        gate.join(reviewer.members.invite().link.text())
        charter = CHARTER_TEMPLATE.format(gate_key=gate.key, reviewer_key=reviewer.key)
        yield LocalCouncil(reviewer.councils.create(charter).council, gate, reviewer)
