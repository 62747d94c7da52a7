"""Closes an idle socket, which would otherwise hold the engine indefinitely."""

import asyncio

from omni_sm_serve.errors import IdleError
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.protocol.routes import Dialogue
from omni_sm_serve.protocol.values import Fields

# The extra time that a socket gets while the engine owes an answer. It is bounded, as some work has no final message.
OWED_SECONDS = 3600.0


class IdleWatch:
    """Interrupts `work` after `seconds` without a frame, unless the engine owes an answer. 0 means no limit."""

    def __init__(self, work: Work, dialogue: Dialogue, seconds: float) -> None:
        self._work = work
        self._dialogue = dialogue
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._last_frame = self._loop.time()
        self._timer = self._loop.call_later(seconds, self._check) if seconds else None
        self._owed = 0
        # While the gateway works on a message, the socket gets the same extra time.
        self.is_busy = False

    def note_question(self, fields: Fields) -> None:
        self._last_frame = self._loop.time()
        if fields.get("type", "") in self._dialogue.questions:
            self._owed += 1

    def note_answer(self, fields: Fields) -> None:
        self._last_frame = self._loop.time()
        if self._owed and fields.get("type", "") in self._dialogue.answers:
            self._owed = self._owed - 1 if self._dialogue.one_each else 0

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        allowed = self._seconds + (OWED_SECONDS if self._owed or self.is_busy else 0)
        left = self._last_frame + allowed - self._loop.time()
        if left > 0:
            self._timer = self._loop.call_later(min(left, self._seconds), self._check)
        else:
            self._work.interrupt(IdleError(f"Idle for {self._seconds:g} s (OMNI_SM_SOCKET_IDLE_TIMEOUT)."))
