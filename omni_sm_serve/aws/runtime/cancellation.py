"""Lets one thread stop a blocking call in another, which is how a cancelled task's call is ended."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from omni_sm_serve.errors import InvocationError

_T = TypeVar("_T")


class Cancellation:
    """Stops the calls that it runs, wherever they wait inside `on_cancel` or `sleep`."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._lock = threading.Lock()
        self._stops: list[Callable[[], object]] = []

    def run(self, call: Callable[[], _T]) -> _T:
        if self.is_cancelled:
            raise cancelled_error()
        token = _CURRENT.set(self)
        try:
            return call()
        finally:
            _CURRENT.reset(token)

    def cancel(self) -> None:
        """Stops the calls. It may block, as closing a socket waits for the other side."""
        with self._lock:
            self.is_cancelled = True
            while self._stops:
                self._stops.pop()()

    @contextlib.contextmanager
    def stopping(self, stop: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._stops.append(stop)
        if self.is_cancelled:
            self.cancel()
        try:
            yield
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._stops.remove(stop)


_CURRENT: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def on_cancel(stop: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Has `stop` called, from any thread, if the current call is cancelled before the block ends."""
    cancellation = _CURRENT.get()
    return cancellation.stopping(stop) if cancellation else contextlib.nullcontext()


def sleep(seconds: float) -> None:
    """Sleeps, and raises as soon as the current call is cancelled."""
    cancelled = threading.Event()
    with on_cancel(cancelled.set):
        if cancelled.wait(seconds):
            raise cancelled_error()


def cancelled_error() -> InvocationError:
    return InvocationError("The call was cancelled.")
