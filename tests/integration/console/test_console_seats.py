"""Removing a person in the console, and the card of an amendment that replaces a key."""

import pytest

from support.console_client import open_console
from support.councils import build_charter_toml

pytestmark = pytest.mark.slow


def create_council(team, rule):
    member = team.add_member("bo")
    seats = {"root": (team.root.key, "human"), "bo": (member.key, "human")}
    toml = build_charter_toml(seats, f"[rules.deploy]\n{rule}")
    member.councils.trust(team.root.councils.create(toml).council)
    return member


def remove_person(console, key):
    preview = console.post_form("change", change="revoke", key=key)
    assert 'formaction="remove-person"' in preview.body
    digest = preview.get_field_value("preview_digest")
    return console.post_form("remove-person", key=key, preview_digest=digest)


def test_member_who_is_not_needed_loses_seat_and_membership_at_once(team):
    member = create_council(team, "approvals = 1")
    with open_console(team.root) as console:
        console.post_form("remove-person", key=member.key, preview_digest="0")
        assert not team.root.councils.list_decisions()
        assert "seat removed" in remove_person(console, member.key).text
    assert team.root.trust.get_policy().is_revoked(member.key)
    assert team.root.councils.find_seats(member.key) == []


def test_member_who_is_needed_is_not_revoked_before_voting(team):
    member = create_council(team, 'threshold = "1"')
    with open_console(team.root) as console:
        assert "not revoked yet" in remove_person(console, member.key).text
    [amendment] = team.root.councils.list_decisions()
    assert member.vote(amendment.proposal.digest, "yes").published
    team.root.sync()
    assert team.root.councils.find_seats(member.key) == []


def test_seat_that_a_rule_requires_is_reported(team):
    member = create_council(team, "approvals = 2\n[rules.amend]\napprovals = 1")
    with open_console(team.root) as console:
        text = remove_person(console, member.key).text
    assert "seat not removed" in text and "could never pass" in text


def test_card_names_the_recovery_key_and_confirms_the_successor(team, node):
    member = team.add_member("bo")
    code = member.keys.create_recovery_code()
    seats = {"root": (team.root.key, "human"), "bo": (member.key, "human")}
    team.root.councils.create(build_charter_toml(seats))
    keys = node("new").keys
    [amendment] = keys.recover(keys.plan_recovery(team.relay.url, code)).amendments
    team.root.sync()
    with open_console(team.root) as console:
        text = console.read_text(f"decision?id={amendment.proposal}")
    assert "the recovery key of bo" in text and "is the successor of the old one" in text
