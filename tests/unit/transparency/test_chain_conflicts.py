from typing import NamedTuple

import pytest

from vera.transparency.chain import find_conflict


class StubLink(NamedTuple):
    prev: str | None
    link: str


FIRST = StubLink(None, "1")
SECOND = StubLink("1", "2")
THIRD = StubLink("2", "3")
UNRELATED = StubLink("x", "y")


@pytest.mark.parametrize(
    ("predecessors", "siblings", "successors", "expected"),
    [
        ([FIRST], [], [THIRD], None),
        ([UNRELATED, FIRST], [], [UNRELATED, THIRD], None),
        ([FIRST], [UNRELATED], [THIRD], UNRELATED),
        ([UNRELATED], [], [THIRD], UNRELATED),
        ([FIRST], [], [UNRELATED], UNRELATED),
    ],
)
def test_conflict_is_sibling_or_unlinked_neighbor(predecessors, siblings, successors, expected):
    assert find_conflict(SECOND, predecessors, siblings, successors) == expected


def test_envelope_without_prev_follows_any_predecessor():
    assert find_conflict(StubLink(None, "2"), [UNRELATED], [], []) is None
