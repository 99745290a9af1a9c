"""Relays and nodes that several tests share, for module-scoped and class-scoped fixtures."""

from contextlib import ExitStack, contextmanager

import pytest

from vera import Level, Node, Refused
from vera_tools.local_relay import LocalRelay


class CommonsScenario:
    """One relay, and `root`, the node in the relay's directory."""

    def __init__(self, directory, cleanup, relay_options):
        self.directory = directory
        self.cleanup = cleanup
        self.relay = cleanup.enter_context(LocalRelay(directory / "server", *relay_options))
        self.root = self.open_node("server")

    def open_node(self, name):
        return self.cleanup.enter_context(Node(self.directory / name))

    def add_member(self, name):
        member = self.open_node(name)
        assert member.join(self.root.members.invite().link.text()).error is None
        return member


@contextmanager
def open_scenario(tmp_path_factory, *relay_options):
    directory = tmp_path_factory.mktemp("scenario")
    with ExitStack() as cleanup:
        yield CommonsScenario(directory, cleanup, relay_options)


def grant_level(admin, key, level=Level.POSTER, expires_at_ms=None):
    plan = admin.members.plan_grant(key, level, expires_at_ms)
    assert admin.members.apply_change(plan).published


def revoke_key(admin, key):
    assert admin.members.apply_change(admin.members.plan_revoke(key)).published


def connect_peers(relay_url, first_node, second_node):
    """Join both nodes to the relay, and allow each on the other under its directory's name."""
    for node, peer in ((first_node, second_node), (second_node, first_node)):
        node.join(relay_url)
        node.allow(peer.key, Level.POSTER, peer.directory.name)


def can_read_log(relay, node):
    with node.sync_service.open_connection(relay.url) as connection:
        return connection.send_get("/log?from=0&limit=1").status == 200


def can_post(node):
    return node.post("probe").published


def catch_refusal_kind(function, *arguments):
    with pytest.raises(Refused) as exception_info:
        function(*arguments)
    return exception_info.value.kind
