"""Creating and amending a council."""

import re

import pytest

from support.councils import (
    InMemoryCouncil,
    LiveCouncil,
    build_charter_toml,
    verify_with_both_verifiers,
)
from support.peers import Sender, import_envelopes
from vera import InputError, Refused
from vera.audit import AuditOptions, audit_relays
from vera.council.charter_toml import format_charter_toml
from vera.council.tally import Rule
from vera.system.clock import get_time_ms

ANA_KEY = Sender("ana").key
CI_KEY = Sender("ci").key
CHARTER = build_charter_toml(
    {"ana": (ANA_KEY, "human"), "ci": (CI_KEY, "infra")}, LiveCouncil.RULES
)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_error"),
    [
        ('"1/2"', '"3/2"', r"rules.deploy.threshold.*not a share"),
        ('"1/2"', '"1/0"', "not a share"),
        ('"1/2"', "0", "not a share"),
        ('threshold = "1/2"', "approvals = 3", "approvals.*2 members.*never pass"),
        ('threshold = "1/2"', "approvals = 0", "must be from 1"),
        ('threshold = "1/2"', 'approvals = "2"', "must be an integer"),
        ('threshold = "1/2"', "", "exactly one of"),
        ('"1/2"', '"1/2"\napprovals = 1', "exactly one of"),
        ('"1/2"', "1/2", r"not (valid )?TOML.*line 7"),
        ('"1/2"', '"1"\nproposer_votes = false', "never pass"),
        ('"1/2"', '"1"\napprovals_per_domain = 2', "has only 1"),
        ('required_domains = ["human", "infra"]', "approvals_per_domain = 1", "there are none"),
        (', "infra"]', "]", "two or more domains"),
        (', "infra"]', ', "Infra"]', r"required_domains\[1\]"),
        ("required_domains", "required_domain", '"required_domain"'),
        (CI_KEY, ANA_KEY, "members.ci.key.*counts once"),
        (CI_KEY, CI_KEY[:8], "members.ci.key"),
        (CI_KEY, "A" * 43, "not a usable key"),
        ('domain = "infra"', 'domain = "Human"', "only by case"),
        ('"ops"', '"o\\u202eps"', "cannot be a name"),
    ],
)
def test_invalid_charter_is_refused_with_its_location(node, old_text, new_text, expected_error):
    creator = node()
    with pytest.raises(InputError, match=expected_error):
        creator.councils.create(CHARTER.replace(old_text, new_text))
    assert creator.status().messages == 0


def test_decimal_threshold_is_not_rounded(node):
    charter = node().councils.create(CHARTER.replace('"1/2"', "0.67")).charter
    assert charter.rules["deploy"].get_required_approvals(6) == 5


def test_formatted_charter_parses_to_the_same_digest(node):
    councils = node().councils
    charter = councils.parse_charter(CHARTER, "first")
    toml = "\n".join(format_charter_toml(charter))
    assert councils.parse_charter(toml, "second").digest == charter.digest


def test_members_who_cannot_post_are_named(team):
    outsider_key = Sender().key
    seats = {"in": (team.add_member("in").key, "h"), "out": (outsider_key, "h")}
    assert team.root.councils.create(build_charter_toml(seats)).cannot_post == [outsider_key]


def test_amendment_shows_only_the_changed_clauses(ops):
    new_key = Sender("new").key
    amendment = ops.ci.councils.propose_amendment(None, ops.toml.replace(ops.bot.key, new_key))
    text = ops.ana.councils.framed(ops.sync_decision(ops.ana, amendment.posted.digest))
    changes = re.findall(r"change: (.) member .*key (\S+)", text)
    assert changes == [("-", ops.bot.key), ("+", new_key)]
    assert text.count("change:") == 2
    assert 'what: change member "bot"\n' in text


def replace_bot_key(ops, new_key):
    amendment = ops.ci.councils.propose_amendment(None, ops.toml.replace(ops.bot.key, new_key))
    ops.approve_proposal(amendment.posted.digest)


@pytest.mark.slow
def test_cli_amends_the_charter_that_it_printed(ops, cli, tmp_path):
    new_key = Sender("new").key
    toml = cli("ci").run_text("council", "show", "--toml").stdout
    (tmp_path / "next.toml").write_text(toml.replace(ops.bot.key, new_key))
    ops.approve_proposal(
        cli("ci")("council", "amend", "--file", tmp_path / "next.toml")["proposal"]
    )
    assert new_key in ops.ci.councils.find_council(None).charter.electorate


def test_amendment_replaces_a_lost_key(ops, node):
    new_member = node("new")
    new_member.join(ops.relay.url)
    replace_bot_key(ops, new_member.key)
    with pytest.raises(Refused) as raised:
        ops.propose()
    assert raised.value.kind == "not_a_member"

    new_member.councils.trust(ops.id)
    proposal = new_member.propose("Again", council="ops", rule="deploy").digest
    ops.approve_proposal(proposal)
    report = verify_with_both_verifiers(
        new_member.attest(proposal), ops.id, get_time_ms(), min_epoch=1
    )
    assert report["approved"]


def test_amendment_ends_earlier_proposals(ops):
    proposal = ops.propose()
    ops.approve_proposal(proposal)
    document = ops.ana.attest(proposal)
    other_toml = ops.toml.replace(ops.bot2.key, Sender("other").key)
    other_amendment = ops.ci.councils.propose_amendment(None, other_toml).posted.digest
    replace_bot_key(ops, Sender("new").key)

    assert ops.sync_decision(ops.ana, proposal).reason == "superseded"
    assert ops.sync_decision(ops.ana, other_amendment).reason == "superseded"
    with pytest.raises(Refused) as raised:
        ops.ana.attest(proposal)
    assert raised.value.kind == "superseded"
    report = audit_relays(
        ops.relay.url, options=AuditOptions(attestations={"old": document})
    ).report
    assert [problem.kind for problem in report.errors.items] == ["council_amended"]


def test_conflicting_amendments_freeze_the_council(node):
    council = InMemoryCouncil(rule=Rule("1/2"))
    reader = node()
    reader.councils.trust(council.id)
    for voters, is_frozen in (([0, 1], False), ([2, 3], True)):
        council.pass_amendment(voters, "h", names=[str(voters)])
        import_envelopes(reader, council.envelopes)
        assert reader.councils.find_council(None).is_frozen == is_frozen
    reasons = {decision.reason for decision in reader.councils.list_decisions(past=True)}
    assert reasons == {"council_frozen"}
    with pytest.raises(Refused) as raised:
        reader.propose("title")
    assert raised.value.kind == "council_frozen"
