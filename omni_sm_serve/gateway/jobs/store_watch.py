"""Checks that the store accepts writes.

During an outage a live job cannot write heartbeats, so it must not count as lost.
"""

import asyncio
import time
from collections.abc import Callable

from omni_sm_serve.errors import RequestError
from omni_sm_serve.protocol import limits
from omni_sm_serve.store import async_store, records

# Short enough that no outage which silences a job for JOB_LOST_SECONDS goes unseen.
WATCH_SECONDS = 15.0
# After an outage, a live instance may have to wait for a hung write to time out before its next heartbeat.
RECOVERY_SECONDS = limits.STORE_SECONDS + 4


class StoreWatch:
    def __init__(self, store: async_store.AsyncStore, is_needed: Callable[[], bool]) -> None:
        self._store = store
        self._is_needed = is_needed
        self._writable_since: float | None = None

    @property
    def is_stable(self) -> bool:
        """Says whether the store has accepted writes for long enough that a job without a heartbeat is really lost."""
        return self._writable_since is not None and time.monotonic() - self._writable_since >= RECOVERY_SECONDS

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            while self._is_needed() and not await self._try_write():  # noqa: ASYNC110
                await asyncio.sleep(async_store.RETRY_SECONDS)

    async def _try_write(self) -> bool:
        try:
            await self._store.replace(records.WATCH, records.pack(records.Record()))
        except RequestError:
            self._writable_since = None
            return False
        self._writable_since = self._writable_since or time.monotonic()
        return True
