"""Turns a plan into the audio of one reply, for a request, a batch's item or a socket's sentence."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from typing import IO, TYPE_CHECKING, Any

from starlette.types import Scope

from omni_sm_serve.concurrency import on_disk, on_results
from omni_sm_serve.errors import IncompleteReplyError, TooLargeError
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.speech.pcm import Joiner, Sound
from omni_sm_serve.gateway.speech.pieces import Pieces
from omni_sm_serve.gateway.speech.plan import Plan
from omni_sm_serve.protocol import limits

if TYPE_CHECKING:
    from omni_sm_serve.gateway.speech.encoding import Encoder


class Synthesis:
    """Has the pieces spoken, joins them and encodes them. Call one of `write_to` and `stream`, once."""

    # The rate and channels of the result. It is set before the first bytes come.
    sound: Sound

    def __init__(
        self, core: Core, scope: Scope, plan: Plan, joiner: Joiner | None = None, *, waits_for_room: bool = False
    ) -> None:
        """Takes the `joiner` of the speech that this continues. With `waits_for_room`, a full queue is no error."""
        self._plan = plan
        self._hooks = core.hooks
        self._joiner = joiner or Joiner()
        self.pieces = Pieces(core, scope, plan, waits_for_room=waits_for_room)

    @property
    def content_type(self) -> str:
        form = self._plan.format
        return f"{form.content_type}; rate={self.sound.rate}" if form.is_raw else form.content_type

    async def write_to(self, file: IO[bytes], limit: int = limits.SPEECH_BYTES, origin: str = "") -> None:
        """Writes a whole file, whose header has its length. `origin` names the setting behind `limit`."""
        async with contextlib.aclosing(self._encode(file)) as writes:
            async for _ in writes:
                if file.tell() > limit:
                    raise TooLargeError(f"The speech is over {limit / limits.MIB:g} MB{origin}. Ask for mp3 or opus.")
        if self._hooks.after:
            request = self._plan.request.for_hooks
            request = dataclasses.replace(request, fields=request.fields | {"input": " ".join(self._plan.texts)})
            file.seek(0)
            checked = await self._hooks.run_after(request, self.content_type, await on_disk(file.read))
            file.seek(0)
            file.truncate()
            await on_disk(file.write, checked)

    async def stream(self) -> AsyncGenerator[bytes]:
        """Yields the audio as it comes. Closing this stops the engine."""
        self._hooks.check_stream()
        pipe = _Pipe()
        async with contextlib.aclosing(self._encode(pipe)) as writes:
            async for _ in writes:
                if data := pipe.take():
                    yield data

    async def _encode(self, file: IO[bytes] | Any) -> AsyncGenerator[None]:
        """Writes the audio to the file, and yields after each write."""
        plan, joiner = self._plan, self._joiner
        async with contextlib.aclosing(self.pieces.samples()) as samples:
            own = await anext(samples, None)
            if not isinstance(own, Sound):
                raise IncompleteReplyError
            self.sound = Sound(plan.rate or plan.format.rate_for(own.rate), 1 if plan.format.is_mono else own.channels)
            encoder = await on_results(self._new_encoder, file, own)
            joiner.begin_piece(own)
            async for item in samples:
                if isinstance(item, Sound):
                    joiner.begin_piece(item)
                else:
                    plan.request.usage.add({"audio_seconds": len(item) / 2 / own.channels / own.rate / plan.speed})
                    await on_results(encoder.write, joiner.add(item))
                    yield
        await on_results(encoder.close)
        yield

    def _new_encoder(self, file: IO[bytes] | Any, own: Sound) -> "Encoder":
        from omni_sm_serve.gateway.speech.encoding import Encoder  # FFmpeg takes 0.1 s and 25 MB to load

        return Encoder(file, own, self._plan.format, self.sound, self._plan.speed)


class _Pipe:
    """Collects what the encoder writes. It cannot seek, so that nothing is rewritten once it has been sent."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
