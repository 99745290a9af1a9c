import json
from collections import Counter

import pytest

from support.challenge_builders import build_bank_document, derive_salt, list_labelled_items
from vera.challenge import ENTAILED, ITEM_COUNT, make_challenge, parse_bank
from vera.challenge.rules import MAX_ITEM_BYTES
from vera.errors import InputError

IMBALANCED_DOCUMENT = build_bank_document(entailed_count=50, contradicted_count=100)


@pytest.fixture(scope="module")
def challenges():
    bank = parse_bank(IMBALANCED_DOCUMENT)
    return [make_challenge(derive_salt(index), bank=bank) for index in range(100)]


def build_document_with_largest_items():
    document = build_bank_document()
    padding = "x" * (MAX_ITEM_BYTES - len('"Premise 000.""Claim 000."'))
    for item in document["items"]:
        item["premise"] += padding
    return document


def test_challenge_consists_of_distinct_bank_items(challenges):
    bank_items = {
        (item["premise"], item["hypothesis"], item["label"])
        for item in IMBALANCED_DOCUMENT["items"]
    }
    for challenge in challenges:
        assert len(bank_items.intersection(list_labelled_items(challenge))) == ITEM_COUNT


def test_labels_are_balanced_despite_imbalanced_bank(challenges):
    label_counts = Counter()
    for challenge in challenges:
        label_counts.update(challenge.expected)
    assert 0.47 < label_counts[ENTAILED] / label_counts.total() < 0.53


def test_bank_repr_omits_items():
    assert "Premise" not in repr(parse_bank(build_bank_document()))


def test_largest_items_fit_in_challenge():
    challenge = make_challenge(derive_salt(0), bank=parse_bank(build_document_with_largest_items()))
    assert len(json.dumps(challenge.public)) < 24_000


def test_item_over_size_limit_is_rejected():
    document = build_document_with_largest_items()
    document["items"][0]["premise"] += "x"
    with pytest.raises(InputError, match="over the limit"):
        parse_bank(document)


@pytest.mark.parametrize(
    ("document", "error_pattern"),
    [
        (None, '"items" list'),
        ([], '"items" list'),
        ({"items": {}}, '"items" list'),
        ({"items": ["text"]}, r"items\[0\] must be an object"),
        (build_bank_document(0, 0), "too small"),
        (build_bank_document(49, 60), "too small: it has 49 ENTAILED"),
        (build_bank_document(101, 50), "too imbalanced: it has 50 CONTRADICTED"),
    ],
)
def test_invalid_bank_is_rejected(document, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        parse_bank(document)


@pytest.mark.parametrize(
    "overrides",
    [
        {"premise": " "},
        {"premise": 3},
        {"premise": "\ud800"},
        {"premise": "é" * 70},
        {"premise": "salt"},
        {"hypothesis": 'Ben wrote "answers" on it.'},
        {"hypothesis": None},
        {"label": "NEUTRAL"},
        {"label": [ENTAILED]},
        {"family": ""},
        {"lable": ENTAILED},
        {"premise": " premise  002.", "hypothesis": "Claim 002."},
    ],
)
def test_invalid_item_error_has_index_but_no_text(overrides):
    document = build_bank_document()
    document["items"][7].update(overrides)
    with pytest.raises(InputError, match=r"items\[7\]") as error_info:
        parse_bank(document)
    assert "007" not in str(error_info.value)
