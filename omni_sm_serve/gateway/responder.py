"""Sends the reply to the caller: the engine's as it comes, or an error in the gateway's one shape."""

import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import IO

import msgspec
from starlette.types import Message, Send

from omni_sm_serve.concurrency import on_disk
from omni_sm_serve.errors import (
    CallerLeftError,
    EngineError,
    IncompleteReplyError,
    RequestError,
    TooLargeError,
)
from omni_sm_serve.gateway.request import ignored_fields
from omni_sm_serve.protocol import attributes, limits
from omni_sm_serve.protocol.error_shape import engine_error, error_body, error_fields
from omni_sm_serve.protocol.values import SLICE

Headers = list[tuple[bytes, bytes]]

_ERROR_READ_BYTES = 256 * limits.KIB  # some errors echo the whole request
_ABOUT_BODY = re.compile(rb"content-|transfer-", re.IGNORECASE)
_RAW_PCM = (b"content-type", b"audio/pcm")
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 408: [(b"connection", b"close")]}


def _fit(headers: Iterable[tuple[bytes, bytes]], room: int = limits.RESPONSE_HEADER_BYTES) -> Headers:
    """Drops the largest headers until the rest fit."""
    kept = list(headers)
    while sum(map(len, itertools.chain(*kept))) + 4 * len(kept) > room:
        kept.remove(max(kept, key=lambda header: len(header[0]) + len(header[1])))
    return kept


