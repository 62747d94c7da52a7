"""The cap on open video jobs. They cannot wait in the gateway, because POST /v1/videos answers at once."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from omni_sm_serve.errors import QueueFullError
from omni_sm_serve.gateway.upstream.inner import Inner


class VideoJobs:
    def __init__(self, inner: Inner, cap: int) -> None:
        self._inner = inner
        self._cap = max(1, cap)
        self._maybe_open: dict[str, None] = {}  # oldest first
        self._starting = 0

    @contextlib.asynccontextmanager
    async def reserve(self) -> AsyncIterator[None]:
        # The engine runs jobs in order, so while the oldest is open the others are too.
        while len(self._maybe_open) + self._starting >= self._cap:
            oldest = next(iter(self._maybe_open), None)
            if oldest is None or _open_job((await self._inner.get(f"/v1/videos/{oldest}")).content):
                raise QueueFullError(f"{self._cap} video jobs are open (OMNI_SM_MAX_QUEUE). Retry when some are done.")
            self.forget(oldest)
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1

    def note(self, reply: bytes) -> None:
        if job := _open_job(reply):
            self._maybe_open[job] = None

    def forget(self, job: str) -> None:
        self._maybe_open.pop(job, None)


def _open_job(reply: bytes) -> str | None:
    try:
        job: dict[str, Any] = msgspec.json.decode(reply, type=dict)
    except msgspec.DecodeError:
        return None
    return str(job.get("id")) if job.get("status") in ("queued", "in_progress") else None
