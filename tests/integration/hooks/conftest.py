import pytest

from support.hooks import HookHarness


@pytest.fixture
def offline_hook(tmp_path, node):
    """The hook of an agent that has joined no relay, in a path too long for a socket's address."""
    with HookHarness(tmp_path, node(f"it's {'long' * 30}").directory) as harness:
        yield harness


@pytest.fixture
def hook(tmp_path, ops):
    with HookHarness(tmp_path, ops.gate.directory, ops.id) as harness:
        yield harness
