"""Derives a public challenge and its secret labels from a secret salt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vera.challenge.bank import Bank
from vera.challenge.families import generate_built_in_items
from vera.challenge.rules import (
    DEFAULT_WINDOW_MS,
    ITEM_COUNT,
    MIN_SALT_BYTES,
    OPTIONS,
    PASS_RATIO,
    Item,
)
from vera.challenge.seeded_random import SeededRandom
from vera.errors import InputError

_PUBLIC_SEED_BYTES = 16


@dataclass(frozen=True)
class Challenge:
    """Only `public` may be published. `expected` and `families` have one entry for each item."""

    public: dict[str, Any]
    expected: list[str] = field(repr=False)
    families: list[str] = field(repr=False)


def make_challenge(
    salt: bytes, *, bank: Bank | None = None, window_ms: int = DEFAULT_WINDOW_MS
) -> Challenge:
    """Build the challenge that `salt` determines. Use a new random salt for each applicant.

    `window_ms` is only recorded in the challenge. The caller enforces it.
    """
    if len(salt) < MIN_SALT_BYTES:
        raise InputError(
            f"`salt` must have at least {MIN_SALT_BYTES} bytes, not {len(salt)}",
            hint="use secrets.token_bytes(32)",
        )
    if window_ms <= 0:
        raise InputError(f"the time to answer must be positive, not {window_ms} ms")

    # The labels are independent and uniform, and are chosen before the items. Every strategy that
    # ignores the text therefore has the same low pass probability, for any label ratio in `bank`.
    label_rng = SeededRandom(salt, "labels")
    labels = [label_rng.choose_item(OPTIONS) for _ in range(ITEM_COUNT)]

    item_rng = SeededRandom(salt, "items")
    if bank is None:
        items = generate_built_in_items(item_rng, labels)
    else:
        items = bank.sample_items(item_rng, labels)
    seed = SeededRandom(salt, "seed").draw_bytes()[:_PUBLIC_SEED_BYTES].hex()
    return Challenge(
        public=_build_public_document(seed, items, window_ms),
        expected=[item.label for item in items],
        families=[item.family for item in items],
    )


def _build_public_document(seed: str, items: Sequence[Item], window_ms: int) -> dict[str, Any]:
    return {
        "v": 1,
        "seed": seed,
        "items": [
            {"i": index, "premise": item.premise, "hypothesis": item.hypothesis}
            for index, item in enumerate(items)
        ],
        "options": list(OPTIONS),
        "count": len(items),
        "windowMs": window_ms,
        "passRatio": PASS_RATIO,
    }
