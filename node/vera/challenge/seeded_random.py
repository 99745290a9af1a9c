"""A random number generator that is reproducible with its salt and unpredictable without it."""

import hmac
from collections.abc import Sequence


class SeededRandom:
    """HMAC-SHA-256 in counter mode. Each `purpose` gives an independent stream."""

    def __init__(self, salt: bytes, purpose: str) -> None:
        self._key = hmac.digest(salt, f"vera-challenge-v1 {purpose}".encode(), "sha256")
        self._counter = 0

    def draw_bytes(self) -> bytes:
        self._counter += 1
        return hmac.digest(self._key, self._counter.to_bytes(8, "big"), "sha256")

    def draw_integer(self, upper_bound: int) -> int:
        """Return an integer in `range(upper_bound)`."""
        # The modulo bias of a 256-bit value is negligible, so rejection sampling is unnecessary.
        return int.from_bytes(self.draw_bytes(), "big") % upper_bound

    def draw_boolean(self) -> bool:
        return self.draw_integer(2) == 1

    def choose_item[T](self, items: Sequence[T]) -> T:
        return items[self.draw_integer(len(items))]

    def sample_items[T](self, items: Sequence[T], count: int) -> list[T]:
        """Return `count` elements of `items`, without replacement, in random order."""
        remaining_items = list(items)
        sample = []
        for _ in range(count):
            index = self.draw_integer(len(remaining_items))
            sample.append(remaining_items.pop(index))
        return sample

    def shuffle_items[T](self, items: Sequence[T]) -> list[T]:
        """Return a shuffled copy of `items`."""
        return self.sample_items(items, len(items))
