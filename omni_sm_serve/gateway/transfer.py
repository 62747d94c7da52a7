"""Receiving a request's body, and playing one back to the engine."""

import io
import time
from collections.abc import Iterable, Iterator

from starlette.types import Receive

from omni_sm_serve.errors import CallerLeftError, TooLargeError
from omni_sm_serve.gateway.queue.budget import Share
from omni_sm_serve.gateway.queue.work import Work
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.values import SLICE, Chunk, slices


async def receive_body(receive: Receive, declared: bytes, limit: int, work: Work, share: Share) -> bytes:
    if declared.isdigit():
        _check_size(int(declared), limit)
        share.check_room(int(declared))
    body, started = io.BytesIO(), time.monotonic()
    while True:
        on_pace_until = started + share.size / limits.UPLOAD_BYTES_PER_SECOND
        work.upload_due = min(time.monotonic(), on_pace_until) + limits.UPLOAD_PAUSE_SECONDS
        message = await receive()
        work.upload_due = None
        if message["type"] != "http.request":
            raise CallerLeftError
        piece = message.get("body", b"")
        _check_size(share.size + len(piece), limit)
        share.add(len(piece))
        body.write(piece)
        if not message.get("more_body"):
            return body.getvalue()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(
            f"The body is over the limit of {limit / limits.MIB:g} MB (OMNI_SM_MAX_BODY_MB). Large media can go by URL."
        )


def playback(chunks: Iterable[Chunk], size: int) -> Iterator[dict[str, object]]:
    """The `http.request` messages for a body of `size` bytes."""
    if size <= SLICE:
        yield {"type": "http.request", "body": b"".join(chunks)}
        return
    for chunk in chunks:
        for piece in slices(chunk):
            size -= len(piece)
            yield {"type": "http.request", "body": piece, "more_body": size > 0}
