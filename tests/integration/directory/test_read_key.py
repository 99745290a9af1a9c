"""A locked node reads a private relay with a delegated key, which has no other privilege."""

import json
import os
from typing import NamedTuple

import pytest

from support.councils import build_charter_toml
from support.peers import list_bodies, send_request
from support.polling import wait_until
from support.servers import InterceptingProxy
from support.terminal import Terminal
from vera import Node, limits
from vera.directory.identity import Identity
from vera.directory.read_key import ReadKeyFile
from vera.errors import Refused
from vera.system.clock import get_time_ms
from vera.wire.authorization import HEADER, sign_delegated_read
from vera.wire.keys import Signer
from vera_tools.local_relay import LocalRelay

PASSPHRASE = "correct horse"


class SharedTeam(NamedTuple):
    relay: LocalRelay
    root: Node


@pytest.fixture(autouse=True)
def use_fast_key_derivation(monkeypatch):
    monkeypatch.setattr(limits, "DEFAULT_ARGON2_BYTES", 8 * limits.KIB)


@pytest.fixture(scope="module")
def shared_team(tmp_path_factory):
    """One private relay for the tests of the node. Tests of the relay use `team`."""
    directory = tmp_path_factory.mktemp("shared_team")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith("VERA_"):
                patch.delenv(name)
        patch.setenv("PYTHONWARNINGS", "error::DeprecationWarning")
        relay = LocalRelay(directory, "--private")
    with relay, Node(directory) as root:
        yield SharedTeam(relay, root)


@pytest.fixture
def member(shared_team, node):
    """A member of `shared_team` whose key is locked on disk, but still usable in this object."""
    return join_with_locked_key(node("member"), create_invite_link(shared_team))


@pytest.fixture
def team_member(team, node):
    """A member of `team` whose key is locked on disk, but still usable in this object."""
    return join_with_locked_key(node("member"), create_invite_link(team))


@pytest.fixture
def locked_identity(tmp_path):
    identity = Identity(tmp_path)
    identity.lock_key(PASSPHRASE)
    return identity


def create_invite_link(team):
    return team.root.members.invite().link.text()


def join_with_locked_key(node, invite_link):
    assert node.join(invite_link).error is None
    node.node_directory.identity.lock_key(PASSPHRASE)
    return node


def load_read_key(identity):
    return ReadKeyFile(identity.path.parent, identity.key).load_key()


def create_read_key(identity, age_ms):
    ReadKeyFile(identity.path.parent, identity.key).create_key(
        identity.signer, get_time_ms() - age_ms
    )


def sync_node(directory, passphrase=None):
    """Open the node in `directory`, sync it, and return the error or None."""
    with Node(directory, passphrase=lambda: passphrase) as node:
        return node.sync().error


def test_locked_node_syncs_without_a_prompt(team, team_member):
    team.root.post("news")
    with Node(team_member.directory, passphrase=lambda: pytest.fail("prompted")) as locked_node:
        assert list_bodies(locked_node.inbox()) == ["news"]


@pytest.mark.parametrize("passphrase", [None, PASSPHRASE])
def test_locked_node_reads_private_relay(member, passphrase):
    with Node(member.directory, passphrase=lambda: passphrase) as locked_node:
        assert locked_node.inbox().error is None


def test_locked_node_pushes_its_outbox(shared_team, member):
    member.post("queued", topic="outbox", push=False)
    assert sync_node(member.directory) is None
    assert list_bodies(shared_team.root.inbox(topic="outbox")) == ["queued"]


def test_locked_node_does_not_sign(member):
    with Node(member.directory) as locked_node, pytest.raises(Refused, match="locked"):
        locked_node.post("forged")


def test_locked_node_does_not_decrypt(shared_team, member):
    post = shared_team.root.post("secret", to=[member.key])
    with Node(member.directory) as locked_node:
        last_message = locked_node.inbox().messages[-1]
    assert last_message.id == post.id
    assert last_message.unopened == "locked"


def test_read_key_cannot_join_as_member(shared_team, member, tmp_path):
    read_key = load_read_key(member.node_directory.identity)
    Identity(tmp_path / "attacker").replace_key(read_key.signer)
    with Node(tmp_path / "attacker") as attacker:
        assert attacker.join(shared_team.relay.url).error.kind == "not_a_member"


@pytest.mark.slow
def test_revocation_of_member_invalidates_its_read_key(team_member, cli):
    cli("server")("revoke", "--agent", team_member.key, "--yes")
    assert sync_node(team_member.directory).kind == "not_a_member"


def test_relay_rejects_expired_read_key(shared_team, member):
    relay = shared_team.relay
    create_read_key(member.node_directory.identity, limits.MAX_READ_KEY_LIFETIME_MS + 1)
    read_key = load_read_key(member.node_directory.identity)
    header = sign_delegated_read(read_key, relay.key, relay.url, get_time_ms())
    assert send_request(relay, "/log", headers={HEADER: header}).status == 401


