"""Relays one open socket, and checks each of the caller's messages on its way to the engine."""

import asyncio
import contextlib
import re
from typing import Any, Self

import msgspec
from starlette.types import Message, Receive, Send

from omni_sm_serve.concurrency import offload
from omni_sm_serve.errors import BadRequestError, RequestError, TooLargeError
from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.gateway.request import text_lengths
from omni_sm_serve.gateway.upstream.health import Health
from omni_sm_serve.gateway.voices.socket_voice import SocketVoice
from omni_sm_serve.gateway.websocket.idle import IdleWatch
from omni_sm_serve.gateway.websocket.read_ahead import ReadAhead
from omni_sm_serve.protocol import jsoncodec, limits
from omni_sm_serve.protocol.error_shape import rewrite_for_caller
from omni_sm_serve.protocol.routes import SOCKETS
from omni_sm_serve.protocol.values import Blob, Fields

_REASON_BYTES = 123  # the protocol's limit
_CLOSE_CODES = {413: 1009, 429: 1013, 503: 1013}
# The types of the engine's final message on a piece of work.
_FINAL_TYPES = ("session.done", "response.done", "error")
_ENDINGS = {*_FINAL_TYPES, *(answer for route in SOCKETS for answer in route.dialogue.answers if answer)}
_MAY_BE_ENDING = re.compile(rf'"type"\s*:\s*"({"|".join(map(re.escape, _ENDINGS))})"')
_AUDIO_START = re.compile(r'\{\s*"type"\s*:\s*"audio\.start"')
_ERROR = re.compile(r'\{\s*"type"\s*:\s*"error"')


class CallerSocket:
    """Wraps the caller's end of a socket. It is closed once, and drops whatever is sent afterwards."""

    def __init__(self, receive: Receive, send: Send, health: Health) -> None:
        self.receive = receive
        self._send = send
        self._health = health
        self._accepted = False
        # The engine's last frame, if that may have ended a piece of work.
        self.ending: Fields = {}
        self.code: int | None = None
        self.error: str | None = None
        self.sent_bytes = 0

    async def send(self, message: Message) -> None:
        self._accepted = True
        if self.code is None:
            with contextlib.suppress(OSError):  # the disconnect is about to arrive through `receive`
                await self._send(message)

    async def fail(self, error: RequestError) -> None:
        self.error = self.error or str(error)
        await self.close(self._code_for(error), str(error))

    def _code_for(self, error: RequestError) -> int:
        if self._health.phase == "draining":
            return 1001
        if error.status in _CLOSE_CODES:
            return _CLOSE_CODES[error.status]
        return 1011 if error.status >= 500 else 1008

    async def finish(self) -> None:
        """Closes the socket by the engine's last message, as the engine often leaves without a close frame."""
        if self.ending.get("type") == "session.done":
            await self.close(1000, "")
        else:
            await self.close(1011, str(self.ending.get("message") or "The engine dropped the socket."))

    async def close(self, code: int, reason: str) -> None:
        if self.code is not None:
            return
        self.code = code
        reason = reason.encode(errors="replace")[:_REASON_BYTES].decode(errors="ignore")
        with contextlib.suppress(OSError, RuntimeError):  # how servers say that the caller has gone
            if not self._accepted:
                await self._send({"type": "websocket.accept"})
            await self._send({"type": "websocket.close", "code": code, "reason": reason})


