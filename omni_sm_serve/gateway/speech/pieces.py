"""Has the engine speak the pieces of one reply, several at a time, and yields their samples in order."""

import asyncio
import base64
import dataclasses
import io
import wave
from collections import deque
from collections.abc import AsyncGenerator, Callable

import msgspec
from starlette.types import Message, Scope, Send

from omni_sm_serve.errors import BadGatewayError, EngineError, QueueFullError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.responder import Responder, error_in
from omni_sm_serve.gateway.speech import splitting, truncation
from omni_sm_serve.gateway.speech.pcm import Sound
from omni_sm_serve.gateway.speech.plan import Plan
from omni_sm_serve.gateway.usage.counts import tokens_in
from omni_sm_serve.gateway.voices.engine_cache import Releases
from omni_sm_serve.models import reports_token_limit
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import engine_error
from omni_sm_serve.protocol.values import Fields

TIMESTAMPS_HEADER = b"x-word-timestamps"
# What each header of a whole reply stands for in the `usage` of a stream.
_USAGE_HEADERS: dict[bytes, Callable[[int], Fields]] = {
    b"x-vllm-omni-input-tokens": lambda count: {"input_tokens": count},
    b"x-vllm-omni-output-tokens": lambda count: {"output_tokens": count},
    b"x-vllm-omni-total-tokens": lambda count: {"total_tokens": count},
    b"x-vllm-omni-input-text-tokens": lambda count: {"input_token_details": {"text_tokens": count}},
    b"x-vllm-omni-input-audio-tokens": lambda count: {"input_token_details": {"audio_tokens": count}},
}
_TRUNCATED = (b"x-audio-truncated", b"true")
_RETRY_SECONDS = 0.2


@dataclasses.dataclass
class _Piece:
    # Whether it tries again when the queue is full, as the reply has begun or cannot be refused.
    waits_for_room: bool
    # A Sound where a generation begins, then its samples, and None at the end.
    items: asyncio.Queue[Sound | bytes | None] = dataclasses.field(default_factory=asyncio.Queue)
    # Whether some of it has gone into the reply, and so cannot be taken back.
    is_heard: bool = False

    def end(self, _: object) -> None:
        self.items.put_nowait(None)


