"""Adding, removing and replacing seats on real nodes."""

import pytest

from support.authenticator import SoftwareAuthenticator
from support.councils import build_charter_toml
from support.error_kinds import expect_error_kind
from vera import InputError, Refused
from vera.council import records
from vera.trust.recovery_code import RecoveryCode
from vera.wire.keys import Signer

pytestmark = pytest.mark.slow

MAJORITY = '[rules.deploy]\nthreshold = "2/3"'
UNANIMITY = '[rules.deploy]\nthreshold = "1"'


class RecoverableCouncil:
    """`ana`, whose seat has a recovery key, `bo` and `cy`, on a private relay."""

    def __init__(self, team, rules=MAJORITY, top=""):
        self.team = team
        self.ana, self.bo, self.cy = map(team.add_member, ("ana", "bo", "cy"))
        self.code = self.ana.keys.create_recovery_code()
        self.recovery_signer = RecoveryCode.from_text(self.code).derive_signer()
        seats = {name: (getattr(self, name).key, "human") for name in ("ana", "bo", "cy")}
        self.toml = build_charter_toml(seats, rules, top)
        self.id = team.root.councils.create(self.toml).council
        for member in (self.ana, self.bo, self.cy):
            member.councils.trust(self.id)

    def recover_ana(self, new_node):
        return new_node.keys.recover(new_node.keys.plan_recovery(self.team.relay.url, self.code))

    def get_charter(self):
        self.team.root.sync()
        council = self.team.root.councils.find_council(self.id)
        assert not council.is_frozen
        return council.charter

    def revoke(self, member):
        members = self.team.root.members
        members.apply_change(members.plan_revoke(member.key))


@pytest.fixture
def council(team):
    return RecoverableCouncil(team)


def frame_proposal(node, proposal):
    node.sync()
    return node.councils.framed(node.councils.get_decision(proposal))


def test_rotation_replaces_every_role_once_and_can_be_repeated(relay, node):
    ana = node("ana")
    ana.join(relay.url)
    toml = build_charter_toml({"ana": (ana.key, "human")}, top='proposers = ["you"]')
    ana.councils.create(toml)
    new_key = Signer().key
    [amendment] = ana.councils.replace_seats([ana.key], new_key)
    charter = ana.councils.find_council(None).charter
    assert amendment.has_passed and charter.listed_keys == [new_key, new_key]
    assert ana.councils.replace_seats([ana.key], new_key) == [amendment]


def test_repetition_finds_the_open_amendment(council):
    new_key = Signer().key
    [amendment] = council.ana.councils.replace_seats([council.ana.key], new_key)
    assert not amendment.has_passed and amendment.problem is None
    assert council.ana.councils.replace_seats([council.ana.key], new_key) == [amendment]
    assert "is not the successor" in frame_proposal(council.bo, amendment.proposal)


def test_viewer_replacement_reports_that_it_cannot_propose(team):
    viewer = team.add_member("viewer")
    council = RecoverableCouncil(team, top=f'viewers = ["{viewer.key}"]')
    viewer.councils.trust(council.id)
    [amendment] = viewer.keys.rotate().amendments
    assert amendment.proposal is None and "does not list" in amendment.problem
    proposal = council.ana.councils.seats.replace_member(None, viewer.key).proposal
    assert "is the successor" in frame_proposal(council.bo, proposal)


def test_retired_key_stops_counting_and_its_successor_is_confirmed(council, node):
    proposal = council.bo.propose("Deploy").digest
    for member in (council.ana, council.bo):
        member.vote(proposal, "yes")
    assert council.cy.tally(proposal).approved
    rotation = council.ana.keys.rotate()
    assert not council.cy.tally(proposal).approved
    amendment = rotation.amendments[0].proposal
    framed = frame_proposal(council.bo, amendment)
    assert "is the successor" in framed and "WARNING" not in framed
    council.bo.vote(amendment, "yes")
    assert council.get_charter().recovery_keys == {rotation.key: council.recovery_signer.key}


