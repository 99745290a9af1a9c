"""A private relay and its members work when one clock is offset by ten minutes."""

import json

import pytest

from support.faults import WRONG_CLOCK, inject_child_fault
from support.peers import list_bodies, send_request
from vera.system.clock import get_time_ms

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("offset_minutes", [-10, 10])]


def compute_offset_minutes(timestamp_ms):
    return round((timestamp_ms - get_time_ms()) / 60_000)


def test_node_with_clock_offset_exchanges_messages(team, cli, tmp_path, offset_minutes):
    invite_link = team.root.members.invite().link.text()
    member = cli("member")
    team.root.post("hello")
    with inject_child_fault(WRONG_CLOCK.format(minutes=offset_minutes), tmp_path):
        member("join", "--url", invite_link)
        assert member("post", "response")["published"]
        assert "hello" in member.run_text("inbox").stdout
    assert list_bodies(team.root.inbox()) == [{"text": "response"}]
    last_line = team.relay.log.read_bytes().splitlines()[-1]
    assert compute_offset_minutes(json.loads(last_line)["ts"]) == offset_minutes


def test_relay_with_clock_offset_serves_members(start_relay, node, tmp_path, offset_minutes):
    with inject_child_fault(WRONG_CLOCK.format(minutes=offset_minutes), tmp_path):
        relay = start_relay("--private")
    discovery = send_request(relay, "/.well-known/agent-commons.json").json
    assert compute_offset_minutes(discovery["issuedAt"]) == offset_minutes
    root = node("server")
    member = node("member")
    assert member.join(root.members.invite().link.text()).error is None
    assert member.post("hello").published
    assert list_bodies(root.inbox()) == ["hello"]
