"""Converts payload parts to WebSocket frames and back. Each part is one frame: text or binary, whole or a fragment."""

from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import Self, cast

from botocore.eventstream import EventStreamMessage, ParserError
from websockets.asyncio.client import ClientConnection

from omni_sm_serve.errors import quoted
from omni_sm_serve.local import eventstream


@dataclass(frozen=True)
class PayloadPart:
    data: bytes
    text: bool
    complete: bool

    @classmethod
    def from_event(cls, event: EventStreamMessage) -> Self:
        text = _choice(event, "DataType", "BINARY", "UTF8") == "UTF8"
        return cls(event.payload, text, _choice(event, "CompletionState", "COMPLETE", "PARTIAL") == "COMPLETE")

    @classmethod
    def from_frame(cls, frame: str | bytes, *, complete: bool) -> Self:
        return cls(frame.encode(), True, complete) if isinstance(frame, str) else cls(frame, False, complete)

    def event(self) -> bytes:
        return eventstream.payload_part(
            self.data,
            DataType="UTF8" if self.text else "BINARY",
            CompletionState="COMPLETE" if self.complete else "PARTIAL",
        )


async def read_parts(body: AsyncIterable[bytes]) -> AsyncIterator[PayloadPart]:
    """Yields the parts in a caller's request. Raises ParserError if it is malformed."""
    part = None
    async for event in eventstream.signed_events(body):
        part = PayloadPart.from_event(event)
        yield part
    if part and not part.complete:
        raise ParserError("It ended after a PARTIAL part.")


async def send_parts(socket: ClientConnection, parts: AsyncIterator[PayloadPart]) -> None:
    async for part in parts:
        await socket.send(part.data if part.complete else _fragments(part, parts), text=part.text)


async def receive_parts(socket: ClientConnection) -> AsyncIterator[PayloadPart]:
    """Yields a part for each frame from the container, until it raises ConnectionClosed."""
    while True:
        # websockets does not say that a frame is the last of its message, so each waits for what follows it.
        frames = socket.recv_streaming()
        held = await anext(frames)
        async for frame in frames:
            yield PayloadPart.from_frame(held, complete=False)
            held = frame
        yield PayloadPart.from_frame(held, complete=True)


async def _fragments(first: PayloadPart, rest: AsyncIterator[PayloadPart]) -> AsyncIterator[bytes]:
    yield first.data
    async for part in rest:
        yield part.data
        if part.complete:
            return


def _choice(event: EventStreamMessage, name: str, default: str, other: str) -> str:
    value = cast("dict[str, object]", event.headers).get(name, default)  # the stubs have its type wrong
    if value not in (default, other):
        raise ParserError(f"{name} must be {default} or {other}, not {quoted(value)}.")
    return str(value)
