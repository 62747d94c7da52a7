"""Runs blocking work in bounded thread pools, and lets one task interrupt another.

Large bodies, files and S3 are kept off the event loop, so that /ping is answered meanwhile.
"""

import asyncio
import copy
import functools
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from starlette.types import Receive

from omni_sm_serve.errors import CallerLeftError
from omni_sm_serve.protocol.limits import KIB, S3_TRANSFERS

P = ParamSpec("P")
T = TypeVar("T")

SMALL = 32 * KIB


class _Threads:
    """Runs calls in a bounded pool. The standard library's would block the exit while one of its calls is stalled."""

    def __init__(self, most: int, name: str) -> None:
        self._name = name
        self._unstarted = threading.Semaphore(most)
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs the function in a thread. If this is cancelled before the call has begun, it never runs."""
        outcome: Future[T] = Future()
        self._jobs.put((outcome, functools.partial(function, *args, **kwargs)))
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            del outcome  # with an error in it, it would form a cycle that holds the arguments

    def _work(self) -> None:
        while True:
            _run_call(*self._jobs.get())


def _run_call(outcome: Future[T], call: Callable[[], T]) -> None:
    if not outcome.set_running_or_notify_cancel():
        return
    try:
        outcome.set_result(call())
    except BaseException as error:
        outcome.set_exception(error)
        del outcome  # the error's traceback holds this frame


# One thread: more would gain nothing under the GIL, and each would make the loop wait longer for it.
_on_body = _Threads(1, "omni-sm-body").run
# Each kind of work has its own pool, so that a stalled mount or bucket holds up only the requests that need it.
on_disk = _Threads(4, "omni-sm-disk").run
# Pillow and FFmpeg let go of the GIL. Large files have their own threads, so that small ones pass them.
on_media = _Threads(2, "omni-sm-media").run
on_large_media = _Threads(2, "omni-sm-large").run  # each may hold a decoded image of the largest size
on_results = _Threads(4, "omni-sm-results").run
on_s3 = _Threads(S3_TRANSFERS, "omni-sm-s3").run
on_store = _Threads(S3_TRANSFERS, "omni-sm-store").run
on_hooks = _Threads(8, "omni-sm-hooks").run
# Downloads of adapters have their own, so that they do not delay the checks of those that are cached.
on_adapter_checks = _Threads(S3_TRANSFERS // 2, "omni-sm-checks").run
on_adapter_fetches = _Threads(S3_TRANSFERS // 2, "omni-sm-fetches").run
on_heartbeat = _Threads(4, "omni-sm-beat").run


async def offload(size: int, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs the function inline if `size` bytes are few, and otherwise in the thread for large bodies."""
    if size <= SMALL:
        return function(*args, **kwargs)
    return await _on_body(function, *args, **kwargs)


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the coroutines concurrently. The first error cancels the others, and is raised without a group."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


class Interruptible:
    """Lets another task or a callback raise an error inside a `with` block, by calling `interrupt(error)`."""

    _task: asyncio.Task[object] | None = None
    _error: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        if self._task and self._error is None:
            self._error = error
            self._task.cancel()

    def watch(self, receive: Receive) -> asyncio.Task[None]:
        """Starts a task that interrupts the block if the caller disconnects. The body must have been read."""
        return asyncio.create_task(self._wait_for_disconnect(receive))

    async def _wait_for_disconnect(self, receive: Receive) -> None:
        await receive()
        self.interrupt(CallerLeftError())

    def check(self) -> None:
        """Raises the error of a pending interrupt now, without waiting for the next `await`."""
        if self._error:
            raise copy.copy(self._error)

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        task, self._task = self._task, None
        # If someone else has cancelled the task as well, that cancellation goes on.
        if task and self._error and task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise copy.copy(self._error) from None  # a copy, so that no traceback is kept
