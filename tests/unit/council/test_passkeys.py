"""Passkey assertions, registrations, ballots and charter entries."""

import copy
import json
import subprocess
import sys

import pytest

from support.authenticator import (
    ALGORITHMS,
    ASSERTION_FAULTS,
    FAULTS,
    ORIGIN,
    SoftwareAuthenticator,
)
from support.councils import NOW_MS, InMemoryCouncil
from support.passkey_councils import PasskeyCouncil
from support.paths import REPOSITORY_DIRECTORY
from vera.council import charter_edits, passkey_ballots, passkeys, records
from vera.council.attestation import VerificationPolicy, verify_attestation
from vera.council.charter import parse_charter
from vera.council.charter_toml import format_charter_toml, read_charter_toml
from vera.council.passkey_registration import get_rp_id, verify_registration
from vera.council.tally import Rule
from vera.errors import InputError, Invalid
from vera.wire.config_reader import ConfigValue
from vera.wire.keys import encode_base64url

VECTORS = json.loads((REPOSITORY_DIRECTORY / "spec/passkey-vectors.json").read_text())
CHALLENGE = bytes(range(32))


def classify_record(fields):
    charter = parse_charter(VECTORS["charter"])
    proposal_fields = VECTORS["proposal"]
    proposal = records.parse_proposal(records.verify_record(proposal_fields), proposal_fields)
    envelope = records.verify_record(fields)
    try:
        record = passkey_ballots.parse_passkey_ballot(envelope, fields)
    except Invalid:
        return "ill-formed"
    try:
        passkey_ballots.verify_passkey_ballot(record, charter, proposal)
    except Invalid:
        return "dropped"
    return "verifies"


def read_toml(text):
    return read_charter_toml(ConfigValue.from_toml(text, "ops.toml"), str)


def test_ballot_vectors_have_their_results():
    expected = {case["name"]: case["result"] for case in VECTORS["ballots"]}
    assert {
        case["name"]: classify_record(case["record"]) for case in VECTORS["ballots"]
    } == expected
    assert expected.keys() >= ASSERTION_FAULTS.keys()


@pytest.mark.parametrize("case", VECTORS["attestations"], ids=lambda case: case["name"])
def test_attestation_vectors_have_their_reports(case):
    policy = VerificationPolicy(VECTORS["council"])
    report = verify_attestation(case["attestation"], policy, VECTORS["at"]).to_json()
    assert report.items() >= case["report"].items()


def test_ill_formed_passkey_ballot_invalidates_an_attestation():
    council = PasskeyCouncil().propose()
    [record] = [case["record"] for case in VECTORS["ballots"] if case["name"] == "extra_field"]
    document = council.seal_envelopes([council.carry_ballot(0), records.verify_record(record)])
    assert (
        verify_attestation(document, VerificationPolicy(council.id), NOW_MS).reason == "bad_ballot"
    )


def test_passkey_of_the_proposer_is_excluded_by_proposer_votes():
    council = PasskeyCouncil(Rule(1, proposer_votes=False)).propose()
    ballots = [council.verify_envelope(council.carry_ballot(index)) for index in (0, 1)]
    assert not council.count_ballots(ballots[:1]).approved
    assert council.count_ballots(ballots).approved


def test_only_a_passkey_votes_on_an_amendment():
    council = PasskeyCouncil().propose("charter", "amend")
    assert not council.count_ballots([council.sign_ballot(0)]).approved
    assert council.count_ballots([council.verify_envelope(council.carry_ballot(0))]).approved


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_registration_gives_the_charter_entry(algorithm):
    authenticator = SoftwareAuthenticator(algorithm)
    credential = authenticator.register_credential(CHALLENGE)
    assert verify_registration(credential, CHALLENGE, ORIGIN) == authenticator.passkey


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_registration_is_rejected(fault):
    credential = SoftwareAuthenticator().register_credential(CHALLENGE, **FAULTS[fault])
    with pytest.raises(Invalid):
        verify_registration(credential, CHALLENGE, ORIGIN)


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [("ES256", {-3: bytes(32)}), ("ES256", {3: -257}), ("ES256", {-2: 5}), ("RS256", {-2: b"\3"})],
)
def test_registration_of_an_unusable_key_is_rejected(algorithm, changes):
    authenticator = SoftwareAuthenticator(algorithm)
    authenticator.cose_key |= changes
    with pytest.raises(Invalid):
        verify_registration(authenticator.register_credential(CHALLENGE), CHALLENGE, ORIGIN)


@pytest.mark.parametrize("credential", [None, [], "x", {}, {"id": 1, "response": {}}])
def test_ill_formed_credential_is_rejected(credential):
    with pytest.raises(Invalid):
        verify_registration(credential, CHALLENGE, ORIGIN)
    with pytest.raises(Invalid):
        passkeys.parse_browser_assertion(credential)


