"""Wraps the engine's ASGI app in the gateway. These classes are the gateway's entry points."""

import asyncio
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.http import HttpApp
from omni_sm_serve.gateway.websocket.app import WebSocketApp
from omni_sm_serve.logs import configure_logging, output
from omni_sm_serve.settings import Settings

_LAST_LINES_SECONDS = 0.2


class Gateway:
    """Serves SageMaker's contract in front of `app`, which is the engine or a relay to it."""

    def __init__(
        self, app: ASGIApp, settings: Settings, busy: Callable[[], bool] | None = None, scratch: str | None = None
    ) -> None:
        """`busy` reports whether the engine's process is working, which tells a slow engine from a frozen one.

        The gateway's own files go into a new folder in `scratch`, or else in the temporary directory.
        """
        self._app = app
        folder = tempfile.mkdtemp(prefix="omni-sm-gateway-", dir=scratch)
        self._remove_folder = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._core = Core(app, settings, busy, Path(folder))
        self._apps: dict[str, ASGIApp] = {"http": HttpApp(self._core), "websocket": WebSocketApp(self._core)}
        self._health = self._core.health
        self._started = False
        self._upkeep: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        if not self._started:  # not every server sends lifespan events
            self._start(scope)
        return await self._apps.get(scope["type"], self._app)(scope, receive, send)

    def _start(self, scope: Scope) -> None:
        self._started = True
        self._core.engine.mount_in(scope.get("app"))
        self._health.start()
        self._upkeep = asyncio.create_task(self._core.run_upkeep())

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_event() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                self._health.stop()
                if self._upkeep:
                    self._upkeep.cancel()
                self._remove_folder()  # uvicorn ends by a signal, which runs no finalizer
            return message

        async def send_event(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._start(scope)
            elif message["type"] == "lifespan.shutdown.complete" and self._upkeep:
                await asyncio.wait([self._upkeep], timeout=_LAST_LINES_SECONDS)  # it prints the last metrics
                output.wait(_LAST_LINES_SECONDS)
            await send(message)

        await self._app(scope, receive_event, send_event)


class SupervisedGateway(Gateway):
    """Adds to the gateway the callbacks and controls that the supervisor of the engine's process needs."""

    def on_failure(self, callback: Callable[[str], None]) -> None:
        self._health.on_failure = callback

    def on_ready(self, callback: Callable[[], None]) -> None:
        self._health.on_ready.append(callback)

    def skip_store_check(self) -> None:
        """Marks the store as checked, so that a brief outage does not waste the time that the model took to load."""
        self._core.store.is_checked = True

    def fail(self, cause: str) -> None:
        self._health.fail(cause)

    async def drain(self, seconds: float) -> None:
        """Refuses new work, and gives what is in the engine this long to finish."""
        self._health.drain()
        await self._core.in_flight.drain(seconds, self._health.refusal())

    async def wait_for_jobs(self, seconds: float) -> None:
        """Gives the jobs that `drain` or `fail` has ended this long to record that in the store."""
        await self._core.job_runner.wait_for_jobs(seconds)


class SageMakerMiddleware(Gateway):
    """Serves SageMaker's contract around the engine's own app, configured from the environment.

    vllm serve MODEL --omni --middleware omni_sm_serve.SageMakerMiddleware
    """

    def __init__(self, app: ASGIApp) -> None:
        configure_logging()
        super().__init__(app, Settings.from_env())
