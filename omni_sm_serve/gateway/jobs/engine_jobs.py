"""Tracks which of the video jobs that the engine keeps are open, to bound their number and to measure them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import msgspec

from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.errors import BadGatewayError, TooManyJobsError
from omni_sm_serve.gateway.metrics.embedded import EmbeddedMetrics
from omni_sm_serve.gateway.upstream.client import EngineClient
from omni_sm_serve.protocol.routes import VIDEO_JOBS

WATCH_SECONDS = 1.0


class _Job(msgspec.Struct):
    id: str = ""
    status: str = ""

    @property
    def is_open(self) -> bool:
        return self.status in ("queued", "in_progress")


class EngineJobs:
    def __init__(self, engine: EngineClient, facts: EngineFacts, cloudwatch: EmbeddedMetrics, cap: int) -> None:
        self._engine = engine
        self._facts = facts
        self._cloudwatch = cloudwatch
        self._cap = max(1, cap)
        # When each job that may be open was accepted, the oldest first.
        self._maybe_open: dict[str, float] = {}
        self._starting = 0

    @contextlib.asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """Holds a place for a job while the engine is asked to take it. Raises if there is none."""
        # The engine runs jobs in order, so while the oldest is open the others are too.
        while len(self._maybe_open) + self._starting >= self._cap:
            oldest = next(iter(self._maybe_open), None)
            if oldest is None or await self._is_still_open(oldest):
                raise TooManyJobsError(self._cap)
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1

    def add(self, reply: bytes) -> None:
        """Notes the job that the engine's reply describes."""
        if (job := _job_in(reply)).is_open and job.id not in self._maybe_open:
            self._maybe_open[job.id] = time.monotonic()
            self._cloudwatch.open_jobs.add(1)

    def forget(self, job_id: str) -> None:
        if self._maybe_open.pop(job_id, None) is not None:
            self._cloudwatch.open_jobs.add(-1)

    async def run_upkeep(self) -> None:
        """Asks about the jobs that may be running, as the engine does not say when one ends and no caller may poll."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            running = 0
            with contextlib.suppress(BadGatewayError):
                for job_id in list(self._maybe_open):
                    running += await self._is_still_open(job_id)
                    if running >= self._facts.profile.replicas:
                        break

    async def _is_still_open(self, job_id: str) -> bool:
        """Asks the engine, and forgets a job that has ended. A failed job is answered with the status of its error."""
        response = await self._engine.get(f"{VIDEO_JOBS.path}/{job_id}")
        job = _job_in(response.content)
        if job.is_open or (response.is_server_error and not job.status):
            return True
        if accepted := self._maybe_open.get(job_id):
            self._cloudwatch.add_outcome(response.status_code, time.monotonic() - accepted)
        self.forget(job_id)
        return False


def _job_in(reply: bytes) -> _Job:
    try:
        return msgspec.json.decode(reply, type=_Job)
    except msgspec.DecodeError:
        return _Job()
