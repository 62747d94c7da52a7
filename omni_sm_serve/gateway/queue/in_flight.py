"""Tracks the requests, jobs and sockets in progress, and interrupts them at a deadline, a shutdown or a lost engine."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

from starlette.types import Receive

from omni_sm_serve.concurrency import Interruptible
from omni_sm_serve.errors import DeadlineError, RequestError, UploadTimeoutError
from omni_sm_serve.protocol import limits

T = TypeVar("T")


class Work(Interruptible):
    """Tracks one request, job or socket in progress. Use it in a `with` block, which `interrupt` ends with an error."""

    def __init__(self, active: set["Work"]) -> None:
        self._active = active
        self._began = asyncio.get_running_loop().time()
        self._timer: asyncio.TimerHandle | None = None
        self._watcher: asyncio.Task[None] | None = None
        # Whether it has reached the engine or the store, and so may finish during a shutdown.
        self.running = False
        # While the body arrives: when its next piece is due, by `time.monotonic`.
        self.upload_due: float | None = None
        self.at_end: list[Callable[[], None]] = []

    async def wait_for(self, result: Awaitable[T], receive: Receive) -> T:
        """Awaits `result`, and cancels it if the caller disconnects. Shield any work that has to continue."""
        # Most results are there without a wait, and a task for the watch would cost more than they do.
        soon = asyncio.get_running_loop().call_soon(self._begin_watch, receive)
        try:
            return await result
        finally:
            soon.cancel()
            if self._watcher:
                self._watcher.cancel()
                self._watcher = None

    def _begin_watch(self, receive: Receive) -> None:
        self._watcher = self.watch(receive)

    def lift_deadline(self) -> None:
        if self._timer:
            self._timer.cancel()

    def set_deadline(self, seconds: float, origin: str) -> None:
        """Ends the work with a 504 this long after it began. `origin` tells the caller where the limit comes from."""
        self.lift_deadline()
        self._timer = asyncio.get_running_loop().call_at(self._began + seconds, self._expire, seconds, origin)

    def _expire(self, seconds: float, origin: str) -> None:
        self.interrupt(
            DeadlineError(
                f"No result within {seconds:g} s ({origin}). Ask for less, or use SageMaker asynchronous inference, "
                "which allows up to an hour."
            )
        )

    def __enter__(self) -> Self:
        self._active.add(self)
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        self._active.discard(self)
        self.lift_deadline()
        for callback in self.at_end:
            callback()
        super().__exit__(*details)


class InFlight:
    """Holds all work in progress, and the tasks that outlive their requests."""

    def __init__(self) -> None:
        self._active: set[Work] = set()
        self._detached: set[asyncio.Task[Any]] = set()
        self._sweep: asyncio.TimerHandle | None = None

    def begin(self) -> Work:
        self._sweep_soon()
        return Work(self._active)

    def _sweep_soon(self) -> None:
        """Schedules the check for slow uploads. One timer serves all, as one each would cost more than most uploads."""
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(
                limits.UPLOAD_PAUSE_SECONDS / 15, self._end_slow_uploads
            )

    def _end_slow_uploads(self) -> None:
        self._sweep, now = None, time.monotonic()
        for work in self._active:
            if work.upload_due and work.upload_due < now:
                work.interrupt(
                    UploadTimeoutError(
                        f"The body paused for {limits.UPLOAD_PAUSE_SECONDS:g} s or came slower than "
                        f"{limits.UPLOAD_BYTES_PER_SECOND // limits.KIB} KiB/s."
                    )
                )
            self._sweep_soon()

    def detach(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts a task that continues after the request that began it has been answered."""
        task = asyncio.create_task(coroutine)
        self._detached.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._detached.discard(task)
        if not task.cancelled():
            task.exception()  # marks it as retrieved; anyone who awaits the task still gets it

    @property
    def busy(self) -> bool:
        return bool(self._detached) or any(work.running for work in self._active)

    def abort(self, error: RequestError) -> None:
        for work in self._active:
            work.interrupt(error)
        for task in self._detached:
            task.cancel()

    async def drain(self, seconds: float, error: RequestError) -> None:
        """Interrupts waiting work at once, and running work once it has had `seconds` to finish."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while self._active and loop.time() < deadline:
            for work in self._active:
                if not work.running:
                    work.interrupt(error)
            await asyncio.sleep(0.02)
        self.abort(error)
