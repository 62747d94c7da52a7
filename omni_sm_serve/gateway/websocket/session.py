"""Relays one open socket, and checks each of the caller's messages on its way to the engine."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, Self

import msgspec
from starlette.types import Message

from omni_sm_serve.errors import BadRequestError, RequestError
from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.gateway.request import planned_usage
from omni_sm_serve.gateway.usage.counts import tokens_in
from omni_sm_serve.gateway.websocket.caller import CallerSocket, data_of, fields_in
from omni_sm_serve.gateway.websocket.idle import IdleWatch
from omni_sm_serve.gateway.websocket.read_ahead import ReadAhead
from omni_sm_serve.protocol import jsoncodec, limits
from omni_sm_serve.protocol.routes import SOCKETS
from omni_sm_serve.protocol.values import Fields

# The types of the engine's final message on a piece of work.
_FINAL_TYPES = ("session.done", "response.done", "error")
_ENDINGS = {*_FINAL_TYPES, *(answer for route in SOCKETS for answer in route.dialogue.answers if answer)}
_MAY_BE_ENDING = re.compile(rf'"type"\s*:\s*"({"|".join(map(re.escape, _ENDINGS))})"')
_ERROR = re.compile(r'\{\s*"type"\s*:\s*"error"')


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
        self._reading: asyncio.Task[Message] | None = None
        self._read_ahead = ReadAhead(caller.receive)
        # Set while the engine owes an answer, which is the time that counts as this socket's.
        self._stop_clock: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._idle.stop()
        self._count_time(is_owed=False)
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
        await self._caller.send(message)

    def _note_answer(self, message: Message) -> None:
        self._caller.ending = ending = _ending_in(message.get("text"))
        self._idle.note_answer(ending)
        if ending.get("type") in _FINAL_TYPES:
            self._work.running = False
        if ending.get("type") in _ENDINGS:
            self._count_time(is_owed=False)
            self._entry.usage.add(tokens_in(ending.get("usage") or (ending.get("response") or {}).get("usage")))
        if ending.get("type") == "session.done":
            self._rendering = False

    def _count_time(self, *, is_owed: bool) -> None:
        if is_owed:
            self._stop_clock = self._stop_clock or self._core.clock.start(self._entry.usage, self)
        elif self._stop_clock:
            self._stop_clock()
            self._stop_clock = None

    async def _read(self) -> Message:
        caller = self._caller
        while caller.code is None:
            message = await self._read_ahead.next()
            if message["type"] == "websocket.disconnect":
                caller.code = caller.code or message.get("code", 1005)
                return self._stop_message() or message
            if checked := await self._read_ahead.unless_left(self._check_or_refuse(message)):
                return checked
        return self._stop_message() or {"type": "websocket.disconnect", "code": caller.code}

    def _stop_message(self) -> Message | None:
        """Returns `session.stop` if a video is being rendered, as the engine does not stop for a closed socket."""
        rendering, self._rendering = self._rendering, False
        return {"type": "websocket.receive", "text": '{"type":"session.stop"}'} if rendering else None

    async def _check_or_refuse(self, message: Message) -> Message | None:
        self._work.running = self._idle.is_busy = True
        try:
            return await self._check_message(message)
        except RequestError as error:
            await self._caller.refuse(error)
            return None
        finally:
            self._idle.is_busy = False

    async def _check_message(self, message: Message) -> Message:
        data = data_of(message)
        self._entry.received_bytes += len(data)
        fields = None if self._call.route.any_body else await fields_in(data, is_text=message.get("text") is not None)
        if fields is None:
            self._idle.note_question({})
            return message
        with ByteReservation(self._core.budget, self._call.tenant) as reservation:
            reservation.add(len(data))
            fields = await self._check_fields(fields, reservation)
        if (route := self._call.route).renders and fields.get("type") == "session.start":
            self._rendering, profile = True, self._core.facts.profile
            self._entry.usage.add(planned_usage.of_request(route, fields, profile) | planned_usage.of_video(fields))
        if fields.get("type") in route.dialogue.questions:
            self._count_time(is_owed=True)
        self._idle.note_question(fields)
        return {"type": "websocket.receive", "text": b"".join(jsoncodec.encode(fields)).decode()}

    async def _check_fields(self, fields: Fields, reservation: ByteReservation) -> Fields:
        core, so_far = self._core, self._entry.selected
        checked = await core.pipeline.check_message(self._call, fields, reservation, self._entry)
        fields, selected = checked.fields, checked.selected
        if selected is None:
            return fields
        if fields.get("type") == "session.start":
            self._entry.selected = selected
            await core.verifier.wait_for(selected.adapter, self._call)
            return selected.written_into(fields)
        # Its files may have been replaced since.
        is_same = so_far and (selected.adapter.name, selected.scale) == (so_far.adapter.name, so_far.scale)
        if not is_same and not core.selector.is_default(selected):
            raise BadRequestError("An adapter can be chosen only in session.start.")
        return fields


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
