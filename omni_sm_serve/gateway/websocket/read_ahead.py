"""Reads a socket's messages ahead while one is being checked, so that a disconnect is noticed meanwhile."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.types import Message, Receive

from omni_sm_serve.gateway.websocket.caller import size_of
from omni_sm_serve.protocol import limits

T = TypeVar("T")

_AHEAD_MESSAGES = 4096
_AHEAD_BYTES = limits.MIB


class ReadAhead:
    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._waiting: deque[Message] = deque()
        self._bytes = 0
        self._arriving: asyncio.Future[Message] | None = None

    async def next(self) -> Message:
        if self._waiting:
            message = self._waiting.popleft()
            self._bytes -= size_of(message)
            return message
        arriving, self._arriving = self._arriving, None
        return await (arriving or self._receive())

    async def unless_left(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Returns the work's result. If the caller leaves first, cancels it and returns None.

        The disconnect is then the only message left to read.
        """
        task = asyncio.create_task(work)
        try:
            await asyncio.sleep(0)  # most messages need no more
            while not task.done() and self._has_room():
                self._arriving = self._arriving or asyncio.ensure_future(self._receive())
                either: list[asyncio.Future[Any]] = [task, self._arriving]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not task.done() and self._keep(self._arriving.result()):
                    return None
            return await task
        finally:
            task.cancel()

    def close(self) -> None:
        if self._arriving:
            self._arriving.cancel()

    def _has_room(self) -> bool:
        return len(self._waiting) < _AHEAD_MESSAGES and self._bytes < _AHEAD_BYTES

    def _keep(self, message: Message) -> bool:
        """Buffers the message, and returns whether it is the caller's disconnect."""
        self._arriving = None
        has_left: bool = message["type"] == "websocket.disconnect"
        if has_left:
            self._waiting.clear()
        self._waiting.append(message)
        self._bytes += size_of(message)
        return has_left
