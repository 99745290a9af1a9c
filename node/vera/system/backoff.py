"""Exponential backoff between retries."""


class Backoff:
    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self._initial_seconds = initial_seconds
        self._max_seconds = max_seconds
        self._delay_seconds = initial_seconds

    def get_next_delay(self) -> float:
        """Return the seconds to wait now. Each call doubles the next delay, up to `max_seconds`."""
        delay_seconds = self._delay_seconds
        self._delay_seconds = min(2 * delay_seconds, self._max_seconds)
        return delay_seconds

    def reset_delay(self) -> None:
        self._delay_seconds = self._initial_seconds