class Pieces:
    def __init__(self, core: Core, scope: Scope, plan: Plan, *, waits_for_room: bool) -> None:
        self._core, self._scope, self._plan, self._waits_for_room = core, scope, plan, waits_for_room
        self._is_over = asyncio.Event()
        # What the engine has reported so far, summed over the pieces: its tokens, and the headers of whole replies.
        self.usage: Fields = {}
        self.headers: dict[bytes, bytes] = {}

    @property
    def is_truncated(self) -> bool:
        """Says whether the caller's own `max_new_tokens` has cut the speech."""
        limit = truncation.limit_in(self._plan.request.fields)
        return bool(limit and self.usage.get("output_tokens", 0) >= limit)

    async def samples(self) -> AsyncGenerator[Sound | bytes]:
        """Yields each generation's Sound, and then its samples. Closing this stops all that are under way.

        The next piece always runs. Each further one takes one of the spare places, which all replies share, so that
        long texts leave room in the engine for short ones.
        """
        admission, spare = self._core.admission, self._core.spare_pieces
        most = min(limits.PIECES_AT_ONCE, admission.policy.capacity) if admission else limits.PIECES_AT_ONCE
        texts, running = deque(self._plan.texts), deque[tuple[asyncio.Task[None], _Piece]]()
        releases: Releases = []
        request, texts_to_count = self._plan.request, iter(self._plan.texts)
        try:
            if voices := self._core.voices_of(request.call):
                await voices.use_cached(request.fields, request.call.tenant, releases)
            while texts or running:
                while texts and len(running) < most and not (running and spare.locked()):
                    piece = _Piece(waits_for_room=self._waits_for_room or len(texts) < len(self._plan.texts))
                    task = self._core.in_flight.detach(self._speak(texts.popleft(), piece))
                    task.add_done_callback(piece.end)
                    if running:
                        await spare.acquire()  # which does not wait
                        task.add_done_callback(lambda _: spare.release())
                    running.append((task, piece))
                task, piece = running.popleft()
                while (item := await piece.items.get()) is not None:
                    if not piece.is_heard:
                        request.usage.add({"characters": len(next(texts_to_count))})
                    piece.is_heard = True
                    yield item
                task.result()
        finally:
            self._is_over.set()
            request.usage.add(tokens_in(self.usage))
            for release in releases:
                release()

    async def _speak(self, text: str, piece: _Piece) -> None:
        """Speaks one piece, and again in halves if it reaches the model's limit before any of it has been heard."""
        if await self._finishes(text, piece):
            return
        if self._plan.may_split and not piece.is_heard and len(halves := splitting.halves_of(text)) == 2:
            while not piece.items.empty():
                piece.items.get_nowait()
            if await self._finishes(halves[0], piece) and await self._finishes(halves[1], piece):
                return
        raise BadGatewayError(
            "The model reached its limit before the end of the text, so its speech would be cut. Try again, "
            "with another seed or a shorter text."
        )

    async def _finishes(self, text: str, piece: _Piece) -> bool:
        """Speaks the text, and returns whether the model came to its end."""
        streams = self._plan.delivery != "whole" and self._core.facts.profile.kind != "diffusion"
        try:
            size = await (self._stream if streams else self._collect)(text, piece)
        except EngineError as error:
            if reports_token_limit(str(error)):
                return False
            raise
        if not size:
            raise BadGatewayError("The model made no sound for a part of the text. Try again, with another seed.")
        return True

    async def _collect(self, text: str, piece: _Piece) -> int:
        """Gets the speech whole, and returns the bytes of its samples."""
        chunks: list[bytes] = []

        async def keep(message: Message) -> None:
            for name, value in message.get("headers", ()):
                if name in _USAGE_HEADERS:
                    _add_counts(self.usage, _USAGE_HEADERS[name](int(value)))
                    self.headers[name] = b"%d" % (int(self.headers.get(name, 0)) + int(value))
                elif (name, value) == _TRUNCATED or name == TIMESTAMPS_HEADER:
                    self.headers[name] = value
            chunks.append(message.get("body", b""))

        await self._send({"input": text}, keep, waits_for_room=piece.waits_for_room)
        sound, samples = _read_wav(b"".join(chunks))
        piece.items.put_nowait(sound)
        piece.items.put_nowait(samples)
        return len(samples)

    async def _stream(self, text: str, piece: _Piece) -> int:
        """Gets the speech as events, and returns the bytes of its samples."""
        unread, failures, has_header, size = bytearray(), [], False, 0

        async def take(message: Message) -> None:
            nonlocal has_header, size
            unread.extend(message.get("body", b""))
            *events, unread[:] = unread.split(b"\n\n")
            for data in events:
                if failure := error_in(bytes(data)):
                    failures.append(engine_error(*failure[:2]))
                event = msgspec.json.decode(data.rpartition(b"data:")[2], type=dict)
                _add_counts(self.usage, event.get("usage") or {})
                samples = base64.b64decode(event.get("audio") or "")
                if samples and not has_header:
                    (sound, samples), has_header = _read_wav(samples), True
                    piece.items.put_nowait(sound)
                if samples:
                    piece.items.put_nowait(samples)
                    size += len(samples)

        await self._send({"input": text, "stream_format": "sse"}, take, waits_for_room=piece.waits_for_room)
        if failures:
            raise failures[0]
        return size

    async def _send(self, own: Fields, send: Send, *, waits_for_room: bool) -> None:
        """Sends one piece as a request of its own, which waits for its turn like any other."""
        core, shared, call = self._core, self._plan.request, self._plan.request.call
        checked = dataclasses.replace(shared, fields=shared.fields | own | {"response_format": "wav"})
        while not self._is_over.is_set():
            request = await core.pipeline.encode(checked)
            with core.in_flight.begin() as work, ByteReservation(core.budget, call.tenant) as reservation:
                work.running = True  # a shutdown lets a reply finish that has begun
                entry = LogEntry(call, usage=shared.usage.for_time_alone())
                exchange = Exchange(call, self._scope, self._disconnect, Responder(send), work, reservation, entry)
                try:
                    await forward.stream(core, exchange, request)
                    return
                except QueueFullError:
                    if not waits_for_room:
                        raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _disconnect(self) -> Message:
        await self._is_over.wait()
        return {"type": "http.disconnect"}


def _add_counts(total: Fields, counts: Fields) -> None:
    for name, count in counts.items():
        if isinstance(count, dict):
            _add_counts(total.setdefault(name, {}), count)
        elif isinstance(count, int):
            total[name] = total.get(name, 0) + count


def _read_wav(data: bytes) -> tuple[Sound, bytes]:
    try:
        with wave.open(io.BytesIO(data)) as file:
            if file.getsampwidth() == 2 and file.getnchannels() <= 2:
                return Sound(file.getframerate(), file.getnchannels()), file.readframes(len(data))
    except (wave.Error, EOFError):
        pass
    raise BadGatewayError("The engine's speech is not a WAV of 16 bits.")
