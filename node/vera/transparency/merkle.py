"""The RFC 6962 Merkle tree over the lines of a log.

The tree is stored as the hashes of its perfect subtrees, each appended together with its last
leaf. Storage is therefore append-only, and any root or proof reads O(log n) hashes.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

from vera.wire.tombstone import TOMBSTONE_PREFIX, parse_tombstone

HASH_BYTES = 32
EMPTY_ROOT = sha256().digest()

# Returns the stored hash at an index.
HashReader = Callable[[int], bytes]

# The leaves of a subtree, as a start index and an exclusive end index.
type _LeafRange = tuple[int, int]


def hash_leaf(line: bytes) -> bytes:
    """A tombstone has the leaf hash of the line that it replaced, so erasure changes no root."""
    if line.startswith(TOMBSTONE_PREFIX):
        tombstone = parse_tombstone(line)
        if tombstone and tombstone.leaf:
            return tombstone.leaf
    return sha256(b"\0" + line).digest()


def hash_children(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def count_stored_hashes(size: int) -> int:
    """Return the number of hashes stored for `size` leaves.

    This is also the storage index of the leaf with index `size`.
    """
    return 2 * size - size.bit_count()


class Frontier:
    """The right edge of a tree, which is sufficient to compute its root and to append leaves.

    `peaks` holds the root of one perfect subtree for each set bit of `size`, largest first.
    """

    def __init__(self, size: int = 0, peaks: Iterable[bytes] = ()) -> None:
        self.size = size
        self.peaks = list(peaks)

    @classmethod
    def from_storage(cls, read_hash: HashReader, start: int, end: int) -> Frontier:
        """Read the frontier of the subtree over the leaves in `range(start, end)`."""
        size = end - start
        peaks = []
        peak_end = start
        for height in reversed(range(size.bit_length())):
            leaf_count = 1 << height
            if size & leaf_count:
                peak_end += leaf_count
                # A subtree's root is stored `height` entries after its last leaf.
                peaks.append(read_hash(count_stored_hashes(peak_end - 1) + height))
        return cls(size, peaks)

    def extend(self, lines: Iterable[bytes]) -> bytes:
        """Append `lines` as leaves, and return the concatenated hashes to append to storage."""
        peaks = self.peaks
        size = self.size
        new_hashes = []
        for line in lines:
            node_hash = hash_leaf(line)
            new_hashes.append(node_hash)
            size += 1
            # Each trailing zero bit of `size` completes one more subtree.
            size_bits = size
            while size_bits & 1 == 0:
                node_hash = hash_children(peaks.pop(), node_hash)
                new_hashes.append(node_hash)
                size_bits >>= 1
            peaks.append(node_hash)
        self.size = size
        return b"".join(new_hashes)

    def copy(self) -> Frontier:
        return Frontier(self.size, self.peaks)

    @property
    def root(self) -> bytes:
        if not self.peaks:
            return EMPTY_ROOT
        peaks_from_right = reversed(self.peaks)
        root = next(peaks_from_right)
        for peak in peaks_from_right:
            root = hash_children(peak, root)
        return root


def compute_subtree_root(read_hash: HashReader, start: int, end: int) -> bytes:
    return Frontier.from_storage(read_hash, start, end).root


def build_inclusion_proof(read_hash: HashReader, index: int, size: int) -> list[bytes]:
    """Return the sibling hashes on the path from the leaf at `index` to the root."""
    _, sibling_ranges = _find_path(index + 1, size, descend_to_leaf=True)
    return [compute_subtree_root(read_hash, start, end) for start, end in sibling_ranges]


def build_consistency_proof(read_hash: HashReader, old_size: int, size: int) -> list[bytes]:
    """Return the proof that the tree of `old_size` leaves is a prefix of the tree of `size`."""
    if old_size in (0, size):
        return []
    subtree_start, leaf_ranges = _find_path(old_size, size, descend_to_leaf=False)
    # A subtree that starts at 0 is the entire old tree, whose root the verifier already has.
    if subtree_start > 0:
        leaf_ranges.insert(0, (subtree_start, old_size))
    return [compute_subtree_root(read_hash, start, end) for start, end in leaf_ranges]


def compute_prefix_root(
    leaf_hash: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes
) -> bytes | None:
    """Return the root of the first `index + 1` leaves, or None if the inclusion `proof` fails."""
    if not 0 <= index < size:
        return None
    _, sibling_ranges = _find_path(index + 1, size, descend_to_leaf=True)
    roots = _compute_roots(leaf_hash, index + 1, sibling_ranges, proof)
    if roots is None:
        return None
    prefix_root, computed_root = roots
    return prefix_root if computed_root == root else None


def is_included(line: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> bool:
    """Verify the inclusion `proof` of `line` at `index` in the tree with `size` and `root`."""
    return compute_prefix_root(hash_leaf(line), index, size, proof, root) is not None


def is_consistent(
    old_size: int, old_root: bytes, size: int, root: bytes, proof: Sequence[bytes]
) -> bool:
    """Verify the consistency `proof` that the old tree is a prefix of the new tree."""
    if old_size == 0:
        return not proof and old_root == EMPTY_ROOT and (size > 0 or root == EMPTY_ROOT)
    if old_size >= size:
        return not proof and old_size == size and old_root == root
    if not proof:
        return False
    subtree_start, sibling_ranges = _find_path(old_size, size, descend_to_leaf=False)
    if subtree_start == 0:
        subtree_root = old_root
        sibling_hashes = proof
    else:
        subtree_root = proof[0]
        sibling_hashes = proof[1:]
    roots = _compute_roots(subtree_root, old_size, sibling_ranges, sibling_hashes)
    return roots == (old_root, root)


def _find_path(
    prefix_size: int, size: int, *, descend_to_leaf: bool
) -> tuple[int, list[_LeafRange]]:
    """Descend from the root to the largest subtree, or the leaf, that ends at `prefix_size`.

    Returns its start index, and the leaf ranges of the siblings on its path, deepest first.
    """
    start = 0
    end = size
    sibling_ranges = []
    while end != prefix_size or (descend_to_leaf and end - start > 1):
        # The size of the left subtree is the largest power of two below `end - start`.
        left_height = (end - start - 1).bit_length() - 1
        middle = start + (1 << left_height)
        if prefix_size <= middle:
            sibling_ranges.append((middle, end))
            end = middle
        else:
            sibling_ranges.append((start, middle))
            start = middle
    sibling_ranges.reverse()
    return start, sibling_ranges


def _compute_roots(
    subtree_root: bytes,
    prefix_size: int,
    sibling_ranges: Sequence[_LeafRange],
    sibling_hashes: Sequence[bytes],
) -> tuple[bytes, bytes] | None:
    """Return the roots of the first `prefix_size` leaves and of the full tree.

    Returns None if the number of hashes or the length of a hash is wrong.
    """
    if len(sibling_hashes) != len(sibling_ranges) or len(subtree_root) != HASH_BYTES:
        return None
    prefix_root = subtree_root
    root = subtree_root
    for (sibling_start, _), sibling_hash in zip(sibling_ranges, sibling_hashes, strict=True):
        if len(sibling_hash) != HASH_BYTES:
            return None
        is_left_sibling = sibling_start < prefix_size
        if is_left_sibling:
            prefix_root = hash_children(sibling_hash, prefix_root)
            root = hash_children(sibling_hash, root)
        else:
            root = hash_children(root, sibling_hash)
    return prefix_root, root
