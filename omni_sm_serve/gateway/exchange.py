"""Defines what a handler gets for one HTTP request, and reads and replays request bodies."""

import io
import time
from collections.abc import Awaitable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from starlette.types import Receive, Scope

from omni_sm_serve.errors import CallerLeftError, TooLargeError
from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.responder import Responder
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.values import SLICE, Chunk, slices

T = TypeVar("T")


@dataclass(slots=True)
class Exchange:
    """Holds one HTTP request in progress, with all that its handler needs to read and answer it."""

    call: Call
    scope: Scope
    receive: Receive
    responder: Responder
    work: Work
    reservation: ByteReservation
    entry: LogEntry

    async def read_body(self, limit: int) -> bytes:
        declared = self.call.headers.get(b"content-length", b"")
        body = await receive_body(self.receive, declared, limit, self.work, self.reservation)
        self.entry.received_bytes = len(body)
        return body

    def note_sent(self) -> None:
        """Notes that the engine has the request, so that a shutdown lets it finish."""
        self.work.running = True
        self.entry.sent_at = time.monotonic()

    def unless_left(self, result: Awaitable[T]) -> Awaitable[T]:
        """Awaits `result`, and cancels it if the caller disconnects.

        Call it only after `read_body`, and shield any work that has to continue.
        """
        return self.work.wait_for(result, self.receive)


async def receive_body(
    receive: Receive, declared: bytes, limit: int, work: Work, reservation: ByteReservation
) -> bytes:
    """Reads a request's body within the limits on its size and its pace, and counts it in the reservation."""
    if declared.isdigit():
        _check_size(int(declared), limit)
        reservation.check_room(int(declared))
    body, started = io.BytesIO(), time.monotonic()
    while True:
        on_pace_until = started + reservation.size / limits.UPLOAD_BYTES_PER_SECOND
        work.upload_due = min(time.monotonic(), on_pace_until) + limits.UPLOAD_PAUSE_SECONDS
        message = await receive()
        work.upload_due = None
        if message["type"] != "http.request":
            raise CallerLeftError
        piece = message.get("body", b"")
        _check_size(reservation.size + len(piece), limit)
        reservation.add(len(piece))
        body.write(piece)
        if not message.get("more_body"):
            return body.getvalue()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(
            f"The body is over the limit of {limit / limits.MIB:g} MB (OMNI_SM_MAX_BODY_MB). Large media can go by URL."
        )


def playback(chunks: Iterable[Chunk], size: int) -> Iterator[dict[str, object]]:
    """Yields the `http.request` messages for a body of `size` bytes."""
    if size <= SLICE:
        yield {"type": "http.request", "body": b"".join(chunks)}
        return
    for chunk in chunks:
        for piece in slices(chunk):
            size -= len(piece)
            yield {"type": "http.request", "body": piece, "more_body": size > 0}
