"""Has the engine speak the pieces of one reply, several at a time, and yields their samples in order."""

import asyncio
import base64
import dataclasses
import io
import wave
from collections import Counter, deque
from collections.abc import AsyncGenerator

import msgspec
from starlette.types import Message, Send

from omni_sm_serve.errors import BadGatewayError, EngineError, QueueFullError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.call import CheckedRequest
from omni_sm_serve.gateway.responder import Responder, error_in
from omni_sm_serve.gateway.speech import splitting
from omni_sm_serve.gateway.speech.encoding import Sound
from omni_sm_serve.gateway.speech.plan import Plan
from omni_sm_serve.models import families
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import engine_error
from omni_sm_serve.protocol.values import Fields

_TOKEN_LIMIT = [error for family in families() for error in family.token_limit_errors]
_USAGE = {"input_tokens": b"x-vllm-omni-input-tokens", "output_tokens": b"x-vllm-omni-output-tokens"}
_RETRY_SECONDS = 0.2

# What a piece's queue holds: a Sound where a generation begins, then its samples, and None at the end.
Item = Sound | bytes | None


class Pieces:
    def __init__(self, core: Core, exchange: Exchange, checked: CheckedRequest, plan: Plan) -> None:
        self._core, self._exchange, self._checked, self._plan = core, exchange, checked, plan
        self._is_over = asyncio.Event()
        # The tokens of all pieces, as far as the engine has reported them.
        self.usage: Counter[str] = Counter()

    async def samples(self, spare: asyncio.Semaphore) -> AsyncGenerator[Sound | bytes]:
        """Yields each generation's Sound, and then its samples. Closing this stops all that are under way.

        The next piece always runs. Each further one takes a place in `spare`, which all replies share, so that long
        texts leave room in the engine for short ones.
        """
        admission = self._core.admission
        most = min(limits.PIECES_AT_ONCE, admission.policy.capacity) if admission else limits.PIECES_AT_ONCE
        texts, running = deque(self._plan.texts), deque[tuple[asyncio.Task[None], asyncio.Queue[Item]]]()
        try:
            while texts or running:
                while texts and len(running) < most and not (running and spare.locked()):
                    is_first, queue = len(texts) == len(self._plan.texts), asyncio.Queue[Item]()
                    task = self._core.in_flight.detach(self._speak(texts.popleft(), queue, is_first=is_first))
                    task.add_done_callback(lambda _, queue=queue: queue.put_nowait(None))  # type: ignore[misc]
                    if running:
                        await spare.acquire()  # which does not wait
                        task.add_done_callback(lambda _: spare.release())
                    running.append((task, queue))
                task, queue = running.popleft()
                while (item := await queue.get()) is not None:
                    yield item
                task.result()
        finally:
            self._is_over.set()

    async def _speak(self, text: str, queue: asyncio.Queue[Item], *, is_first: bool, may_halve: bool = True) -> None:
        """Speaks one piece. Only a reply's first is streamed, as the others are made while that one plays."""
        streams = is_first and self._plan.delivery != "whole" and self._core.facts.profile.kind != "diffusion"
        try:
            await (self._stream(text, queue) if streams else self._collect(text, queue, is_first=is_first))
        except EngineError as error:
            if not any(sign in str(error) for sign in _TOKEN_LIMIT):
                raise
            halves = splitting.halves_of(text)
            if streams or not (may_halve and self._plan.may_split) or len(halves) == 1:
                raise BadGatewayError(
                    "The model reached its limit before the end of the text, so its speech would be cut. Try again, "
                    "with another seed or a shorter text."
                ) from None
            for half in halves:
                await self._speak(half, queue, is_first=False, may_halve=False)

    async def _collect(self, text: str, queue: asyncio.Queue[Item], *, is_first: bool) -> None:
        chunks: list[bytes] = []

        async def keep(message: Message) -> None:
            headers = dict(message.get("headers", ()))
            self.usage.update({name: int(headers[header]) for name, header in _USAGE.items() if header in headers})
            chunks.append(message.get("body", b""))

        await self._send({"input": text}, keep, waits_for_room=not is_first)
        for item in _read_wav(b"".join(chunks)):
            queue.put_nowait(item)

    async def _stream(self, text: str, queue: asyncio.Queue[Item]) -> None:
        unread, failures, has_header = bytearray(), [], False

        async def take(message: Message) -> None:
            nonlocal has_header
            unread.extend(message.get("body", b""))
            *events, unread[:] = unread.split(b"\n\n")
            for data in events:
                if failure := error_in(bytes(data)):
                    failures.append(engine_error(*failure[:2]))
                event = msgspec.json.decode(data.rpartition(b"data:")[2], type=dict)
                self.usage.update({name: count for name in _USAGE if (count := event.get("usage", {}).get(name))})
                if audio := base64.b64decode(event.get("audio") or ""):
                    for item in [audio] if has_header else _read_wav(audio):
                        queue.put_nowait(item)
                    has_header = True

        await self._send({"input": text, "stream_format": "sse"}, take, waits_for_room=False)
        if failures:
            raise failures[0]

    async def _send(self, own: Fields, send: Send, *, waits_for_room: bool) -> None:
        """Sends one piece as a request of its own, which waits for its turn like any other."""
        core, call = self._core, self._checked.call
        fields = self._plan.fields | own | {"response_format": "wav"}
        checked = dataclasses.replace(self._checked, fields=fields, events=None)
        while not self._is_over.is_set():
            request = await core.pipeline.encode(checked, self._exchange.reservation.size)
            with core.in_flight.begin() as work, ByteReservation(core.budget) as reservation:
                work.running = True  # a shutdown lets a reply finish that has begun
                piece = Exchange(
                    call, self._exchange.scope, self._disconnect, Responder(send), work, reservation, LogEntry(call)
                )
                try:
                    await forward.stream(core, piece, request)
                    return
                except QueueFullError:
                    if not waits_for_room:
                        raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _disconnect(self) -> Message:
        await self._is_over.wait()
        return {"type": "http.disconnect"}


def _read_wav(data: bytes) -> tuple[Sound, bytes]:
    try:
        with wave.open(io.BytesIO(data)) as file:
            if file.getsampwidth() == 2 and file.getnchannels() <= 2:
                return Sound(file.getframerate(), file.getnchannels()), file.readframes(len(data))
    except (wave.Error, EOFError):
        pass
    raise BadGatewayError("The engine's speech is not a WAV of 16 bits.")
