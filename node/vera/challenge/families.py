"""The built-in item families.

A family generates cases: a premise with one hypothesis that it entails and one that it contradicts.
The two hypotheses share as many words as possible, each is equally likely to be the negated one,
and each is entailed by some other premise. Word overlap, negation and the hypothesis alone
therefore do not predict the label.

The order of the calls to `rng` determines the challenge for a salt, so it must not change.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from vera.challenge import phrases
from vera.challenge.rules import ENTAILED, Item
from vera.challenge.seeded_random import SeededRandom


@dataclass(frozen=True)
class EntailmentCase:
    premise: str
    entailed: str
    contradicted: str


def generate_built_in_items(rng: SeededRandom, labels: Sequence[str]) -> list[Item]:
    """Generate one item for each of `labels`.

    The families are used equally often, and no row of a phrase table is used twice.
    """
    cases_by_family = {family: generate_cases(rng) for family, generate_cases in FAMILIES.items()}
    family_order = rng.shuffle_items(list(FAMILIES))
    round_robin = [family_order[index % len(family_order)] for index in range(len(labels))]
    item_families = rng.shuffle_items(round_robin)
    items = []
    for family, label in zip(item_families, labels, strict=True):
        case = next(cases_by_family[family])
        premise = _format_sentence(case.premise)
        hypothesis = _format_sentence(case.entailed if label == ENTAILED else case.contradicted)
        items.append(Item(family, premise, hypothesis, label))
    return items


def _generate_description_cases(rng: SeededRandom) -> Iterator[EntailmentCase]:
    """Example: "the soup was scalding" entails "hot" and contradicts "cold"."""
    for nouns, *attributes in rng.shuffle_items(phrases.QUALITIES):
        attribute, opposite_attribute = rng.shuffle_items(attributes)
        term, *synonyms = attribute
        subject = f"the {rng.choose_item(nouns)}"
        premise = f"{subject} was {rng.choose_item(synonyms)}"
        yield _build_antonym_case(rng, premise, f"{subject} was", term, opposite_attribute[0])


def _generate_category_cases(rng: SeededRandom) -> Iterator[EntailmentCase]:
    """Example: "the only thing in the photo is a hammer" entails "a tool", not "a fruit"."""
    for category, members in rng.shuffle_items(list(phrases.CATEGORIES.items())):
        other_categories = [other for other in phrases.CATEGORIES if other != category]
        other_category = rng.choose_item(other_categories)
        template = rng.choose_item(phrases.PICTURE_TEMPLATES)
        location = template.format(rng.choose_item(phrases.NAMES))
        premise = f"the only thing {location} is {rng.choose_item(members)}"
        prefix = f"the thing {location} is"
        yield _build_antonym_case(rng, premise, prefix, category, other_category)


def _generate_situation_cases(rng: SeededRandom) -> Iterator[EntailmentCase]:
    """Example: "Omar was snoring in bed" entails "asleep" and contradicts "awake"."""
    for attributes in rng.shuffle_items(phrases.SITUATIONS):
        attribute, opposite_attribute = rng.shuffle_items(attributes)
        term, *predicates = attribute
        name = rng.choose_item(phrases.NAMES)
        premise = f"{name} {rng.choose_item(predicates)}"
        yield _build_antonym_case(rng, premise, f"{name} was", term, opposite_attribute[0])


def _generate_two_person_cases(rng: SeededRandom) -> Iterator[EntailmentCase]:
    """Example: "Omar was furious, while Nina was serene" entails "Nina was calm"."""
    for attributes in rng.shuffle_items(phrases.TRAITS):
        attribute, opposite_attribute = rng.shuffle_items(attributes)
        term, *synonyms = attribute
        opposite_term, *opposite_synonyms = opposite_attribute
        name, other_name = rng.sample_items(phrases.NAMES, 2)
        clauses = [
            f"{name} was {rng.choose_item(synonyms)}",
            f"{other_name} was {rng.choose_item(opposite_synonyms)}",
        ]
        conjunction = rng.choose_item((", but ", ", while "))
        premise = conjunction.join(rng.shuffle_items(clauses))
        yield _build_antonym_case(rng, premise, f"{name} was", term, opposite_term)


def _generate_outcome_cases(rng: SeededRandom) -> Iterator[EntailmentCase]:
    """Example: "Nina did not forget to lock the door" entails "Nina locked the door"."""
    for verb, past_tense, direct_object in rng.shuffle_items(phrases.TASKS):
        name = rng.choose_item(phrases.NAMES)
        success = f"{name} {past_tense} {direct_object}"
        failure = f"{name} did not {verb} {direct_object}"
        if rng.draw_boolean():
            premise = f"{name} {rng.choose_item(phrases.SUCCESS_PHRASES)} {verb} {direct_object}"
            yield EntailmentCase(premise, entailed=success, contradicted=failure)
        else:
            premise = f"{name} {rng.choose_item(phrases.FAILURE_PHRASES)} {verb} {direct_object}"
            yield EntailmentCase(premise, entailed=failure, contradicted=success)


def _generate_quantity_cases(rng: SeededRandom) -> Iterator[EntailmentCase]:
    """Example: "nine tenths of the guests stayed" entails "most" and contradicts "few"."""
    for noun, predicate in rng.shuffle_items(phrases.GROUPS):
        suffix = f"of the {noun} {predicate}"
        majority = f"most {suffix}"
        minority = f"few {suffix}"
        if rng.draw_boolean():
            premise = f"{rng.choose_item(phrases.MAJORITY_QUANTIFIERS)} {suffix}"
            yield EntailmentCase(premise, entailed=majority, contradicted=minority)
        else:
            premise = f"{rng.choose_item(phrases.MINORITY_QUANTIFIERS)} {suffix}"
            yield EntailmentCase(premise, entailed=minority, contradicted=majority)


def _build_antonym_case(
    rng: SeededRandom, premise: str, prefix: str, true_term: str, false_term: str
) -> EntailmentCase:
    """Append two mutually exclusive terms to `prefix`. Both are negated with probability 1/2."""
    if rng.draw_boolean():
        return EntailmentCase(premise, f"{prefix} {true_term}", f"{prefix} {false_term}")
    return EntailmentCase(premise, f"{prefix} not {false_term}", f"{prefix} not {true_term}")


def _format_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


FAMILIES: dict[str, Callable[[SeededRandom], Iterator[EntailmentCase]]] = {
    "descriptions": _generate_description_cases,
    "kinds": _generate_category_cases,
    "situations": _generate_situation_cases,
    "two people": _generate_two_person_cases,
    "outcomes": _generate_outcome_cases,
    "quantities": _generate_quantity_cases,
}
