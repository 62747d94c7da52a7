"""Runs inside the engine, to tell a gateway in another process what the model is, and to place its adapters."""

from dataclasses import asdict

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_sm_serve.fusing import PLACE_PATH, place_in_workers
from omni_sm_serve.profile import PROFILE_PATH, EngineProfile, read_profile


class ProfileReporter:
    """vllm serve MODEL --omni --middleware omni_sm_serve.engine.reporter.ProfileReporter"""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "lifespan":  # as a route of the engine's, it lies behind the API key
            scope["app"].router.add_route(PLACE_PATH, _place, methods=["POST"], include_in_schema=False)
        elif scope["type"] == "http" and scope["path"] == PROFILE_PATH:
            app = JSONResponse(asdict(await read_profile(scope["app"].state) or EngineProfile()))
        await app(scope, receive, send)


async def _place(request: Request) -> JSONResponse:
    path, adapter_id = msgspec.json.decode(await request.body(), type=tuple[str, int])
    return JSONResponse(asdict(await place_in_workers(request.app.state, path, adapter_id)))
