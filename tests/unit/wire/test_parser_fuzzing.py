"""For any input, each parser returns a result or raises a `VeraError`."""

import io
import json
from contextlib import suppress

import pytest
from hypothesis import given

from support.councils import (
    NOW_MS,
    InMemoryCouncil,
    build_charter_toml,
    reseal_attestation,
    verify_with_both_verifiers,
)
from support.fuzzing import (
    ParserCase,
    build_fuzz_settings,
    encode_with_surrogates,
    fuzz_parser,
    generate_json_mutations,
    generate_toml_mutations,
    mutate_document,
    mutate_text,
)
from support.gates import ARGUMENT_LIMITS
from support.malicious_relay import InMemoryTree
from support.peers import Sender, encode_ndjson
from vera.capability.constraints import is_narrower, read_limits
from vera.council.charter import parse_charter
from vera.council.charter_toml import read_charter_toml
from vera.errors import InputError, Invalid
from vera.log.archive import read_archive, write_bundle
from vera.policy.config import GateConfig
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint, get_log_verifier
from vera.transparency.proofs import (
    ForkProof,
    InclusionProof,
    SplitViewProof,
    parse_and_verify_proof,
)
from vera.trust.invite_link import InviteLink, parse_invite_link
from vera.wire import authorization, discovery, keys
from vera.wire.canonical import parse_json
from vera.wire.config_reader import ConfigValue
from vera.wire.envelope import verify_envelope
from vera.wire.signed_notes import Verifier
from vera.wire.strict_json import parse_strict_json
from vera.wire.url import normalize_relay_url
from vera_tools.cli import parameter_types

EXAMPLE_COUNTS = [20, pytest.param(60, marks=pytest.mark.slow)]

SENDER = Sender()
KEY = SENDER.key
SIGNER = SENDER.signer
URL = "http://127.0.0.1:8787"
ENVELOPES = [
    SENDER.sign_message({"a": [1.5, "é"], "1": None}, "topic", ts=NOW_MS) for _ in range(3)
]
TREE = InMemoryTree(envelope.line for envelope in ENVELOPES)
CHECKPOINT = Checkpoint.sign(SIGNER, 3, TREE.frontier.root)
INCLUSION_PROOF = InclusionProof(
    ENVELOPES[1].line, 1, merkle.build_inclusion_proof(TREE, 1, 3), CHECKPOINT
)
FORK_PROOF = ForkProof(ENVELOPES[0], Sender().sign_message("conflicting", ts=NOW_MS))
SPLIT_VIEW_PROOF = SplitViewProof(
    Checkpoint.sign(SIGNER, 2, bytes(32)),
    CHECKPOINT,
    merkle.hash_leaf(INCLUSION_PROOF.line),
    INCLUSION_PROOF.hashes,
)
DISCOVERY = discovery.sign_discovery(SIGNER, {"endpoints": {"messages": "/m"}, "peers": [URL]})
CHARTER_TOML = build_charter_toml(
    {"ana": (KEY, "human"), "ci": (Sender("ci").key, "infra")},
    '[rules.deploy]\nthreshold = "1/2"\nrequired_domains = ["human", "infra"]\n'
    "approvals_per_domain = { human = 1 }\nproposer_votes = true",
    f'proposers = ["{Sender("gate").key}"]',
)
GATE_TOML = f"""council = "{"0" * 64}"
wait_seconds = 1.5
proposal_seconds = 60
max_pending = 4
tools = {{ look = "allow", write = {{ rule = "deploy" }} }}
resources = {{ notes = "allow" }}
callers = {{ bot = "{KEY}" }}
"""
CONSTRAINTS = ARGUMENT_LIMITS | {
    "n": {"minimum": 1, "maximum": 9},
    "e": {"equals": [1]},
    "a": {"any": True},
}


def build_bundle_text():
    buffer = io.BytesIO()
    write_bundle(buffer, (envelope.line for envelope in ENVELOPES), NOW_MS)
    return buffer.getvalue().decode()


def parse_envelope_text(text):
    return verify_envelope(encode_with_surrogates(text))


def parse_archive_text(text):
    batches = list(read_archive(io.BytesIO(encode_with_surrogates(text)), "input"))
    for batch in batches:
        for line in batch:
            verify_envelope(line)


def parse_link_text(text):
    link = parse_invite_link(text)
    normalize_relay_url(link.url if link else text)


def parse_authorization_text(text):
    authorization.verify_authorization(text, KEY, authorization.READ_SCOPE).check_time(NOW_MS)


def parse_discovery_text(text):
    discovery.verify_discovery(parse_json(encode_with_surrogates(text)))


def require_key(text):
    if not keys.is_key(text):
        raise InputError("the value is not a key")
    return text


