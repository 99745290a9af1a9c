"""Builders and readers that the tests of syncing and of messages share."""

import json
import shutil
from unittest.mock import patch

from support.peers import send_request
from vera import Level
from vera.system.clock import get_time_ms


def join_peers(relay, *nodes):
    """Join each of `nodes` to `relay`, and allow the others under their directory names."""
    for member in nodes:
        assert member.join(relay.url).error is None
        for peer in nodes:
            if peer is not member:
                member.allow(peer.key, Level.POSTER, peer.directory.name)


def allow_senders(reader, *senders):
    for sender in senders:
        reader.allow(sender.key, Level.POSTER)
    return reader


def copy_node_directory(node, name):
    """Close `node`, and copy its directory to the sibling directory `name`."""
    node.close()
    shutil.copytree(node.directory, node.directory.with_name(name))


def post_backdated(node, body, age_ms):
    """Sign `body` with a timestamp `age_ms` in the past, without pushing it."""
    with patch("vera.sync.chain_tip.get_time_ms", lambda: get_time_ms() - age_ms):
        return node.post(body, push=False)


def fetch_relay_field(relay, name):
    """Return the field `name` of each envelope that `relay` serves."""
    lines = send_request(relay, "/log").body.splitlines()
    return [json.loads(line)[name] for line in lines]


def fetch_relay_bodies(relay):
    return fetch_relay_field(relay, "body")


def list_stub_bodies(stub_relay):
    return [envelope.fields["body"] for envelope in stub_relay.log]


def back_up_relay(relay):
    relay.stop()
    shutil.copytree(relay.directory / "relay", relay.directory / "backup")
    relay.start()


def restore_relay(relay):
    relay.stop()
    shutil.rmtree(relay.directory / "relay")
    (relay.directory / "backup").rename(relay.directory / "relay")
    relay.start()
