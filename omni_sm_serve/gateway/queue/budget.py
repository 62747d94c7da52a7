"""Bounds the total bytes of the bodies in the gateway. Each counts from its arrival until the engine has it."""

import threading
from typing import Self

from omni_sm_serve.errors import CallerLeftError, QueueFullError
from omni_sm_serve.protocol import limits


class BodyBudget:
    def __init__(self, largest_body: int) -> None:
        self.most = limits.QUEUE_BODIES * largest_body
        self.used = 0
        self.lock = threading.Lock()  # downloads count from their threads


class ByteReservation:
    """Counts one request's bytes against the budget, until `release` or the end of its `with` block."""

    __slots__ = ("_budget", "_released", "size")

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._released = False
        self.size = 0

    def check_room(self, more: int) -> None:
        """Raises if `more` bytes would exceed the budget. A small request always fits, and so does a lone one."""
        budget = self._budget
        if self.size + more <= limits.SMALL_BODY_BYTES or budget.used == self.size:
            return
        if budget.used + more > budget.most:
            raise QueueFullError(
                f"The queue is full: it takes {budget.most / limits.MIB:g} MB of bodies, {limits.QUEUE_BODIES} times "
                "OMNI_SM_MAX_BODY_MB. Retry in a few seconds, or add instances."
            )

    def add(self, size: int) -> None:
        with self._budget.lock:
            if self._released:
                raise CallerLeftError
            self.check_room(size)
            self.size += size
            self._budget.used += size

    def handed_over(self) -> "ByteReservation":
        """Moves the bytes to a new reservation, for work that outlives its request."""
        other = ByteReservation(self._budget)
        other.size, self._released = self.size, True
        return other

    def release(self) -> None:
        with self._budget.lock:
            if not self._released:
                self._released = True
                self._budget.used -= self.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
