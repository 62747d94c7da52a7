"""Bounds the memory of WebSocket messages while they arrive, which is before the gateway's app can see them."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from omni_sm_serve.protocol import limits


def bounded_protocol(largest_body: int) -> type[asyncio.Protocol]:
    """Returns uvicorn's protocol, changed so that only a few sockets receive a large message at once.

    The others are not read meanwhile, so TCP holds their senders back and nobody is refused.
    """
    # Half of the budget for bodies, as a message is copied several times on its way.
    turns = asyncio.Semaphore(max(2, limits.QUEUE_BODIES * largest_body // (2 * limits.SOCKET_MESSAGE_BYTES)))

    class BoundedProtocol(WebSocketsSansIOProtocol):
        _unread_bytes = 0
        _turn: asyncio.Task[None] | None = None

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._unread_bytes += len(data)
            if self._unread_bytes > limits.SMALL_MESSAGE_BYTES and self._turn is None and self.queue.empty():
                self.transport.pause_reading()
                self._turn = self.loop.create_task(self._take_turn())

        async def _take_turn(self) -> None:
            """Reads on when it is this socket's turn, and holds that until the message has been dealt with."""
            async with turns:
                self.transport.resume_reading()
                while before := self._unread_bytes:
                    await asyncio.sleep(limits.UPLOAD_PAUSE_SECONDS)
                    least = before + limits.UPLOAD_PAUSE_SECONDS * limits.UPLOAD_BYTES_PER_SECOND
                    if self.queue.empty() and 0 < self._unread_bytes < least:  # it would keep the others waiting
                        self.transport.abort()

        async def receive(self) -> Any:
            if not self._unread_bytes:  # the app asks for more, so it is done with the last message
                self._end_turn()
            message = await super().receive()
            self._unread_bytes = 0
            return message

        def connection_lost(self, exc: Exception | None) -> None:
            self._end_turn()
            super().connection_lost(exc)

        def _end_turn(self) -> None:
            if self._turn:
                self._turn.cancel()
                self._turn = None

    return BoundedProtocol
