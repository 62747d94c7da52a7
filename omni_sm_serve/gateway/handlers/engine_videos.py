"""Limits the number of open video jobs when OMNI_SM_STORE is not set. The engine then keeps and queues the jobs."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from omni_sm_serve.errors import TooManyJobsError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.upstream.client import EngineClient


class VideoJobs:
    def __init__(self, engine: EngineClient, cap: int) -> None:
        self._engine = engine
        self._cap = max(1, cap)
        self._maybe_open: dict[str, None] = {}  # oldest first
        self._starting = 0

    async def create(self, core: Core, exchange: Exchange) -> None:
        request = await forward.prepare(core, exchange)
        async with self._reserved():
            reply = await forward.collect(core, exchange, request)
        if job := _open_job(reply):
            self._maybe_open[job] = None
        await exchange.responder.whole(exchange.responder.status, reply)

    async def delete(self, core: Core, exchange: Exchange) -> None:
        await forward.stream(core, exchange, await forward.prepare(core, exchange))
        if exchange.responder.status == 200:
            self._maybe_open.pop(exchange.call.last_segment, None)

    @contextlib.asynccontextmanager
    async def _reserved(self) -> AsyncIterator[None]:
        # The engine runs jobs in order, so while the oldest is open the others are too.
        while len(self._maybe_open) + self._starting >= self._cap:
            oldest = next(iter(self._maybe_open), None)
            if oldest is None or await self._is_open(oldest):
                raise TooManyJobsError(self._cap)
            self._maybe_open.pop(oldest, None)
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1

    async def _is_open(self, job: str) -> bool:
        response = await self._engine.get(f"/v1/videos/{job}")
        return _open_job(response.content) is not None


def _open_job(reply: bytes) -> str | None:
    """Returns the job's id if the reply describes one that is queued or in progress."""
    try:
        job: dict[str, Any] = msgspec.json.decode(reply, type=dict)
    except msgspec.DecodeError:
        return None
    return str(job.get("id")) if job.get("status") in ("queued", "in_progress") else None
