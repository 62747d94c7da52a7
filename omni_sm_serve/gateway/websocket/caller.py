"""Wraps the caller's end of a socket, and parses its messages."""

import contextlib

import msgspec
from starlette.types import Message, Receive, Send

from omni_sm_serve.concurrency import offload
from omni_sm_serve.errors import BadRequestError, RequestError, TooLargeError
from omni_sm_serve.gateway.upstream.health import Health
from omni_sm_serve.protocol import jsoncodec, limits
from omni_sm_serve.protocol.error_shape import error_fields
from omni_sm_serve.protocol.values import Fields

_REASON_BYTES = 123  # the protocol's limit
_CLOSE_CODES = {413: 1009, 429: 1013, 503: 1013}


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
        # Whether it was sent an error that is no fault of its own. The socket may have gone on after that.
        self.has_seen_failure = False
        self.sent_bytes = 0
        # Whether a send has failed. The disconnect, with its code, is then still to be read.
        self.is_gone = False

    async def send(self, message: Message) -> None:
        self._accepted = True
        if self.code is None:
            self.sent_bytes += size_of(message)
            try:
                await self._send(message)
            except OSError:
                self.is_gone = True

    async def send_json(self, event: Fields) -> None:
        await self.send({"type": "websocket.send", "text": msgspec.json.encode(event).decode()})

    async def send_error(self, error: RequestError, prefix: str = "", **more: object) -> None:
        """Sends an error frame. Its `error` is what an HTTP reply would have, as `type` names the kind of frame."""
        message = f"{prefix}{error}"[:1000]
        self.has_seen_failure |= error.status >= 500
        details = error_fields(error.status, message, param=error.param)
        await self.send_json({"type": "error", "message": message, "code": error.status, "error": details, **more})

    async def refuse(self, error: RequestError) -> None:
        """Closes the socket over a message. A reason holds few characters, so the whole error goes first."""
        await self.send_error(error)
        await self.fail(error)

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


def size_of(message: Message) -> int:
    return len(message.get("text") or message.get("bytes") or b"")


def data_of(message: Message) -> bytes:
    """Returns the bytes of a caller's message, or raises if they are too many."""
    text = message.get("text")
    data: bytes = message.get("bytes") or b"" if text is None else text.encode()
    if len(data) > limits.SOCKET_MESSAGE_BYTES:
        raise TooLargeError(f"A message is over the limit of {limits.SOCKET_MESSAGE_BYTES // limits.MIB} MiB.")
    return data


async def fields_in(data: bytes, *, is_text: bool) -> Fields | None:
    """Returns the message's fields, or None if it is no JSON object."""
    if not (jsoncodec.looks_like_object(data) or data[:4096].isspace()):
        return None
    try:
        fields = await offload(len(data), jsoncodec.decode, data, "The message")
    except BadRequestError:
        if is_text:
            raise  # a more lenient parser in the engine would read what no guard has seen
        return None  # audio that happens to begin with a brace
    return fields if isinstance(fields, dict) else None
