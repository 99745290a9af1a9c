"""Detects forks in a sender's hash chain of envelopes."""

from collections.abc import Sequence
from typing import Protocol


class ChainLink(Protocol):
    """The hashes that connect an envelope to its predecessor and its successor."""

    @property
    def prev(self) -> str | None: ...
    @property
    def link(self) -> str: ...


def find_conflict[L: ChainLink](
    candidate: ChainLink,
    predecessors: Sequence[L],
    siblings: Sequence[L],
    successors: Sequence[L],
) -> L | None:
    """Return an envelope that forms a fork with `candidate`, or None.

    `predecessors`, `siblings` and `successors` are the same sender's other envelopes at
    `seq - 1`, `seq` and `seq + 1`.
    """
    if siblings:
        return siblings[0]
    if predecessors and not any(is_linked_to(candidate, earlier) for earlier in predecessors):
        return predecessors[0]
    if successors and not any(is_linked_to(later, candidate) for later in successors):
        return successors[0]
    return None


def is_linked_to(later: ChainLink, earlier: ChainLink) -> bool:
    """Return whether `later` can follow `earlier`. Without `prev`, it can follow any envelope."""
    return later.prev is None or later.prev == earlier.link