def test_recovery_overrides_thief_yes_on_conflicting_amendment(council, node):
    [stolen] = council.ana.keys.rotate().amendments
    recovery = council.recover_ana(node("new"))
    [amendment] = recovery.amendments
    assert amendment.is_trusted and amendment.problem is None
    assert "WARNING" in frame_proposal(council.cy, stolen.proposal)
    assert 'the recovery key of "ana" asks' in frame_proposal(council.cy, amendment.proposal)
    with expect_error_kind("rival_amendment", Refused):
        council.cy.vote(stolen.proposal, "yes")
    council.bo.vote(amendment.proposal, "yes")
    assert council.get_charter().names[recovery.key] == "ana"
    assert node("new").councils.list_trusted_ids() == [council.id]


def test_sole_member_recovers_after_a_thief_has_amended(team, node):
    ana = team.add_member("ana")
    code = ana.keys.create_recovery_code()
    ana.councils.create(build_charter_toml({"ana": (ana.key, "human")}))
    assert ana.keys.rotate().amendments[0].has_passed
    keys = node("new").keys
    recovery = keys.recover(keys.plan_recovery(team.relay.url, code))
    assert recovery.amendments[0].has_passed
    assert node("new").councils.find_council(None).charter.member_keys == [recovery.key]


def test_recovery_code_removes_a_lost_passkey(team, cli, tmp_path):
    ana = team.add_member("ana")
    code_path = tmp_path / "code.txt"
    code_path.write_text(ana.keys.create_recovery_code())
    ana.councils.create(build_charter_toml({"ana": (ana.key, "human")}))
    enrollment = ana.councils.passkeys.propose_passkey(None, SoftwareAuthenticator().passkey)
    assert enrollment.warnings == []
    ana.vote(enrollment.posted.digest, "yes")
    arguments = ("council", "replace", "--agent", "you", "--vote")
    assert cli("ana")(*arguments, code=2)["error"]["kind"] == "no_change"
    assert cli("ana")(*arguments, "--code-file", code_path)["passed"]
    assert ana.councils.has_human_seat()


def test_amendment_of_another_member_gives_a_passkey_seat_no_recovery_key(council):
    passkey = SoftwareAuthenticator().passkey
    enrollment = council.bo.councils.passkeys.propose_passkey(None, passkey).posted.digest
    for member in (council.ana, council.bo):
        member.vote(enrollment, "yes")
    council.bo.keys.create_recovery_code()
    for proposer, is_recorded in ((council.ana, False), (council.bo, True)):
        charter = proposer.councils.seats.remove_member(None, "cy", vote=False).charter
        assert (council.bo.key in charter.recovery_keys) == is_recorded


def test_recovery_key_outvotes_a_no_and_votes_on_nothing_else(team):
    council = RecoverableCouncil(team, UNANIMITY)
    signer, councils = council.recovery_signer, council.bo.councils
    amendment = councils.seats.replace_member(None, "ana", Signer().key, signer, vote=False)
    council.ana.vote(amendment.proposal, "no")
    with expect_error_kind("not_a_member", Refused):
        councils.cast_vote(council.bo.propose("Deploy").digest, "yes", recovery_signer=signer)
    councils.cast_vote(amendment.proposal, "yes", recovery_signer=signer)
    for member in (council.bo, council.cy):
        member.vote(amendment.proposal, "yes")
    assert council.get_charter().epoch == 1


@pytest.mark.parametrize("has_voted", [False, True])
def test_council_of_another_member_is_trusted_only_after_taking_part(council, node, has_voted):
    other_id = council.bo.councils.create(council.toml.replace('"ops"', '"other"')).council
    if has_voted:
        council.ana.councils.trust(other_id)
        council.ana.vote(council.bo.councils.propose_action(other_id, None, "Go").digest, "no")
    amendments = {item.council_id: item for item in council.recover_ana(node("new")).amendments}
    assert amendments[other_id].proposal and amendments[other_id].is_trusted == has_voted
    assert (other_id in node("new").councils.list_trusted_ids()) == has_voted


def test_council_of_a_non_member_is_ignored(relay, node):
    non_member, recovered = node("non-member"), node("recovered")
    old_key, signer = Signer().key, Signer()
    for item in (non_member, recovered):
        item.join(relay.url)
    toml = build_charter_toml({"ana": (old_key, "human")})
    toml = toml.replace(" }", f', recovery = "{signer.key}" }}')
    council_id = non_member.councils.create(toml).council
    assert recovered.councils.replace_seats([old_key], recovered.key, signer) == []
    recovered.councils.trust(council_id)
    assert recovered.councils.replace_seats([old_key], recovered.key, signer)[0].has_passed