class Responder:
    """Acts as the engine's ASGI `send`. It buffers errors to reshape them, and after `hold` a success too."""

    def __init__(self, send: Send, attributes: Callable[[], Mapping[str, str | None]] = dict) -> None:
        """`attributes` returns more custom attributes for the reply, when that begins."""
        self._send = send
        self._attributes = attributes
        self._hold_limit = 0
        self._whole_from: int | None = None
        self._held: list[bytes] | None = None
        self._held_bytes = 0
        self._complete = False
        self._is_events = False
        self._late_status = 0
        # Called when the engine's reply begins to go to the caller.
        self.on_stream: list[Callable[[], None]] = []
        self.status = 0
        self.headers: Headers = []
        self.ignored_fields: list[str] = []
        self.changes: dict[str, str] = {}
        # The rate to state for raw PCM, which has no header of its own.
        self.sample_rate: int | None = None
        self.started_at: float | None = None
        self.is_whole = False
        self.finished = False
        self.sent_bytes = 0
        # Only the message: an exception kept here would form a cycle that holds the body until the next collection.
        self.error: str | None = None

    @property
    def started(self) -> bool:
        return self.started_at is not None

    @property
    def content_type(self) -> str:
        return dict(self.headers).get(b"content-type", b"").decode("latin-1")

    def wrap(self, wrapper: Callable[[Send], Send]) -> None:
        """Lets a wrapper see and change each message on its way to the caller."""
        self._send = wrapper(self._send)

    def hold(self, limit: int, *, whole_from: int | None = None) -> None:
        """Buffers up to `limit` bytes of the reply. With `whole_from`, only if it declares at least that length."""
        self._hold_limit, self._whole_from = limit, whole_from

    async def __call__(self, message: Message) -> None:
        if self.finished:
            return
        if message["type"] == "http.response.start":
            await self._begin(message)
            return
        body = message.get("body", b"")
        self._complete = not message.get("more_body")
        if self._is_events and self._held is None:
            body = self._screen_events(body)
            message = {**message, "body": body}
        if self._held is not None:
            self._keep(self._held, body)
            return
        if not self.started:
            if not body and not self._complete:
                return
            await self._begin_stream()
        self.sent_bytes += len(body)
        self.finished = self._complete
        await self._send(message)

    async def _begin(self, message: Message) -> None:
        self.status = message["status"]
        self.headers = _fit(message.get("headers", ()))
        if self.sample_rate and _RAW_PCM in self.headers:
            self.headers[self.headers.index(_RAW_PCM)] = (b"content-type", b"audio/pcm; rate=%d" % self.sample_rate)
        length = int(dict(self.headers).get(b"content-length", -1))
        self.is_whole = length >= 0
        if self.status >= 400:
            self.hold(_ERROR_READ_BYTES)
        if self._hold_limit and (self._whole_from is None or length >= self._whole_from):
            self._held = []
        elif self.is_whole:
            await self._begin_stream()
        else:  # the status waits for the first chunk, as the engine sends a 200 before it has tried anything
            self._is_events = self.content_type.startswith("text/event-stream")

    async def _begin_stream(self) -> None:
        for callback in self.on_stream:
            callback()
        await self._start()

    def _screen_events(self, chunk: bytes) -> bytes:
        """Turns an error in the first event into an HTTP error. A later one is passed on in our shape, and logged."""
        found = error_in(chunk)
        if found is None:
            return chunk
        status, error, is_first = found
        if is_first and not self.started:
            self.status, self._held, self._hold_limit = status, [error], 0  # and nothing after it
            return chunk
        parsed = engine_error(status, error)
        self._late_status, self.error = parsed.status, "The stream ended with an error event."
        return chunk.replace(error, _reshaped(error, parsed), 1)

    @property
    def outcome(self) -> int:
        """Returns the status for the log and the metrics."""
        return self._late_status or self.status

    def _keep(self, held: list[bytes], body: bytes) -> None:
        room = self._hold_limit - self._held_bytes
        if room > 0:
            held.append(body[:room])
        self._held_bytes += len(body)

    def take_held(self) -> bytes | None:
        """Returns the buffered reply once the engine is done, or None if the caller has been answered or has left.

        It raises if the reply is an error, is incomplete, or is over the limit.
        """
        if self.finished:
            return None
        body = b"".join(self._held or [])
        size, limit = self._held_bytes, self._hold_limit
        self._held, self._held_bytes, self._hold_limit = None, 0, 0  # the handler may send another request
        if self.status >= 400:
            raise engine_error(self.status, body)
        if not self._complete:
            raise IncompleteReplyError
        if size > limit:
            raise TooLargeError(f"The result has {size:,} bytes, over the limit of OMNI_SM_MAX_BODY_MB.")
        return body

    async def whole(self, status: int, body: bytes, content_type: bytes = b"application/json") -> None:
        """Sends a complete reply, with those of the engine's headers that still apply."""
        if self.ignored_fields and status < 400 and content_type.startswith(b"application/json") and body[:2] == b'{"':
            # The callers of an async endpoint get no custom attributes.
            body = b'{"ignored_fields":%b,%b' % (msgspec.json.encode(self.ignored_fields), body[1:])
        kept = [header for header in self.headers if not _ABOUT_BODY.match(header[0])]
        if status < 400 and content_type.decode("latin-1") == self.content_type:
            kept += [header for header in self.headers if header[0] == b"content-disposition"]
        own = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        self.status, self.headers = status, kept + own + _ERROR_HEADERS.get(status, [])
        self.finished, self.is_whole, self.sent_bytes = True, True, len(body)
        await self._start()
        await self._send({"type": "http.response.body", "body": body})

    async def file(self, content_type: str, file: IO[bytes], more: Iterable[tuple[bytes, bytes]] = ()) -> None:
        """Sends a file as a complete reply, in pieces, and with `more` headers."""
        length = b"%d" % file.seek(0, os.SEEK_END)
        headers = [(b"content-type", content_type.encode()), (b"content-length", length), *more]
        file.seek(0)
        await self({"type": "http.response.start", "status": 200, "headers": headers})
        while piece := await on_disk(file.read, SLICE):
            await self({"type": "http.response.body", "body": piece, "more_body": True})
        await self({"type": "http.response.body", "body": b""})

    async def json(self, value: object) -> None:
        await self.whole(200, msgspec.json.encode(value))

    async def fail(self, error: RequestError) -> None:
        """Sends the error. A stream that has begun is left without its last chunk, which tells the caller it broke."""
        if self.finished:
            return
        if self.started or isinstance(error, CallerLeftError):
            self.abandon(error)
            return
        if not isinstance(error, EngineError):
            self.error = str(error)
        await self.whole(error.status, error_body(error.status, str(error), param=error.param))

    def abandon(self, error: RequestError) -> None:
        """Records the error for the log, and sends nothing more."""
        if not self.finished:
            self.status, self.error, self.finished = error.status, str(error), True

    async def _start(self) -> None:
        self.started_at = time.monotonic()
        said = [ignored_fields.attribute(self.ignored_fields)] if self.ignored_fields else []
        said += [f"{name}={value}".encode() for name, value in sorted(self.changes.items()) if self.status < 400]
        said += [f"{name}={value}".encode() for name, value in self._attributes().items() if value]
        if said:
            own = (attributes.HEADER, b";".join(said))
            self.headers = [*_fit(self.headers, limits.RESPONSE_HEADER_BYTES - 100 - len(own[1])), own]
        await self._send({"type": "http.response.start", "status": self.status, "headers": self.headers})


# Inside a JSON string a quote is escaped, so no text that a model writes can match.
_ERROR_EVENT = re.compile(rb'^data: (\{(?:"type": ?"[\w.]+", ?)?"error": ?\{.*)$', re.MULTILINE)


class _Details(msgspec.Struct):
    code: int | str | None = None


class _Event(msgspec.Struct):
    error: _Details


def _reshaped(event: bytes, error: EngineError) -> bytes:
    """Returns an error event's JSON with our fields in place of the engine's. Any others stay."""
    try:
        fields = msgspec.json.decode(event)
    except msgspec.DecodeError:  # it continues in the next chunk
        return event
    fields["error"] |= error_fields(error.status, str(error), param=error.param)
    return msgspec.json.encode(fields)


def error_in(chunk: bytes) -> tuple[int, bytes, bool] | None:
    """Returns the status and JSON of an error event in the chunk, if any, and whether it is the first event."""
    if b'"error"' not in chunk or not (found := _ERROR_EVENT.search(chunk)):
        return None
    try:
        code = msgspec.json.decode(found[1], type=_Event).error.code
    except msgspec.DecodeError:  # the event continues in the next chunk
        code = None
    status = code if isinstance(code, int) and 400 <= code < 600 else 502
    return status, found[1], b"data:" not in chunk[: found.start()]
