"""Maintains the stored record of a job that this instance runs.

Each write also detects that the job was cancelled.
"""

import asyncio
import contextlib
import time

from omni_sm_serve.errors import ConflictError, DeadlineError, RequestError, StoreError
from omni_sm_serve.gateway.jobs.stored_jobs import is_open
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.logs import log
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.store import records
from omni_sm_serve.store.async_store import AsyncStore
from omni_sm_serve.store.base import ChangedError
from omni_sm_serve.store.records import Job, job_key

PROGRESS_SECONDS = 1.0


class JobCancelledError(ConflictError):
    def __init__(self, message: str = "The job was deleted, or another instance marked it as lost.") -> None:
        super().__init__(message)


class JobRecord:
    def __init__(self, store: AsyncStore, video: Fields, instance: str) -> None:
        self._instance = instance
        self.video = video
        self._store = store
        self._key = job_key(video["id"])
        self._version: str | None = None

    @property
    def is_stored(self) -> bool:
        return self._version is not None

    async def save(self) -> None:
        """Writes the record. Raises JobCancelledError if it was deleted, or another instance has marked it as lost."""
        while True:
            job = Job(instance=self._instance, saved_at=time.time(), video=dict(self.video))
            try:
                self._version = await self._store.write(self._key, records.pack(job), self._version)
                break
            except ChangedError:
                found = await self._store.read_record(self._key, Job)
            if found and found[0].video == job.video and not is_open(job.video):
                break
            if not (found and is_open(found[0].video)):
                raise JobCancelledError
            self._version = found[1]  # an earlier write of ours, whose answer was lost

    async def check_not_cancelled(self) -> None:
        """Raises if the job was deleted or marked as lost. A store outage counts as neither."""
        with contextlib.suppress(StoreError, DeadlineError):
            found = await self._store.read_record(self._key, Job)
            if not (found and is_open(found[0].video)):
                raise JobCancelledError

    async def keep_saving(self, work: Work) -> None:
        """Writes a running job's progress, and interrupts it if it is cancelled. A store outage does not."""
        has_warned = False
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            if self.video["status"] == "queued":
                continue
            try:
                await self.save()
            except JobCancelledError as error:
                work.interrupt(error)
                return
            except RequestError as error:
                if not has_warned:
                    log.warning("The record of %s could not be written. %s", self.video["id"], error)
                has_warned = True
