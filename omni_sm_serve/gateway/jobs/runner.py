"""Runs the video jobs that this instance has accepted: through the queue and the engine, and into the store."""

import asyncio
import contextlib
import re
import time
from collections import deque
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from omni_sm_serve.concurrency import on_disk, on_results
from omni_sm_serve.errors import (
    BadGatewayError,
    EngineError,
    RequestError,
    TooManyJobsError,
    UnavailableError,
    UnexpectedError,
)
from omni_sm_serve.gateway.access_log import billing_fields
from omni_sm_serve.gateway.jobs.job_record import JobCancelledError, JobRecord
from omni_sm_serve.gateway.jobs.stored_jobs import Jobs
from omni_sm_serve.gateway.lora.cache import AdapterCache
from omni_sm_serve.gateway.metrics.embedded import EmbeddedMetrics
from omni_sm_serve.gateway.metrics.prometheus import Metrics
from omni_sm_serve.gateway.queue.admission import Admission
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.queue.in_flight import InFlight, Work
from omni_sm_serve.gateway.queue.shares import Shares
from omni_sm_serve.gateway.request.call import EngineRequest
from omni_sm_serve.gateway.request.media.s3_objects import S3Media
from omni_sm_serve.gateway.upstream.client import EngineClient, body_or_raise
from omni_sm_serve.gateway.usage.clock import EngineClock
from omni_sm_serve.gateway.usage.counts import Usage
from omni_sm_serve.gateway.usage.whole import measure
from omni_sm_serve.hooks import Hooks
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import ID_HEADER
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.routes import VIDEO_JOBS
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.store.async_store import with_retries
from omni_sm_serve.store.records import video_key

_MP4 = "video/mp4"
_MOST_ENDED = 1000
_POLL_SECONDS = 0.1
_RETRY_POLL_SECONDS = 60.0
CHECK_SECONDS = 0.5
DELETED_SECONDS = 10.0
_FAILED = re.compile(rb'"status": ?"failed"')
_OURS = ("id", "status", "created_at", "completed_at", "expires_at", "file_name", "error")
_SHUT_DOWN = "The instance that ran this job was shut down before the job was done. Send it again."


@dataclass
class RunningJob:
    # The jobs of its tenant.
    jobs: Jobs
    record: JobRecord
    request: EngineRequest
    reservation: ByteReservation
    admission: Admission | None
    # Done once the job waits for its turn or is in the engine. Until then, a refusal is the caller's answer.
    accepted: asyncio.Future[None] = field(default_factory=asyncio.Future)
    began: float = field(default_factory=time.monotonic)
    queue_seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)
    # Once it is stored, the video can be downloaded even if writing it to `output=` fails.
    is_video_stored: bool = False

    def accept(self) -> None:
        if not self.accepted.done():
            self.accepted.set_result(None)


class Services(Protocol):
    """Lists the gateway's components that a job uses."""

    engine: EngineClient
    in_flight: InFlight
    s3_media: S3Media
    metrics: Metrics
    cloudwatch: EmbeddedMetrics
    clock: EngineClock
    hooks: Hooks
    adapter_cache: AdapterCache | None


