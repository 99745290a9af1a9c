"""A running team console, and clients for it. Each module gets its own."""

import pytest

from support.commons_scenario import open_scenario
from support.team_console import ADDRESSES, TeamClient, ViewedCouncil, open_team_console


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with open_scenario(tmp_path_factory, "--open") as scenario:
        council = scenario.council = ViewedCouncil(scenario.relay, scenario.open_node)
        scenario.phone = council.add_passkey_member("phone-owner")
        scenario.other_council_id = council.create_council("finance")
        server = open_team_console(council.server, trusted_proxies=frozenset({"127.0.0.1"}))
        scenario.listen_url = scenario.cleanup.enter_context(server)
        yield scenario


@pytest.fixture
def council(scenario):
    return scenario.council


@pytest.fixture
def visitor(scenario):
    return TeamClient(scenario.listen_url, address=next(ADDRESSES))


@pytest.fixture
def member(scenario):
    client = TeamClient(scenario.listen_url, address=next(ADDRESSES))
    client.sign_in(scenario.phone)
    return client
