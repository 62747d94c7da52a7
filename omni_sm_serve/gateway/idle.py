"""Ending a socket on which nothing happens, since it would hold the engine for good."""

import asyncio

from omni_sm_serve.errors import IdleError
from omni_sm_serve.gateway.queue.work import Work


class IdleWatch:
    def __init__(self, work: Work, seconds: float) -> None:
        """0 seconds is no limit."""
        self._work = work
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._last_frame = self._loop.time()
        self._timer = self._loop.call_later(seconds, self._look) if seconds else None
        # While either holds, silence is not the caller's.
        self.screening = False
        self.engine_owes = False

    def note_frame(self) -> None:
        self._last_frame = self._loop.time()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look(self) -> None:
        if self.screening or self.engine_owes:
            self.note_frame()
        left = self._last_frame + self._seconds - self._loop.time()
        if left > 0:
            self._timer = self._loop.call_later(left, self._look)
        else:
            self._work.interrupt(IdleError(f"Idle for {self._seconds:g} s (OMNI_SM_SOCKET_IDLE_TIMEOUT)."))
