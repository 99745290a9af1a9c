import os
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import settings

from bench.postgres import LocalPostgres
from support import requirements
from support.cli import Cli
from support.councils import LiveCouncil
from support.paths import REPOSITORY_DIRECTORY
from support.requirements import require_dependency
from vera import Node
from vera_tools.hooks.command import stop_daemon
from vera_tools.local_relay import LocalRelay

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--store", choices=("embedded", "postgres"), default="embedded")
    parser.addoption(
        "--require-dependencies",
        action="store_true",
        help="fail, and do not skip, a test whose program or vectors are missing",
    )


def pytest_configure(config):
    requirements.is_skipping_allowed = not config.getoption("require_dependencies")


def pytest_collection_modifyitems(config, items):
    if config.getoption("store") == "postgres":
        items[:] = [item for item in items if "start_relay" in item.fixturenames]


@pytest.fixture(scope="session")
def postgres():
    require_dependency(LocalPostgres.find_program_directory(), "PostgreSQL")
    with LocalPostgres() as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Isolate all tests and fixtures from the user's node directory and proxy settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith("VERA_"):
                patch.delenv(name)
        patch.setenv("VERA_DIR", str(tmp_path_factory.mktemp("default")))
        # Child processes do not inherit pytest's warning filter.
        patch.setenv("PYTHONWARNINGS", "error::DeprecationWarning")
        # Locking a key takes nearly a second. The tests of locking remove this variable.
        patch.setenv("VERA_ALLOW_UNLOCKED", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def hook_daemon_cleanup(tmp_path_factory):
    """Stop each daemon that a hook has started in a test's directory."""
    yield
    for socket_path in list(tmp_path_factory.getbasetemp().rglob("hook.sock")):
        stop_daemon(socket_path.parent)


@pytest.fixture(autouse=True)
def default_node_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VERA_DIR", str(tmp_path / "default"))


@pytest.fixture(scope="session")
def vectors():
    """Other projects' conformance data, which is not part of this repository."""
    directory = REPOSITORY_DIRECTORY.parent / "shared" / "vectors"
    require_dependency(directory.is_dir(), f"the directory of test vectors, {directory},")
    return directory


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def node(tmp_path, cleanup):
    """A function that opens the node with a given name."""
    return lambda name="node": cleanup.enter_context(Node(tmp_path / name))


@pytest.fixture
def start_relay(request, tmp_path, cleanup):
    uses_postgres = request.config.getoption("store") == "postgres"
    if uses_postgres and request.node.get_closest_marker("embedded"):
        pytest.skip("the test uses the embedded store's files")
    get_database_url = cache(lambda name: request.getfixturevalue("postgres").create_database())

    def start_local_relay(*options, name="server"):
        if uses_postgres and "--database" not in options:
            options += ("--database", get_database_url(name))
        return cleanup.enter_context(LocalRelay(tmp_path / name, *options))

    return start_local_relay


@pytest.fixture
def relay(start_relay):
    return start_relay("--open")


@pytest.fixture
def cli(tmp_path):
    """A function that returns a `Cli` for the node with a given name."""
    return lambda name="node": Cli(tmp_path / name)


@pytest.fixture
def team(start_relay, node):
    """A private relay and the node that has its root key."""

    class Team:
        relay = start_relay("--private")
        root = node("server")

        def add_member(self, name):
            member = node(name)
            assert member.join(self.root.members.invite().link.text()).error is None
            return member

    return Team()


@pytest.fixture
def ops(relay, node):
    return LiveCouncil(relay, node)
