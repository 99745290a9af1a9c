"""Seats that vote with passkeys, on real nodes and a relay."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest

from support.authenticator import ASSERTION_FAULTS, ORIGIN, SoftwareAuthenticator
from support.cli import InProcessCli
from support.councils import HOUR_MS, build_charter_toml
from support.gates import GateHarness
from support.passkey_councils import cast_passkey_vote, negate_signature
from vera import Level, Node, Refused
from vera.council import passkey_ballots, passkeys, records
from vera.council.charter import build_charter
from vera.council.charter_toml import format_charter_toml
from vera.council.passkey_ballots import PasskeyBallot
from vera.council.tally import Rule
from vera.errors import Invalid, VeraError
from vera.governance.attestations import verify_attestation
from vera_tools.local_relay import LocalRelay

NONCE = b"nonce"


class PasskeyTeam:
    """`ana` has a key and a passkey, `kim` has only a passkey, and `console` is a viewer."""

    def __init__(self, relay, open_node):
        self.relay = relay
        self.root = open_node("server")
        nodes = [open_node(name) for name in ("ana", "console", "gate", "non-member")]
        self.ana, self.console, self.gate, self.non_member = nodes
        self.ana_passkey, self.kim_passkey = SoftwareAuthenticator(), SoftwareAuthenticator("EdDSA")
        self.kim_seat = "1" * 32
        members = [
            {"name": "ana", "key": self.ana.key, "passkeys": [self.ana_passkey.passkey.to_json()]},
            {"name": "kim", "id": self.kim_seat, "passkeys": [self.kim_passkey.passkey.to_json()]},
        ]
        members = [member | {"domain": "human"} for member in members]
        rules = {"amend": Rule(2), "deploy": Rule(1)}
        charter = build_charter("ops", members, [self.gate.key], rules, viewers=[self.console.key])
        for node in nodes:
            node.join(relay.url)
        self.toml = "\n".join(format_charter_toml(charter))
        self.id = self.ana.councils.create(self.toml).council
        for node in nodes:
            node.councils.trust(self.id)
        self.service = self.console.councils.passkeys

    def propose(self, **options):
        return self.gate.councils.propose_action(self.id, "deploy", "Deploy", 7, **options).digest

    def get_votes(self, proposal, node=None):
        node = node or self.gate
        node.sync()
        count = node.councils.get_decision(proposal).count
        return count.get_vote(self.ana.key), count.get_vote(self.kim_seat)

    def prepare_statement(self, proposal, vote="yes"):
        return self.service.prepare_ballot(proposal, self.ana.key, vote).statement

    def revoke_key(self, key):
        self.root.members.apply_change(self.root.members.plan_revoke(key))


def publish_draft(node, draft):
    assert node.sync_service.publish_drafts([draft], push=True)[0].published


def carry_unchecked(carrier, statement, credential):
    record = PasskeyBallot(statement, passkeys.parse_browser_assertion(credential))
    publish_draft(carrier, passkey_ballots.build_passkey_ballot_draft(record))


def get_refusal_kind(function, *arguments):
    with pytest.raises(Refused) as raised:
        function(*arguments)
    return raised.value.kind


@pytest.fixture(scope="module")
def shared_team(tmp_path_factory):
    directory = tmp_path_factory.mktemp("passkeys")
    with ExitStack() as stack:
        relay = stack.enter_context(LocalRelay(directory / "server", "--open"))
        yield PasskeyTeam(relay, lambda name: stack.enter_context(Node(directory / name)))


@pytest.fixture
def verified_assertions(monkeypatch):
    """The assertions that this process has tried to verify."""
    assertions = []
    verify_assertion = passkeys.verify_assertion

    def record_verification(passkey, assertion, challenge):
        assertions.append(assertion)
        verify_assertion(passkey, assertion, challenge)

    monkeypatch.setattr(passkeys, "verify_assertion", record_verification)
    return assertions


@pytest.fixture
def own_team(relay, node):
    return PasskeyTeam(relay, node)


def test_gate_runs_a_call_that_a_passkey_approved(shared_team, cleanup):
    team = shared_team
    gate = GateHarness(team)
    cleanup.enter_context(gate.service)
    proposal = gate.propose_call(to="ops")
    team.console.sync()
    waiting = team.console.councils.list_waiting_decisions(seat=team.kim_seat)
    [decision] = [item for item in waiting if item.proposal.digest == proposal]
    assert team.console.councils.action(decision)["value"]["arguments"] == {"to": "ops"}
    assert team.console.councils.list_waiting_decisions() == []

    cast_passkey_vote(team.console, team.kim_passkey, proposal)
    assert gate.attempt_call(to="ops") == "ran"
    cast_passkey_vote(team.console, team.kim_passkey, proposal, "no")

    # The receipt names the yes, so the later no does not change the record of the run.
    team.gate.sync()
    attestation = team.gate.trails.export_trail(proposal)["attestation"]
    assert [record["body"]["ballot"]["vote"] for record in attestation["ballots"]] == ["yes"]
    assert verify_attestation(attestation, team.id, rule="deploy")


def test_key_of_a_passkey_seat_or_a_viewer_cannot_vote(shared_team):
    team = shared_team
    proposal = team.propose()
    assert get_refusal_kind(team.ana.vote, proposal, "yes") == "passkey_required"
    assert get_refusal_kind(team.console.vote, proposal, "yes") == "not_a_member"
    for node in (team.ana, team.console):
        publish_draft(node, records.build_ballot_draft(proposal, "yes", 0, "human"))
    assert team.get_votes(proposal) == ("silent", "silent")
    assert team.gate.councils.get_decision(proposal).count.tally.approvals == 0


def test_only_members_and_viewers_read_a_private_action(shared_team):
    proposal = shared_team.propose(private=True)
    for name, is_readable in (("ana", True), ("console", True), ("non_member", False)):
        node = getattr(shared_team, name)
        node.sync()
        node.identity.load_signer()
        assert bool(node.councils.action(node.councils.get_decision(proposal))) is is_readable


def test_carrier_publishes_no_faulty_assertion(shared_team):
    team = shared_team
    proposal = team.propose()
    statement = team.prepare_statement(proposal)
    credentials = [
        team.ana_passkey.sign_challenge(statement.challenge, **fault)
        for fault in ASSERTION_FAULTS.values()
    ]
    credentials.append(team.kim_passkey.sign_challenge(statement.challenge))
    credentials.append(team.ana_passkey.sign_challenge(passkeys.build_sign_in_challenge(NONCE)))
    for credential in credentials:
        with pytest.raises(Invalid):
            team.service.publish_ballot(statement, credential)
    assert team.get_votes(proposal) == ("silent", "silent")


def test_carrier_refuses_a_stale_or_repeated_statement(shared_team):
    team = shared_team
    proposal = team.propose()
    approval, refusal = (team.prepare_statement(proposal, vote) for vote in ("yes", "no"))

    def publish_statement(statement):
        credential = team.ana_passkey.sign_challenge(statement.challenge)
        return team.service.publish_ballot(statement, credential)

    for offset_ms in (-HOUR_MS, HOUR_MS):
        misdated = replace(approval, ts=approval.ts + offset_ms)
        assert get_refusal_kind(publish_statement, misdated) == "stale_ballot"
    assert publish_statement(approval).published
    assert get_refusal_kind(publish_statement, approval) == "already_counted"
    assert get_refusal_kind(publish_statement, refusal) == "stale_ballot"
    assert team.get_votes(proposal) == ("yes", "silent")


def test_any_key_carries_a_ballot_and_none_replays_it(shared_team):
    team = shared_team
    proposal = team.propose()
    approval = team.prepare_statement(proposal)
    carry_unchecked(team.non_member, approval, team.ana_passkey.sign_challenge(approval.challenge))
    assert team.get_votes(proposal) == ("yes", "silent")
    cast_passkey_vote(team.console, team.ana_passkey, proposal, "no")
    credential = team.ana_passkey.sign_challenge(
        approval.challenge, edit_signature=negate_signature
    )
    carry_unchecked(team.non_member, approval, credential)
    carry_unchecked(team.non_member, replace(approval, counter=2), credential)
    assert team.get_votes(proposal) == ("no", "silent")


def test_each_stored_ballot_is_verified_once(shared_team, verified_assertions):
    team = shared_team
    proposal = team.propose()
    statement = team.prepare_statement(proposal)
    credential = team.ana_passkey.sign_challenge(statement.challenge)
    invalid_credential = team.ana_passkey.sign_challenge(bytes(32))
    for item in (invalid_credential, invalid_credential, credential, credential):
        carry_unchecked(team.non_member, statement, item)
        votes = team.get_votes(proposal)
    assert votes == ("yes", "silent")
    assert len(verified_assertions) == 3


@pytest.mark.slow
def test_reopened_node_skips_rejected_passkey_ballots(own_team, verified_assertions):
    team = own_team
    proposal = team.propose()
    statement = team.prepare_statement(proposal)
    invalid_credential = team.ana_passkey.sign_challenge(bytes(32))
    for _ in range(40):
        carry_unchecked(team.non_member, statement, invalid_credential)
    cast_passkey_vote(team.console, team.kim_passkey, proposal)
    assert team.get_votes(proposal) == ("silent", "yes")
    cast_passkey_vote(team.console, team.ana_passkey, proposal, "no")

    def count_verifications():
        verified_assertions.clear()
        with Node(team.gate.directory) as reopened_gate:
            assert team.get_votes(proposal, reopened_gate) == ("no", "yes")
        return len(verified_assertions)

    assert count_verifications() == 2
    path = team.gate.directory / "passkey-ballots" / f"{proposal}.json"
    saved_fields = json.loads(path.read_text())
    other_extent = ["0" * 64, *saved_fields["extent"][1:]]
    for content in ("{", json.dumps(saved_fields | {"extent": other_extent, "positions": []})):
        path.write_text(content)
        assert count_verifications() == 42
        assert count_verifications() == 2


def test_sign_in_needs_a_listed_passkey_and_its_own_challenge(shared_team):
    team = shared_team
    team.console.sync()
    challenge = passkeys.build_sign_in_challenge(NONCE)
    credential = team.kim_passkey.sign_challenge(challenge)
    verify_sign_in = team.service.verify_sign_in
    [seat] = verify_sign_in(credential, NONCE, ORIGIN)
    assert (seat.council_id, seat.seat, seat.name) == (team.id, team.kim_seat, "kim")
    with pytest.raises(Invalid):
        verify_sign_in(credential, b"other", ORIGIN)
    with pytest.raises(Invalid):
        verify_sign_in(team.kim_passkey.sign_challenge(bytes(32)), bytes(32), ORIGIN)
    unlisted_credential = SoftwareAuthenticator().sign_challenge(challenge)
    assert get_refusal_kind(verify_sign_in, unlisted_credential, NONCE, ORIGIN) == "unknown_passkey"
    assert get_refusal_kind(verify_sign_in, credential, NONCE, "https://a.com") == "unknown_passkey"


@pytest.mark.slow
def test_commands_describe_passkey_seats(shared_team, monkeypatch):
    team = shared_team
    monkeypatch.delenv("VERA_ALLOW_UNLOCKED", raising=False)
    cli = InProcessCli(team.ana.directory)
    proposal = team.propose()
    assert proposal[:8] in cli.run_text("proposals", "--waiting").stdout
    refusal = cli.run_text("vote", proposal, "yes", "--yes", code=1).stderr
    assert "votes with a passkey" in refusal and ORIGIN in refusal
    cli("council", "trust", team.id)
    assert not team.ana.identity.is_locked

    process = cli.run_text("council", "show")
    assert team.kim_passkey.passkey.fingerprint in process.stdout
    assert "(views)" in process.stdout
    assert "Enroll a second passkey" in process.stderr
    assert cli("council", "show")["viewers"] == [team.console.key]
    assert cli("council", "show", "--toml")["toml"] == team.toml

    cast_passkey_vote(team.console, team.kim_passkey, proposal)
    assert "kim" in cli.run_text("tally", proposal).stdout
    path = team.ana.directory.parent / "attestation.json"
    cli("attest", proposal, "--prove", "--out", path)
    assert cli("verify-attestation", path, "--council", team.id, "--rule", "deploy")["approved"]
    cli("audit", "--url", team.relay.url, "--attestation", path)


@pytest.mark.slow
def test_revocation_affects_the_voter_and_not_the_carrier(own_team):
    team = own_team
    for node in (team.gate, team.console):
        node.node_directory.trust_root(team.root.key)
    team.root.members.apply_change(team.root.members.plan_grant(team.console.key, Level.POSTER))
    proposal = team.propose()
    cast_passkey_vote(team.console, team.ana_passkey, proposal)
    cast_passkey_vote(team.console, team.kim_passkey, proposal)
    team.revoke_key(team.console.key)
    with Node(team.gate.directory) as restarted_gate:
        assert team.get_votes(proposal, restarted_gate) == ("yes", "yes")
        assert restarted_gate.trust.get_policy().is_revoked(team.console.key)
    team.revoke_key(team.ana.key)
    assert team.get_votes(proposal) == ("revoked", "yes")
    service = team.gate.councils.passkeys
    assert service.find_seat(team.gate.councils.find_council(None), team.ana_passkey.id) is None
    assert get_refusal_kind(service.prepare_ballot, proposal, team.ana.key, "yes") == "revoked"


@pytest.mark.slow
def test_passkey_seats_follow_the_rules_for_rounds(own_team):
    team = own_team
    first = team.gate.councils.passkeys.propose_viewer(None, team.non_member.key).posted.digest
    new_passkey = SoftwareAuthenticator("RS256")
    enrollment = team.gate.councils.passkeys.propose_passkey(None, new_passkey.passkey, "kim")
    second = enrollment.posted.digest
    cast_passkey_vote(team.console, team.ana_passkey, first)
    arguments = (team.console, team.ana_passkey)
    assert get_refusal_kind(cast_passkey_vote, *arguments, first, "no") == "irrevocable"
    assert get_refusal_kind(cast_passkey_vote, *arguments, second) == "rival_amendment"
    cast_passkey_vote(team.non_member, team.kim_passkey, second)
    cast_passkey_vote(*arguments, second)

    proposal = team.propose(private=True)
    cast_passkey_vote(team.console, new_passkey, proposal)
    assert team.get_votes(proposal) == ("silent", "yes")
    assert verify_attestation(team.gate.attest(proposal), team.id, rule="deploy", min_epoch=1)


@pytest.mark.slow
def test_yes_on_an_amendment_needs_a_reachable_relay(own_team):
    team = own_team
    amendment = team.gate.councils.passkeys.propose_viewer(None, team.non_member.key).posted.digest
    team.prepare_statement(amendment)
    team.relay.stop()
    with pytest.raises(VeraError) as raised:
        team.prepare_statement(amendment)
    assert raised.value.exit_code == 3
    assert team.prepare_statement(amendment, "no").vote == "no"


@pytest.mark.slow
def test_sole_member_adopts_a_passkey_with_the_last_vote_of_its_key(relay, node):
    ana = node("ana")
    ana.join(relay.url)
    toml = build_charter_toml({"ana": (ana.key, "human")})
    council_id = ana.councils.create(toml).council
    first_council = ana.councils.find_council(None)
    authenticator = SoftwareAuthenticator(origin="http://localhost:8471")
    enrollment = ana.councils.passkeys.propose_passkey(None, authenticator.passkey)
    key_warning, passkey_warning = enrollment.warnings
    assert ana.key in key_warning and "one passkey" in passkey_warning
    framed = ana.councils.framed(ana.councils.get_decision(enrollment.posted.digest))
    assert authenticator.passkey.fingerprint in framed and "can never be amended" in framed
    assert ana.councils.has_human_seat()
    ana.vote(enrollment.posted.digest, "yes")
    assert not ana.councils.has_human_seat()

    proposal = ana.councils.propose_action(None, None, "Deploy").digest
    cast_passkey_vote(ana, authenticator, proposal)
    assert verify_attestation(ana.attest(proposal), council_id)

    # The key can neither vote for its own return, nor replace the amendment that it passed.
    reversal = ana.councils.propose_amendment(None, toml).posted.digest
    assert get_refusal_kind(ana.vote, reversal, "yes") == "passkey_required"
    publish_draft(ana, records.build_ballot_draft(reversal, "yes", 0, "human"))
    assert ana.councils.find_council(None).charter.digest == enrollment.charter.digest
    conflicting_charter = ana.councils.parse_charter(toml, "rival", first_council.charter)
    conflicting_amendment = ana.councils.propose_charter(
        first_council, conflicting_charter
    ).posted.digest
    publish_draft(ana, records.build_ballot_draft(conflicting_amendment, "yes", 0, "human"))
    council = ana.councils.find_council(None)
    assert not council.is_frozen and council.charter.digest == enrollment.charter.digest
