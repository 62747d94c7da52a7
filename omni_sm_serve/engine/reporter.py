"""Runs inside the engine on behalf of a gateway in another process.

It reports the model's profile, has the workers load adapters, notes each request's id for the log, and cancels a render
whose caller has left.
"""

import asyncio
import contextlib
from dataclasses import asdict

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_sm_serve.concurrency import Interruptible
from omni_sm_serve.engine_info import PROFILE_PATH, EngineProfile, read_profile
from omni_sm_serve.errors import CallerLeftError
from omni_sm_serve.plugin_api import ID_HEADER, PLACE_PATH, place_in_workers, plain_id, request_id
from omni_sm_serve.protocol.routes import ROUTES

_PATHS_IGNORING_DISCONNECT = frozenset(route.path for route in ROUTES if not route.cancels)


class ProfileReporter:
    """Runs as the engine's middleware, and gives a separate gateway what the engine's own API does not.

    vllm serve MODEL --omni --middleware omni_sm_serve.engine.reporter.ProfileReporter
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        # It is never reset, so that a job's task and the server's report of an exception have it too.
        request_id.set(plain_id(dict(scope.get("headers", ())).get(ID_HEADER, b"").decode("latin-1")))
        if scope["type"] == "lifespan":  # as a route of the engine's, it lies behind the API key
            scope["app"].router.add_route(PLACE_PATH, _place, methods=["POST"], include_in_schema=False)
        elif scope["type"] == "http" and scope["path"] == PROFILE_PATH:
            app = JSONResponse(asdict(await read_profile(scope["app"].state) or EngineProfile()))
        elif scope["type"] == "http" and scope["path"] in _PATHS_IGNORING_DISCONNECT:
            return await _CancelOnDisconnect(receive).run(app, scope, send)
        return await app(scope, receive, send)


class _CancelOnDisconnect(Interruptible):
    """Cancels a handler that would not notice that its caller has left. That aborts its render."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, app: ASGIApp, scope: Scope, send: Send) -> None:
        async def sending(message: Message) -> None:
            self._stop_watching()  # the end of a reply looks like a disconnect
            await send(message)

        try:
            with contextlib.suppress(CallerLeftError), self:
                await app(scope, self._receiving, sending)
        finally:
            self._stop_watching()

    async def _receiving(self) -> Message:
        # A handler that reads on after the body watches for itself, in a task that our cancelling would leave behind.
        self._stop_watching()
        message = await self._receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            self._watcher = self.watch(self._receive)
        return message

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()


async def _place(request: Request) -> JSONResponse:
    path, adapter_id = msgspec.json.decode(await request.body(), type=tuple[str, int])
    return JSONResponse(asdict(await place_in_workers(request.app.state, path, adapter_id)))
