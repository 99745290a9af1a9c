from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from support.error_kinds import expect_error_kind
from support.malicious_relay import InMemoryTree
from support.merkle_reference import (
    LINES,
    ROOTS_BY_SIZE,
    TREE,
    compute_reference_root,
    sign_checkpoint,
)
from support.peers import Sender, forge_envelope
from vera.errors import Invalid
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint
from vera.transparency.proofs import (
    ForkProof,
    InclusionProof,
    SplitViewProof,
    parse_and_verify_proof,
)
from vera.wire import keys
from vera.wire.envelope import verify_envelope


@pytest.fixture(scope="module")
def envelopes():
    return Sender().sign_messages(3)


@pytest.fixture
def inclusion_proof(envelopes):
    tree = InMemoryTree(envelope.line for envelope in envelopes)
    hashes = merkle.build_inclusion_proof(tree, 1, 3)
    return InclusionProof(envelopes[1].line, 1, hashes, sign_checkpoint(3, tree.frontier.root))


def test_inclusion_proof_round_trips(inclusion_proof):
    assert parse_and_verify_proof(str(inclusion_proof)) == inclusion_proof


def test_inclusion_proof_with_wrong_index_is_rejected(inclusion_proof):
    with expect_error_kind("not_included"):
        parse_and_verify_proof(str(replace(inclusion_proof, index=0)))


@pytest.mark.parametrize("size_limit", [5, pytest.param(10, marks=pytest.mark.slow)])
def test_split_view_proof_from_one_history_is_rejected(size_limit):
    get_checkpoint = cache(sign_checkpoint)
    for shorter_size, longer_size, index in product(range(size_limit), repeat=3):
        hashes = []
        if index < longer_size:
            hashes = merkle.build_inclusion_proof(TREE, index, longer_size)
        shorter = get_checkpoint(shorter_size)
        longer = get_checkpoint(longer_size)
        for leaf_hash in (merkle.hash_leaf(LINES[index]), ROOTS_BY_SIZE[index]):
            with expect_error_kind("not_a_split_view"):
                parse_and_verify_proof(str(SplitViewProof(shorter, longer, leaf_hash, hashes)))


def test_split_view_proof_from_two_relays_is_rejected():
    other_relay_checkpoint = Checkpoint.sign(keys.Signer(), 3, bytes(32))
    with expect_error_kind("not_a_split_view"):
        parse_and_verify_proof(str(SplitViewProof(sign_checkpoint(3), other_relay_checkpoint)))


def test_split_view_proof_from_two_histories_verifies():
    for longer_size in range(1, 10):
        for shorter_size in range(1, longer_size + 1):
            conflicting_root = compute_reference_root([b"x", *LINES[1:shorter_size]])
            proof = SplitViewProof(
                sign_checkpoint(shorter_size, conflicting_root),
                sign_checkpoint(longer_size),
                merkle.hash_leaf(LINES[shorter_size - 1]),
                merkle.build_inclusion_proof(TREE, shorter_size - 1, longer_size),
            )
            assert parse_and_verify_proof(str(proof)) == proof


def test_fork_proof_without_two_conflicting_signatures_is_rejected(envelopes):
    candidates = [
        *envelopes,
        Sender("other").sign_message(),
        forge_envelope(envelopes[1], body="x"),
        forge_envelope(envelopes[0], sig=envelopes[1].fields["sig"]),
    ]
    for first, second in product(candidates, repeat=2):
        with pytest.raises(Invalid):
            parse_and_verify_proof(str(ForkProof(first, second)))


@pytest.mark.parametrize("fields", [{"seq": 1, "body": "other"}, {"seq": 2, "prev": "0" * 64}])
def test_fork_proof_from_conflicting_envelopes_verifies(envelopes, fields):
    conflicting_envelope = verify_envelope(Sender().sign_raw_fields(**fields))
    proof = parse_and_verify_proof(str(ForkProof(conflicting_envelope, envelopes[0])))
    assert proof.first.sender == Sender().key


@pytest.mark.parametrize(
    "content", ["", "[]", "{}", '{"v":1,"kind":"fork","envelopes":5}', "c2sp.org/tlog-proof@v1\n"]
)
def test_malformed_proof_is_rejected(content):
    with pytest.raises(Invalid):
        parse_and_verify_proof(content)
