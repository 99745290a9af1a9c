"""Nodes and two mirrored relays converge after any sequence of network partitions."""

import json
from collections import Counter
from contextlib import ExitStack
from enum import Enum, auto
from itertools import count

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from support.log_consistency import assert_no_problems, assert_outbox_drains, fetch_log_bodies
from support.polling import wait_until
from support.servers import InterceptingProxy
from vera import Node
from vera.audit import audit_relays

# Messages between ana and bob can be delivered only by mirroring between the relays.
RELAY_NAMES_BY_NODE = {"ana": ["east"], "bob": ["west"], "eve": ["east", "west"]}
# A route is the name of a client, and the name of the relay to which it connects.
NODE_ROUTES = [("ana", "east"), ("bob", "west"), ("eve", "east"), ("eve", "west")]
MIRROR_ROUTES = [("east", "west"), ("west", "east")]

node_names = st.sampled_from(list(RELAY_NAMES_BY_NODE))


class LinkState(Enum):
    UP = auto()
    DOWN = auto()
    DROP_WRITE_RESPONSES = auto()


class Link(InterceptingProxy):
    """The network connection of one route."""

    def __init__(self):
        super().__init__(None)
        self.state = LinkState.DOWN
        self.transform_response = self._filter_response

    def respond(self, request):
        if self.state is LinkState.DOWN:
            return None
        return super().respond(request)

    def _filter_response(self, request, response):
        if self.state is LinkState.DOWN:
            return None
        if self.state is LinkState.DROP_WRITE_RESPONSES and request.body:
            return None
        return response


def count_relay_bodies(relay):
    return Counter(fetch_log_bodies(relay))


def count_node_bodies(node):
    lines = (node.directory / "log.jsonl").read_bytes().splitlines()
    return Counter(json.loads(line)["body"] for line in lines)


def assert_only_unreachable_errors(sync_report):
    for result in sync_report.relay_results:
        if result.error:
            assert result.error.kind == "unreachable"


class Network:
    """The relays and links. All Hypothesis examples share them, because a relay starts slowly."""

    def __init__(self, start_relay, cleanup):
        self.links = {route: cleanup.enter_context(Link()) for route in MIRROR_ROUTES + NODE_ROUTES}
        self.relays = {}
        for name, upstream_name in MIRROR_ROUTES:
            upstream_url = self.links[name, upstream_name].url
            self.relays[name] = start_relay("--open", "--mirror", upstream_url, name=name)
        for (_, relay_name), link in self.links.items():
            link.relay = self.relays[relay_name]
        self.posted_bodies = Counter()

    def restore_links(self):
        for link in self.links.values():
            link.state = LinkState.UP

    def has_converged(self):
        relays = self.relays.values()
        return all(count_relay_bodies(relay) == self.posted_bodies for relay in relays)


class PartitionMachine(RuleBasedStateMachine):
    def __init__(self, network, directory):
        super().__init__()
        self.network = network
        self.exit_stack = ExitStack()
        self.nodes = {
            name: self.exit_stack.enter_context(Node(directory / name))
            for name in RELAY_NAMES_BY_NODE
        }
        self.published_bodies = set()
        network.restore_links()
        for node_name, relay_name in NODE_ROUTES:
            url = network.links[node_name, relay_name].url
            assert self.nodes[node_name].join(url, also=True).error is None

    def get_link_states(self, node_name):
        """Return the state of the node's link to each of its relays, by relay name."""
        return {
            relay_name: self.network.links[node_name, relay_name].state
            for relay_name in RELAY_NAMES_BY_NODE[node_name]
        }

    @rule(route=st.sampled_from(NODE_ROUTES), state=st.sampled_from(LinkState))
    def set_node_link(self, route, state):
        self.network.links[route].state = state

    @rule(states=st.lists(st.sampled_from([LinkState.DOWN, LinkState.UP]), min_size=2, max_size=2))
    def set_mirror_links(self, states):
        for route, state in zip(MIRROR_ROUTES, states, strict=True):
            self.network.links[route].state = state

    @rule(author_names=st.lists(node_names, min_size=1, max_size=3))
    def post_messages(self, author_names):
        network = self.network
        for name in author_names:
            body = f"{name} {len(network.posted_bodies)}"
            network.posted_bodies[body] += 1
            result = self.nodes[name].post(body)
            link_states = set(self.get_link_states(name).values())
            assert result.published == (LinkState.UP in link_states)
            assert_only_unreachable_errors(result.sync)
            if result.published:
                self.published_bodies.add(body)

    @rule(name=node_names)
    def sync_node(self, name):
        reachable_relays = [
            self.network.relays[relay_name]
            for relay_name, state in self.get_link_states(name).items()
            if state is not LinkState.DOWN
        ]
        available_bodies = set()
        for relay in reachable_relays:
            available_bodies.update(fetch_log_bodies(relay))
        report = self.nodes[name].sync()
        assert_only_unreachable_errors(report)
        assert report.pulled == bool(reachable_relays)
        assert available_bodies <= set(count_node_bodies(self.nodes[name]))

    @invariant()
    def check_published_posts_are_stored_once(self):
        relays = self.network.relays
        # The union of two counters has the larger count of each body.
        body_counts = count_relay_bodies(relays["east"]) | count_relay_bodies(relays["west"])
        assert self.published_bodies <= set(body_counts)
        assert body_counts <= self.network.posted_bodies

    def teardown(self):
        with self.exit_stack:
            self.network.restore_links()
            for node in self.nodes.values():
                assert_outbox_drains(node)
            wait_until(self.network.has_converged)
            for node in self.nodes.values():
                assert node.sync().error is None
                assert count_node_bodies(node) == self.network.posted_bodies
                assert_no_problems(node.verify())


def run_fixed_example(machine):
    """Post in every link state during a partition. A few random examples may omit a state."""
    machine.set_mirror_links([LinkState.DOWN, LinkState.DOWN])
    for state in LinkState:
        machine.set_node_link(("ana", "east"), state)
        machine.set_node_link(("eve", "west"), state)
        machine.post_messages(list(RELAY_NAMES_BY_NODE))
        machine.sync_node("ana")
        machine.check_published_posts_are_stored_once()
    machine.teardown()


@pytest.mark.slow
def test_logs_converge_after_partitions(start_relay, cleanup, tmp_path):
    network = Network(start_relay, cleanup)
    run_fixed_example(PartitionMachine(network, tmp_path / "fixed_example"))
    example_numbers = count()
    run_state_machine_as_test(
        lambda: PartitionMachine(network, tmp_path / f"example{next(example_numbers)}"),
        # Shrinking is disabled, because process timing makes an example nondeterministic.
        settings=settings(max_examples=6, stateful_step_count=25, phases=[Phase.generate]),
    )
    relay_urls = [relay.url for relay in network.relays.values()]
    assert_no_problems(audit_relays(*relay_urls).report)
