"""Measure the admission challenge's pass rate for a language model and for heuristic scripts.

Run `python tools/bench/challenge.py`. The model needs torch and transformers.
"""

import argparse
import hashlib
import itertools
import json
import math
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

lazy import torch
lazy import transformers

from vera.challenge import (
    CONTRADICTED,
    ENTAILED,
    ITEM_COUNT,
    OPTIONS,
    PASS_RATIO,
    Bank,
    Challenge,
    make_challenge,
    parse_bank,
    score_answers,
)
from vera.errors import InputError

MODEL_NAME = "facebook/bart-large-mnli"
MODEL_BATCH_SIZE = 25
TRAINING_CHALLENGE_COUNT = 400
PERCEPTRON_EPOCH_COUNT = 5
CONFIDENCE_LEVEL = 0.95
BISECTION_STEP_COUNT = 40
EXPLICIT_NEGATIONS = {"not", "no", "none", "never", "nothing", "nobody", "neither", "without"}
IMPLIED_NEGATIONS = {"fail", "failed", "forget", "forgot", "hardly", "scarcely", "few"}
ALL_NEGATIONS = EXPLICIT_NEGATIONS | IMPLIED_NEGATIONS


class Item(NamedTuple):
    premise: str
    hypothesis: str


class LexicalFeatures(NamedTuple):
    """The properties of an item that a script can compute from its words alone."""

    word_overlap: float
    premise_negation_count: int
    hypothesis_negation_count: int
    total_negation_count: int  # in both sentences, implied negations included


type Solver = Callable[[Sequence[Item]], list[str]]


def split_words(sentence: str) -> list[str]:
    return re.findall(r"\w+", sentence.lower().replace("n't", " not"))


def extract_features(item: Item) -> LexicalFeatures:
    premise = split_words(item.premise)
    hypothesis = split_words(item.hypothesis)
    return LexicalFeatures(
        word_overlap=sum(word in premise for word in hypothesis) / max(len(hypothesis), 1),
        premise_negation_count=sum(word in EXPLICIT_NEGATIONS for word in premise),
        hypothesis_negation_count=sum(word in EXPLICIT_NEGATIONS for word in hypothesis),
        total_negation_count=sum(word in ALL_NEGATIONS for word in premise + hypothesis),
    )


def count_negations(item: Item) -> tuple[int, int]:
    features = extract_features(item)
    return features.premise_negation_count, features.hypothesis_negation_count


def extract_overlap_and_negations(item: Item) -> Hashable:
    return extract_features(item).word_overlap, count_negations(item)


def extract_word_pairs(item: Item) -> list[Hashable]:
    """Pair each word that only the premise has with each word that only the hypothesis has."""
    premise = set(split_words(item.premise))
    hypothesis = set(split_words(item.hypothesis))
    negation_counts = count_negations(item)
    return list(itertools.product(premise - hypothesis, hypothesis - premise, [negation_counts]))


def list_items(challenges: Sequence[Challenge]) -> list[Item]:
    items = []
    for challenge in challenges:
        for fields in challenge.public["items"]:
            items.append(Item(fields["premise"], fields["hypothesis"]))
    return items


def list_labelled_items(challenges: Sequence[Challenge]) -> list[tuple[Item, str]]:
    labels = itertools.chain.from_iterable(challenge.expected for challenge in challenges)
    return list(zip(list_items(challenges), labels, strict=True))


def generate_challenges(salt_prefix: str, count: int, bank: Bank | None) -> list[Challenge]:
    salts = (hashlib.sha256(f"{salt_prefix} {index}".encode()).digest() for index in range(count))
    return [make_challenge(salt, bank=bank) for salt in salts]


def get_label(is_entailed: bool) -> str:
    return ENTAILED if is_entailed else CONTRADICTED


def fit_lookup_table(
    training_set: Sequence[Challenge], extract_feature: Callable[[Item], Hashable]
) -> Solver:
    """Map each feature value to its majority label. No rule on that feature fits better."""
    margins: Counter[Hashable] = Counter()
    for item, label in list_labelled_items(training_set):
        margins[extract_feature(item)] += 1 if label == ENTAILED else -1
    return lambda items: [get_label(margins[extract_feature(item)] > 0) for item in items]


