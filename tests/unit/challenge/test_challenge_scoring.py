import json
import math
from fractions import Fraction

import pytest

from vera.challenge import CONTRADICTED, ENTAILED, ITEM_COUNT, OPTIONS, Score, score_answers
from vera.errors import InputError


def test_guessing_passes_less_than_once_per_million():
    labels = [ENTAILED] * ITEM_COUNT
    passing_counts = [
        count for count in range(ITEM_COUNT + 1) if score_answers(labels, labels[:count]).passed
    ]
    passing_outcome_count = sum(math.comb(ITEM_COUNT, count) for count in passing_counts)
    assert min(passing_counts) == 42
    assert passing_outcome_count * 10**6 < 2**ITEM_COUNT


def test_scores_match_reference_vectors(vectors):
    cases = json.loads((vectors / "agent-commons/admission.json").read_bytes())["scores"]
    labels = cases[0]["answers"]
    for case in cases:
        expected = Score(case["score"]["correct"], case["score"]["total"], case["score"]["ok"])
        assert score_answers(labels, case["answers"], 0.95) == expected


@pytest.mark.parametrize(
    ("answers", "correct_count"),
    [
        ([" entailed\n", "Contradicted"], 2),
        ([ENTAILED], 1),
        ([ENTAILED, CONTRADICTED, ENTAILED], 2),
        ([CONTRADICTED, ENTAILED], 0),
        ([None, [CONTRADICTED]], 0),
        ([], 0),
    ],
)
def test_answers_are_compared_by_index(answers, correct_count):
    assert score_answers(OPTIONS, answers, 1) == Score(correct_count, 2, correct_count == 2)


def test_pass_threshold_is_exact():
    labels = [ENTAILED] * 100
    for percent in range(1, 101):
        for ratio in (percent / 100, Fraction(percent, 100)):
            assert score_answers(labels, labels[:percent], ratio).passed
            assert not score_answers(labels, labels[: percent - 1], ratio).passed


def test_empty_challenge_cannot_be_passed():
    assert not score_answers([], [], 0.5).passed


@pytest.mark.parametrize("ratio", [0, -1, 1.01, math.nan, math.inf, True])
def test_out_of_range_pass_ratio_is_rejected(ratio):
    with pytest.raises(InputError):
        score_answers(OPTIONS, OPTIONS, ratio)
