"""`proposers = ["*"]` and `approvals = N`, in both verifiers."""

import pytest

from support import attestation_builders as builders
from support.councils import InMemoryCouncil, build_charter_toml, verify_with_both_verifiers
from support.peers import Sender
from vera import InputError
from vera.council.charter_toml import format_charter_toml, read_charter_toml
from vera.council.tally import Rule
from vera.wire.config_reader import ConfigValue
from vera.wire.validators import compute_digest

AGENT = Sender("agent")
OTHER_AGENT = Sender("other agent")


def verify_decision(council, yes_count=1, sealer=None, **options):
    ballots = [council.sign_ballot(index) for index in range(yes_count)]
    document = council.seal_attestation(ballots, sealer)
    return verify_with_both_verifiers(document, council.id, **options)["reason"]


def read_charter(toml):
    return read_charter_toml(ConfigValue.from_toml(toml, "the charter"), str)


@pytest.mark.parametrize(
    ("approvals", "yes_count", "expected_reason"),
    [
        (2, 1, "threshold_failed"),
        (2, 2, "approved"),
        (1, 1, "approved"),
        (4, 3, "threshold_failed"),
    ],
)
def test_approvals_is_a_count(approvals, yes_count, expected_reason):
    council = InMemoryCouncil("hhh", Rule(approvals)).propose()
    assert verify_decision(council, yes_count) == expected_reason


@pytest.mark.parametrize(
    "quorum_fields",
    [
        {},
        {"approvals": 0},
        {"approvals": True},
        {"approvals": "2"},
        {"threshold": 1},
        {"approvals": 1, "threshold": "1"},
    ],
)
def test_malformed_quorum_is_a_bad_charter(quorum_fields):
    rule = builders.omit_members(builders.build_rule(), "threshold") | quorum_fields
    charter = builders.build_charter(rules={"main": rule})
    report = verify_with_both_verifiers(
        builders.build_attestation(charter), compute_digest(charter)
    )
    assert report["reason"] == "bad_charter"


@pytest.mark.parametrize(
    ("proposers", "expected_reason"), [(["*"], "approved"), ([], "bad_proposal")]
)
def test_unlisted_proposer_needs_the_wildcard(proposers, expected_reason):
    council = InMemoryCouncil("h", proposers=proposers).propose(proposer=AGENT)
    assert verify_decision(council) == expected_reason


@pytest.mark.parametrize(
    ("proposer", "expected_reason"), [(None, "approved"), (AGENT, "bad_proposal")]
)
def test_wildcard_does_not_cover_amendments(proposer, expected_reason):
    council = InMemoryCouncil("h", proposers=["*"])
    successor = InMemoryCouncil("hh", parent=council)
    council.propose(successor.charter.document, "amend", proposer=proposer)
    assert verify_decision(council, rule="amend") == expected_reason


@pytest.mark.parametrize(
    ("sealer", "action", "is_private", "expected_reason"),
    [
        (AGENT, "go", False, "approved"),
        (OTHER_AGENT, "go", False, "unknown_sealer"),
        (OTHER_AGENT, {"gate": OTHER_AGENT.key}, False, "approved"),
        (OTHER_AGENT, {"gate": OTHER_AGENT.key}, True, "unknown_sealer"),
    ],
)
def test_unlisted_sealer_must_be_proposer_or_gate(sealer, action, is_private, expected_reason):
    council = InMemoryCouncil("h", proposers=["*"])
    council.propose(action, private=is_private, proposer=AGENT)
    assert verify_decision(council, sealer=sealer) == expected_reason


def test_unlisted_gate_cannot_seal_without_the_wildcard():
    council = InMemoryCouncil("h").propose({"gate": AGENT.key})
    assert verify_decision(council, sealer=AGENT) == "unknown_sealer"


def test_formatted_charter_keeps_wildcard_and_count():
    toml = build_charter_toml(
        {"a": (AGENT.key, "h")}, "[rules.r]\napprovals = 1", 'proposers = ["*"]'
    )
    charter = read_charter(toml)
    assert charter.document["proposers"] == ["*"]
    assert charter.document["rules"]["r"]["approvals"] == 1
    assert read_charter("\n".join(format_charter_toml(charter))).digest == charter.digest


def test_charter_that_could_never_be_amended_is_refused():
    rules = "[rules.r]\napprovals = 1\nproposer_votes = false"
    toml = build_charter_toml({"a": (AGENT.key, "h")}, rules, 'proposers = ["*"]')
    with pytest.raises(InputError, match="no amendment could ever pass"):
        read_charter(toml)
    assert read_charter(toml + "[rules.amend]\napprovals = 1").has_wildcard
