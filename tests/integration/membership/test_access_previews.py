"""The preview of a change to the allow-list or to permits matches its effect on a local relay."""

import json

import pytest

from support.commons_scenario import can_post, can_read_log, grant_level, open_scenario
from support.councils import build_charter_toml
from support.terminal import Terminal
from vera import Level

MARKUP_NAME = "<img src=x>"


def create_council(team, member):
    seats = {"root": (team.root.key, "infra"), json.dumps(MARKUP_NAME): (member.key, "agent")}
    return team.root.councils.create(build_charter_toml(seats)).council


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with open_scenario(tmp_path_factory, "--private") as scenario:
        yield scenario


@pytest.fixture
def admin_and_guest(team, node):
    """An admin node, and a guest node that joined with the admin's invite and has posted."""
    admin = team.add_member("admin")
    guest = node("guest")
    grant_level(team.root, admin.key, Level.ADMIN)
    guest.join(admin.members.invite().link.text())
    assert can_post(guest)
    team.root.sync()
    return admin, guest


@pytest.mark.parametrize("level", [None, Level.OBSERVER, Level.POSTER])
@pytest.mark.parametrize("has_grant", [False, True])
def test_allow_plan_matches_relay_behaviour(scenario, node, level, has_grant):
    member = node("member")
    members = scenario.root.members
    invite = members.invite()
    member.join(invite.link.text())
    if not has_grant:
        members.apply_change(members.plan_withdrawal(invite.permit.subject))
    scenario.root.sync()
    planned_access = members.plan_allow(member.key, level).after
    scenario.root.allow(member.key, level)
    assert planned_access.can_read == can_read_log(scenario.relay, member)
    assert planned_access.can_post == can_post(member)


@pytest.mark.slow
def test_allow_states_effect_on_local_relay(team, node, cli):
    output = cli("server").run_text("allow", "--agent", node("non-member").key).stdout
    assert "On the relay in this directory, this key can post, and can read" in output


@pytest.mark.slow
def test_allow_syncs_before_stating_relay_access(team, cli):
    result = cli("server")("allow", "--agent", team.add_member("member").key, "--level", "none")
    assert result["relay_access"] == {"may_read": True, "may_post": True}


@pytest.mark.slow
def test_allow_without_local_relay_states_no_relay_access(node, cli):
    assert cli()("allow", "--agent", node("non-member").key)["relay_access"] is None


@pytest.mark.slow
def test_allow_undo_command_restores_previous_entry(team, node, cli):
    key = team.root.allow(node("non-member").key, Level.OBSERVER)
    assert f"--agent {key} --level observer" in cli("server")("allow", "--agent", key)["undo"]


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["y", "n"])
def test_allow_at_terminal_asks_before_changing_relay_access(team, node, answer):
    non_member = node("non-member")
    with Terminal("allow", "--agent", non_member.key, "--dir", team.root.directory) as terminal:
        terminal.expect_output(r"nothing -> poster[\s\S]*can post[\s\S]*\[y/N\]")
        assert not can_read_log(team.relay, non_member)
        terminal.type_line(answer)
        terminal.process.wait(30)
    assert can_read_log(team.relay, non_member) == (answer == "y")


@pytest.mark.slow
@pytest.mark.parametrize("is_allow_listed", [False, True])
@pytest.mark.parametrize("change", ["revoke", "demote", "withdraw"])
def test_cli_reports_effective_level(team, admin_and_guest, cli, change, is_allow_listed):
    admin, guest = admin_and_guest
    if is_allow_listed:
        team.root.allow(guest.key, Level.POSTER)
    invite_key = team.root.node_directory.get_policy().trust.effective_grants[guest.key].invite
    arguments = {
        "revoke": ("revoke", "--agent", admin.key),
        "demote": ("grant", "--agent", admin.key, "--level", "poster"),
        "withdraw": ("invite", f"--withdraw={invite_key}"),
    }[change]

    prompt = cli("server").run_text(*arguments, code=2).stderr
    result = cli("server").run_text(*arguments, "--yes").stdout

    for output in (prompt, result):
        assert ("it will still post" in output) == is_allow_listed
        assert ("poster -> nothing" in output) != is_allow_listed
    assert can_post(guest) == is_allow_listed


@pytest.mark.slow
def test_demoting_allow_listed_key_reports_that_it_still_posts(team, cli):
    member = team.add_member("member")
    team.root.allow(member.key, Level.POSTER)
    [effect] = cli("server")("grant", "--agent", member.key, "--level", "observer")["effects"]
    assert effect["after"] == "poster"
    assert effect["granted"] == "observer"
    assert effect["may_post"] is True
    assert can_post(member)


def test_revocation_overrides_allow_list_in_preview(scenario):
    member = scenario.add_member("revoked")
    members = scenario.root.members
    scenario.root.allow(member.key, Level.POSTER)
    [effect] = members.compute_effects(members.plan_revoke(member.key))
    assert effect.format_levels() == "poster -> nothing"
    assert effect.describe_override() is None


@pytest.mark.slow
def test_revoke_names_council_seats(team, cli):
    member = team.add_member("member")
    council_id = create_council(team, member)
    prompt = cli("server").run_text("revoke", "--agent", member.key, code=2).stderr
    assert MARKUP_NAME in prompt
    assert "the gate no longer counts its ballots" in prompt
    seats = cli("server")("revoke", "--agent", member.key, "--yes")["seats"]
    assert seats == [{"council": council_id, "name": MARKUP_NAME, "domain": "agent"}]


def test_find_seats_ignores_untrusted_council(scenario):
    member = scenario.add_member("voter")
    create_council(scenario, member)
    member.sync()
    assert member.councils.find_seats(member.key) == []


@pytest.mark.slow
def test_find_seats_ignores_superseded_charter(ops):
    seats = {name: seat for name, seat in ops.seats.items() if name != "bot2"}
    charter_toml = build_charter_toml(seats, ops.RULES)
    proposal = ops.ci.councils.propose_amendment(ops.id, charter_toml).posted.digest
    assert ops.ci.councils.find_seats(ops.bot2.key)
    ops.approve_proposal(proposal)
    assert ops.ci.councils.find_seats(ops.bot2.key) == []
