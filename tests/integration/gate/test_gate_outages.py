"""A gate denies calls while it cannot read or write its log."""

import shutil

import pytest

from support.councils import LiveCouncil
from support.gates import GateHarness
from support.servers import InterceptingProxy


def test_call_is_denied_without_current_view(ops):
    gate = GateHarness(ops)
    proposal = gate.approve_call(n=1)

    # The relay is unreachable.
    assert gate.present_capability(proposal, before_lock=ops.relay.stop, n=1) == "stale_view"
    assert gate.attempt_call(n=1).kind == "stale_view"
    ops.relay.start()

    # The sync takes longer than `max_view_seconds`.
    assert GateHarness(ops, max_view_seconds=0).attempt_call(n=1).kind == "stale_view"

    # The local log is damaged.
    with (ops.gate.directory / "log.jsonl").open("ab") as log_file:
        log_file.write(b"damage\n")
    assert gate.attempt_call(n=1).kind == "stale_view"
    assert gate.effects == []

    ops.gate.repair_log()
    assert gate.attempt_call(n=1) == "ran"


@pytest.mark.slow
def test_unacknowledged_start_does_not_spend_approval(relay, node, cleanup):
    proxy = cleanup.enter_context(InterceptingProxy(relay))
    gate = GateHarness(LiveCouncil(proxy, node))
    proposal = gate.approve_call(n=1)
    proxy.transform_response = lambda request, response: None if request.body else response
    assert gate.present_capability(proposal, n=1) == "stale_view"
    proxy.transform_response = lambda request, response: response
    assert gate.attempt_call(n=1) == "ran"
    assert gate.list_outcomes(proposal) == ["succeeded"]


@pytest.mark.slow
def test_restored_gate_signs_nothing_before_first_sync(ops, node, tmp_path):
    ops.gate.close()
    shutil.copytree(ops.gate.directory, tmp_path / "restored")
    GateHarness(ops).propose_call(n=1)
    ops.relay.stop()
    restored_gate = GateHarness(ops, node("restored"))
    assert restored_gate.attempt_call(n=2).kind == "stale_view"
    ops.relay.start()
    assert restored_gate.attempt_call(n=2).kind == "pending"
    assert not restored_gate.node.verify().findings.sort_by_line()