def test_point_off_the_curve_verifies_nothing():
    authenticator = SoftwareAuthenticator()
    fields = authenticator.passkey.to_json() | {"public_key": encode_base64url(b"\4" + bytes(64))}
    assertion = passkeys.parse_browser_assertion(authenticator.sign_challenge(CHALLENGE))
    with pytest.raises(Invalid, match="invalid signature"):
        passkeys.verify_assertion(passkeys.parse_passkey(fields), assertion, CHALLENGE)


def test_sign_in_challenge_is_longer_than_a_digest():
    assert len(passkeys.build_sign_in_challenge(b"")) > 32


def test_origin_must_be_https_or_localhost():
    assert get_rp_id("http://localhost:8471") == "localhost"
    assert get_rp_id("https://a.example.com:8443") == "a.example.com"
    for origin in (
        *("http://example.com", "https://127.0.0.1", "https://Example.com", "https://a.com/"),
        *("https://a.com:443", "https://a.com:65536", "https://a.com\n", "https://a..com"),
    ):
        with pytest.raises(InputError):
            get_rp_id(origin)


CHARTER_FAULTS = {
    "shared_credential_id": lambda members, _: members[1]["passkeys"][0].update(
        id=members[0]["passkeys"][0]["id"]
    ),
    "shared_public_key": lambda members, _: members[1]["passkeys"].append(
        members[0]["passkeys"][0] | {"id": "AAAA"}
    ),
    "shared_seat_id": lambda members, _: members[1].update(id=members[2]["id"]),
    "key_and_id": lambda members, _: members[0].update(id="3" * 32),
    "key_as_id": lambda members, document: members[1].update(id=document["viewers"][0]),
    "empty_passkeys": lambda members, _: members[0].update(passkeys=[]),
    "id_without_passkeys": lambda members, _: members[1].pop("passkeys"),
    "partial_label_rp_id": lambda members, _: members[0]["passkeys"][0].update(rp_id="ample.com"),
    "empty_rp_id": lambda members, _: members[0]["passkeys"][0].update(rp_id=""),
    "other_algorithm": lambda members, _: members[0]["passkeys"][0].update(algorithm="EdDSA"),
    "empty_viewers": lambda _, document: document.update(viewers=[]),
    "repeated_viewer": lambda _, document: document.update(viewers=document["viewers"] * 2),
    "member_as_viewer": lambda members, document: document.update(viewers=[members[0]["key"]]),
}


@pytest.mark.parametrize("fault", CHARTER_FAULTS)
def test_ill_formed_charter_is_rejected(fault):
    document = copy.deepcopy(VECTORS["charter"])
    CHARTER_FAULTS[fault](document["members"], document)
    with pytest.raises(Invalid):
        parse_charter(document)


def test_viewer_is_a_recipient_and_is_not_listed():
    charter = parse_charter(VECTORS["charter"])
    [member_key], [viewer_key] = charter.member_keys, charter.viewers
    assert charter.recipients == [member_key, viewer_key]
    assert charter.listed_keys == [member_key]
    assert not charter.can_propose(viewer_key)


def test_charter_toml_round_trips_passkeys_and_viewers():
    charter = parse_charter(VECTORS["charter"])
    assert read_toml("\n".join(format_charter_toml(charter))).digest == charter.digest


def test_charter_toml_names_the_invalid_entry():
    charter = parse_charter(VECTORS["charter"])
    text = "\n".join(format_charter_toml(charter))
    [member_key] = charter.member_keys
    first_id, second_id, _ = (items[0].id for items in charter.passkeys.values())
    for old, new, message in (
        (second_id, first_id, "already has this passkey"),
        (ORIGIN, "http://approve.example.com", "`origin`"),
        ("1" * 32, "1" * 31, "32 lower-case hex digits"),
        ("1" * 32, "2" * 32, "has the same id"),
        (charter.viewers[0], member_key, "cannot also be a viewer"),
        (f'"key" = "{member_key}"', f'id = "{"3" * 32}"', "nobody could ever propose"),
        (f'"key" = "{member_key}", ', "", "`key` is missing"),
    ):
        with pytest.raises(InputError, match=message):
            read_toml(text.replace(old, new))


def test_keyless_seat_keeps_its_id_when_a_passkey_is_added():
    first, second = SoftwareAuthenticator().passkey, SoftwareAuthenticator().passkey
    charter = charter_edits.add_passkey(InMemoryCouncil("h").charter, first, "kim", "human")
    [seat] = charter.passkeys
    successor = charter_edits.add_passkey(charter, second, "kim", "other")
    assert successor.passkeys == {seat: (first, second)}
    assert successor.electorate == charter.electorate
    assert successor.is_successor_of(charter)
    with pytest.raises(InputError, match="already has this passkey"):
        charter_edits.add_passkey(successor, first, "m0", "human")


def test_webauthn_is_imported_only_on_use():
    program = "import sys, vera.governance.service; assert 'webauthn' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