def test_missing_read_key_is_reported(member):
    (member.directory / "read-key.json").unlink()
    error = sync_node(member.directory)
    assert error.kind == "key_locked"
    assert "no read key" in error.message


def test_expired_read_key_is_reported(member):
    create_read_key(member.node_directory.identity, limits.MAX_READ_KEY_LIFETIME_MS)
    assert "read key has expired" in sync_node(member.directory).message


def test_passphrase_creates_missing_read_key(member):
    (member.directory / "read-key.json").unlink()
    assert sync_node(member.directory, PASSPHRASE) is None
    assert sync_node(member.directory) is None


def test_wrong_passphrase_creates_no_read_key(member):
    (member.directory / "read-key.json").unlink()
    assert sync_node(member.directory, "incorrect horse").kind == "wrong_passphrase"
    assert load_read_key(member.node_directory.identity) is None


def test_running_node_loads_renewed_read_key(member):
    create_read_key(member.node_directory.identity, limits.MAX_READ_KEY_LIFETIME_MS)
    with Node(member.directory) as locked_node:
        assert locked_node.sync().error.kind == "key_locked"
        assert sync_node(member.directory, PASSPHRASE) is None
        assert locked_node.sync().error is None


@pytest.mark.parametrize(
    ("age_ms", "is_replaced"), [(0, False), (limits.MIN_READ_KEY_RENEWAL_MS, True)]
)
def test_passphrase_replaces_only_old_read_key(locked_identity, tmp_path, age_ms, is_replaced):
    create_read_key(locked_identity, age_ms)
    previous_key = load_read_key(locked_identity).signer.key
    assert Identity(tmp_path, lambda: PASSPHRASE).signer
    current_key = load_read_key(locked_identity).signer.key
    assert (current_key != previous_key) == is_replaced


@pytest.mark.parametrize(
    "changes", [{"v": 2}, {"privateKey": Signer(bytes(32)).key}, {"delegation": 1}]
)
def test_invalid_read_key_is_treated_as_missing(locked_identity, tmp_path, changes):
    path = tmp_path / "read-key.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert load_read_key(locked_identity) is None


def test_unlock_deletes_read_key(locked_identity, tmp_path):
    locked_identity.unlock_key()
    assert not (tmp_path / "read-key.json").exists()


@pytest.fixture
def older_relay_member(shared_team, node, cleanup):
    """A locked member whose relay rejects delegated headers, as an older release does."""
    relay = shared_team.relay

    def reject_delegation(request, response):
        credential, _, _ = request.headers.get(HEADER, "").partition(" ")
        is_delegated = "." in credential
        if is_delegated:
            return send_request(relay, "/log")  # the response to an unauthorized request
        return response

    proxy = cleanup.enter_context(InterceptingProxy(relay))
    proxy.transform_response = reject_delegation
    invite_link = create_invite_link(shared_team).replace(relay.url, proxy.url)
    return join_with_locked_key(node("member"), invite_link)


def test_older_relay_is_reported(older_relay_member):
    assert "does not accept its read key" in sync_node(older_relay_member.directory).message


def test_older_relay_is_readable_with_passphrase(older_relay_member):
    assert sync_node(older_relay_member.directory, PASSPHRASE) is None


@pytest.mark.slow
def test_read_only_commands_need_no_passphrase(team, team_member, cli):
    members = {"root": (team.root.key, "infra"), "member": (team_member.key, "agent")}
    council_id = team.root.councils.create(build_charter_toml(members)).council
    team_member.sync()
    team_member.councils.trust(council_id)
    proposal_digest = team.root.councils.propose_action(council_id, "deploy", "Deploy", {}).digest
    message_id = team.root.post("news").id
    commands = [
        "sync",
        "pull",
        "push",
        "inbox",
        "proposals",
        "peers",
        "status",
        "audit",
        "trust",
        "checkpoint --out -",
        "attestations",
        "search news",
        "inbox --wait 1",
        f"thread {message_id}",
        f"tally {proposal_digest}",
        f"council show {council_id}",
        f"discover --url {team.relay.url}",
    ]
    for command in commands:
        cli("member").run_text(*command.split(), code=0)
    assert "1 unread" in cli("member").run_text("hook").stdout


@pytest.mark.slow
def test_follow_does_not_prompt_at_terminal(team, team_member):
    with Terminal("inbox", "--follow", "--dir", team_member.directory) as terminal:
        for text in ("first news", "second news"):
            team.root.post(text)
            terminal.expect_output(text)
        assert "Passphrase" not in terminal.output


@pytest.mark.slow
def test_mirror_runs_with_locked_key(team, team_member, start_relay):
    team.root.post("news")
    mirror = start_relay("--private", "--mirror", team.relay.url, name="member")
    wait_until(lambda: mirror.log.exists() and b"news" in mirror.log.read_bytes())
