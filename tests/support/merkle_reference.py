"""A small log, with Merkle roots that are computed directly from the RFC 6962 definition."""

from support.malicious_relay import InMemoryTree
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint
from vera.wire import keys


def compute_reference_root(lines):
    if not lines:
        return merkle.EMPTY_ROOT
    if len(lines) == 1:
        return merkle.hash_leaf(lines[0])
    left_size = 1
    while left_size * 2 < len(lines):
        left_size *= 2
    left_root = compute_reference_root(lines[:left_size])
    right_root = compute_reference_root(lines[left_size:])
    return merkle.hash_children(left_root, right_root)


LINES = [b"line %d" % index for index in range(34)]
TREE = InMemoryTree(LINES)
ROOTS_BY_SIZE = [compute_reference_root(LINES[:size]) for size in range(len(LINES) + 1)]
RELAY_SIGNER = keys.Signer(bytes(32))


def sign_checkpoint(size, root=None):
    """Sign a checkpoint of the first `size` of `LINES`, unless `root` overrides its root."""
    return Checkpoint.sign(RELAY_SIGNER, size, root or ROOTS_BY_SIZE[size])
