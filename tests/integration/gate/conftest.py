from contextlib import ExitStack

import pytest

from support.councils import LiveCouncil
from support.gates import GateHarness
from support.scripted_gate import ScriptedGate
from vera import Node
from vera_tools.local_relay import LocalRelay


@pytest.fixture(scope="module")
def shared_ops(tmp_path_factory):
    """One council for a module. A test that stops the relay or forks a chain must use `ops`."""
    directory = tmp_path_factory.mktemp("council")
    with ExitStack() as stack:
        relay = stack.enter_context(LocalRelay(directory / "server", "--open"))
        yield LiveCouncil(relay, lambda name: stack.enter_context(Node(directory / name)))


@pytest.fixture
def open_gate(shared_ops, request, cleanup):
    """Opens gates with an upstream unique to this test, so other tests' approvals are invalid."""

    def open_harness(**settings):
        defaults = {"upstream": {"test": request.node.name}, "max_pending": 100}
        harness = GateHarness(shared_ops, **(defaults | settings))
        cleanup.enter_context(harness.service)
        return harness

    return open_harness


@pytest.fixture
def gate(open_gate):
    return open_gate()


@pytest.fixture
def proxy(ops, tmp_path, cleanup):
    return ScriptedGate(ops, tmp_path, cleanup)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working directory of a guarded command. Its script only prints a line."""
    directory = tmp_path / "workspace"
    (directory / "charts" / "web").mkdir(parents=True)
    (directory / "charts" / "web" / "values.yaml").write_text("replicas: 1\n")
    (directory / "deploy.sh").write_text("echo original\n")
    monkeypatch.chdir(directory)
    return directory
