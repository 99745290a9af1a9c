"""Starting a time-limited approval on a team's console, whose key cannot propose."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.gates import GateHarness
from support.passkey_councils import cast_passkey_vote
from support.team_console import TeamClient, ViewedCouncil, open_team_console
from vera import limits
from vera.capability.approval_request import ApprovalRequest

pytestmark = pytest.mark.slow


@pytest.fixture
def council(relay, node, cleanup, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUESTED_APPROVAL_WAIT_SECONDS", 0)
    council = ViewedCouncil(relay, node)
    council.phone = council.add_passkey_member("bo")
    council.client = TeamClient(cleanup.enter_context(open_team_console(council.server)))
    council.client.sign_in(council.phone)
    return council


def submit_offer(council, call, **fields):
    """Return the location to which the console leads after one passkey prompt."""
    council.server.sync()
    response = council.client.submit_form(
        "/approve-similar", council.phone, proposal=call, **fields
    )
    assert response.status == 200, response.body
    return json.loads(response.body)["location"]


def list_approvals(council):
    council.server.sync()
    return council.server.timed_approvals.list_approvals()


def test_waiting_gate_proposes_requested_scope(council, cleanup, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUESTED_APPROVAL_WAIT_SECONDS", 60)
    call = council.propose_call(to="a", note="x")
    waiting_gate = GateHarness(council, wait_seconds=60)
    cleanup.enter_context(waiting_gate.service)
    with ThreadPoolExecutor() as executor:
        result = executor.submit(waiting_gate.attempt_call, to="a", note="x")
        location = submit_offer(council, call, vary_0="1")
        assert result.result() == "ran"
    [approval] = list_approvals(council)
    assert location == f"decision?id={approval.id}&notice=confirm"
    assert approval.decision.proposal.proposer == council.gate.key
    assert approval.scope.limits == {"note": {"any": True}, "to": {"equals": "a"}}
    assert council.harness.attempt_call(to="a", note="y").kind == "pending"

    cast_passkey_vote(council.server, council.phone, approval.id)
    assert council.harness.attempt_call(to="a", note="z") == "ran"
    assert council.harness.attempt_call(to="b", note="z").kind == "pending"
    assert council.harness.list_outcomes(call) == ["succeeded"]
    assert council.harness.list_outcomes(approval.id) == ["succeeded"]


def test_gate_proposes_when_call_is_repeated(council):
    call = council.propose_call(to="a")
    assert submit_offer(council, call) == f"decision?id={call}&notice=requested"
    assert list_approvals(council) == []
    assert council.harness.attempt_call(to="a") == "ran"
    assert [item.state for item in list_approvals(council)] == ["open"]


def test_existing_proposal_takes_one_prompt(council):
    call = council.propose_call(to="a")
    approval = council.ana.timed_approvals.propose_approval(call)
    assert submit_offer(council, call) == f"decision?id={approval.id}&notice=voted"
    assert [council.harness.attempt_call(to="a") for _ in range(2)] == ["ran"] * 2


@pytest.mark.parametrize("terms", [{"vary": ["to"]}, {"duration_ms": limits.DAY_MS}])
def test_wider_proposal_of_agent_gets_no_vote(council, terms):
    call = council.propose_call(to="a")
    wider = council.gate.timed_approvals.propose_approval(call, **terms)
    assert wider.id not in submit_offer(council, call)
    assert council.harness.attempt_call(to="a") == "ran"
    assert [item.state for item in list_approvals(council)] == ["open"] * 2
    assert council.harness.attempt_call(to="a").kind == "pending"


@pytest.mark.parametrize(
    "approval_request",
    [ApprovalRequest(60_000, (0,)), ApprovalRequest(60_000, (1,)), ApprovalRequest(10**8, ())],
    ids=["fixed_argument", "unknown_index", "over_24_hours"],
)
def test_invalid_request_is_plain_yes(council, approval_request):
    call = council.propose_call(sql="1")
    cast_passkey_vote(council.server, council.phone, call, reason=approval_request.format_reason())
    assert council.harness.attempt_call(sql="1") == "ran"
    assert list_approvals(council) == []


def test_page_names_who_can_export_trail(council):
    call = council.propose_call(to="a")
    page = council.client.get_page(f"/decision?id={call}")
    assert f"vera trail {call[:16]} --out FILE" in page.text
    assert "Download" not in page.text
