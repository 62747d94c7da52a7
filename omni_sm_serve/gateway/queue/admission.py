"""Holding requests in the gateway until the policy lets them in."""

import asyncio
import time
from collections.abc import Hashable

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.policy import Policy, Ticket
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.routes import Route
from omni_sm_serve.settings import Settings


class Admission:
    def __init__(self, policy: Policy, *, holds_decoding: bool) -> None:
        self.policy = policy
        self._holds_decoding = holds_decoding
        self._turns: dict[Ticket, asyncio.Future[None]] = {}

    @classmethod
    def for_engine(cls, profile: EngineProfile, settings: Settings, backlog: Backlog) -> "Admission | None":
        """Pure diffusion is always queued, and any other engine if OMNI_SM_MAX_CONCURRENCY is set."""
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
        return cls(policy, holds_decoding=profile.kind != "diffusion")

    def holds(self, route: Route) -> bool:
        return route.renders or (route.decodes and self._holds_decoding)

    def arrive(self, key: Hashable) -> tuple[Ticket, asyncio.Future[None] | None]:
        """Returns a ticket to give back with `leave`, and, if it has to wait, its turn."""
        ticket = Ticket(key, time.monotonic())
        self._wake(self.policy.arrive(ticket))
        if ticket.group is None:
            self._turns[ticket] = asyncio.get_running_loop().create_future()
        return ticket, self._turns.get(ticket)

    def leave(self, ticket: Ticket) -> None:
        """May be called again."""
        if ticket.left:
            return
        ticket.left = True
        self._turns.pop(ticket, None)
        self._wake(self.policy.leave(ticket))

    def _wake(self, admitted: list[Ticket]) -> None:
        for ticket in admitted:
            if (turn := self._turns.pop(ticket, None)) and not turn.cancelled():
                turn.set_result(None)
