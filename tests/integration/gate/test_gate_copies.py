"""Two copies of one gate's directory compete for one approval."""

import shutil
from typing import NamedTuple

import pytest

from support.gates import GateHarness
from vera import Denied
from vera.system.clock import get_time_ms


class GateCopies(NamedTuple):
    original: GateHarness
    copy: GateHarness
    proposal: str


def copy_node(source, destination):
    source.sync()
    source.close()
    shutil.copytree(source.directory, destination)


@pytest.fixture
def gates(ops, node, tmp_path):
    original = GateHarness(ops)
    proposal = original.approve_call(n=1)
    copy_node(ops.gate, tmp_path / "copy")
    return GateCopies(original, GateHarness(ops, node("copy")), proposal)


def run_before_signing(gate, monkeypatch, callback):
    """Run `callback` after `gate` has decided to start, and before it signs its receipt."""
    sign_receipt = gate.service.store.sign_receipt

    def sign_after_callback(result):
        if result.event == "started":
            callback()
        return sign_receipt(result)

    monkeypatch.setattr(gate.service.store, "sign_receipt", sign_after_callback)


def start_in_both_gates(gates):
    """Make both gates sign `started` with equal `seq` and timestamp; return the copy's result."""
    frozen_time = get_time_ms()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vera.sync.chain_tip.get_time_ms", lambda: frozen_time)
        run_before_signing(gates.copy, patch, lambda: gates.original.attempt_call(n=1))
        return gates.copy.attempt_call(n=1)


def test_receipts_signed_in_one_millisecond_give_one_effect(gates):
    assert isinstance(start_in_both_gates(gates), Denied)
    assert len(gates.original.effects) == 1
    assert gates.copy.effects == []


@pytest.mark.slow
def test_receipt_pulled_before_signing_gives_one_effect(gates, monkeypatch):
    def run_in_original():
        gates.original.attempt_call(n=1)
        gates.copy.node.sync()

    run_before_signing(gates.copy, monkeypatch, run_in_original)
    assert gates.copy.attempt_call(n=1).kind == "capability_spent"
    assert gates.copy.list_outcomes(gates.proposal) == ["succeeded"]


@pytest.mark.slow
def test_recover_does_not_repeat_the_losing_receipt(gates, cli):
    start_in_both_gates(gates)
    result = cli("copy")("recover")
    assert result["recovered"] == []
    assert len(result["dropped"]) == 1
    assert gates.copy.list_outcomes(gates.proposal) == ["succeeded"]
    assert gates.original.list_outcomes(gates.proposal) == ["succeeded"]
    assert gates.copy.node.post("still able to sign").published


@pytest.mark.slow
def test_recover_publishes_the_outcome_of_a_published_run(gates):
    with gates.original.service.guard_call("send", {"n": 1}):
        gates.copy.node.post("takes the next seq")
    assert gates.copy.list_outcomes(gates.proposal) == ["unknown"]
    gates.original.node.recover_chain()
    assert gates.copy.list_outcomes(gates.proposal) == ["succeeded"]
    assert gates.original.list_outcomes(gates.proposal) == ["succeeded"]


@pytest.mark.slow
def test_recover_does_not_repeat_a_ballot(ops, node, tmp_path):
    proposal = ops.propose()
    copy_node(ops.ana, tmp_path / "copy")
    copy = node("copy")
    copy.councils.cast_vote(proposal, "yes", push=False)
    ops.ana.vote(proposal, "no")
    copy.recover_chain()
    for reader in (copy, ops.ci):
        assert reader.tally(proposal).count.get_vote(ops.ana.key) == "no"


@pytest.mark.slow
def test_new_directory_with_gate_key_cannot_spend_approval(ops, node, tmp_path):
    gate = GateHarness(ops)
    proposal = gate.approve_call(n=1)
    (tmp_path / "runner").mkdir()
    shutil.copy(ops.gate.directory / "identity.json", tmp_path / "runner")
    runner = node("runner")
    runner.join(ops.relay.url)
    assert GateHarness(ops, runner).present_capability(proposal, n=1) == "not_pending"
    assert gate.attempt_call(n=1) == "ran"


def test_restored_backup_cannot_spend_approval_again(ops, node, tmp_path):
    gate = GateHarness(ops)
    gate.approve_call(n=1)
    capability = gate.grant_standing_capability(uses=1)
    copy_node(ops.gate, tmp_path / "restored")
    assert gate.attempt_call(n=1) == "ran"
    assert gate.attempt_call(ops.bot, to="ops") == "ran"
    restored_gate = GateHarness(ops, node("restored"))
    assert restored_gate.attempt_call(n=1).kind == "pending"
    assert restored_gate.present_capability(capability, ops.bot, to="ops") == "capability_spent"
