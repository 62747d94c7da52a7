"""Bounds the number of requests that wait in the gateway, for their turn or for an adapter to be verified."""

import contextlib
from collections.abc import Iterator

from omni_sm_serve.errors import QueueFullError
from omni_sm_serve.gateway.queue.shares import Shares


class Backlog(Shares):
    @contextlib.contextmanager
    def waiting(self, tenant: str | None) -> Iterator[None]:
        """Counts a request that waits for a verification. A lone one is never refused: an idle server must take it."""
        if self.total and not self.has_room(tenant):
            raise self.refusal()
        self.add(tenant, 1)
        try:
            yield
        finally:
            self.add(tenant, -1)

    def refusal(self) -> QueueFullError:
        return QueueFullError(
            f"The queue is full: it takes {self.limit} requests. "
            "Retry in a few seconds, add instances, or raise OMNI_SM_MAX_QUEUE."
        )
