"""The test vectors in spec/vectors.json."""

import json

import pytest

from support.councils import verify_with_both_verifiers
from support.paths import REPOSITORY_DIRECTORY
from vera.errors import Invalid
from vera.transparency.checkpoint import Checkpoint
from vera.transparency.merkle import Frontier
from vera.wire.envelope import verify_envelope
from vera.wire.keys import Signer

VECTORS = json.loads((REPOSITORY_DIRECTORY / "spec" / "vectors.json").read_text())


def describe_envelope(line):
    """Return the result of verifying `line`, in the format of the vectors."""
    try:
        envelope = verify_envelope(line.encode())
    except Invalid as error:
        return {"line": line, "reason": error.kind}
    return {
        "line": line,
        "reason": None,
        "signed": envelope.signed_bytes.decode(),
        "id": envelope.id,
        "link": envelope.link,
    }


def test_seed_derives_specified_key():
    assert Signer(bytes.fromhex(VECTORS["key"]["seed"])).key == VECTORS["key"]["key"]


@pytest.mark.parametrize("case", VECTORS["envelopes"])
def test_envelope_has_specified_result(case):
    assert describe_envelope(case["line"]) == case


def test_checkpoint_matches_tree_of_log_lines():
    log = VECTORS["log"]
    tree = Frontier()
    tree.extend(line.encode() for line in log["lines"])
    checkpoint = Checkpoint.parse_and_verify(log["checkpoint"], log["relay"])
    assert checkpoint.size == tree.size
    assert checkpoint.root == tree.root


@pytest.mark.parametrize("case", VECTORS["attestation"]["verdicts"])
def test_attestation_has_specified_reason(case):
    report = verify_with_both_verifiers(VECTORS["attestation"]["file"], case["council"], case["at"])
    assert report["reason"] == case["reason"]
