"""Bounds the total bytes of the bodies in the gateway. Each counts from its arrival until the engine has it."""

import threading
from typing import Self

from omni_sm_serve.errors import CallerLeftError, QueueFullError
from omni_sm_serve.gateway.queue.shares import Shares
from omni_sm_serve.protocol import limits


class BodyBudget(Shares):
    def __init__(self, largest_body: int, bodies: int = limits.QUEUE_BODIES) -> None:
        super().__init__(bodies * largest_body)
        self.lock = threading.Lock()  # downloads count from their threads


class ByteReservation:
    """Counts one request's bytes against the budget, until `release` or the end of its `with` block."""

    __slots__ = ("_budget", "_released", "_tenant", "size")

    def __init__(self, budget: BodyBudget, tenant: str | None = None) -> None:
        self._budget = budget
        self._tenant = tenant
        self._released = False
        self.size = 0

    def check_room(self, more: int) -> None:
        """Raises if `more` bytes would exceed the budget. A small request always fits, and so does a lone one."""
        if self.size + more > limits.SMALL_BODY_BYTES and self._budget.total != self.size:
            self.check_budget(more)

    def check_budget(self, more: int = 0) -> None:
        """Raises if `more` bytes would exceed the budget, however small this request is."""
        if not self._budget.has_room(self._tenant, more):
            raise QueueFullError(
                f"The queue is full: it takes {self._budget.limit / limits.MIB:g} MB of bodies, {limits.QUEUE_BODIES} "
                "times OMNI_SM_MAX_BODY_MB. Retry in a few seconds, or add instances."
            )

    def add(self, size: int) -> None:
        with self._budget.lock:
            if self._released:
                raise CallerLeftError
            self.check_room(size)
            self.size += size
            self._budget.add(self._tenant, size)

    def holding(self, size: int) -> "ByteReservation":
        """Counts a finished result even if there is no room, as refusing it would throw the GPU's work away."""
        other = ByteReservation(self._budget, self._tenant)
        with self._budget.lock:
            other.size = size
            self._budget.add(self._tenant, size)
        return other

    def handed_over(self) -> "ByteReservation":
        """Moves the bytes to a new reservation, for work that outlives its request."""
        other = ByteReservation(self._budget, self._tenant)
        other.size, self._released = self.size, True
        return other

    def release(self) -> None:
        with self._budget.lock:
            if not self._released:
                self._released = True
                self._budget.add(self._tenant, -self.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
