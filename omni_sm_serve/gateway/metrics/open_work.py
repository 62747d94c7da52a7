"""Averages the number of open requests, sockets and jobs over time, as one instant would miss most short requests."""

import time
from collections.abc import Callable


class OpenWork:
    """Counts one piece of work for the length of a `with` block, or between two calls of `add`."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._began = self._changed = now()
        self._count = 0
        self._work_seconds = 0.0

    def add(self, change: int) -> None:
        since, self._changed = self._changed, self._now()
        self._work_seconds += self._count * (self._changed - since)
        self._count += change

    def take_mean(self) -> float:
        """Returns the mean since the last call."""
        self.add(0)
        seconds = self._changed - self._began
        mean = self._work_seconds / seconds if seconds else self._count
        self._began, self._work_seconds = self._changed, 0.0
        return mean

    def __enter__(self) -> None:
        self.add(1)

    def __exit__(self, *_: object) -> None:
        self.add(-1)
