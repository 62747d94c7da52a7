"""Decides which waiting request goes to the engine next. It uses no clock and no event loop.

The engine's queue is first in, first out, and it ends a batch at the first request that differs. So requests are
let in as groups with one key. A group that the engine has started is closed. The last group is still queued in the
engine, and takes later arrivals with its key until it is a full batch.

Nobody starves. Each new group opens with the request that has waited longest, and a request is overtaken only by
those that arrive within `window` seconds after it.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from omni_sm_serve.errors import QueueFullError
from omni_sm_serve.gateway.queue.backlog import Backlog


@dataclass(eq=False, slots=True)
class _Group:
    key: Hashable
    admitted: int = 0
    inside: int = 0


@dataclass(eq=False, slots=True)
class Ticket:
    """Stands for one request in the queue, with its batch key. It has a group once it is admitted."""

    key: Hashable
    arrived: float
    group: _Group | None = None
    left: bool = False


class Policy:
    def __init__(self, backlog: Backlog, *, batch_size: int, replicas: int, capacity: int, window: float) -> None:
        self._backlog = backlog
        self._batch_size = batch_size
        self._replicas = replicas
        self.capacity = capacity
        self._window = window
        self._groups: list[_Group] = []
        # Dictionaries as ordered sets.
        self._waiting: dict[Ticket, None] = {}
        self._by_key: dict[Hashable, dict[Ticket, None]] = {}
        self.inside = 0

    def arrive(self, ticket: Ticket) -> list[Ticket]:
        """Returns the tickets that may go in now, in order. Unless this raises, `leave` must follow."""
        self._waiting[ticket] = None
        self._by_key.setdefault(ticket.key, {})[ticket] = None
        self._backlog.count += 1
        admitted = list(iter(self._admit_next, None))
        if not admitted:
            try:
                self._backlog.check()
            except QueueFullError:
                self._stop_waiting(ticket)
                raise
        return admitted

    def leave(self, ticket: Ticket) -> list[Ticket]:
        """Takes out a ticket that is waiting or inside. Returns those that may go in now, in order."""
        if ticket.group is None:
            self._stop_waiting(ticket)
        else:
            self.inside -= 1
            ticket.group.inside -= 1
            if not ticket.group.inside:
                self._groups.remove(ticket.group)
        return list(iter(self._admit_next, None))

    def _admit_next(self) -> Ticket | None:
        if not self._waiting or self.inside >= self.capacity:
            return None
        oldest = next(iter(self._waiting))
        if len(self._groups) > self._replicas and (last := self._groups[-1]).admitted < self._batch_size:
            match = next(iter(self._by_key.get(last.key, ())), None)
            if match and match.arrived <= oldest.arrived + self._window:
                return self._admit(match, last)
            if len(self._groups) >= 2 * self._replicas:  # the engine has enough to do: let the last group fill
                return None
        self._groups.append(_Group(oldest.key))
        return self._admit(oldest, self._groups[-1])

    def _admit(self, ticket: Ticket, group: _Group) -> Ticket:
        self._stop_waiting(ticket)
        ticket.group = group
        group.admitted += 1
        group.inside += 1
        self.inside += 1
        return ticket

    def _stop_waiting(self, ticket: Ticket) -> None:
        del self._waiting[ticket], self._by_key[ticket.key][ticket]
        if not self._by_key[ticket.key]:
            del self._by_key[ticket.key]
        self._backlog.count -= 1