class Session:
    """Provides the ASGI `receive` and `send` that the engine gets for one socket."""

    def __init__(self, core: Core, entry: LogEntry, caller: CallerSocket, work: Work) -> None:
        self._core = core
        self._call = entry.call
        self._entry = entry
        self._caller = caller
        self._work = work
        self._idle = IdleWatch(work, entry.call.route.dialogue, core.settings.socket_idle_timeout)
        self._greeted = False
        self._rendering = False
        self._utterance_chars = 0
        self._sample_rate: int | None = None
        self._reading: asyncio.Task[Message] | None = None
        self._read_ahead = ReadAhead(caller.receive)
        self._voice = SocketVoice(core.voices, work.at_end) if core.voices and entry.call.route.speaks else None
        # Messages that are checked, and that the engine has yet to read.
        self._ready: list[Message] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._idle.stop()
        self._read_ahead.close()
        if self._reading:
            self._reading.cancel()

    async def receive(self) -> Message:
        if not self._greeted:
            self._greeted = True
            return {"type": "websocket.connect"}
        # The engine polls with a time-out. That must not drop a message that is being checked.
        if self._reading is None:
            self._reading = asyncio.create_task(self._read())
        message = await asyncio.shield(self._reading)
        self._reading = None
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "websocket.close":
            await self._caller.close(message.get("code", 1000), message.get("reason") or "")
            return
        if message["type"] == "websocket.send":
            self._note_answer(message)
            if self._voice and self._caller.ending.get("type") == "error":
                await self._pass_on_error(self._voice, self._caller.ending)
                return
            if self._call.route.speaks and _AUDIO_START.match(message.get("text") or ""):
                message = {**message, "text": self._with_true_rate(message["text"])}
        await self._caller.send(message)

    def _with_true_rate(self, text: str) -> str:
        """States the rate of raw audio if it is known. The engine states none, or 24 kHz whatever the model makes."""
        event = msgspec.json.decode(text)
        event.pop("sample_rate", None)
        if event.get("format") == "pcm" and self._sample_rate:
            event["sample_rate"] = self._sample_rate
        return msgspec.json.encode(event).decode()

    async def _pass_on_error(self, voice: SocketVoice, error: Fields) -> None:
        error["message"] = rewrite_for_caller(str(error.get("message", "")))
        await self._caller.send({"type": "websocket.send", "text": msgspec.json.encode(error).decode()})
        if voice.is_uncertain_after(error["message"]):
            await self._caller.fail(
                BadRequestError("The engine refused a message, and may now use the wrong voice. Open a new socket.")
            )

    def _note_answer(self, message: Message) -> None:
        text = message.get("text")
        self._caller.sent_bytes += len(text or message.get("bytes") or b"")
        self._caller.ending = ending = _ending_in(text)
        self._idle.note_answer(ending)
        if ending.get("type") in _FINAL_TYPES:
            self._work.running = False
        if ending.get("type") == "session.done":
            self._rendering = False

    async def _read(self) -> Message:
        caller = self._caller
        if self._ready:
            return self._ready.pop(0)
        while caller.code is None:
            message = await self._read_ahead.next()
            if message["type"] == "websocket.disconnect":
                caller.code = caller.code or message.get("code", 1005)
                return self._stop_message() or message
            if checked := await self._read_ahead.unless_left(self._check_or_refuse(message)):
                first, *self._ready = checked
                return first
        return self._stop_message() or {"type": "websocket.disconnect", "code": caller.code}

    def _stop_message(self) -> Message | None:
        """Returns `session.stop` if a video is being rendered, as the engine does not stop for a closed socket."""
        rendering, self._rendering = self._rendering, False
        return {"type": "websocket.receive", "text": '{"type":"session.stop"}'} if rendering else None

    async def _check_or_refuse(self, message: Message) -> list[Message] | None:
        self._work.running = self._idle.is_checking = True
        try:
            return await self._check_message(message)
        except RequestError as error:
            # A reason holds few characters, so the whole message goes first, as the engine's own errors do.
            text = msgspec.json.encode({"type": "error", "message": str(error)[:1000]}).decode()
            await self._caller.send({"type": "websocket.send", "text": text})
            await self._caller.fail(error)
            return None
        finally:
            self._idle.is_checking = False

    async def _check_message(self, message: Message) -> list[Message]:
        text = message.get("text")
        data = message.get("bytes") or b"" if text is None else text.encode()
        self._entry.received_bytes += len(data)
        if len(data) > limits.SOCKET_MESSAGE_BYTES:
            raise TooLargeError(f"A message is over the limit of {limits.SOCKET_MESSAGE_BYTES // limits.MIB} MiB.")
        fields = None if self._call.route.any_body else await _fields_in(data, is_text=text is not None)
        if fields is None:
            self._idle.note_question({})
            return [message]
        with ByteReservation(self._core.budget) as reservation:
            reservation.add(len(data))
            fields = await self._check_fields(fields, reservation)
        if self._call.route.speaks:
            self._note_speech(fields)
        self._rendering |= self._call.route.renders and fields.get("type") == "session.start"
        self._idle.note_question(fields)
        passed = await self._voice.messages_for(fields) if self._voice else [fields]
        return [{"type": "websocket.receive", "text": b"".join(jsoncodec.encode(one)).decode()} for one in passed]

    def _note_speech(self, fields: Fields) -> None:
        """Bounds an utterance, which the engine collects from any number of messages, and notes its sample rate."""
        kind, text = fields.get("type"), fields.get("text")
        if kind == "input.text" and isinstance(text, (str, Blob)):
            self._utterance_chars += len(text)
            text_lengths.check_length("text", self._utterance_chars, limits.PROMPT_CHARS)
        elif kind == "input.done":
            self._utterance_chars = 0
        elif kind == "session.config":
            self._sample_rate = self._core.facts.sample_rate_for(fields)

    async def _check_fields(self, fields: Fields, reservation: ByteReservation) -> Fields:
        core, so_far = self._core, self._entry.selected
        checked = await core.pipeline.check_message(self._call, fields, reservation, so_far)
        fields, selected = checked.fields, checked.selected
        if selected is None:
            return fields
        if fields.get("type") == "session.start":
            self._entry.selected = selected
            await core.verifier.wait_for(selected.adapter, self._call.route)
            return selected.written_into(fields)
        if selected != so_far and not core.selector.is_default(selected):
            raise BadRequestError("An adapter can be chosen only in session.start.")
        return fields


async def _fields_in(data: bytes, *, is_text: bool) -> Fields | None:
    """Returns the message's fields, or None if it goes to the engine unread."""
    if not (jsoncodec.looks_like_object(data) or data[:4096].isspace()):
        return None
    try:
        fields = await offload(len(data), jsoncodec.decode, data, "The message")
    except BadRequestError:
        if is_text:
            raise  # a more lenient parser in the engine would read what no guard has seen
        return None  # audio that happens to begin with a brace
    return fields if isinstance(fields, dict) else None


def _ending_in(text: str | None) -> Fields:
    """Returns the frame's fields if it may end a piece of work, or else {}.

    A long frame is media and is not parsed, unless it is an error that quotes its request.
    """
    if not text or not (_MAY_BE_ENDING.search(text) if len(text) <= 64 * limits.KIB else _ERROR.match(text)):
        return {}
    try:
        event: dict[str, Any] = msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError:
        return {}
    return event
