"""Proposals and ballots on real nodes."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.councils import (
    HOUR_MS,
    NOW_MS,
    InMemoryCouncil,
    build_charter_toml,
    sign_record,
    verify_with_both_verifiers,
)
from support.peers import Sender, import_envelopes
from vera import InputError, Level, Refused, limits
from vera.council import records
from vera.system.clock import get_time_ms
from vera.wire.envelope import Draft
from vera.wire.multipart import get_document_topic


@pytest.fixture
def sole_member(node):
    """A node with no relay that is the only member of its council."""
    member = node()
    member.councils.create(build_charter_toml({"a": (member.key, "h")}))
    return member


def get_refusal_kind(voter, proposal, vote="yes"):
    with pytest.raises(Refused) as raised:
        voter.vote(proposal, vote)
    return raised.value.kind


def transfer_log_reversed(source, target):
    file = io.BytesIO()
    source.export_to(file)
    import_envelopes(target, file.getvalue().splitlines()[::-1])


def test_large_action_is_approved_through_files(node):
    ana, bot = node("ana"), node("bot")
    seats = {"a": (ana.key, "h"), "b": (bot.key, "a")}
    council_id = ana.councils.create(build_charter_toml(seats)).council
    action = {"patch": '"é\\\U0001f600' * 100_000}
    proposal = ana.propose("Patch", action).digest
    ana.vote(proposal, "yes")
    transfer_log_reversed(ana, bot)
    bot.councils.trust(council_id)
    bot.vote(proposal, "yes")
    transfer_log_reversed(bot, ana)
    report = verify_with_both_verifiers(
        ana.attest(proposal), council_id, get_time_ms(), action=action
    )
    assert report["approved"]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"action": "x" * limits.MAX_RECORD_BYTES}, "limit"),
        ({"title": " "}, "title is blank"),
        ({"title": "x" * 201}, "201 characters"),
        ({"lifetime_ms": 0}, "lifetime"),
        ({"lifetime_ms": limits.MAX_PROPOSAL_LIFETIME_MS + 1}, "at most 365 days"),
        ({"rule": "amend"}, "charter's rules"),
        ({"council": "other"}, "matches 0 trusted councils"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_proposal_is_refused(sole_member, arguments, expected_error):
    with pytest.raises(InputError, match=expected_error):
        sole_member.propose(**{"title": "Deploy"} | arguments)
    assert sole_member.councils.list_decisions() == []


@pytest.mark.parametrize(
    ("vote", "reason", "expected_error"),
    [("maybe", None, "not one of yes, no, abstain"), ("no", "x" * 501, "501 characters")],
    ids=["vote", "reason"],
)
def test_invalid_ballot_is_refused(sole_member, vote, reason, expected_error):
    proposal = sole_member.propose("Deploy").digest
    with pytest.raises(InputError, match=expected_error):
        sole_member.vote(proposal, vote, reason)


def test_ballot_counts_whatever_the_voters_local_level(ops):
    ops.gate.allow(ops.ana.key, Level.OBSERVER)
    proposal = ops.propose(1)
    ops.approve_proposal(proposal)
    assert ops.sync_decision(ops.gate, proposal).get_state(get_time_ms()) == "approved"
    assert ops.ana.inbox(held=True).messages == []


def test_ballot_does_not_count_for_an_identical_proposal(sole_member):
    sole_member.vote(sole_member.propose("Deploy", 1).digest, "yes")
    assert sole_member.tally(sole_member.propose("Deploy", 1).digest).count.tally.approvals == 0


def test_concurrent_votes_from_one_key_do_not_void_it(sole_member, node):
    proposal = sole_member.propose("Deploy").digest
    sole_member.vote(proposal, "yes")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda vote: node().vote(proposal, vote), ["yes", "no"] * 3))
    sole_member.vote(proposal, "no")
    decision = sole_member.tally(proposal)
    assert decision.count.void_ballots == {}
    assert decision.get_state(get_time_ms()) == "refused"


def test_proposer_without_a_seat_cannot_vote(ops):
    assert get_refusal_kind(ops.gate, ops.propose()) == "not_a_member"


@pytest.fixture
def expired_proposal(sole_member, monkeypatch):
    proposal = sole_member.propose("Deploy", lifetime_ms=1000).digest
    for module in ("ballots", "decisions"):
        monkeypatch.setattr(f"vera.governance.{module}.get_time_ms", lambda: get_time_ms() + 2000)
    return proposal


def test_expired_proposal_takes_no_yes(sole_member, expired_proposal):
    assert get_refusal_kind(sole_member, expired_proposal) == "proposal_expired"


def test_expired_proposal_takes_a_late_no(sole_member, expired_proposal):
    sole_member.vote(expired_proposal, "no")
    assert sole_member.tally(expired_proposal).count.get_vote(sole_member.key) == "no"


def test_expired_proposal_is_listed_only_as_past(sole_member, expired_proposal):
    assert sole_member.councils.list_decisions() == []
    [decision] = sole_member.councils.list_decisions(past=True)
    assert decision.get_state(get_time_ms() + 2000) == "expired"


def test_records_from_an_unlisted_key_are_ignored(node):
    council = InMemoryCouncil().propose()
    part_body = {"digest": council.id, "part": 0, "parts": 1, "text": "{}"}
    drafts = [
        Draft("announce", get_document_topic(council.id), part_body),
        records.build_proposal_draft(
            council.id, council.charter, "deploy", "t", council.id, None, NOW_MS * 2
        ),
    ]
    unlisted_sender = Sender("non-member")
    reader = node()
    import_envelopes(
        reader, [sign_record(unlisted_sender, draft) for draft in drafts] + council.envelopes
    )
    reader.councils.trust(council.id)
    [decision] = reader.councils.list_decisions(past=True)
    assert decision.proposal.digest == council.proposal.digest


def test_unreadable_action_takes_only_a_no(sole_member):
    council = sole_member.councils.find_council(None)
    draft = records.build_proposal_draft(
        council.id, council.charter, "deploy", "t", "0" * 64, None, get_time_ms() + HOUR_MS
    )
    [posted] = sole_member.sync_service.publish_drafts([draft])
    assert get_refusal_kind(sole_member, posted.digest) == "action_unreadable"
    sole_member.vote(posted.digest, "no")
    assert sole_member.tally(posted.digest).get_state(get_time_ms()) == "refused"