def test_revoked_member_does_not_hold_up_the_rounds(council):
    seats = council.ana.councils.seats
    refused = seats.add_member(None, Signer().key, "di", "human").proposal
    council.bo.vote(refused, "no")
    assert "can still pass" in seats.remove_member(None, "cy").problem
    council.revoke(council.cy)
    assert not council.ana.tally(refused).to_json(0)["can_pass"]
    removal = seats.remove_member(None, "cy")
    council.bo.vote(removal.proposal, "yes")
    assert sorted(council.get_charter().names.values()) == ["ana", "bo"]


def test_amendment_that_needs_a_retired_key_cannot_pass(team, cli):
    council = RecoverableCouncil(team, UNANIMITY)
    proposal = council.ana.councils.seats.remove_member(None, "cy").proposal
    council.ana.keys.rotate()
    assert "can still pass" in cli("cy").run_text("tally", proposal).stdout
    council.bo.keys.rotate()
    assert "cannot pass" in cli("cy").run_text("tally", proposal).stdout


def test_rotated_key_cannot_freeze_its_old_council(relay, node):
    ana = node("ana")
    ana.join(relay.url)
    toml = build_charter_toml({"ana": (ana.key, "human")})
    first_council = ana.councils.find_council(ana.councils.create(toml).council)
    [amendment] = ana.councils.replace_seats([ana.key], Signer().key)
    conflicting_charter = ana.councils.parse_charter(toml, "rival", first_council.charter)
    conflicting_amendment = ana.councils.propose_charter(
        first_council, conflicting_charter
    ).posted.digest
    ana.sync_service.publish_drafts(
        [records.build_ballot_draft(conflicting_amendment, "yes", 0, "human")]
    )
    council = ana.councils.find_council(None)
    assert not council.is_frozen and council.charter == amendment.charter


class TestCommands:
    def test_add_and_remove(self, council, cli):
        di = council.team.add_member("di")
        options = ("--agent", di.key, "--domain", "human")
        assert "--name" in cli("ana")("council", "add", *options, code=2)["error"]["hint"]
        proposal = cli("ana")("council", "add", *options, "--name", "di")["proposal"]
        for member in (council.ana, council.bo):
            member.vote(proposal, "yes")
        assert council.get_charter().names[di.key] == "di"
        error = cli("ana")("council", "add", *options, "--name", "x", code=2)["error"]
        assert error["kind"] == "member_listed"

        proposal = cli("ana")("council", "remove", "--agent", "di", "--vote")["proposal"]
        for member in (council.bo, council.cy):
            member.vote(proposal, "yes")
        assert di.key not in council.get_charter().electorate

    def test_removal_that_would_break_a_rule_is_refused(self, team):
        council = RecoverableCouncil(team, "[rules.deploy]\napprovals = 3")
        with expect_error_kind("cannot_pass", InputError):
            council.ana.councils.seats.remove_member(None, "cy")

    def test_critical_keys_are_named(self, team, cli):
        council = RecoverableCouncil(team, UNANIMITY)
        result = cli("ana")("council", "show")
        assert [item["member"] for item in result["critical_keys"]] == ["bo", "cy"]
        assert council.bo.key in cli("ana").run_text("council", "show").stderr
        checks = cli("ana")("doctor", code=1)["checks"]
        fixes = [check["fix"] for check in checks if check["name"] == "lockout"]
        assert ["recovery-code" in fix for fix in fixes] == [True, True]

        council.bo.keys.create_recovery_code()
        proposal = cli("ana")("council", "replace", "--agent", "bo", "--vote")["proposal"]
        assert '+ recovery key of "bo"' in frame_proposal(council.cy, proposal)
        for member in (council.bo, council.cy):
            member.vote(proposal, "yes")
        assert [item["member"] for item in cli("ana")("council", "show")["critical_keys"]] == ["cy"]

    def test_vote_with_a_code(self, council, cli, tmp_path):
        proposal = council.bo.councils.seats.remove_member(None, "cy").proposal
        code_path = tmp_path / "code.txt"
        arguments = ("vote", proposal, "yes", "--yes", "--code-file", code_path)
        code_path.write_text(RecoveryCode().format_text())
        assert cli("bo")(*arguments, code=1)["error"]["kind"] == "not_a_member"
        code_path.write_text(council.code.lower())
        assert cli("bo")(*arguments)["approved"]
