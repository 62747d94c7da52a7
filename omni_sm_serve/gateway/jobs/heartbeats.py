"""Writes this instance's heartbeat, and tells from the others' whether their jobs are lost.

One heartbeat covers all jobs of an instance. It also shows whether the store takes writes: during an outage no instance
can write its own, so none may count as lost.
"""

import asyncio
import secrets
import time
from collections.abc import Callable

from omni_sm_serve.errors import RequestError
from omni_sm_serve.protocol import limits
from omni_sm_serve.store import async_store, records
from omni_sm_serve.store.records import Heartbeat, Job, heartbeat_key

# Short enough that no outage which silences an instance for JOB_LOST_SECONDS goes unseen.
HEARTBEAT_SECONDS = 15.0
# After an outage, a live instance may have to wait for a hung write to time out before its next heartbeat.
RECOVERY_SECONDS = limits.STORE_SECONDS + 4


class Heartbeats:
    def __init__(self, store: async_store.AsyncStore, is_needed: Callable[[], bool]) -> None:
        """Takes a `store` with threads of its own, so that no number of other calls can delay a heartbeat."""
        self._store = store
        self._is_needed = is_needed
        self._writable_since: float | None = None
        self._last_read: dict[str, Heartbeat] = {}
        self.instance = secrets.token_hex(12)
        # The ids of this instance's jobs, until their outcome is stored.
        self.open_jobs: set[str] = set()

    async def is_lost(self, job: Job, store: async_store.AsyncStore) -> bool:
        """Returns whether no live instance has this open job. It reads a heartbeat from `store` if it must."""
        since, job_id = time.time() - limits.JOB_LOST_SECONDS, job.video["id"]

        def vouches(heartbeat: Heartbeat | None) -> bool:
            return heartbeat is not None and heartbeat.updated_at > since and job_id in heartbeat.jobs

        if job_id in self.open_jobs or (job.saved_at or job.updated_at) > since or not self._is_stable:
            return False
        if job.instance is None:
            return True
        if not vouches(self._last_read.get(job.instance)):
            found = await store.read_record(heartbeat_key(job.instance), Heartbeat)
            self._last_read = {name: beat for name, beat in self._last_read.items() if beat.updated_at > since}
            self._last_read |= {job.instance: found[0]} if found else {}
        return not vouches(self._last_read.get(job.instance)) and self._is_stable

    @property
    def _is_stable(self) -> bool:
        """Says whether the store has taken writes for long enough that every live instance has had its turn."""
        return self._writable_since is not None and time.monotonic() - self._writable_since >= RECOVERY_SECONDS

    async def run(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            while self._is_needed() and not await self._try_write():  # noqa: ASYNC110
                await asyncio.sleep(async_store.RETRY_SECONDS)

    async def _try_write(self) -> bool:
        heartbeat = Heartbeat(updated_at=time.time(), jobs=frozenset(self.open_jobs))
        try:
            await self._store.replace(heartbeat_key(self.instance), records.pack(heartbeat))
        except RequestError:
            self._writable_since = None
            return False
        self._writable_since = self._writable_since or time.monotonic()
        return True
