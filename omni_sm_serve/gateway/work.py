"""The requests and sockets in progress, and how each is ended from outside: deadline, shutdown, a lost engine."""

import asyncio
from collections.abc import Coroutine
from types import TracebackType
from typing import Any, Self, TypeVar

from starlette.types import Receive

from omni_sm_serve.errors import CallerLeftError, DeadlineError, RequestError

T = TypeVar("T")


class Work:
    """A block of code that can be made to raise a RequestError."""

    def __init__(self, active: set["Work"], deadline: float | None) -> None:
        self._active = active
        self._deadline = deadline
        self._scope = asyncio.timeout(deadline)
        self._error: RequestError | None = None
        # In the engine, and so allowed to finish during a shutdown.
        self.running = False

    def interrupt(self, error: RequestError) -> None:
        if self._error is None and not self._scope.expired():
            self._error = error
            self._scope.reschedule(0)

    def lift_deadline(self) -> None:
        if self._deadline and self in self._active and self._error is None and not self._scope.expired():
            self._scope.reschedule(None)

    def check(self) -> None:
        """Raises now what is already on its way."""
        when = self._scope.when()
        if when is not None and when <= asyncio.get_running_loop().time():
            raise self._reason()

    def _reason(self) -> RequestError:
        return self._error or DeadlineError(
            f"No result within {self._deadline:g} s (OMNI_SM_REQUEST_TIMEOUT). Ask for less, or use SageMaker "
            "asynchronous inference, which allows up to an hour."
        )

    async def __aenter__(self) -> Self:
        await self._scope.__aenter__()
        self._active.add(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._active.discard(self)
        try:
            await self._scope.__aexit__(kind, error, traceback)
        except TimeoutError:
            raise self._reason() from None


class Workload:
    def __init__(self) -> None:
        self._active: set[Work] = set()
        self._detached: set[asyncio.Task[Any]] = set()

    def begin(self, deadline: float | None = None) -> Work:
        return Work(self._active, deadline)

    def detach(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs something that goes on when the request that began it has been answered."""
        task = asyncio.create_task(coroutine)
        self._detached.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._detached.discard(task)
        if not task.cancelled():
            task.exception()  # whoever still waits for it gets it too

    @property
    def busy(self) -> bool:
        return bool(self._detached) or any(work.running for work in self._active)

    def abort(self, error: RequestError) -> None:
        for work in self._active:
            work.interrupt(error)
        for task in self._detached:
            task.get_loop().call_soon(task.cancel)  # after the interrupts, so that those give the reason

    async def drain(self, seconds: float, error: RequestError) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while self._active and loop.time() < deadline:
            for work in self._active:
                if not work.running:
                    work.interrupt(error)
            await asyncio.sleep(0.02)
        self.abort(error)


async def unless_caller_leaves(future: asyncio.Future[T], receive: Receive) -> T:
    """Waits for the future without ever cancelling it. The request's body must have been read."""
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait((future, leaving), return_when=asyncio.FIRST_COMPLETED)
        if leaving.done():
            raise CallerLeftError
    finally:
        leaving.cancel()
    return future.result()
