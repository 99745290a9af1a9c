"""Every state of the decision pages. Undefined template variables make a request fail."""

import json

import pytest

from support.console_client import open_console
from support.councils import build_charter_toml
from vera.policy.model import RequireApproval
from vera.system.clock import get_time_ms
from vera_tools.console.views import decisions


@pytest.fixture(scope="module")
def read_decision(council, console):
    def read_page(proposal):
        council.ana.sync()
        return console.read_text(f"decision?id={proposal}")

    return read_page


@pytest.fixture(scope="module")
def executed_proposal(council, gate, console):
    proposal = gate.propose_call(to="executed")
    assert console.post_form("vote", proposal=proposal, vote="yes").status == 303
    council.ci.vote(proposal, "yes", "looks right")
    assert gate.attempt_call(to="executed") == "ran"
    council.ana.sync()
    return proposal


@pytest.fixture(scope="module")
def attestation(console, executed_proposal):
    return json.loads(console.post_form("attestation", proposal=executed_proposal).body)


def test_node_without_council_gets_instructions(node):
    with open_console(node()) as console:
        assert "You are not in a council yet" in console.read_text()


def test_node_without_waiting_proposal_gets_empty_state(council):
    with open_console(council.gate) as console:
        assert "No proposal needs your vote" in console.read_text()


def test_open_proposal_shows_action(council, read_decision):
    text = read_decision(council.propose({"list": [1, council.ci.key], "empty": {}}))
    assert "proposes" in text
    assert council.ci.key in text
    assert "0 of 2 approvals; needs 1 approval from human and 1 approval from infra" in text
    assert "Approve" in text


def test_long_action_is_shown_only_on_its_own_page(council, console, read_decision):
    long_text = "x" * 5000
    assert long_text in read_decision(council.propose([long_text]))
    list_text = console.read_text()
    assert long_text not in list_text
    assert "The action is long" in list_text


def test_unreadable_action_cannot_be_approved(council, read_decision, monkeypatch):
    proposal = council.propose("go")
    monkeypatch.setattr(type(council.ana.councils.repository), "read_action", lambda *_: None)
    text = read_decision(proposal)
    assert "It cannot be approved here" in text
    assert "Approve" not in text


def test_own_vote_can_be_changed(council, console, read_decision):
    proposal = council.propose("changeable")
    console.post_form("vote", proposal=proposal, vote="abstain", reason="not sure")
    text = read_decision(proposal)
    assert "You voted abstain" in text
    assert "not sure" in text
    assert "Change your vote" in text


def test_amendment_vote_cannot_be_changed(council, console, read_decision):
    members = {name: member for name, member in council.seats.items() if name != "bot2"}
    charter_toml = build_charter_toml(members, council.RULES)
    proposal = council.ci.councils.propose_amendment(council.id, charter_toml).posted.digest
    assert council.bot2.key in read_decision(proposal)
    console.post_form("vote", proposal=proposal, vote="no")
    text = read_decision(proposal)
    assert "You voted no" in text
    assert "Change your vote" not in text


def test_pending_call_has_no_receipts(gate, read_decision):
    text = read_decision(gate.propose_call(to="pending"))
    assert 'asks to call send to="pending"' in text
    assert "Nothing has run" in text


def test_standing_capability_shows_its_limits(gate, read_decision):
    assert "make up to 3 calls" in read_decision(gate.grant_standing_capability(voters=[]))


def test_unfinished_call_shows_warning(gate, read_decision):
    proposal = gate.approve_call(to="unfinished")
    token = gate.sign_token(None)
    gate.service.start_call(gate.service.authorize_call("send", {"to": "unfinished"}, token))
    assert "has no outcome yet" in read_decision(proposal)


def test_executed_call_shows_receipts(executed_proposal, read_decision):
    assert "succeeded" in read_decision(executed_proposal)


def test_executed_call_is_listed_under_other_decisions(console, executed_proposal):
    assert "approved by" in console.read_text().partition("Other decisions")[2]


def test_decision_list_is_paginated(council, console, monkeypatch):
    monkeypatch.setattr(decisions, "_MAX_CARDS", 1)
    monkeypatch.setattr(decisions, "_MAX_RECENT_ROWS", 1)
    for number in range(3):
        council.propose(number)
    council.ana.sync()
    text = console.read_text()
    assert "more will appear" in text
    assert "Older decisions" in text


def test_trail_is_downloaded(console, executed_proposal):
    assert '"vera/trail"' in console.post_form("trail", proposal=executed_proposal).body


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({}, "Valid, approved and fresh. A gate executed it"),
        ({"ballots": []}, "Not valid"),
        ({"council": "0" * 64}, "do not trust"),
        ({"proposal": None}, "not an attestation"),
    ],
)
def test_uploaded_attestation_is_verified(console, attestation, changes, expected_text):
    assert expected_text in console.upload_file("verify", json.dumps(attestation | changes)).text


def test_attestation_of_open_proposal_is_not_approved(council, console):
    content = console.post_form("attestation", proposal=council.propose("public action")).body
    text = console.upload_file("verify", content).text
    assert "Valid, and not approved" in text
    assert "public action" in text


def test_old_attestation_is_not_fresh(council, console, monkeypatch):
    proposal = council.propose("old")
    council.approve_proposal(proposal)
    content = console.post_form("attestation", proposal=proposal).body
    next_year_ms = get_time_ms() + 365 * 86_400_000
    monkeypatch.setattr("vera.governance.attestations.get_time_ms", lambda: next_year_ms)
    assert "no longer fresh" in console.upload_file("verify", content).text


def test_card_shows_policy_reason_and_previous_run(
    gate, executed_proposal, read_decision, monkeypatch
):
    requirement = RequireApproval("drop-table", "deploy", "it drops a table")
    monkeypatch.setattr(gate.service.policy, "evaluate_call", lambda *_: requirement)
    proposal = gate.propose_call(to="executed")
    page = read_decision(proposal)
    for expected_text in ("drop-table", "it drops a table", "already ran", "outcome succeeded"):
        assert expected_text in page
    assert "already ran" not in read_decision(executed_proposal)
    gate.service.withdraw_call(proposal)
    assert "it was withdrawn" in read_decision(proposal)
