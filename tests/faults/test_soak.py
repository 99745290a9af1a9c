"""The hook, `vera gate`, `vera run`, two consoles and a relay, together under random SIGKILL.

`SOAK_SECONDS` sets the duration. `SOAK_SEED` sets the order of the kills and their delays.
"""

import json
import os
from collections import Counter
from contextlib import ExitStack
from copy import deepcopy

import pytest

from support.councils import LiveCouncil
from support.hooks import needs_linux
from support.relay_processes import run_shared_relay
from support.soak import Soak
from vera import Node
from vera.system.clock import get_time_ms
from vera_recount import recount

DURATION_SECONDS = float(os.environ.get("SOAK_SECONDS", "12"))
SEED = int(os.environ.get("SOAK_SEED", "1"))

pytestmark = [pytest.mark.slow, needs_linux, pytest.mark.timeout(300 + 2 * DURATION_SECONDS)]


@pytest.fixture(scope="module")
def evidence(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("soak")
    with ExitStack() as stack:
        relay = stack.enter_context(run_shared_relay(request, tmp_path_factory, "--open"))
        ops = LiveCouncil(relay, lambda name: stack.enter_context(Node(directory / name)))
        return Soak(ops, directory, SEED).collect_evidence(DURATION_SECONDS)


def count_effects(evidence):
    return Counter(call_id for kind, call_id in evidence.events if kind == "write")


def recount_trails(evidence):
    """Return the report of `vera-recount` for each proposal."""
    reports = {}
    for proposal, trail in evidence.trails.items():
        gate_key = evidence.gate_keys[evidence.call_ids[proposal].partition("-")[0]]
        content = json.dumps(trail).encode()
        reports[proposal] = recount(
            content, evidence.council, rule="deploy", gate=gate_key, at=get_time_ms()
        )
    return reports


def list_runs(evidence):
    """Return the proposal, the call id and the outcome of each run in a valid trail."""
    return [
        (proposal, evidence.call_ids[proposal], run["outcome"])
        for proposal, report in recount_trails(evidence).items()
        for run in report.get("executed", [])
    ]


def find_effects_without_assent(evidence):
    return [
        call_id
        for index, (kind, call_id) in enumerate(evidence.events)
        if kind == "write" and ("assent", call_id) not in evidence.events[:index]
    ]


def find_repeated_effects(evidence):
    return [call_id for call_id, count in count_effects(evidence).items() if count > 1]


def find_effects_without_receipt(evidence):
    return count_effects(evidence) - Counter(call_id for _, call_id, _ in list_runs(evidence))


def find_successes_without_effect(evidence):
    logged_successes = {call for _, call, outcome in list_runs(evidence) if outcome == "succeeded"}
    return (evidence.successful_calls | logged_successes) - count_effects(evidence).keys()


def find_lost_proposals(evidence):
    return evidence.pending_proposals - evidence.trails.keys()


def find_lost_votes(evidence):
    return evidence.votes - evidence.logged_votes


def find_lost_approvals(evidence):
    """A caller repeats an approved call until it is refused, so its approval must be used."""
    used_proposals = {proposal for proposal, _, _ in list_runs(evidence)}
    return (evidence.approved_proposals & evidence.pending_proposals) - used_proposals


def find_invalid_trails(evidence):
    return [report for report in recount_trails(evidence).values() if not report["valid"]]


def move_effect_before_assent(evidence, proposal):
    effect = ("write", evidence.call_ids[proposal])
    evidence.events.remove(effect)
    evidence.events.insert(0, effect)


def repeat_effect(evidence, proposal):
    evidence.events.append(("write", evidence.call_ids[proposal]))


def delete_effect(evidence, proposal):
    evidence.events.remove(("write", evidence.call_ids[proposal]))


def delete_trail(evidence, proposal):
    evidence.pending_proposals.add(proposal)
    del evidence.trails[proposal]


def delete_ballots(evidence, proposal):
    evidence.logged_votes = {vote for vote in evidence.logged_votes if vote[0] != proposal}


def delete_receipts(evidence, proposal):
    evidence.trails[proposal]["receipts"].clear()


# Each check, with a fault that it must detect.
CHECKS = {
    find_effects_without_assent: move_effect_before_assent,
    find_repeated_effects: repeat_effect,
    find_effects_without_receipt: delete_trail,
    find_successes_without_effect: delete_effect,
    find_lost_proposals: delete_trail,
    find_lost_votes: delete_ballots,
    find_lost_approvals: delete_trail,
    find_invalid_trails: delete_receipts,
}


def test_every_interface_has_effects_and_refusals(evidence):
    effect_counts = Counter(call_id.partition("-")[0] for call_id in count_effects(evidence))
    print(f"\nkills: {evidence.kill_counts.total()}, {dict(evidence.kill_counts)}")
    print(f"responses: {dict(evidence.response_counts)}")
    print(f"trails: {len(evidence.trails)}, approved: {len(evidence.approved_proposals)}")
    print(f"votes: {len(evidence.votes)}, effects: {dict(effect_counts)}")
    print(f"outcomes: {dict(Counter(outcome for _, _, outcome in list_runs(evidence)))}")
    assert effect_counts.keys() == {"hook", "mcp", "run"}
    assert evidence.response_counts["refused"] >= len(effect_counts)


@pytest.mark.parametrize("find_violations", CHECKS)
def test_invariant_holds(evidence, find_violations):
    assert not find_violations(evidence)


@pytest.mark.parametrize(("find_violations", "inject_fault"), CHECKS.items())
def test_check_detects_its_fault(evidence, find_violations, inject_fault):
    runs = list_runs(evidence)
    proposal = next(proposal for proposal, call, _ in runs if call in evidence.successful_calls)
    faulty_evidence = deepcopy(evidence)
    inject_fault(faulty_evidence, proposal)
    assert find_violations(faulty_evidence)
