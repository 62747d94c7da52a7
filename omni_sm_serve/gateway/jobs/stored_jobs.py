"""Reads, lists, deletes and expires the video jobs in the store, whichever instance runs them."""

import asyncio
import contextlib
import random
import re
import secrets
import time
from collections.abc import AsyncGenerator

from omni_sm_serve.errors import EngineError, NotFoundError, RequestError, UnavailableError, quoted
from omni_sm_serve.gateway.jobs.heartbeats import Heartbeats
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import error_type
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.store import records
from omni_sm_serve.store.async_store import AsyncStore
from omni_sm_serve.store.base import ChangedError, Item, StoredKey
from omni_sm_serve.store.records import Job, job_key, video_key

_ID = re.compile(r"video_gen_[0-9a-f]{32}")
_LOST = "The instance that ran this job was stopped, or could not reach the store, before it was done. Send it again."
SWEEP_SECONDS = 300.0
_HEARTBEAT_KEPT_SECONDS = 3600
_PIECE_BYTES = 2 * limits.MIB
_AFTER_ALL = job_key("video_gen_g")


def new_id() -> str:
    """Returns a job id in the engine's format. Ids sort by their time of creation."""
    return f"video_gen_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def is_open(video: Fields) -> bool:
    return video["status"] in ("queued", "in_progress")


def page_of(videos: list[Fields], *, has_more: bool) -> Fields:
    """Returns the reply that lists these jobs."""
    first, last = (videos[0]["id"], videos[-1]["id"]) if videos else (None, None)
    return {"object": "list", "data": videos, "first_id": first, "last_id": last, "has_more": has_more}


