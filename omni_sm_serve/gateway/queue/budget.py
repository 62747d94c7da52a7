"""Bounds the total bytes of the bodies in the gateway. Each counts from its arrival until the engine has it."""

import threading
from typing import Self

from omni_sm_serve.errors import CallerLeftError, QueueFullError
from omni_sm_serve.protocol import limits


class BodyBudget:
    def __init__(self, largest_body: int, bodies: int = limits.QUEUE_BODIES) -> None:
        self.most = bodies * largest_body
        self.used = 0
        self.lock = threading.Lock()  # downloads count from their threads

    def check_room(self, more: int) -> None:
        if self.used + more > self.most:
            raise QueueFullError(
                f"The queue is full: it takes {self.most / limits.MIB:g} MB of bodies, {limits.QUEUE_BODIES} times "
                "OMNI_SM_MAX_BODY_MB. Retry in a few seconds, or add instances."
            )

    def holding(self, size: int) -> "ByteReservation":
        """Counts a finished result even if there is no room, as refusing it would throw the GPU's work away."""
        reservation = ByteReservation(self)
        with self.lock:
            reservation.size = size
            self.used += size
        return reservation


class ByteReservation:
    """Counts one request's bytes against the budget, until `release` or the end of its `with` block."""

    __slots__ = ("_released", "budget", "size")

    def __init__(self, budget: BodyBudget) -> None:
        self.budget = budget
        self._released = False
        self.size = 0

    def check_room(self, more: int) -> None:
        """Raises if `more` bytes would exceed the budget. A small request always fits, and so does a lone one."""
        budget = self.budget
        if self.size + more <= limits.SMALL_BODY_BYTES or budget.used == self.size:
            return
        budget.check_room(more)

    def add(self, size: int) -> None:
        with self.budget.lock:
            if self._released:
                raise CallerLeftError
            self.check_room(size)
            self.size += size
            self.budget.used += size

    def handed_over(self) -> "ByteReservation":
        """Moves the bytes to a new reservation, for work that outlives its request."""
        other = ByteReservation(self.budget)
        other.size, self._released = self.size, True
        return other

    def release(self) -> None:
        with self.budget.lock:
            if not self._released:
                self._released = True
                self.budget.used -= self.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
