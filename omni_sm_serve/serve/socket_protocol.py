"""Bounds the memory of WebSocket messages while they arrive, which is before the gateway's app can see them."""

import asyncio
import contextlib
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.exceptions import InvalidState

from omni_sm_serve.protocol import limits


def bounded_protocol(largest_body: int) -> type[asyncio.Protocol]:
    """Returns uvicorn's protocol, changed so that only a few sockets receive a large message at once.

    The others are not read meanwhile, so TCP holds their senders back and nobody is refused.
    """
    # Half of the budget for bodies, as a message is copied several times on its way.
    turns = asyncio.Semaphore(max(2, limits.QUEUE_BODIES * largest_body // (2 * limits.SOCKET_MESSAGE_BYTES)))

    class BoundedProtocol(WebSocketsSansIOProtocol):
        _unread_bytes = _delivered = 0
        _turn: asyncio.Task[None] | None = None

        @property
        def _is_in_large_message(self) -> bool:
            return self._unread_bytes > limits.SMALL_MESSAGE_BYTES  # fewer bytes may be no more than pings

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._unread_bytes += len(data)
            if self._is_in_large_message and self._turn is None and self.queue.empty():
                self.transport.pause_reading()
                self._turn = self.loop.create_task(self._take_turn())

        async def _take_turn(self) -> None:
            """Reads on when it is this socket's turn, and holds that until the message has been dealt with."""
            async with turns:
                self.transport.resume_reading()
                while self._is_in_large_message:
                    least = self._unread_bytes + limits.UPLOAD_PAUSE_SECONDS * limits.UPLOAD_BYTES_PER_SECOND
                    delivered = self._delivered
                    await asyncio.sleep(limits.UPLOAD_PAUSE_SECONDS)
                    if delivered == self._delivered and self.queue.empty() and self._unread_bytes < least:
                        self.transport.abort()  # a sender this slow would keep the others waiting
            self._turn = None

        async def receive(self) -> Any:
            if self._turn and not self._is_in_large_message:  # the app asks for more, so it is done with the last one
                self._end_turn()
                self.transport.resume_reading()
                with contextlib.suppress(InvalidState):  # the parser holds its last frame until another arrives
                    self.conn.send_ping(b"")
                    self.transport.writelines(self.conn.data_to_send())
            message = await super().receive()
            self._unread_bytes, self._delivered = 0, self._delivered + 1
            return message

        def connection_lost(self, exc: Exception | None) -> None:
            self._end_turn()
            super().connection_lost(exc)

        def _end_turn(self) -> None:
            if self._turn:
                self._turn.cancel()
                self._turn = None

    return BoundedProtocol