class Jobs:
    def __init__(self, store: AsyncStore, heartbeats: Heartbeats, keep_seconds: int | None) -> None:
        self.store = store
        self.heartbeats = heartbeats
        self._keep_seconds = keep_seconds

    def of_tenant(self, tenant: str | None) -> "Jobs":
        return Jobs(self.store.of_tenant(tenant), self.heartbeats, self._keep_seconds)

    def ended(self, error: RequestError | None = None) -> Fields:
        """Returns the fields to set on a job that has completed, or has failed with `error`."""
        now = int(time.time())
        times = {"completed_at": now, "expires_at": self._keep_seconds and now + self._keep_seconds}
        if error:
            details = {"code": error.status, "message": str(error), "type": error_type(error.status)}
            return times | {"status": "failed", "error": details}
        return times | {"status": "completed", "progress": 100}

    async def find(self, job_id: str) -> Fields:
        video = await self._read(job_key(job_id)) if _ID.fullmatch(job_id) else None
        if video is None:
            raise _unknown(job_id)
        return video

    async def content(self, video: Fields, reservation: ByteReservation) -> AsyncGenerator[Item]:
        """Yields the job's video in pieces. A job that failed only in writing to `output=` has one too."""
        key, start = video_key(video["id"]), 0
        reservation.add(_PIECE_BYTES)
        while item := await self.store.read_part(key, start, _PIECE_BYTES):
            yield item
            if (start := start + _PIECE_BYTES) >= item.size:
                return
        if video["status"] == "failed":
            raise EngineError(422, f"Video generation failed: {video['error']['message']}")
        raise _unknown(video["id"])

    async def page(self, after: str | None, size: int, *, newest_first: bool) -> tuple[list[Fields], bool]:
        videos: list[Fields] = []
        last = job_key(after) if after else _AFTER_ALL if newest_first else ""
        while wanted := size + 1 - len(videos):
            keys = await (self._keys_before(last, wanted) if newest_first else self._keys_after(last, wanted))
            videos += await self.store.read_each(keys, self._read)
            if len(keys) < wanted:
                break
            last = keys[-1]
        return videos[:size], len(videos) > size

    async def ids_from(self, job_id: str) -> set[str]:
        """Returns the ids of the stored jobs that are no older than this one."""
        entries = await self.store.entries(records.JOBS, records.JOBS + job_id)
        return {found for entry in entries for found in _ID.findall(entry.key)}

    async def _keys_after(self, key: str, count: int) -> list[str]:
        return [entry.key for entry in await self.store.entries(records.JOBS, key, count) if entry.key < _AFTER_ALL]

    async def _keys_before(self, end: str, count: int) -> list[str]:
        """Returns the last keys before `end`, the last first. S3 lists only forwards, so this bisects the ids."""
        most = max(count, limits.PAGE_ITEMS)
        # `earlier` is the latest full listing that stopped short of `end`, and `found` is all that lies from `end` on.
        earlier: list[str] = []
        found: list[str] = []
        start = resume = ""
        while True:
            listed = [key for key in await self._keys_after(start, most) if key < end]
            if len(listed) == most:
                earlier, resume = listed, listed[-1]
                start = _halfway(resume, end)
            elif start == resume:
                return (earlier + listed + found)[::-1][:count]
            elif len(found := listed + found) >= count:
                return found[::-1][:count]
            else:
                end, start = start, resume

    async def delete(self, job_id: str) -> None:
        """Deletes the job and its video. The instance that runs it stops when its next write finds the record gone."""
        if not _ID.fullmatch(job_id):
            raise _unknown(job_id)
        was_there = await self.store.remove(job_key(job_id))
        await self.store.remove(video_key(job_id))
        if not was_there:
            raise _unknown(job_id)

    async def run_upkeep(self) -> None:
        """Removes expired jobs and writes heartbeats, until it is cancelled."""
        await asyncio.gather(self._keep_sweeping(), self.heartbeats.run())

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(random.uniform(0.5, 1.5) * SWEEP_SECONDS)
            try:
                for tenant in (None, *await self._tenants_with_old_keys()):
                    await self.of_tenant(tenant)._sweep()
                await self._sweep_heartbeats()
            except RequestError as error:
                log.warning("Expired video jobs could not be removed. %s", error)

    async def _tenants_with_old_keys(self) -> set[str]:
        before = time.time() - (self._keep_seconds or _HEARTBEAT_KEPT_SECONDS)
        listings = [await self.store.entries(records.tenants_folder(it)) for it in (records.JOBS, records.VIDEOS)]
        return {entry.key.split("/")[1] for listing in listings for entry in listing if entry.modified < before}

    async def _sweep(self) -> None:
        now, videos = time.time(), await self.store.entries(records.VIDEOS)
        jobs = await self._entries()  # after the videos: a record is written before its video
        if self._keep_seconds:
            old = [job.key for job in jobs if job.modified < now - self._keep_seconds]
            await self.store.read_each(old, self._read)
        wanted = {video_key(job_id) for job in jobs for job_id in _ID.findall(job.key)}
        for video in videos:
            if video.key not in wanted and _ID.search(video.key):
                await self.store.remove(video.key)

    async def _sweep_heartbeats(self) -> None:
        for heartbeat in await self.store.entries(records.INSTANCES):
            if heartbeat.modified < time.time() - _HEARTBEAT_KEPT_SECONDS:
                await self.store.remove(heartbeat.key)

    async def _entries(self) -> list[StoredKey]:
        return [entry for entry in await self.store.entries(records.JOBS) if entry.key < _AFTER_ALL]

    async def _read(self, key: str) -> Fields | None:
        """Returns the job. It also deletes one that has expired, and marks one without a heartbeat as failed."""
        while found := await self.store.read_record(key, Job):
            job, version = found
            if (job.video.get("expires_at") or float("inf")) <= time.time():
                with contextlib.suppress(NotFoundError):
                    await self.delete(job.video["id"])
                return None
            if not (is_open(job.video) and await self.heartbeats.is_lost(job, self.store)):
                return job.video
            job.video |= self.ended(UnavailableError(_LOST))
            with contextlib.suppress(ChangedError):
                await self.store.write(key, records.pack(job), version)
                return job.video
        return None


def _halfway(low: str, high: str) -> str:
    """Returns a text that sorts between two keys, or `low` if there is none. No id lies far in the future."""
    first, last = (int(found[0][-32:], 16) if (found := _ID.search(key)) else None for key in (low, high))
    if first is None:
        return low
    now = int(new_id()[-32:], 16)
    middle = (first + (last or (now if now > first else 16**32))) // 2
    return max(low, min(high, f"{records.JOBS}video_gen_{middle:032x}"))


def _unknown(job_id: str) -> NotFoundError:
    return NotFoundError(f"Video {quoted(job_id)} not found. It may have expired, or have been deleted.")
