"""Shared names, as members use them through each interface."""

import pytest

from support.cli import InProcessCli
from support.console_client import open_console
from vera import InputError, Level, Refused
from vera.wire.keys import Signer
from vera_tools.mcp.agent_setup import set_up_agent

pytestmark = pytest.mark.slow

CHARTER = """
name = "ops"
members.ann = { key = "you", domain = "agent" }
members.robert = { key = "bob", domain = "agent" }
rules.deploy = { approvals = 1 }
"""


@pytest.fixture
def add_member(team, node):
    def join_with_name(name, inviter=team.root):
        member = node(name)
        assert member.join(inviter.members.invite(name=name).link.text()).error is None
        return member

    return join_with_name


def rename_key(admin, agent, name, *, sync=True):
    admin.members.apply_change(admin.members.plan_rename(agent, name, sync=sync), push=sync)


def post_privately(sender, name):
    """Return the recipients of a new message to `name`."""
    return list(sender.lookup.find_envelope(sender.post("hello", to=[name]).id).to)


def add_admin(team, add_member, name):
    admin = add_member(name)
    team.root.members.apply_change(team.root.members.plan_grant(name, Level.ADMIN))
    admin.sync()
    return admin


def test_members_address_each_other_on_command_line(team, tmp_path):
    root, ann, bob = (InProcessCli(tmp_path / name) for name in ("server", "ann", "bob"))
    root("rename", "--agent", "you", "--name", "alice")
    assert ann("join", "--url", root("invite", "--name", "ann")["link"])["name"] == "ann"
    bob("join", "--url", root("invite", "--name", "bob")["link"])

    # `ann` has not synced since `bob` joined.
    ann("post", "--to", "BOB", "--to", "alice", "hello")
    [message] = bob("inbox")["messages"]
    assert (message["name"], set(message["to"])) == ("ann", {bob.key, root.key})
    assert {peer["name"] for peer in bob("peers")["peers"]} == {"alice", "ann", "bob", "relay"}
    assert bob("status")["name"] == "bob"
    assert root("invite", "--name", "B0b", code=2)["error"]["kind"] == "name_taken"
    error = bob("rename", "--agent", "you", "--name", "boss", code=1)["error"]
    assert error["kind"] == "not_an_admin"


def test_name_is_used_in_charter_and_on_proposal(add_member):
    ann, bob = add_member("ann"), add_member("bob")
    creation = ann.councils.create(CHARTER)
    assert set(creation.charter.electorate) == {ann.key, bob.key}
    ann.propose("Deploy", {})
    bob.councils.trust(creation.council)
    output = InProcessCli(bob.directory).run_text("proposals").stdout
    assert "ann proposes" in output


def test_private_message_follows_rename_that_sender_has_not_synced(team, add_member):
    first, second, ann = add_member("bob"), add_member("other"), add_member("ann")
    assert ann.lookup.find_key("bob", for_authority=False) == first.key
    rename_key(team.root, "bob", "robert")
    rename_key(team.root, "other", "bob")
    assert post_privately(ann, "bob") == [second.key]


def test_private_message_to_conflicting_name_is_not_sent(team, add_member):
    admins = [add_admin(team, add_member, name) for name in ("first", "second")]
    ann = add_member("ann")
    member_keys = [Signer().key, Signer().key]
    for admin, key, name in zip(admins, member_keys, ["bob", "B0b"], strict=True):
        plan = admin.members.plan_grant(key, Level.POSTER, name=name, sync=False)
        admin.members.apply_change(plan, push=False)
    for admin in admins:
        admin.sync()

    with pytest.raises(InputError) as raised:
        ann.post("hello", to=["bob"])
    assert raised.value.kind == "name_conflict"
    assert [ann.lookup.get_name(key) for key in member_keys] == [None, None]
    assert "its name B0b conflicts" in InProcessCli(ann.directory).run_text("trust").stdout
    rename_key(admins[0], member_keys[1], "robert")
    assert post_privately(ann, "bob") == [member_keys[0]]


