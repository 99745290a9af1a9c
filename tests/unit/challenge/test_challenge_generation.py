import json
import re
from collections import Counter, defaultdict
from hashlib import sha256

import pytest

from support.challenge_builders import derive_salt, list_labelled_items
from vera.challenge import ENTAILED, ITEM_COUNT, OPTIONS, PASS_RATIO, make_challenge, score_answers
from vera.challenge.families import FAMILIES
from vera.challenge.seeded_random import SeededRandom
from vera.errors import InputError


@pytest.fixture(scope="module")
def challenges():
    return [make_challenge(derive_salt(index)) for index in range(200)]


def test_same_salt_gives_same_challenge(challenges):
    assert make_challenge(derive_salt(0)) == challenges[0]


def test_challenges_match_pinned_digest(challenges):
    content = json.dumps([[challenge.public, challenge.expected] for challenge in challenges])
    digest = sha256(content.encode()).hexdigest()
    assert digest == "038adace082f7da9f3ca7845dbeb50f3adc4cebe48842ffbf33e21a04474de87"


def test_different_salts_give_different_challenges(challenges):
    assert len({challenge.public["seed"] for challenge in challenges}) == len(challenges)
    assert len({tuple(challenge.expected) for challenge in challenges}) == len(challenges)


def test_public_document_has_reference_fields(challenges, vectors):
    reference = json.loads((vectors / "agent-commons/admission.json").read_bytes())["challenge"]
    document = challenges[0].public
    assert document.keys() == reference.keys() - {"kb"}
    assert all(item.keys() == reference["items"][0].keys() for item in document["items"])
    assert document["options"] == reference["options"]


def test_public_document_has_default_values(challenges):
    document = challenges[0].public
    assert [item["i"] for item in document["items"]] == list(range(document["count"]))
    assert document["v"] == 1
    assert document["windowMs"] == 900_000
    assert document["passRatio"] == PASS_RATIO


def test_public_document_records_custom_window():
    assert make_challenge(derive_salt(0), window_ms=5).public["windowMs"] == 5


def test_public_document_is_below_size_limit(challenges):
    assert max(len(json.dumps(challenge.public)) for challenge in challenges) < 24_000


def test_public_document_contains_no_secret(challenges):
    for index, challenge in enumerate(challenges):
        text = json.dumps(challenge.public)
        assert challenge.public["seed"] not in derive_salt(index).hex()
        assert not re.search('"(salt|expected|answers)"', text)
        assert text.count(ENTAILED) == 1  # The entry in `options`.
        assert repr(challenge).count(ENTAILED) == 1


def test_short_salt_is_rejected():
    with pytest.raises(InputError, match="salt"):
        make_challenge(b"short")


@pytest.mark.parametrize("window_ms", [0, -1])
def test_non_positive_window_is_rejected(window_ms):
    with pytest.raises(InputError, match="must be positive"):
        make_challenge(derive_salt(0), window_ms=window_ms)


def test_families_are_used_equally_often(challenges):
    for challenge in challenges:
        item_counts = Counter(challenge.families)
        assert item_counts.keys() == FAMILIES.keys()
        assert max(item_counts.values()) - min(item_counts.values()) <= 1


def test_premises_are_unique_within_challenge(challenges):
    for challenge in challenges:
        assert len({item["premise"] for item in challenge.public["items"]}) == ITEM_COUNT


def test_no_sentence_pair_has_both_labels():
    entailed_pairs = set()
    contradicted_pairs = set()
    for index in range(100):
        for generate_cases in FAMILIES.values():
            for case in generate_cases(SeededRandom(derive_salt(index), "test")):
                entailed_pairs.add((case.premise, case.entailed))
                contradicted_pairs.add((case.premise, case.contradicted))
    assert entailed_pairs.isdisjoint(contradicted_pairs)


def compute_word_overlap(premise, hypothesis):
    hypothesis_words = hypothesis.split()
    return len(set(premise.split()) & set(hypothesis_words)) / len(hypothesis_words)


def detect_negations(premise, hypothesis):
    return " not " in premise, " not " in hypothesis


def extract_combined_features(premise, hypothesis):
    return compute_word_overlap(premise, hypothesis), detect_negations(premise, hypothesis)


@pytest.mark.parametrize(
    "extract_feature",
    [
        pytest.param(lambda premise, hypothesis: None, id="constant"),
        pytest.param(lambda premise, hypothesis: premise, id="premise"),
        pytest.param(lambda premise, hypothesis: hypothesis, id="hypothesis"),
        compute_word_overlap,
        detect_negations,
        extract_combined_features,
    ],
)
def test_surface_features_do_not_predict_label(challenges, extract_feature):
    training_challenges = challenges[:100]
    evaluation_challenges = challenges[100:]
    label_counts_by_feature = defaultdict(Counter)
    for challenge in training_challenges:
        for premise, hypothesis, label in list_labelled_items(challenge):
            label_counts_by_feature[extract_feature(premise, hypothesis)][label] += 1

    correct_count = 0
    for challenge in evaluation_challenges:
        predictions = []
        for premise, hypothesis, _ in list_labelled_items(challenge):
            label_counts = label_counts_by_feature[extract_feature(premise, hypothesis)]
            predictions.append(max(OPTIONS, key=label_counts.__getitem__))
        score = score_answers(challenge.expected, predictions)
        assert not score.passed
        correct_count += score.correct
    assert correct_count / (len(evaluation_challenges) * ITEM_COUNT) < 0.56
