"""Signs checkpoints of the log, and builds Merkle proofs against them."""

from typing import NamedTuple, NoReturn

from vera.errors import StoreError
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint
from vera.wire import keys
from vera_relay.storage.protocol import LocalLog


class LeafProof(NamedTuple):
    leaf_hash: bytes
    hashes: list[bytes]


class CheckpointSigner:
    """Every proof is verified before it is returned.

    The Merkle tree's file is not synced to disk, so a crash can corrupt it, and clients would treat
    an invalid proof as misconduct. The proof methods raise `StoreError` until the tree is rebuilt.
    """

    def __init__(self, signer: keys.Signer, log: LocalLog) -> None:
        self._signer = signer
        self._log = log
        self._latest: Checkpoint | None = None
        self._saved_size: int | None = None

    def get_latest_checkpoint(self) -> Checkpoint:
        """Return a checkpoint over the readable lines, all of which are on disk."""
        if self._latest is None or self._latest.size != self._log.size:
            self._latest = Checkpoint.sign(self._signer, self._log.size, self._log.root)
        return self._latest

    def save_checkpoint(self) -> None:
        checkpoint = self.get_latest_checkpoint()
        if checkpoint.size != self._saved_size:
            self._log.save_checkpoint(checkpoint)
            self._saved_size = checkpoint.size

    def build_consistency_proof(self, old_size: int, size: int) -> list[bytes]:
        with self._log.open_tree() as tree:
            hashes = merkle.build_consistency_proof(tree, old_size, size)
            old_root = merkle.compute_subtree_root(tree, 0, old_size)
            root = self._compute_verified_root(tree, size)
        if not merkle.is_consistent(old_size, old_root, size, root, hashes):
            self._raise_corrupt_tree()
        return hashes

    def build_inclusion_proof(self, index: int, size: int) -> LeafProof:
        with self._log.open_tree() as tree:
            leaf_hash = tree(merkle.count_stored_hashes(index))
            hashes = merkle.build_inclusion_proof(tree, index, size)
            root = self._compute_verified_root(tree, size)
        if not merkle.compute_prefix_root(leaf_hash, index, size, hashes, root):
            self._raise_corrupt_tree()
        return LeafProof(leaf_hash, hashes)

    def read_frontier(self, size: int) -> list[bytes]:
        """Return the roots of the complete subtrees that cover the first `size` lines."""
        self.build_consistency_proof(size, self._log.size)  # This verifies those roots.
        with self._log.open_tree() as tree:
            return merkle.Frontier.from_storage(tree, 0, size).peaks

    def _compute_verified_root(self, tree: merkle.HashReader, size: int) -> bytes:
        if size == self._log.size:
            return self._log.root
        root = merkle.compute_subtree_root(tree, 0, size)
        hashes = merkle.build_consistency_proof(tree, size, self._log.size)
        if not merkle.is_consistent(size, root, self._log.size, self._log.root, hashes):
            self._raise_corrupt_tree()
        return root

    def _raise_corrupt_tree(self) -> NoReturn:
        self._log.mark_tree_corrupt()
        raise StoreError(f"the Merkle tree in {self._log.directory} is corrupt and will be rebuilt")
