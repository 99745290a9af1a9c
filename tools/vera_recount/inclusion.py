"""RFC 6962 inclusion proofs (spec/transparency.md)."""

from typing import Any

from vera_recount.checkpoint import Checkpoint, decode_base64, verify_checkpoint
from vera_recount.crypto import compute_sha256, encode_canonical
from vera_recount.errors import require
from vera_recount.shapes import NON_NEGATIVE_INTEGER, JsonObject, ObjectShape, require_shape

_HASH_BYTES = 32
_LEAF_PREFIX = b"\x00"
_NODE_PREFIX = b"\x01"
_INCLUSION_SHAPE: ObjectShape = {
    "checkpoint": str,
    "proofs": [{"index": NON_NEGATIVE_INTEGER, "hashes": [str]}],
}


def verify_inclusion(inclusion: Any, envelopes: list[JsonObject]) -> Checkpoint:
    """Verify that the checkpoint in `inclusion` covers all `envelopes`, and return it."""
    require_shape(inclusion, "the inclusion", _INCLUSION_SHAPE)
    checkpoint = verify_checkpoint(inclusion["checkpoint"])
    proofs = inclusion["proofs"]
    require(
        len(proofs) == len(envelopes),
        f"the inclusion has {len(proofs)} proofs for {len(envelopes)} records",
    )
    for envelope, proof in zip(envelopes, proofs, strict=True):
        leaf_index = proof["index"]
        path = [decode_base64(encoded_hash) for encoded_hash in proof["hashes"]]
        root_hash = _compute_root(
            encode_canonical(envelope), leaf_index, checkpoint.tree_size, path
        )
        require(
            root_hash == checkpoint.root_hash,
            f"the proof for index {leaf_index} does not lead to the checkpoint's root",
        )
    return checkpoint


def _compute_root(leaf: bytes, leaf_index: int, tree_size: int, path: list[bytes]) -> bytes:
    """Return the root hash that `path`, a list of sibling hashes from the leaf upward, implies."""
    description = f"the proof for index {leaf_index}"
    require(leaf_index < tree_size, f"{description} is outside a tree of size {tree_size}")
    require(
        all(len(sibling_hash) == _HASH_BYTES for sibling_hash in path),
        f"{description} has a hash that is not {_HASH_BYTES} bytes in base64",
    )
    node_hash = compute_sha256(_LEAF_PREFIX + leaf)
    node_index = leaf_index
    last_index = tree_size - 1
    unused_hashes = list(reversed(path))
    while last_index > 0:
        is_right_child = node_index % 2 == 1
        # A left child that is last on its level has no sibling, and keeps its hash.
        if is_right_child or node_index < last_index:
            require(unused_hashes, f"{description} has too few hashes: {len(path)}")
            sibling_hash = unused_hashes.pop()
            if is_right_child:
                node_hash = compute_sha256(_NODE_PREFIX + sibling_hash + node_hash)
            else:
                node_hash = compute_sha256(_NODE_PREFIX + node_hash + sibling_hash)
        node_index //= 2
        last_index //= 2
    require(not unused_hashes, f"{description} has too many hashes: {len(path)}")
    return node_hash
