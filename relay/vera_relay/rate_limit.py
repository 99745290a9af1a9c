"""Token buckets. A request is charged after it is admitted, so a token count can be negative."""

import math
from collections import OrderedDict

from vera import limits


class RateLimiter:
    """A `tokens_per_second` of 0 disables the limit. `now` is a monotonic time in seconds."""

    def __init__(self, tokens_per_second: float) -> None:
        self._tokens_per_second = tokens_per_second
        # The time at which each client's bucket is full again, least recently charged first.
        self._full_at: OrderedDict[str, float] = OrderedDict()
        # The refill seconds that each client was charged and that other processes have not seen.
        self._recorded_charges: dict[str, float] | None = None

    @property
    def is_enabled(self) -> bool:
        return self._tokens_per_second > 0

    def get_wait_seconds(self, client: str, now: float) -> int:
        """Return the seconds, rounded up, that `client` must wait, or 0 if it is admitted now."""
        if not self._tokens_per_second:
            return 0
        refill_seconds = self._full_at.get(client, now) - now
        return max(0, math.ceil(refill_seconds - limits.MAX_BURST_SECONDS))

    def charge_tokens(self, client: str, token_count: int, now: float) -> None:
        if not self._tokens_per_second:
            return
        seconds = token_count / self._tokens_per_second
        self._store_bucket(client, max(self._full_at.pop(client, now), now) + seconds)
        if (charges := self._recorded_charges) is not None:
            charges[client] = charges.get(client, 0) + seconds

    def start_recording(self) -> None:
        self._recorded_charges = {}

    def pop_recorded_charges(self) -> dict[str, float]:
        charges = self._recorded_charges or {}
        self._recorded_charges = {}
        return charges

    def merge_bucket(self, client: str, shared_full_at: float) -> None:
        """Adopt the bucket of all processes, which lacks the charges that are still recorded."""
        full_at = shared_full_at + (self._recorded_charges or {}).get(client, 0)
        self._store_bucket(client, max(full_at, self._full_at.pop(client, full_at)))

    def _store_bucket(self, client: str, full_at: float) -> None:
        self._full_at[client] = full_at
        if len(self._full_at) > limits.MAX_RATE_BUCKETS:
            self._full_at.popitem(last=False)
