"""Holds requests and jobs in the gateway until the policy lets them into the engine."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Self

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.policy import Policy, Ticket
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.routes import Route
from omni_sm_serve.settings import Settings


class Admission:
    def __init__(self, policy: Policy, on_admitted: Callable[[float], None], *, holds_decoding: bool) -> None:
        """`on_admitted` is called with the seconds that each admitted request has waited."""
        self._on_admitted = on_admitted
        self.policy = policy
        self._holds_decoding = holds_decoding
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}

    @classmethod
    def for_engine(
        cls, profile: EngineProfile, settings: Settings, backlog: Backlog, on_admitted: Callable[[float], None]
    ) -> "Admission | None":
        """Returns a queue for a pure diffusion engine, and for any other only if OMNI_SM_MAX_CONCURRENCY is set."""
        if profile.kind == "diffusion":
            batch_size = profile.batch_size
        elif not settings.max_concurrency:
            return None
        elif profile.kind == "unknown":
            batch_size = max(1, settings.max_concurrency // 2)
        else:
            batch_size = 1  # with no groups to fill, it is first in, first out
        policy = Policy(
            backlog,
            batch_size=batch_size,
            replicas=profile.replicas,
            capacity=settings.max_concurrency or 2 * batch_size * profile.replicas,
            window=limits.OVERTAKE_SECONDS,
        )
        return cls(policy, on_admitted, holds_decoding=profile.kind != "diffusion")

    def holds(self, route: Route) -> bool:
        return route.renders or (route.decodes and self._holds_decoding)

    def arrive(self, key: Hashable, tenant: str | None) -> "Turn":
        """Joins the queue with a batch key, or raises if it is full. Use the result in a `with` block."""
        ticket = Ticket(key, time.monotonic(), tenant)
        self._wake(self.policy.arrive(ticket))
        if ticket.group is None:
            self._waiting[ticket] = asyncio.get_running_loop().create_future()
        else:
            self._on_admitted(0.0)
        return Turn(ticket, self._waiting.get(ticket), self._leave)

    def _leave(self, ticket: Ticket) -> None:
        if ticket.left:
            return
        ticket.left = True
        self._waiting.pop(ticket, None)
        self._wake(self.policy.leave(ticket))

    def _wake(self, admitted: list[Ticket]) -> None:
        for ticket in admitted:
            if (waiting := self._waiting.pop(ticket, None)) and not waiting.cancelled():
                self._on_admitted(time.monotonic() - ticket.arrived)
                waiting.set_result(None)


class Turn:
    """Holds one request's place in the queue, and then its slot in the engine, until the end of the `with` block."""

    def __init__(self, ticket: Ticket, admitted: asyncio.Future[None] | None, leave: Callable[[Ticket], None]) -> None:
        self._ticket = ticket
        self._admitted = admitted
        self._leave = leave
        self._is_held = False
        self.is_queued = admitted is not None

    @property
    def waited(self) -> float:
        """Returns the seconds since it arrived."""
        return time.monotonic() - self._ticket.arrived

    async def wait(self) -> None:
        if self._admitted:
            await self._admitted

    def leave(self) -> None:
        """Frees the slot before the block ends. It may be called again."""
        self._leave(self._ticket)

    def hold_until(self, task: asyncio.Task[None]) -> None:
        """Keeps the slot until the task is done, even if the block ends sooner."""
        self._is_held = True
        task.add_done_callback(lambda _: self.leave())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_held:
            self.leave()
