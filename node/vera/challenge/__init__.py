"""Admission challenges: premise and hypothesis pairs that an applicant labels."""

from vera.challenge.bank import Bank, parse_bank
from vera.challenge.generate import Challenge, make_challenge
from vera.challenge.rules import (
    CONTRADICTED,
    DEFAULT_WINDOW_MS,
    ENTAILED,
    ITEM_COUNT,
    OPTIONS,
    PASS_RATIO,
    Score,
    score_answers,
)

__all__ = [
    "CONTRADICTED",
    "DEFAULT_WINDOW_MS",
    "ENTAILED",
    "ITEM_COUNT",
    "OPTIONS",
    "PASS_RATIO",
    "Bank",
    "Challenge",
    "Score",
    "make_challenge",
    "parse_bank",
    "score_answers",
]
