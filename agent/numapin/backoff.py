"""Delays between retries."""

import random


class Backoff:
    """Doubles up to a ceiling, with jitter so that the agents of a cluster do not retry in step."""

    def __init__(self, first: float, ceiling: float) -> None:
        self._first = first
        self._ceiling = ceiling
        self._next = first

    def delay(self) -> float:
        longest, self._next = self._next, min(self._next * 2, self._ceiling)
        return random.uniform(longest / 2, longest)

    def reset(self) -> None:
        self._next = self._first
