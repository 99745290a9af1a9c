"""Every state of the member and health pages. Undefined template variables make a request fail."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from support.commons_scenario import can_read_log, grant_level, open_scenario, revoke_key
from support.console_client import open_console
from support.councils import build_charter_toml
from support.peers import Sender, import_envelopes
from support.polling import wait_until
from vera import Level, Node, StoreError
from vera.admission.applicant import Application
from vera.admission.examiner import Examiner
from vera.system.clock import get_time_ms
from vera.transparency.checkpoint import WitnessStatus
from vera_tools.console.monitor import Monitor
from vera_tools.console.views import members


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with open_scenario(tmp_path_factory, "--private") as scenario:
        yield scenario


@pytest.fixture(scope="module")
def console(scenario):
    with open_console(scenario.root) as console:
        yield console


@pytest.fixture
def root(scenario):
    return scenario.root


@pytest.fixture
def member(scenario, node):
    member = node("member")
    member.join(scenario.root.members.invite().link.text())
    scenario.root.sync()
    return member


@pytest.fixture
def application(scenario, node, cleanup):
    applicant = node("applicant")
    connection = cleanup.enter_context(applicant.sync_service.open_connection(scenario.relay.url))
    return Application(applicant.node_directory, connection)


def get_level(node, key):
    return node.trust.get_policy().get_level(key)


def test_member_list_shows_source_of_each_level(root, console, member):
    grant_level(root, Sender("expiring").key, expires_at_ms=get_time_ms() + 3 * 86_400_000 - 1)
    root.allow(member.key, Level.OBSERVER)
    text = console.read_text("members")
    assert "invited by" in text
    assert "used by" in text
    assert "expires in 2 days" in text
    assert "observer on the allow-list" in text


def test_member_list_is_paginated(root, console, member, monkeypatch):
    monkeypatch.setattr(members, "_PAGE_SIZE", 1)
    for name in ("first", "second"):
        root.allow(Sender(name).key, Level.POSTER)
    text = console.read_text("members")
    assert "More members" in text
    assert "More entries" in text


def test_non_admin_gets_no_admin_forms(member):
    with open_console(member) as console:
        assert "Only an admin can invite" in console.read_text("members")


def test_empty_invite_list_gets_empty_state(node):
    with open_console(node()) as console:
        assert "No invites" in console.read_text("members")


def test_empty_applicant_list_gets_empty_state(console, monkeypatch):
    monkeypatch.setattr(Examiner, "list_applicants", lambda examiner: [])
    assert "No applicants" in console.read_text("applicants")


def test_new_invite_is_shown(console):
    assert "vera join --url" in console.post_form("invite").text


def test_open_invite_can_be_withdrawn(root, console):
    invite_key = root.members.invite().permit.subject
    assert "Withdraw…" in console.read_text("members")
    assert console.confirm_change("change", change="withdraw", key=invite_key).status == 303
    assert root.trust.get_policy().is_revoked(invite_key)


def test_grant_is_signed_only_after_preview(root, console):
    key = Sender("grantee").key
    assert "No other key is affected" in console.post_form("change", change="poster", key=key).text
    assert get_level(root, key) is not Level.POSTER
    console.confirm_change("change", change="poster", key=key, name="grantee")
    assert get_level(root, key) is Level.POSTER
    assert root.lookup.get_name(key) == "grantee"


def test_grant_with_stale_preview_is_not_signed(root, console):
    key = Sender("stale").key
    response = console.post_form("change", change="poster", key=key, preview_digest="0")
    assert "Nothing was signed" in response.text
    assert get_level(root, key) is not Level.POSTER


def test_unknown_change_is_bad_request(console):
    assert console.post_form("change", change="owner", key=Sender().key).status == 400


def test_revocation_preview_lists_every_consequence(root, console, member):
    guest_key = Sender("guest").key
    grant_level(root, member.key, Level.ADMIN)
    grant_level(member, guest_key)
    revoke_key(member, Sender("banned").key)
    root.allow(guest_key, Level.POSTER)
    seats = {"root": (root.key, "infra"), "member": (member.key, "agent")}
    root.councils.create(build_charter_toml(seats))
    text = console.post_form("change", change="revoke", key=member.key).text
    assert "This also affects 1 other key" in text
    assert "it will still post" in text
    assert "It is a member of 1 council" in text
    assert "This signs 1 earlier revocation again" in text


def test_allow_list_entry_controls_relay_access(scenario, console, node):
    non_member = node("non-member")
    console.confirm_change("allow", key=non_member.key)
    assert can_read_log(scenario.relay, non_member)
    console.confirm_change("remove-allowed", key=non_member.key)
    assert not can_read_log(scenario.relay, non_member)


def test_allow_preview_without_local_relay_affects_no_relay(node):
    with open_console(node()) as console:
        assert "no relay is affected" in console.post_form("allow", key=Sender().key).text


def test_applicant_that_passed_can_be_admitted(root, console, application):
    request_id = application.advance_stages(None, "my note", 0).request_id
    assert "my note" in console.read_text("applicants")
    console.post_form("examine")
    query = "SELECT expected FROM examinations WHERE request = ?"
    [(expected_labels,)] = root.node_directory.state.fetch_rows(query, request_id)
    application.advance_stages(lambda challenge: (expected_labels.encode(), "the test"), None, 0)
    console.post_form("examine")
    assert "passed 50 of 50 correct" in console.read_text("applicants")
    assert "poster?" in console.post_form("examine", admit=request_id).text


def test_refused_applicant_cannot_be_admitted(console, application):
    request_id = application.advance_stages(None, None, 0).request_id
    console.post_form("examine", refuse=request_id)
    assert console.post_form("examine", admit=request_id).status == 409


def test_health_shows_relay_in_sync(console):
    assert console.post_form("sync").status == 303
    wait_until(lambda: "in sync" in console.read_text("health"))


def test_health_lists_inconsistent_chains(node):
    reader = node()
    envelopes = [Sender("forked").sign_message(body) for body in ("left", "right")]
    _missing_envelope, second_envelope = Sender("incomplete").sign_messages(2)
    import_envelopes(reader, [*envelopes, second_envelope])
    with open_console(reader) as console:
        text = console.read_text("health")
    assert "signed two histories, from seq 1" in text
    assert "1 message missing" in text


def test_health_shows_every_problem(root, console, monkeypatch):
    status = root.status()
    [relay_status] = status.relays
    failing_relay = replace(relay_status.relay, last_error="timeout", out_of_reach="truncated")
    failing_status = replace(
        status,
        relays=[replace(relay_status, relay=failing_relay, checkpoint=None, waiting=2, refused=1)],
        evidence=[Path("evidence/fork.json")],
        quorum="2 witnesses",
        stranded=3,
        quarantined=4,
        damaged=True,
    )
    monkeypatch.setattr(Node, "status", lambda node: failing_status)
    monkeypatch.setattr(Node, "is_log_damaged", lambda node: True)
    monkeypatch.setattr(Monitor, "has_alarm", lambda monitor: True)
    monkeypatch.setattr(Monitor, "add_sync_error", lambda monitor, relay: failing_relay)
    text = console.read_text("health")
    for expected_text in (
        "Could not sync with",
        "The log is damaged",
        "A relay has failed a check",
        "fork.json",
        "3 messages cannot be published",
        "cannot be detected",
        "not cosigned by 2 witnesses",
        "2 messages not yet sent; 1 permanently refused",
        "incomplete: truncated",
        "4 envelopes failed verification",
    ):
        assert expected_text in text


def test_health_shows_cosigned_size(root, console, monkeypatch):
    status = root.status()
    relay_status = replace(status.relays[0], witnessed=WitnessStatus(7, get_time_ms(), (), ()))
    monkeypatch.setattr(Node, "status", lambda node: replace(status, relays=[relay_status]))
    assert "cosigned 7 lines" in console.read_text("health")


def test_local_sync_failure_is_shown(member, monkeypatch):
    def raise_store_error(node):
        raise StoreError("disk failure")

    monkeypatch.setattr(Node, "watch_changes", raise_store_error)
    with open_console(member) as console:
        wait_until(lambda: "Could not sync. disk failure" in console.read_text("health"))
        assert "not syncing" in console.read_text("health")


def test_long_poll_reports_new_revision_after_post(console):
    revision = json.loads(console.get_page("news").body)["beat"]
    console.post_form("sync")
    assert json.loads(console.get_page(f"news?after={revision}").body)["beat"] > revision
