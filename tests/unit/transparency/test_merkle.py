import json
from base64 import b64decode

import pytest

from support.malicious_relay import InMemoryTree
from support.merkle_reference import LINES, ROOTS_BY_SIZE, TREE
from vera.transparency import merkle

SIZES = range(1, len(LINES) + 1)
ZERO_HASH = bytes(32)


def generate_corrupted_proofs(proof):
    """Yield `proof` with an extra hash, and with each hash replaced or removed."""
    yield [*proof, ZERO_HASH]
    for index in range(len(proof)):
        yield [*proof[:index], ZERO_HASH, *proof[index + 1 :]]
        yield [*proof[:index], *proof[index + 1 :]]


def generate_inclusion_cases():
    for size in SIZES:
        for index in range(size):
            yield index, size, merkle.build_inclusion_proof(TREE, index, size)


def generate_consistency_cases():
    for size in SIZES:
        for old_size in range(size + 1):
            yield old_size, size, merkle.build_consistency_proof(TREE, old_size, size)


def test_root_matches_reference_for_every_size():
    for size in SIZES:
        assert merkle.compute_subtree_root(TREE, 0, size) == ROOTS_BY_SIZE[size]


def test_inclusion_proof_gives_prefix_root():
    for index, size, proof in generate_inclusion_cases():
        leaf_hash = merkle.hash_leaf(LINES[index])
        prefix_root = merkle.compute_prefix_root(leaf_hash, index, size, proof, ROOTS_BY_SIZE[size])
        assert prefix_root == ROOTS_BY_SIZE[index + 1]


def test_inclusion_proof_fails_for_other_line():
    for index, size, proof in generate_inclusion_cases():
        assert not merkle.is_included(b"other", index, size, proof, ROOTS_BY_SIZE[size])


def test_inclusion_proof_fails_for_other_index():
    for index, size, proof in generate_inclusion_cases():
        assert not merkle.is_included(LINES[index], index + 1, size, proof, ROOTS_BY_SIZE[size])


def test_corrupted_inclusion_proof_fails():
    for index, size, proof in generate_inclusion_cases():
        root = ROOTS_BY_SIZE[size]
        for corrupted_proof in generate_corrupted_proofs(proof):
            assert not merkle.is_included(LINES[index], index, size, corrupted_proof, root)


def test_hash_of_wrong_length_fails_even_if_root_matches():
    root = merkle.hash_children(merkle.hash_leaf(LINES[0]), b"short")
    assert not merkle.is_included(LINES[0], 0, 2, [b"short"], root)


def test_consistency_proof_verifies():
    for old_size, size, proof in generate_consistency_cases():
        old_root = ROOTS_BY_SIZE[old_size]
        assert merkle.is_consistent(old_size, old_root, size, ROOTS_BY_SIZE[size], proof)


def test_consistency_proof_fails_for_other_old_root():
    for old_size, size, proof in generate_consistency_cases():
        assert not merkle.is_consistent(old_size, ZERO_HASH, size, ROOTS_BY_SIZE[size], proof)


def test_corrupted_consistency_proof_fails():
    for old_size, size, proof in generate_consistency_cases():
        old_root = ROOTS_BY_SIZE[old_size]
        root = ROOTS_BY_SIZE[size]
        for corrupted_proof in generate_corrupted_proofs(proof):
            assert not merkle.is_consistent(old_size, old_root, size, root, corrupted_proof)


def test_proofs_read_logarithmic_number_of_hashes():
    read_indexes = []

    def read_hash(index):
        read_indexes.append(index)
        return ZERO_HASH

    height = 40
    merkle.build_inclusion_proof(read_hash, 12345, 2**height - 1)
    merkle.build_consistency_proof(read_hash, 12345, 2**height - 1)
    assert len(read_indexes) <= 4 * height


@pytest.fixture
def rfc_6962_tree(vectors):
    leaves = json.loads((vectors / "rfc6962/roots.json").read_bytes())["leaves_hex"]
    return InMemoryTree(map(bytes.fromhex, leaves))


@pytest.mark.parametrize("case_number", range(5))
def test_inclusion_proof_matches_rfc_6962_vector(vectors, rfc_6962_tree, case_number):
    case = json.loads((vectors / f"rfc6962/inclusion/{case_number}.json").read_bytes())
    proof = list(map(b64decode, case["proof"] or []))
    index = case["leafIdx"]
    size = case["treeSize"]
    leaf_hash = b64decode(case["leafHash"])
    assert merkle.build_inclusion_proof(rfc_6962_tree, index, size) == proof
    assert merkle.compute_prefix_root(leaf_hash, index, size, proof, b64decode(case["root"]))


@pytest.mark.parametrize("case_number", range(5))
def test_consistency_proof_matches_rfc_6962_vector(vectors, rfc_6962_tree, case_number):
    case = json.loads((vectors / f"rfc6962/consistency/{case_number}.json").read_bytes())
    proof = list(map(b64decode, case["proof"] or []))
    old_root = b64decode(case["root1"])
    root = b64decode(case["root2"])
    assert merkle.build_consistency_proof(rfc_6962_tree, case["size1"], case["size2"]) == proof
    assert merkle.is_consistent(case["size1"], old_root, case["size2"], root, proof)