class JobRunner:
    def __init__(self, jobs: Jobs, core: Services, cap: int) -> None:
        self.jobs = jobs
        self._core = core
        self._engine = core.engine
        self._in_flight = core.in_flight
        self._shares = Shares(max(1, cap))
        self._tasks: set[asyncio.Task[None]] = set()
        self._open: dict[str, Work] = {}
        # The ids of the jobs that wait for their turn, with their tenants.
        self._waiting: dict[str, str | None] = {}
        self._store_is_slow_until = 0.0
        # The latest jobs that were given to the engine. The result of each task is the path that the job has there.
        self._sent: deque[asyncio.Task[str]] = deque(maxlen=2 * self._shares.limit + _MOST_ENDED)

    async def ids_in_engine(self) -> set[str]:
        """Returns the engine's own ids for our recent jobs. They are hidden from callers who list its jobs."""
        if sent := list(self._sent):
            await asyncio.wait(sent)
        return {task.result().rpartition("/")[2] for task in sent if not (task.cancelled() or task.exception())}

    async def accept(
        self, video: Fields, request: EngineRequest, reservation: ByteReservation, admission: Admission | None
    ) -> None:
        """Starts the job, and returns once it is stored and under way. The job takes over the reservation."""
        if not self._shares.has_room(tenant := request.call.tenant):
            raise TooManyJobsError(self._shares.limit)
        jobs = self.jobs.of_tenant(tenant)
        record = JobRecord(jobs.store, video, jobs.heartbeats.instance)
        job = RunningJob(jobs, record, request, reservation.handed_over(), admission)
        self._shares.add(tenant, 1)
        self._tasks.add(task := asyncio.create_task(self._run(job)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._shares.add(tenant, -1))
        self.jobs.heartbeats.open_jobs.add(video["id"])
        task.add_done_callback(lambda _: self.jobs.heartbeats.open_jobs.discard(video["id"]))
        try:
            await job.accepted
        except asyncio.CancelledError:  # nobody will learn its id
            self.stop(video["id"])
            raise

    async def run_upkeep(self) -> None:
        await asyncio.gather(self.jobs.run_upkeep(), self._keep_dropping_deleted())

    async def _keep_dropping_deleted(self) -> None:
        """Frees the places of waiting jobs that another instance has deleted. One listing covers a tenant's."""
        while True:
            await asyncio.sleep(DELETED_SECONDS)
            tenants = dict(self._waiting)
            for tenant in set(tenants.values()):
                waiting = {job_id for job_id, own in tenants.items() if own == tenant}
                with contextlib.suppress(RequestError):
                    for job_id in waiting - await self.jobs.of_tenant(tenant).ids_from(min(waiting)):
                        self.stop(job_id)

    def stop(self, job_id: str) -> None:
        if work := self._open.get(job_id):
            work.interrupt(JobCancelledError())

    async def wait_for_jobs(self, seconds: float) -> None:
        """Gives the jobs that a shutdown has ended time to record that in the store."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    async def _run(self, job: RunningJob) -> None:
        video, error = job.record.video, None
        try:
            with self._core.cloudwatch.open_jobs, job.reservation, self._in_flight.begin() as self._open[video["id"]]:
                await self._render_and_store(job, self._open[video["id"]])
        except RequestError as failure:
            error = UnavailableError(_SHUT_DOWN) if _is_shutdown(failure, job) else failure
        except Exception:
            log.exception("Unexpected error in %s.", video["id"])
            error = UnexpectedError()
        finally:
            self._open.pop(video["id"], None)
        if error and not job.accepted.done():
            await self._withdraw(job, error)
        else:
            await self._record_outcome(job, error)

    async def _render_and_store(self, job: RunningJob, work: Work) -> None:
        record, request = job.record, job.request
        if request.selected and self._core.adapter_cache:
            self._core.adapter_cache.hold(request.selected.adapter, work)
        await record.save()
        saving = asyncio.create_task(record.keep_saving(work))
        try:
            mp4 = await self._render_in_turn(job, work)
            job.usage.add(request.planned | dict(await on_results(measure, _MP4, mp4)))
            record.video["usage"] = job.usage.rounded
            if request.for_hooks:
                mp4 = await self._core.hooks.run_after(request.for_hooks, _MP4, mp4)
        finally:
            saving.cancel()
        with job.reservation.holding(len(mp4)):
            await self._store_video(job, mp4)

    async def _store_video(self, job: RunningJob, mp4: bytes) -> None:
        record, attributes = job.record, job.request.call.attributes
        await with_retries(lambda: job.jobs.store.replace(video_key(record.video["id"]), mp4))
        job.is_video_stored = True
        if output := attributes.output:
            await record.check_not_cancelled()
            location = f"{output}{record.video['id']}.mp4" if output.endswith("/") else output
            record.video["outputs"] = await with_retries(
                lambda: self._core.s3_media.put_result(location, _MP4, mp4, attributes.output_order)
            )

    async def _render_in_turn(self, job: RunningJob, work: Work) -> bytes:
        if job.admission is None:
            return await self._render(job, work)
        with job.admission.arrive(job.request.batch_key, job.request.call.tenant) as turn:
            if turn.is_queued:
                job.accept()
                self._waiting[job.record.video["id"]] = job.request.call.tenant
                try:
                    await turn.wait()
                finally:
                    del self._waiting[job.record.video["id"]]
                job.queue_seconds = turn.waited
                await self._check_briefly(job.record)
            return await self._render(job, work)

    async def _check_briefly(self, record: JobRecord) -> None:
        """Raises if the job was deleted while it waited, but does not let a slow store keep the engine idle."""
        if time.monotonic() < self._store_is_slow_until:
            return
        try:
            await asyncio.wait_for(record.check_not_cancelled(), CHECK_SECONDS)
        except TimeoutError:
            self._store_is_slow_until = time.monotonic() + limits.STORE_SECONDS

    async def _render(self, job: RunningJob, work: Work) -> bytes:
        request, video = job.request, job.record.video
        work.running = True
        if request.selected:
            await on_disk(request.selected.adapter.check_unchanged)
        self._core.metrics.use_adapter(request.selected.adapter.id if request.selected else None)
        self._sent.append(sending := asyncio.create_task(self._send(job)))
        stop_clock = self._core.clock.start(job.usage, request.batch_key)
        try:
            path = await asyncio.shield(sending)
            job.accept()
            while True:
                theirs = msgspec.json.decode(await self._get(path))
                video |= {name: value for name, value in theirs.items() if name not in _OURS}
                video |= {"status": "in_progress", "progress": min(video["progress"], 99)}
                if theirs["status"] == "completed":
                    stop_clock()
                    return await self._get(f"{path}/content")
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            stop_clock()
            self._in_flight.detach(self._remove_from_engine(sending))

    async def _get(self, path: str) -> bytes:
        """Asks the engine about a job, and retries a passing failure. A failed job's own 5xx is its outcome."""
        give_up = time.monotonic() + _RETRY_POLL_SECONDS
        while time.monotonic() < give_up:
            with contextlib.suppress(BadGatewayError):
                response = await self._engine.get(path)
                is_passing = response.is_server_error or response.status_code == 429
                if not is_passing or _FAILED.search(response.content):
                    return body_or_raise(response)
            await asyncio.sleep(_POLL_SECONDS)
        return body_or_raise(await self._engine.get(path))

    async def _send(self, job: RunningJob) -> str:
        """Returns the path of the engine's own job."""
        job.request.headers = job.request.headers | {ID_HEADER: job.record.video["id"].encode()}
        with job.reservation:
            reply = body_or_raise(await self._engine.send(job.request))
            job.request.body = []
        return f"{VIDEO_JOBS.path}/{msgspec.json.decode(reply)['id']}"

    async def _remove_from_engine(self, sending: Awaitable[str]) -> None:
        await self._engine.delete(await sending)

    async def _withdraw(self, job: RunningJob, error: RequestError) -> None:
        """Removes a job that was never accepted, and gives its caller the error."""
        if job.record.is_stored:
            with contextlib.suppress(RequestError):
                await job.jobs.delete(job.record.video["id"])
        if not job.accepted.done():
            job.accepted.set_exception(error)

    async def _record_outcome(self, job: RunningJob, error: RequestError | None) -> None:
        record = job.record
        video = record.video
        try:
            if isinstance(error, JobCancelledError):
                raise error
            video |= self.jobs.ended(error) | {"file_name": f"{video['id']}.mp4" if job.is_video_stored else None}
            if error and job.is_video_stored:
                video["error"]["message"] += f" The video was made, and is at {VIDEO_JOBS.path}/{video['id']}/content."
            with self._in_flight.begin() as work:  # so that a drain waits for it
                work.running = True
                await with_retries(record.save)
        except RequestError as failure:
            error = failure
        if isinstance(error, JobCancelledError):
            await self._remove_leftovers(job)
        fields = {"id": video["id"], "status": error.status if error else 200}
        self._core.cloudwatch.add_outcome(fields["status"], time.monotonic() - job.began)
        fields |= billing_fields(job.request.call, job.request.selected, job.usage)
        fields["queue_ms"] = round(job.queue_seconds * 1000)
        if error and not isinstance(error, EngineError):
            fields["error"] = str(error)
        log.info("video job", extra={"fields": fields})

    async def _remove_leftovers(self, job: RunningJob) -> None:
        """Removes what a cancelled job left in the store, as its video may have been written after the deletion."""
        with contextlib.suppress(RequestError):
            if job.accepted.cancelled():
                await job.jobs.delete(job.record.video["id"])
            await job.jobs.store.remove(video_key(job.record.video["id"]))


def _is_shutdown(error: RequestError, job: RunningJob) -> bool:
    return isinstance(error, UnavailableError) and job.accepted.done()
