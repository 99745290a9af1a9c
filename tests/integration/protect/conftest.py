import shutil

import pytest

from support.protection import Machine, create_council
from support.relay_processes import run_shared_relay
from vera import Node


@pytest.fixture(scope="session")
def shared_admin(request, tmp_path_factory):
    with (
        run_shared_relay(request, tmp_path_factory, "--private") as relay,
        Node(relay.directory) as admin,
    ):
        admin.join(relay.url)
        create_council(admin)
        yield admin


@pytest.fixture
def machine(shared_admin, tmp_path):
    """The agents' keys outlive a test, because admitting one is the slow step."""
    yield Machine(tmp_path / "machine", shared_admin)
    shutil.rmtree(shared_admin.directory / "protections", ignore_errors=True)
    (shared_admin.directory / "policy.toml").unlink(missing_ok=True)
