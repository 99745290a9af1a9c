"""Amendment rounds on real nodes: a two-member council in which both must agree."""

import pytest

from support.councils import build_charter_toml, verify_with_both_verifiers
from support.release_fixtures import copy_fixture
from vera import Node, Refused
from vera.council import records
from vera.system.clock import get_time_ms
from vera.wire.multipart import build_part_drafts
from vera.wire.validators import compute_digest

pytestmark = pytest.mark.slow


class TwoMemberCouncil:
    def __init__(self, relay, open_node):
        self.ana, self.bo = open_node("ana"), open_node("bo")
        seats = {"ana": (self.ana.key, "human"), "bo": (self.bo.key, "human")}
        self.toml = build_charter_toml(seats, '[rules.deploy]\nthreshold = "1"')
        for member in (self.ana, self.bo):
            member.join(relay.url)
        self.council = self.ana.councils.create(self.toml).council
        self.bo.councils.trust(self.council)

    def propose_name(self, name):
        """Propose an amendment that changes the charter's name."""
        toml = self.toml.replace('"ops"', f'"{name}"')
        return self.ana.councils.propose_amendment(self.council, toml).posted.digest

    def get_charter_name(self):
        self.ana.sync()
        council = self.ana.councils.find_council(self.council)
        return "frozen" if council.is_frozen else council.charter.name


@pytest.fixture
def pair(relay, node):
    return TwoMemberCouncil(relay, node)


def get_refusal(member, proposal, vote="yes"):
    with pytest.raises(Refused) as raised:
        member.vote(proposal, vote)
    return raised.value


@pytest.mark.parametrize("vote", ["no", "abstain"])
def test_corrected_amendment_passes_after_a_rejection(pair, vote):
    rejected = pair.propose_name("x")
    pair.ana.vote(rejected, "yes")
    pair.bo.vote(rejected, vote)
    corrected = pair.propose_name("y")
    pair.ana.vote(corrected, "yes")
    pair.bo.vote(corrected, "yes")
    assert pair.get_charter_name() == "y"


def test_vote_on_an_amendment_cannot_be_changed(pair):
    amendment = pair.propose_name("x")
    pair.ana.vote(amendment, "yes")
    assert get_refusal(pair.ana, amendment, "no").kind == "irrevocable"


def test_split_vote_resolves_to_the_later_amendment(pair):
    earlier, later = pair.propose_name("x"), pair.propose_name("y")
    pair.ana.vote(earlier, "yes")
    pair.bo.vote(later, "yes")
    assert "later amendment" in get_refusal(pair.bo, earlier).message
    pair.ana.vote(later, "yes")
    assert pair.get_charter_name() == "y"


def test_yes_waits_while_an_earlier_amendment_can_pass(pair):
    earlier, later = pair.propose_name("x"), pair.propose_name("y")
    pair.ana.vote(earlier, "yes")
    refusal = get_refusal(pair.ana, later)
    assert refusal.kind == "rival_amendment"
    assert refusal.message.endswith('"bo"')


def test_tally_says_that_a_blocked_amendment_cannot_pass(pair, cli):
    earlier, later = pair.propose_name("x"), pair.propose_name("y")
    pair.ana.vote(earlier, "yes")
    assert "It can still pass" in cli("ana").run_text("tally", earlier).stdout
    pair.bo.vote(later, "yes")
    assert "It cannot pass" in cli("ana").run_text("tally", earlier).stdout


def test_attestation_after_a_later_round_verifies(pair):
    pair.propose_name("x")
    amendment = pair.propose_name("y")
    pair.bo.vote(amendment, "yes")
    pair.ana.vote(amendment, "yes")
    document = pair.ana.attest(pair.ana.propose("Deploy").digest)
    assert document["amendments"][0]["proposal"]["body"]["round"] == 1
    assert verify_with_both_verifiers(document, pair.council, get_time_ms())["epoch"] == 1


@pytest.mark.parametrize("promise", ["no", "yes_on_later_amendment"])
def test_broken_promise_does_not_freeze_the_council(pair, promise):
    earlier, later = pair.propose_name("x"), pair.propose_name("y")
    pair.ana.vote(earlier, "yes")
    if promise == "no":
        pair.bo.vote(earlier, "no")
        pair.ana.vote(later, "yes")
        pair.bo.vote(later, "yes")
    else:
        pair.bo.vote(later, "yes")
        pair.ana.vote(later, "yes")
    pair.bo.sync_service.publish_drafts([records.build_ballot_draft(earlier, "yes", 1, "human")])
    assert pair.get_charter_name() == "y"
    assert pair.ana.tally(earlier).reason == "superseded"


def test_former_members_cannot_replace_a_passed_amendment(pair):
    passed, conflicting = pair.propose_name("x"), pair.propose_name("y")
    pair.ana.vote(passed, "yes")
    pair.bo.vote(passed, "yes")
    for member in (pair.ana, pair.bo):
        ballots = [(passed, "no"), (conflicting, "yes")]
        member.sync_service.publish_drafts(
            [records.build_ballot_draft(*ballot, 1, "human") for ballot in ballots]
        )
    assert pair.get_charter_name() == "x"


def test_round_that_cannot_be_exceeded_gets_no_yes(pair):
    charter = pair.ana.councils.find_council(pair.council).charter
    successor = pair.ana.councils.parse_charter(pair.toml, "next.toml", charter)
    action = records.build_action(successor.document, private=False)
    expires = get_time_ms() + 60_000
    draft = records.build_proposal_draft(
        pair.council, charter, "amend", "t", compute_digest(action), None, expires, 2**53 - 1
    )
    proposal = pair.ana.sync_service.publish_drafts([*build_part_drafts(action), draft])[-1].digest
    assert get_refusal(pair.bo, proposal).kind == "round_too_high"


def test_expired_amendment_can_still_be_refused(pair, monkeypatch):
    expired = pair.propose_name("x")
    pair.ana.vote(expired, "yes")
    with monkeypatch.context() as patch:
        patch.setattr(
            "vera.governance.ballots.get_time_ms", lambda: get_time_ms() + 30 * 86_400_000
        )
        pair.bo.vote(expired, "no")
    assert pair.ana.vote(pair.propose_name("y"), "yes").published


def test_council_that_release_0_1_0_left_deadlocked_can_amend(tmp_path, cleanup, monkeypatch):
    directory, metadata = copy_fixture("stuck", tmp_path)
    ana, bo = (cleanup.enter_context(Node(directory / name)) for name in ("ana", "bo"))
    earlier, later = sorted((metadata["amendment_x"], metadata["amendment_y"]))
    voter = ana if earlier == metadata["amendment_x"] else bo
    proposed_at = voter.councils.get_decision(later).proposal.ts
    monkeypatch.setattr("vera.governance.ballots.get_time_ms", lambda: proposed_at + 1000)
    voter.councils.cast_vote(later, "yes", push=False)
    assert voter.councils.find_council(None).charter.epoch == 1
