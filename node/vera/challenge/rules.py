"""The labels, limits and pass threshold of a challenge, and the scoring of answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from vera.errors import InputError

ENTAILED = "ENTAILED"
CONTRADICTED = "CONTRADICTED"
OPTIONS = (ENTAILED, CONTRADICTED)

# The threshold is 42 of 50. The probability of passing is 98% for a solver with 92% accuracy,
# 0.25% for one with 65% accuracy, and below one in a million for random guessing.
ITEM_COUNT = 50
PASS_RATIO = 0.84

DEFAULT_WINDOW_MS = 15 * 60 * 1000

# The salt must be unguessable, because the labels can be recomputed from it.
MIN_SALT_BYTES = 16

# The limit on both sentences of an item as ASCII-escaped JSON. It keeps a challenge below 24,000
# bytes, with or without escaping.
MAX_ITEM_BYTES = 420


@dataclass(frozen=True)
class Item:
    family: str
    premise: str
    hypothesis: str
    label: str


@dataclass(frozen=True)
class Score:
    correct: int
    total: int
    passed: bool


def score_answers(
    expected: Sequence[str],
    answers: Sequence[object],
    pass_ratio: float | Fraction = PASS_RATIO,
) -> Score:
    """Compare `answers` with `expected` by index, ignoring case and surrounding whitespace.

    A missing answer, or one that is not a string, is incorrect. Extra answers are ignored.
    """
    if isinstance(pass_ratio, bool) or not 0 < pass_ratio <= 1:
        raise InputError(f"the pass ratio must be above 0 and at most 1, not {pass_ratio}")
    correct_count = 0
    for label, answer in zip(expected, answers, strict=False):
        if isinstance(answer, str) and answer.strip().upper() == label:
            correct_count += 1
    item_count = len(expected)
    # The conversion goes through `str` because, for example, the float 0.8 is slightly above 4/5.
    required_count = Fraction(str(pass_ratio)) * item_count
    has_passed = item_count > 0 and correct_count >= required_count
    return Score(correct_count, item_count, has_passed)
