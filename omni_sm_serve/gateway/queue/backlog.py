"""Bounds the number of requests that wait in the gateway, for their turn or for an adapter to be verified."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from omni_sm_serve.errors import QueueFullError


@dataclass(slots=True)
class Backlog:
    max_count: int
    count: int = 0

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts a request that waits for a verification. A lone one is never refused: an idle server must take it."""
        self.count += 1
        try:
            if self.count > 1:
                self.check()
            yield
        finally:
            self.count -= 1

    def check(self) -> None:
        if self.count > self.max_count:
            raise QueueFullError(
                f"The queue is full: it takes {self.max_count} requests. "
                "Retry in a few seconds, add instances, or raise OMNI_SM_MAX_QUEUE."
            )
