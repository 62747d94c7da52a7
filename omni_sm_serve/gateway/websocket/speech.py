"""Serves the speech socket: it reads the caller's messages, and decides what is spoken when.

The engine's own socket cannot be interrupted and has few formats, so each sentence is a request to its HTTP route.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from starlette.types import Scope

from omni_sm_serve.concurrency import Interruptible, offload
from omni_sm_serve.errors import BadRequestError, RequestError, quoted
from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.gateway.request import text_lengths
from omni_sm_serve.gateway.speech import splitting
from omni_sm_serve.gateway.speech.sentences import SentenceBuffer
from omni_sm_serve.gateway.websocket.caller import CallerSocket, data_of, fields_in
from omni_sm_serve.gateway.websocket.idle import IdleWatch
from omni_sm_serve.gateway.websocket.speech_config import SpeechConfig, read_config
from omni_sm_serve.gateway.websocket.utterance import Utterance
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.values import Blob, Fields, as_text

# Finished sentences wait this long for the next message, and longer if the last of them may go on.
PAUSE_SECONDS = 0.15
_PAUSE_IN_DOUBT_SECONDS = 0.6
# A shutdown waits this long for more of an utterance that has begun.
WRITING_SECONDS = 5.0
_AHEAD_BYTES = 2 * limits.MIB
_TYPES = ("session.config", "input.text", "input.done", "input.cancel", "session.close")


class _Received(NamedTuple):
    content: Fields | RequestError
    reservation: ByteReservation


class _CancelledError(Exception):
    """The caller has sent input.cancel."""


class SpeechSession:
    """Handles the messages in order in one task, while another reads ahead for input.cancel and a disconnect."""

    def __init__(self, core: Core, entry: LogEntry, scope: Scope, caller: CallerSocket, work: Work) -> None:
        self._core, self._entry, self._caller, self._work = core, entry, caller, work
        self._scope = {**scope, "type": "http", "scheme": "http"}
        self._idle = IdleWatch(work, entry.call.route.dialogue, core.settings.socket_idle_timeout)
        self._inbox = asyncio.Queue[_Received]()
        self._waiting_bytes = 0
        self._has_room = asyncio.Event()
        # The input.cancel messages that are read and not yet answered. Nothing is spoken until they are.
        self._cancels = 0
        self._speaking = Interruptible()
        self._config: SpeechConfig | None = None
        self._config_bytes = ByteReservation(core.budget)
        self._buffer = SentenceBuffer()
        self._utterance = Utterance(core, self._scope, caller, 0)
        self._is_writing = False

    async def run(self) -> None:
        await self._caller.send({"type": "websocket.accept"})
        tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._handle_all())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._idle.stop()
            for task in tasks:
                task.cancel()
            self._config_bytes.release()
            while not self._inbox.empty():
                self._inbox.get_nowait().reservation.release()
        try:
            done.pop().result()
        except RequestError as error:
            await self._caller.refuse(error)

    async def _read(self) -> None:
        while (message := await self._caller.receive())["type"] != "websocket.disconnect":
            self._idle.note_question({})
            self._work.running = True
            data = data_of(message)
            self._entry.received_bytes += len(data)
            with ByteReservation(self._core.budget, self._entry.call.tenant) as reservation:
                reservation.add(len(data))
                content = await _parse(data)
                self._inbox.put_nowait(_Received(content, reservation.handed_over()))
            if isinstance(content, dict) and content["type"] == "input.cancel":
                self._cancels += 1
                self._speaking.interrupt(_CancelledError())
            self._waiting_bytes += _weight_of(len(data))
            del message, data, content
            while self._waiting_bytes > _AHEAD_BYTES:
                self._has_room.clear()
                await self._has_room.wait()
        self._caller.code = self._caller.code or message.get("code", 1005)

    async def _handle_all(self) -> None:
        while self._caller.code is None and not self._caller.is_gone:
            await asyncio.sleep(0)  # a backlog of messages must not hold the loop
            content, reservation = await self._next()
            self._waiting_bytes -= _weight_of(reservation.size)
            self._has_room.set()
            with reservation, self._busy():
                if isinstance(content, RequestError):
                    await self._report(content)
                else:
                    await self._handle(content, reservation)

    async def _next(self) -> _Received:
        if self._buffer.held:
            pause = PAUSE_SECONDS + _PAUSE_IN_DOUBT_SECONDS * self._buffer.may_go_on
            if received := await self._next_within(pause):
                return received
            with self._busy():
                await self._speak(self._buffer.take_held())
        if received := await self._next_within(WRITING_SECONDS * self._is_writing):
            return received
        self._work.running = False
        return await self._inbox.get()

    async def _next_within(self, seconds: float) -> _Received | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._inbox.get()
        return None

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._work.running = self._idle.is_busy = True
        yield
        self._idle.is_busy = False
        self._idle.note_answer({})

    async def _report(self, error: RequestError) -> None:
        """Answers a bad message. The socket stays open, unless it has no configuration yet."""
        if self._config is None:
            raise error
        await self._caller.send_error(error)

    async def _handle(self, fields: Fields, reservation: ByteReservation) -> None:
        kind = fields.pop("type")
        if kind == "session.config":  # a refusal ends the socket, as the next text would get the wrong voice
            await self._speak(self._buffer.take_all())
            self._config = await read_config(self._core, self._entry, fields, reservation)
            self._config_bytes.release()
            self._config_bytes = reservation.handed_over()
        elif kind == "session.close":
            await self._speak(self._buffer.take_held())
            await self._caller.close(1000, "")
        elif self._config is None:
            raise BadRequestError(f"Expected session.config, got: {kind}")
        elif kind == "input.text":
            await self._add(as_text(fields.get("text", "")), self._config)
        elif kind == "input.done":
            await self._speak(self._buffer.take_all())
            if not self._cancels:
                await self._utterance.finish()
            self._begin_utterance()
        else:
            self._buffer.take_all()
            if self._is_writing:
                self._begin_utterance()
            self._cancels -= 1
            await self._caller.send_json({"type": "input.cancelled"})

    def _begin_utterance(self) -> None:
        self._is_writing = False
        self._utterance = Utterance(self._core, self._scope, self._caller, self._utterance.index + 1)

    async def _add(self, text: str, config: SpeechConfig) -> None:
        buffer, self._is_writing = self._buffer, True
        text_lengths.check_length("text", size := len(buffer.text) + len(text), limits.SPEECH_CHARS)
        if config.granularity == "none" or splitting.has_speaker_tag(buffer.text + text):
            buffer.text, buffer.held = buffer.text + text, 0
            return
        for ready in await offload(size, buffer.add, text, config.language, at_clauses=config.granularity == "clause"):
            await self._speak(ready)

    async def _speak(self, text: str) -> None:
        if self._config is None or self._cancels:
            return
        try:
            with Interruptible() as self._speaking:
                await self._utterance.speak(text, self._config)
        except _CancelledError:
            await self._utterance.end_sentence(cancelled=True)


def _weight_of(size: int) -> int:
    """Returns what a waiting message counts for. A large one, such as a clip, is bounded by the budget for bodies."""
    return min(size, limits.SMALL_BODY_BYTES) + 64


async def _parse(data: bytes) -> Fields | RequestError:
    """Returns the message's fields, or what is wrong with it, which is reported when its turn comes."""
    try:
        fields = await fields_in(data, is_text=True)
    except BadRequestError as error:
        return BadRequestError(str(error))
    if fields is None:
        return BadRequestError("A message must be a JSON object.")
    if (kind := fields.get("type")) not in _TYPES:
        return BadRequestError(f"Unknown message type: {quoted(kind, 40)}. The types are {', '.join(_TYPES)}.")
    if kind == "input.text" and not isinstance(fields.get("text", ""), str | Blob):
        return BadRequestError("input.text requires a string value.")
    return fields if kind == "session.config" else {"type": kind, "text": fields.get("text", "")}