def fit_overlap_threshold(training_set: Sequence[Challenge]) -> Solver:
    """Find the word overlap, and the direction, that best separate the two labels."""
    item_counts: Counter[tuple[float, str]] = Counter()
    for item, label in list_labelled_items(training_set):
        item_counts[extract_features(item).word_overlap, label] += 1

    def predict_label(overlap: float, threshold: float, is_entailed_above: bool) -> str:
        is_above = overlap >= threshold
        return get_label(is_above == is_entailed_above)

    def count_correct(rule: tuple[float, bool]) -> int:
        correct_count = 0
        for (overlap, label), item_count in item_counts.items():
            if predict_label(overlap, *rule) == label:
                correct_count += item_count
        return correct_count

    thresholds = sorted({overlap for overlap, _ in item_counts})
    best_rule = max(itertools.product(thresholds, (True, False)), key=count_correct)
    return lambda items: [
        predict_label(extract_features(item).word_overlap, *best_rule) for item in items
    ]


def fit_perceptron(training_set: Sequence[Challenge]) -> Solver:
    """Train a perceptron on word pairs, as anyone with access to the item source could."""
    weights: Counter[Hashable] = Counter()

    def predict_label(item: Item) -> str:
        return get_label(sum(weights[feature] for feature in extract_word_pairs(item)) > 0)

    labelled_items = list_labelled_items(training_set)
    for _ in range(PERCEPTRON_EPOCH_COUNT):
        for item, label in labelled_items:
            if predict_label(item) != label:
                for feature in extract_word_pairs(item):
                    weights[feature] += 1 if label == ENTAILED else -1
    return lambda items: [predict_label(item) for item in items]


def build_script_solvers(training_set: Sequence[Challenge]) -> dict[str, Solver]:
    rng = random.Random(0)
    return {
        "guessing": lambda items: [rng.choice(OPTIONS) for _ in items],
        "always ENTAILED": lambda items: [ENTAILED] * len(items),
        "always CONTRADICTED": lambda items: [CONTRADICTED] * len(items),
        "word overlap": fit_overlap_threshold(training_set),
        "negation": fit_lookup_table(training_set, count_negations),
        "overlap and negation": fit_lookup_table(training_set, extract_overlap_and_negations),
        "the same, with implied negation": fit_lookup_table(training_set, extract_features),
        "trained on the item source": fit_perceptron(training_set),
    }


def solve_with_model(items: Sequence[Item]) -> list[str]:
    """Choose the more probable of entailment and contradiction. The model is not fine-tuned."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL_NAME).eval()
    entailment_index = model.config.label2id["entailment"]
    contradiction_index = model.config.label2id["contradiction"]
    # Batches of similar length need less padding.
    unique_items = sorted(dict.fromkeys(items), key=lambda item: sum(map(len, item)))
    answers = {}
    for batch in itertools.batched(unique_items, MODEL_BATCH_SIZE, strict=False):
        premises = [item.premise for item in batch]
        hypotheses = [item.hypothesis for item in batch]
        inputs = tokenizer(premises, hypotheses, padding=True, return_tensors="pt")
        with torch.inference_mode():
            batch_logits = model(**inputs).logits
        for item, logits in zip(batch, batch_logits, strict=True):
            answers[item] = get_label(logits[entailment_index] > logits[contradiction_index])
    return [answers[item] for item in items]


def format_accuracy_cells(challenges: Sequence[Challenge], answers: Sequence[str]) -> list[str]:
    """Return the accuracy on all items, then on each family in alphabetical order.

    Answers beyond the items of `challenges` are ignored.
    """
    families = itertools.chain.from_iterable(challenge.families for challenge in challenges)
    labels = itertools.chain.from_iterable(challenge.expected for challenge in challenges)
    all_results = []
    results_by_family = defaultdict(list)
    for family, label, answer in zip(families, labels, answers, strict=False):
        all_results.append(answer == label)
        results_by_family[family].append(answer == label)
    family_results = [results_by_family[family] for family in sorted(results_by_family)]
    return [f"{sum(results) / len(results):.1%}" for results in (all_results, *family_results)]


def compute_binomial_probability(trial_count: int, success_count: int, rate: float) -> float:
    """Return the probability of exactly `success_count` successes."""
    failure_count = trial_count - success_count
    log_coefficient = (
        math.lgamma(trial_count + 1)
        - math.lgamma(success_count + 1)
        - math.lgamma(failure_count + 1)
    )
    return math.exp(
        log_coefficient + success_count * math.log(rate) + failure_count * math.log1p(-rate)
    )


def compute_lower_bound(trial_count: int, success_count: int) -> float:
    """Return the exact (Clopper-Pearson) one-sided lower bound of the success rate."""
    low, high = 0.0, 1.0
    for _ in range(BISECTION_STEP_COUNT):
        rate = (low + high) / 2
        probability_of_fewer = sum(
            compute_binomial_probability(trial_count, k, rate) for k in range(success_count)
        )
        if probability_of_fewer > CONFIDENCE_LEVEL:
            low = rate
        else:
            high = rate
    return low


def format_pass_rate_cells(challenges: Sequence[Challenge], answers: Sequence[str]) -> list[str]:
    """Return the number of challenges passed, the pass rate's bounds and the range of scores."""
    answer_sets = itertools.batched(answers, ITEM_COUNT, strict=True)
    scores = [
        score_answers(challenge.expected, list(answer_set))
        for challenge, answer_set in zip(challenges, answer_sets, strict=True)
    ]
    pass_count = sum(score.passed for score in scores)
    lower_bound = compute_lower_bound(len(scores), pass_count)
    upper_bound = 1 - compute_lower_bound(len(scores), len(scores) - pass_count)
    correct_counts = [score.correct for score in scores]
    return [
        f"{pass_count:,} of {len(scores):,}",
        f"{lower_bound:.2%} to {upper_bound:.2%}",
        f"{min(correct_counts)} to {max(correct_counts)}",
    ]


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    separator = ["---"] * len(header)
    for row in (header, separator, *rows):
        print(f"| {' | '.join(row)} |")