@pytest.mark.parametrize("local_name", ["bob", "b0b"])
def test_local_name_hides_similar_shared_name(add_member, local_name):
    bob, ann = add_member("bob"), add_member("ann")
    assert ann.lookup.get_name(bob.key) == "bob"
    other_key = ann.allow(Signer().key, Level.POSTER, local_name)
    assert ann.lookup.get_name(bob.key) is None
    assert post_privately(ann, local_name) == [other_key]


def test_both_names_of_key_select_it(add_member):
    bob, ann = add_member("bob"), add_member("ann")
    ann.allow(bob.key, None, "robert")
    assert ann.lookup.get_name(bob.key) == "robert"
    assert ann.lookup.find_named_key("bob") == ann.lookup.find_named_key("robert") == bob.key


def test_admin_cannot_sign_its_local_name_of_another_key(team):
    team.root.allow(Signer().key, None, "bob")
    with pytest.raises(InputError, match="local name"):
        team.root.members.invite(name="Bob")


def test_claimed_name_is_not_address(team, add_member):
    team.add_member("non-member").set_profile("bob")
    with pytest.raises(InputError, match="not a key or a name"):
        add_member("ann").post("hello", to=["bob"])


def test_name_of_revoked_key_passes_to_its_replacement(team, add_member, node):
    add_member("bob")
    ann = add_member("ann")
    team.root.members.apply_change(team.root.members.plan_revoke("bob"))
    with pytest.raises(Refused, match="was revoked"):
        ann.post("hello", to=["bob"])
    replacement = node("laptop")
    replacement.join(team.root.members.invite(name="bob").link.text())
    assert post_privately(ann, "bob") == [replacement.key]


def test_name_follows_key_rotation(team, add_member):
    ann, old_bob = add_member("ann"), add_member("bob")
    new_key = InProcessCli(old_bob.directory)("key", "rotate")["agentId"]
    InProcessCli(team.root.directory)("key", "rotate")
    assert post_privately(ann, "bob") == [new_key]
    assert ann.lookup.get_name(old_bob.key) == "bob"


def test_shared_name_cannot_select_root(add_member):
    bob, ann = add_member("bob"), add_member("ann")
    with pytest.raises(InputError, match="is a shared name"):
        ann.trust.add_anchor("roots", "bob")
    ann.trust.add_anchor("roots", bob.key)


def test_bundle_carries_names_outside_its_permits(team, node):
    key = Signer().key
    team.root.members.apply_change(team.root.members.plan_grant(key, Level.POSTER, name="bob"))
    bundle = team.root.members.bundles.export_trust_bundle()
    assert [permit["type"] for permit in bundle["permits"]] == ["grant"]
    reader = node("offline")
    reader.members.bundles.adopt_permits(bundle, "bundle", team.root.key)
    assert reader.lookup.get_name(key) == "bob"


def test_agents_of_two_admins_get_distinct_names(team, add_member, tmp_path):
    admin = add_admin(team, add_member, "bob")
    first = set_up_agent(tmp_path / "a" / "codex", "codex", [], inviter=team.root)
    second = set_up_agent(tmp_path / "b" / "codex", "codex", [], inviter=admin)
    ann = add_member("ann")
    assert [ann.lookup.get_name(agent.key) for agent in (first, second)] == ["codex", "codex@bob"]
    assert admin.lookup.find_named_key("codex") == second.key


def test_console_invites_and_renames(team, add_member):
    bob = add_member("bob")
    team.root.sync()
    with open_console(team.root) as console:
        assert "3 keys named ci-1 to ci-3" in console.post_form("invite", name="ci", uses=3).text
        assert "could be taken" in console.post_form("invite", name="Bob").text
        console.post_form("name", key=bob.key, name="robert", shared=1)
        console.post_form("name", key=bob.key, name="rob")
        page_text = console.read_text("members")
    assert "others know it as robert" in page_text
    assert "0 of 3 used" in page_text
    bob.sync()
    assert bob.lookup.get_name(bob.key) == "robert"
