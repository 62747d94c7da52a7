"""Ending a socket on which nothing happens, since it would hold the engine for good."""

import asyncio
from dataclasses import dataclass

from omni_sm_serve.errors import IdleError
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.protocol.values import Fields

# So long the engine may be silent about a piece of work, before the idle time begins. Not all work has a last word.
OWED_SECONDS = 3600.0


@dataclass(frozen=True)
class _Dialogue:
    """The messages after which the engine owes an answer, and its last words on one."""

    asks: tuple[str, ...]
    answers: tuple[str, ...]
    # Each ask gets its own answer. Otherwise one answers all so far.
    one_each: bool = False


_DUPLEX = _Dialogue(
    ("response.create", "input.commit", "input_audio_buffer.commit"),
    ("response.done", "response.listen", "response.audio.done", "response.output_audio.done", "transcription.done"),
)
_DIALOGUES = {
    "/v1/audio/speech/stream": _Dialogue(("input.done",), ("session.done",), one_each=True),
    "/v1/realtime/video": _Dialogue(("session.start",), ("session.done",)),
    "/v1/video/chat/stream": _Dialogue(("video.query",), ("response.audio.done", "session.done")),
    "/v1/realtime": _DUPLEX,
    "/v1/duplex": _DUPLEX,
    # Its frames are not read, and each is answered with one.
    "/v1/realtime/robot/openpi": _Dialogue(("",), ("",), one_each=True),
}
_UNKNOWN = _Dialogue((), ())


class IdleWatch:
    def __init__(self, work: Work, path: str, seconds: float) -> None:
        """0 seconds is no limit."""
        self._work = work
        self._dialogue = _DIALOGUES.get(path, _UNKNOWN)
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._last_frame = self._loop.time()
        self._timer = self._loop.call_later(seconds, self._look) if seconds else None
        self._owed = 0
        # While this holds, silence is not the caller's.
        self.screening = False

    def note_question(self, fields: Fields) -> None:
        self._last_frame = self._loop.time()
        if fields.get("type", "") in self._dialogue.asks:
            self._owed += 1

    def note_answer(self, fields: Fields) -> None:
        self._last_frame = self._loop.time()
        if self._owed and fields.get("type", "") in self._dialogue.answers:
            self._owed = self._owed - 1 if self._dialogue.one_each else 0

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look(self) -> None:
        allowed = self._seconds + (OWED_SECONDS if self._owed or self.screening else 0)
        left = self._last_frame + allowed - self._loop.time()
        if left > 0:
            self._timer = self._loop.call_later(min(left, self._seconds), self._look)
        else:
            self._work.interrupt(IdleError(f"Idle for {self._seconds:g} s (OMNI_SM_SOCKET_IDLE_TIMEOUT)."))
