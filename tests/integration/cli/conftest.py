import os

import pytest

from support.cli import InProcessCli
from support.councils import LiveCouncil
from vera_tools.local_relay import LocalRelay


@pytest.fixture
def vera(tmp_path):
    """A function that returns an `InProcessCli` for the node with a given name."""
    return lambda name="node": InProcessCli(tmp_path / name)


@pytest.fixture(scope="package")
def shared_relay(tmp_path_factory):
    """An open relay for tests that do not stop it, and that ignore other tests' messages."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("VERA_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        relay = LocalRelay(tmp_path_factory.mktemp("relay"), "--open", "--rate-limit", "0")
    with relay:
        yield relay


@pytest.fixture
def council(shared_relay, node):
    return LiveCouncil(shared_relay, node)


@pytest.fixture
def passphrase_file(tmp_path):
    path = tmp_path / "passphrase"
    path.write_text("correct horse\n")
    return path
