"""Handles the video jobs that the engine keeps and queues, for callers without a tenant on a server without a store."""

import contextlib
import sys
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from omni_sm_serve.errors import TooManyJobsError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.jobs.stored_jobs import page_of
from omni_sm_serve.gateway.request import planned_usage
from omni_sm_serve.gateway.upstream.client import EngineClient
from omni_sm_serve.protocol import limits


class VideoJobs:
    def __init__(self, engine: EngineClient, cap: int) -> None:
        self._engine = engine
        self._cap = max(1, cap)
        self._maybe_open: dict[str, None] = {}  # oldest first
        self._starting = 0

    async def create(self, core: Core, exchange: Exchange) -> None:
        checked = await forward.read_and_check(core, exchange)
        request = await forward.encode(core, exchange, checked)
        async with self._reserved():
            reply = await forward.collect(core, exchange, request)
        exchange.entry.usage.add(request.planned | planned_usage.of_video(checked.fields))  # its end is not seen
        if job := _open_job(reply):
            self._maybe_open[job] = None
        await exchange.responder.whole(exchange.responder.status, reply)

    async def page(self, core: Core, exchange: Exchange) -> None:
        """Lists the engine's jobs, without those that it renders for a tenant."""
        request, call = await forward.prepare(core, exchange), exchange.call
        reply = await forward.collect(core, exchange, request, sys.maxsize)
        if not await core.job_runner.ids_in_engine():
            await exchange.responder.whole(exchange.responder.status, reply)
            return
        # The engine's page would count the hidden jobs, so the page is cut here.
        wanted = {name: value for name in ("after", "order") if (value := call.parameter(name))}
        request.call = replace(call, query=urlencode(wanted).encode())
        listed = msgspec.json.decode(await forward.collect(core, exchange, request, sys.maxsize))["data"]
        hidden = await core.job_runner.ids_in_engine()
        videos = [video for video in listed if video["id"] not in hidden]
        most = call.page_size(least=0, most=limits.PAGE_ITEMS) if call.parameter("limit") else len(videos)
        await exchange.responder.json(page_of(videos[:most], has_more=len(videos) > most))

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
