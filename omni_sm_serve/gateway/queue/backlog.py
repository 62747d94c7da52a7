"""The bound on the requests that wait in the gateway, for their turn or for an adapter's proof."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from omni_sm_serve.errors import QueueFullError
from omni_sm_serve.protocol import limits
from omni_sm_serve.settings import Settings


@dataclass(slots=True)
class Backlog:
    max_count: int
    max_bytes: int
    count: int = 0
    bytes: int = 0

    @classmethod
    def for_settings(cls, settings: Settings) -> Self:
        return cls(settings.max_queue, limits.QUEUE_BODIES * settings.max_body_bytes)

    def add(self, size: int) -> None:
        self.count += 1
        self.bytes += size

    def remove(self, size: int) -> None:
        self.count -= 1
        self.bytes -= size

    @contextlib.contextmanager
    def waiting(self, size: int) -> Iterator[None]:
        """For the wait for a proof. A lone caller is never refused, as an idle server must take a request."""
        self.add(size)
        try:
            if self.count > 1:
                self.check()
            yield
        finally:
            self.remove(size)

    def check(self) -> None:
        if self.count > self.max_count or self.bytes > self.max_bytes:
            raise QueueFullError(
                f"The queue is full: it takes {self.max_count} requests and {self.max_bytes // limits.MIB} MB. "
                "Retry in a few seconds, add instances, or raise OMNI_SM_MAX_QUEUE."
            )
