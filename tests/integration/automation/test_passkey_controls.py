"""Suspension, time-limited approvals and notices for a seat that votes with a passkey."""

import pytest

from support.authenticator import ORIGIN, SoftwareAuthenticator
from support.gates import GateHarness
from support.passkey_councils import cast_passkey_vote
from vera import Refused
from vera.capability import suspension as records
from vera.council.charter import build_charter
from vera.council.charter_toml import format_charter_toml
from vera.council.tally import Rule
from vera.gate.suspensions import get_challenge
from vera_tools.notifications import notice

pytestmark = pytest.mark.slow


class PhoneCouncil:
    """`ana` has a key and a passkey. `console` is a viewer that may propose."""

    def __init__(self, relay, open_node):
        nodes = [open_node(name) for name in ("ana", "console", "gate")]
        self.ana, self.console, self.gate = nodes
        self.authenticator = SoftwareAuthenticator()
        member = {"name": "ana", "key": self.ana.key, "domain": "human"}
        member["passkeys"] = [self.authenticator.passkey.to_json()]
        proposers = [self.gate.key, self.console.key]
        rules = {"deploy": Rule(1)}
        charter = build_charter("ops", [member], proposers, rules, viewers=[self.console.key])
        for node in nodes:
            node.join(relay.url)
        self.id = self.ana.councils.create("\n".join(format_charter_toml(charter))).council
        for node in nodes:
            node.councils.trust(self.id)
            node.sync()

    def carry_statement(self, statement, signed=None):
        credential = self.authenticator.sign_challenge(get_challenge(signed or statement))
        self.console.suspensions.publish_statement(statement, credential)


@pytest.fixture
def council(relay, node):
    return PhoneCouncil(relay, node)


@pytest.fixture
def gate(council, cleanup):
    harness = GateHarness(council)
    cleanup.enter_context(harness.service)
    return harness


def test_only_passkey_resumes_its_seat(council, gate):
    service, seat = council.console.suspensions, council.ana.key
    suspension = service.prepare_suspend(council.id, seat, "incident")
    council.carry_statement(suspension)
    assert gate.attempt_call().kind == "council_suspended"

    resumption = service.prepare_resume(council.id, seat)
    with pytest.raises(Refused):
        council.carry_statement(resumption, signed=suspension)
    council.ana.sync_service.publish_drafts([records.build_statement_draft(resumption)])
    assert council.ana.suspensions.resume_calls().remaining
    assert gate.attempt_call().kind == "council_suspended"

    council.carry_statement(resumption)
    council.carry_statement(suspension)  # a replay
    assert gate.attempt_call().kind == "pending"


def test_key_of_passkey_seat_can_suspend(council, gate):
    council.ana.suspensions.suspend_calls()
    assert gate.attempt_call().kind == "council_suspended"


def test_viewer_carries_timed_approval_and_cannot_grant_it(council, gate):
    call = gate.propose_call(to="a")
    with pytest.raises(Refused):
        council.console.timed_approvals.approve_similar_calls(call)
    approval = council.console.timed_approvals.propose_approval(call)
    assert gate.attempt_call(to="a").kind == "pending"
    cast_passkey_vote(council.console, council.authenticator, approval.id)
    assert [gate.attempt_call(to="a") for _ in range(2)] == ["ran"] * 2
    assert gate.list_outcomes(approval.id) == ["succeeded"] * 2
    cast_passkey_vote(council.console, council.authenticator, approval.id, "no")
    assert gate.attempt_call(to="a").kind == "pending"


def test_viewer_gets_notice_with_link_to_passkey_origin(council, gate):
    call = gate.propose_call()
    council.console.sync()
    decisions = notice.list_notifiable_decisions(council.console)
    links = notice.build_notice(1, decisions, None, council.console.key).links
    assert links == [f"{ORIGIN}/decision?id={call}"]
