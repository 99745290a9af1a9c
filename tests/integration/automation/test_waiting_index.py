"""The incremental count of the proposals that wait for a key."""

import pytest

from support.gates import GateHarness
from vera import limits
from vera.governance import waiting_index
from vera.governance.repository import CouncilRepository
from vera.system.clock import get_time_ms


@pytest.mark.slow
def test_count_follows_records_and_time_without_recounting_others(ops, monkeypatch, cleanup):
    def count_waiting():
        ops.ana.sync()
        return ops.ana.count_waiting().votes

    def list_waiting_ids(seat=None):
        decisions = ops.ana.councils.list_waiting_decisions(seat=seat)
        return [decision.proposal.digest for decision in decisions]

    gate = GateHarness(ops)
    cleanup.enter_context(gate.service)
    untouched = ops.propose(lifetime_ms=3 * limits.DAY_MS)
    assert count_waiting() == 1
    voted = ops.propose(lifetime_ms=2 * limits.DAY_MS)
    call = gate.propose_call()
    assert count_waiting() == 3
    assert list_waiting_ids() == [call, voted, untouched]
    ops.ana.vote(voted, "yes")
    gate.service.withdraw_call(call)

    counted_ids = []
    count_ballots = CouncilRepository.count_ballots

    def record_count(repository, charter, proposal, *arguments, **options):
        counted_ids.append(proposal.digest)
        return count_ballots(repository, charter, proposal, *arguments, **options)

    monkeypatch.setattr(CouncilRepository, "count_ballots", record_count)
    assert count_waiting() == 1
    assert list_waiting_ids() == [untouched]
    assert list_waiting_ids(ops.bot.key) == [voted, untouched]
    assert voted in counted_ids
    assert untouched not in counted_ids

    # The yes becomes too old, and then each proposal expires.
    for days, expected_count in ((1.5, 2), (2.5, 1), (3.5, 0)):
        now = get_time_ms() + int(days * limits.DAY_MS)
        monkeypatch.setattr(waiting_index, "get_time_ms", lambda now=now: now)
        assert count_waiting() == expected_count
