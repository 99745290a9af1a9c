"""An operator's private bank of items, which replaces the built-in families."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from vera.challenge.rules import ITEM_COUNT, MAX_ITEM_BYTES, OPTIONS, Item
from vera.challenge.seeded_random import SeededRandom
from vera.errors import InputError

# Labels are sampled before items, so all `ITEM_COUNT` items of a challenge may have one label.
MIN_ITEMS_PER_LABEL = ITEM_COUNT

# Both labels are equally likely. Items with the less common label therefore repeat more often
# across challenges, which leaks their label.
MAX_LABEL_IMBALANCE = 2

_ITEM_FIELDS = ("premise", "hypothesis", "label", "family")
_DEFAULT_FAMILY = "private"
_FORMAT_HINT = 'write {"items": [{"premise": "...", "hypothesis": "...", "label": "ENTAILED"}]}'

# A relay rejects a challenge that contains one of these in double quotes: it may leak a secret.
_RESERVED_WORDS = ("salt", "expected", "answers")


@dataclass(frozen=True)
class Bank:
    """Validated items. Use `parse_bank` to create an instance."""

    items: tuple[Item, ...] = field(repr=False)

    def sample_items(self, rng: SeededRandom, labels: Sequence[str]) -> list[Item]:
        """Return one distinct item for each entry of `labels`, with that label."""
        samples_by_label = {}
        for label in OPTIONS:
            candidates = [item for item in self.items if item.label == label]
            samples_by_label[label] = rng.sample_items(candidates, labels.count(label))
        return [samples_by_label[label].pop() for label in labels]


def parse_bank(document: object) -> Bank:
    """Validate the parsed JSON of a bank. An error names an item's index, never its text."""
    if not isinstance(document, dict) or not isinstance(document.get("items"), list):
        raise InputError('a bank must be an object with an "items" list', hint=_FORMAT_HINT)
    items = tuple(
        _parse_item(entry, f"bank items[{index}]") for index, entry in enumerate(document["items"])
    )
    _check_no_duplicates(items)
    _check_label_counts(items)
    return Bank(items)


def _parse_item(entry: object, location: str) -> Item:
    if not isinstance(entry, dict):
        raise InputError(f"{location} must be an object", hint=_FORMAT_HINT)
    if any(name not in _ITEM_FIELDS for name in entry):
        raise InputError(
            f"{location} has an unknown field", hint=f"use only {', '.join(_ITEM_FIELDS)}"
        )
    premise = _parse_sentence(entry.get("premise"), f"{location}.premise")
    hypothesis = _parse_sentence(entry.get("hypothesis"), f"{location}.hypothesis")
    family = _parse_text(entry.get("family", _DEFAULT_FAMILY), f"{location}.family")
    if entry.get("label") not in OPTIONS:
        raise InputError(f"{location}.label must be {' or '.join(OPTIONS)}")
    size_bytes = len(json.dumps(premise)) + len(json.dumps(hypothesis))
    if size_bytes > MAX_ITEM_BYTES:
        raise InputError(
            f"{location} is {size_bytes} bytes as JSON, over the limit of {MAX_ITEM_BYTES}",
            hint="shorten its sentences; a character outside ASCII takes 6 or 12 bytes",
        )
    return Item(family, premise, hypothesis, entry["label"])


def _parse_text(value: object, location: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{location} must be a non-blank string")
    # Whitespace is normalized, because it is published and could correlate with the label.
    text = " ".join(value.split())
    if not text.isprintable():
        raise InputError(f"{location} contains an unprintable character")
    return text


def _parse_sentence(value: object, location: str) -> str:
    sentence = _parse_text(value, location)
    # Include the JSON string's delimiters, to reject a sentence that is only a reserved word.
    quoted_sentence = f'"{sentence.lower()}"'
    for word in _RESERVED_WORDS:
        if f'"{word}"' in quoted_sentence:
            raise InputError(
                f'{location} would publish "{word}" in quotes, which relays refuse',
                hint="reword it, or use single quotes",
            )
    return sentence


def _check_no_duplicates(items: Sequence[Item]) -> None:
    first_indexes: dict[tuple[str, str], int] = {}
    for index, item in enumerate(items):
        sentences = (item.premise.lower(), item.hypothesis.lower())
        first_index = first_indexes.setdefault(sentences, index)
        if first_index != index:
            raise InputError(f"bank items[{index}] repeats the sentences of items[{first_index}]")


def _check_label_counts(items: Sequence[Item]) -> None:
    counts = Counter(item.label for item in items)
    minority_label, majority_label = sorted(OPTIONS, key=lambda label: counts[label])
    summary = (
        f"{counts[minority_label]} {minority_label} and "
        f"{counts[majority_label]} {majority_label} items"
    )
    if counts[minority_label] < MIN_ITEMS_PER_LABEL:
        raise InputError(
            f"the bank is too small: it has {summary}",
            hint=f"supply at least {MIN_ITEMS_PER_LABEL} of each",
        )
    if counts[majority_label] > MAX_LABEL_IMBALANCE * counts[minority_label]:
        raise InputError(
            f"the bank is too imbalanced: it has {summary}",
            hint=f"neither label may be over {MAX_LABEL_IMBALANCE} times as common as the other",
        )