def parse_positive_integer(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {value}")
    return value


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--salt", default="published", help="text from which salts are derived")
    parser.add_argument("--bank", type=Path, help="measure this private bank")
    parser.add_argument("--no-model", action="store_true", help="run only the scripts")
    for flag, default, purpose in (
        ("--challenges", 20, "the accuracy table"),
        # To show a pass rate above 95%, a solver must pass at least 59 challenges of 59.
        ("--model-challenges", 60, "the model's pass rate"),
        ("--script-challenges", 2000, "each script's pass rate"),
    ):
        help_text = f"the number of challenges for {purpose} (default: {default})"
        parser.add_argument(flag, type=parse_positive_integer, default=default, help=help_text)
    return parser.parse_args()


def load_bank(path: Path) -> Bank:
    try:
        return parse_bank(json.loads(path.read_bytes()))
    except (InputError, OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")


def main() -> None:
    options = parse_options()
    bank = load_bank(options.bank) if options.bank else None

    runs: list[tuple[str, Solver, int]] = []
    if not options.no_model:
        runs.append((MODEL_NAME, solve_with_model, options.model_challenges))
    # The scripts are fitted to labelled items, although an applicant never receives labels.
    training_set = generate_challenges(f"{options.salt} training", TRAINING_CHALLENGE_COUNT, bank)
    for name, solver in build_script_solvers(training_set).items():
        runs.append((name, solver, options.script_challenges))

    largest_count = max(options.challenges, *(count for _, _, count in runs))
    challenges = generate_challenges(options.salt, largest_count, bank)
    accuracy_set = challenges[: options.challenges]
    accuracy_rows = []
    pass_rate_rows = []
    for name, solver, challenge_count in runs:
        test_set = challenges[: max(challenge_count, options.challenges)]
        answers = solver(list_items(test_set))
        accuracy_rows.append([name, *format_accuracy_cells(accuracy_set, answers)])
        pass_rate_rows.append([name, *format_pass_rate_cells(test_set, answers)])

    families = {*challenge.families for challenge in accuracy_set}
    print_table(
        f"Accuracy on the same {len(accuracy_set) * ITEM_COUNT:,} items",
        ["Solver", "all", *sorted(families)],
        accuracy_rows,
    )
    print_table(
        f"Challenges passed, at {PASS_RATIO:.0%} of {ITEM_COUNT} items",
        ["Solver", "Passed", "One-sided 95% bounds", "Scores"],
        pass_rate_rows,
    )


if __name__ == "__main__":
    main()
