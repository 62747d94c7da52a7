"""Runs the client's blocking calls for asyncio: each has a thread at once, and is stopped with its task."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

import anyio.from_thread
import anyio.to_thread

from omni_sm_serve.aws.runtime.cancellation import Cancellation, cancelled_error

_T = TypeVar("_T")
_Callback = Callable[[str], None]


async def run(call: Callable[[], _T]) -> _T:
    """Runs the call in a thread. If the task is cancelled, this returns at once and the call is stopped."""
    cancellation = Cancellation()
    try:
        return await _in_thread(lambda: cancellation.run(call))
    except asyncio.CancelledError:
        _start(cancellation.cancel)
        raise


async def run_reporting(call: Callable[[_Callback | None], _T], callback: _Callback | None) -> _T:
    """Runs the call as `run` does, and gives it a function that calls `callback` on the loop."""
    if callback is None:
        return await run(lambda: call(None))
    context, is_awaited = contextvars.copy_context(), True

    def on_loop(text: str) -> None:
        if not is_awaited:
            raise cancelled_error()
        context.run(callback, text)

    try:
        return await run(lambda: call(lambda text: anyio.from_thread.run_sync(on_loop, text)))
    finally:
        is_awaited = False


class Reader(Generic[_T]):
    """Awaits a blocking read. A cancelled wait loses nothing, as the next one takes over its read."""

    def __init__(self, read: Callable[[], _T]) -> None:
        self._read = read
        self._turn = asyncio.Lock()
        self._reading: asyncio.Task[_T] | None = None

    async def read(self) -> _T:
        async with self._turn:
            if self._reading is None:
                self._reading = asyncio.create_task(_in_thread(self._read))
                # A read that the end of the block breaks off has nobody to await it.
                self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([self._reading])
            reading, self._reading = self._reading, None
            return reading.result()


class Block:
    """Holds blocking context managers open for an `async with` block."""

    def __init__(self) -> None:
        self._cancellation = Cancellation()
        self._stack = contextlib.ExitStack()
        self._in_use = threading.Lock()

    async def enter(self, manager: Callable[[], contextlib.AbstractContextManager[_T]]) -> _T:
        return await _in_thread(lambda: self.use(lambda: self._stack.enter_context(manager())))

    def use(self, call: Callable[[], _T]) -> _T:
        """Makes a blocking call that must have ended before the managers are closed."""
        with self._in_use:
            return self._cancellation.run(call)

    def close(self) -> None:
        self._cancellation.cancel()
        with self._in_use:
            self._stack.close()


@contextlib.asynccontextmanager
async def block() -> AsyncIterator[Block]:
    """Yields a Block, and closes it in a thread. Only a block that ends without an error waits for that."""
    opened = Block()
    try:
        yield opened
    finally:
        closing = _start(opened.close)
    await _in_thread(closing.join)


async def _in_thread(call: Callable[[], _T]) -> _T:
    # Each call has a limiter of its own, as anyio's shared one admits only 40.
    return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


def _start(clean_up: Callable[[], None]) -> threading.Thread:
    """Starts a clean-up in a plain thread, as anyio would skip a call whose task is cancelled."""
    thread = threading.Thread(target=clean_up, name="omni-sm-close", daemon=True)
    thread.start()
    return thread
