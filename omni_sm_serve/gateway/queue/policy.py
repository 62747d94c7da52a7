"""Decides which waiting request goes to the engine next. It uses no clock and no event loop.

The engine's queue is first in, first out, and it ends a batch at the first request that differs. So requests are
let in as groups with one key. A group that the engine has started is closed. The last group is still queued in the
engine, and takes later arrivals with its key until it is a full batch.

Nobody starves. Tenants take turns, and each new group opens with the request of the next tenant that has waited
longest. A request is overtaken only by those of its own tenant that arrive within `window` seconds after it.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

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
    tenant: str | None = None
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
        # The inner dictionaries are ordered sets. The tenants are in the order of their turns.
        self._waiting: dict[str | None, dict[Ticket, None]] = {}
        self._by_key: dict[tuple[str | None, Hashable], dict[Ticket, None]] = {}
        self.inside = 0

    def arrive(self, ticket: Ticket) -> list[Ticket]:
        """Returns the tickets that may go in now, in order. Unless this raises, `leave` must follow."""
        has_room = self._backlog.has_room(ticket.tenant)
        self._waiting.setdefault(ticket.tenant, {})[ticket] = None
        self._by_key.setdefault((ticket.tenant, ticket.key), {})[ticket] = None
        self._backlog.add(ticket.tenant, 1)
        admitted = list(iter(self._admit_next, None))
        if not (admitted or has_room):
            self._stop_waiting(ticket)
            raise self._backlog.refusal()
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
        if len(self._groups) > self._replicas and (last := self._groups[-1]).admitted < self._batch_size:
            if match := self._next_with(last.key):
                return self._admit(match, last)
            if len(self._groups) >= 2 * self._replicas:  # the engine has enough to do: let the last group fill
                return None
        oldest = next(iter(next(iter(self._waiting.values()))))
        self._groups.append(_Group(oldest.key))
        return self._admit(oldest, self._groups[-1])

    def _next_with(self, key: Hashable) -> Ticket | None:
        """Returns the next ticket that may join a group with this key."""
        for tenant, tickets in self._waiting.items():
            match = next(iter(self._by_key.get((tenant, key), ())), None)
            if match and match.arrived <= next(iter(tickets)).arrived + self._window:
                return match
        return None

    def _admit(self, ticket: Ticket, group: _Group) -> Ticket:
        self._stop_waiting(ticket)
        if ticket.tenant in self._waiting:  # it has had its turn
            self._waiting[ticket.tenant] = self._waiting.pop(ticket.tenant)
        ticket.group = group
        group.admitted += 1
        group.inside += 1
        self.inside += 1
        return ticket

    def _stop_waiting(self, ticket: Ticket) -> None:
        _remove(self._waiting, ticket.tenant, ticket)
        _remove(self._by_key, (ticket.tenant, ticket.key), ticket)
        self._backlog.add(ticket.tenant, -1)


def _remove(index: dict[Any, dict[Ticket, None]], key: Hashable, ticket: Ticket) -> None:
    del index[key][ticket]
    if not index[key]:
        del index[key]
