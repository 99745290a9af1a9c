"""A council with its gate, and the console of its member `ana`. Each module gets its own."""

import pytest

from support.commons_scenario import open_scenario
from support.console_client import open_console
from support.councils import LiveCouncil
from support.gates import GateHarness


@pytest.fixture(scope="module")
def council(tmp_path_factory):
    with open_scenario(tmp_path_factory, "--open") as scenario:
        yield LiveCouncil(scenario.relay, scenario.open_node)


@pytest.fixture(scope="module")
def console(council):
    with open_console(council.ana) as console:
        yield console


@pytest.fixture(scope="module")
def gate(council):
    return GateHarness(council)
