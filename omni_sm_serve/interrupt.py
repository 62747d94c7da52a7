"""Ending a block of async code from outside. It costs a request less than `asyncio.timeout` would."""

import asyncio
import copy
from types import TracebackType
from typing import Self

from starlette.types import Receive

from omni_sm_serve.errors import CallerLeftError


class Interruptible:
    """`with` block in which `interrupt(error)`, called from another task or a callback, raises that error."""

    _task: asyncio.Task[object] | None = None
    _error: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        if self._task and self._error is None:
            self._error = error
            self._task.cancel()

    def watch(self, receive: Receive) -> asyncio.Task[None]:
        """Until the task is cancelled, a caller who leaves ends the block. The body must have been read."""
        return asyncio.create_task(self._wait_for_disconnect(receive))

    async def _wait_for_disconnect(self, receive: Receive) -> None:
        await receive()
        self.interrupt(CallerLeftError())

    def check(self) -> None:
        """Raises now what is already on its way."""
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
