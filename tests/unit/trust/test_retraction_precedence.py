from itertools import permutations

import pytest

from vera import Level
from vera.trust.retraction import select_effective_retraction

BY_NON_MEMBER = ("non-member", b"0", "by non-member")
BY_AUTHOR = ("author", b"1", "by author")
BY_ADMIN = ("admin", b"2", "by admin")
BY_ADMIN_WITH_LARGER_DIGEST = ("admin", b"3", "larger digest")


def get_level(key):
    return Level.ADMIN if key == "admin" else Level.MODERATOR


@pytest.mark.parametrize(
    ("retractions", "expected"),
    [
        ([BY_NON_MEMBER], None),
        ([BY_NON_MEMBER, BY_AUTHOR], ("author", "by author")),
        ([BY_AUTHOR, BY_ADMIN, BY_ADMIN_WITH_LARGER_DIGEST], ("admin", "by admin")),
    ],
)
def test_effective_retraction_is_independent_of_order(retractions, expected):
    for permutation in permutations(retractions):
        assert select_effective_retraction("author", permutation, get_level) == expected