def parse_charter_toml_text(text):
    read_charter_toml(ConfigValue.from_toml(text, "input"), require_key)


def parse_charter_json_text(text):
    parse_charter(parse_json(encode_with_surrogates(text)))


def parse_constraints_text(text):
    document = parse_strict_json(encode_with_surrogates(text), "input")
    constraints = read_limits(ConfigValue(document, "input"))
    for constraint in constraints:
        constraint.is_satisfied_by({"to": "ops", "note": "x", "n": 2, "e": [1], "a": None})
    is_narrower(constraints, read_limits(ConfigValue(CONSTRAINTS, "input")))


PARSER_CASES = {
    "envelope": ParserCase(
        parse_envelope_text, ENVELOPES[1].line.decode(), generate_json_mutations
    ),
    "bundle": ParserCase(parse_archive_text, build_bundle_text(), generate_json_mutations),
    "ndjson": ParserCase(parse_archive_text, encode_ndjson(ENVELOPES).decode()),
    "checkpoint": ParserCase(Checkpoint.parse_self_signed, str(CHECKPOINT)),
    "verifier key": ParserCase(Verifier.parse, str(get_log_verifier(KEY))),
    "inclusion": ParserCase(parse_and_verify_proof, str(INCLUSION_PROOF)),
    "fork": ParserCase(parse_and_verify_proof, str(FORK_PROOF), generate_json_mutations),
    "split view": ParserCase(
        parse_and_verify_proof, str(SPLIT_VIEW_PROOF), generate_json_mutations
    ),
    "invite link": ParserCase(parse_link_text, InviteLink(URL, KEY, KEY, SIGNER).text()),
    "authorization": ParserCase(
        parse_authorization_text, authorization.sign_request(SIGNER, KEY, URL, "read", NOW_MS)
    ),
    "discovery": ParserCase(parse_discovery_text, DISCOVERY.decode(), generate_json_mutations),
    "charter file": ParserCase(parse_charter_toml_text, CHARTER_TOML, generate_toml_mutations),
    "signed charter": ParserCase(
        parse_charter_json_text,
        json.dumps(InMemoryCouncil().charter.document),
        generate_json_mutations,
    ),
    "gate config": ParserCase(GateConfig.from_toml, GATE_TOML, generate_toml_mutations),
    "capability limits": ParserCase(
        parse_constraints_text, json.dumps(CONSTRAINTS), generate_json_mutations
    ),
}


@pytest.mark.parametrize(
    ("example_count", "mutation_step"), [(20, 5), pytest.param(60, 1, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("case_name", PARSER_CASES)
def test_parser_raises_only_vera_errors(case_name, example_count, mutation_step):
    assert fuzz_parser(PARSER_CASES[case_name], example_count, mutation_step)


def test_no_mutation_verifies_as_different_envelope():
    digests = set()
    for text in generate_json_mutations(ENVELOPES[1].line):
        with suppress(Invalid):
            digests.add(verify_envelope(text.encode()).digest)
    assert digests == {ENVELOPES[1].digest}


@pytest.mark.parametrize("example_count", EXAMPLE_COUNTS)
def test_both_verifiers_agree_on_mutated_attestation(example_count):
    council = InMemoryCouncil().propose()
    attestation = council.seal_attestation([council.sign_ballot(index) for index in range(4)])
    assert verify_with_both_verifiers(attestation, council.id)["approved"]

    @build_fuzz_settings(example_count)
    @given(mutate_document(attestation), mutate_text(json.dumps(attestation)))
    def fuzz_verifiers(document, text):
        verify_with_both_verifiers(encode_with_surrogates(text), council.id)
        verify_with_both_verifiers(document, council.id)
        # Any member can seal a document, which lets the mutation pass the signature check.
        with suppress(Invalid, TypeError, OverflowError, ValueError):
            document = reseal_attestation(document, council.members[0])
        verify_with_both_verifiers(document, council.id)

    fuzz_verifiers()


@pytest.mark.parametrize("example_count", EXAMPLE_COUNTS)
@pytest.mark.parametrize(
    ("parse_time", "valid_text"),
    [
        (parameter_types.parse_duration_ms, "15m"),
        (parameter_types.parse_seconds, "1.5"),
        (parameter_types.parse_timestamp_ms, "2027-01-04T12:00:00Z"),
    ],
)
def test_time_option_gives_safe_number_or_usage_error(parse_time, valid_text, example_count):
    assert parse_time(valid_text) > 0

    @build_fuzz_settings(example_count)
    @given(mutate_text(valid_text))
    def fuzz_option(text):
        with suppress(ValueError):
            assert abs(parse_time(text)) < 2**53

    fuzz_option()
