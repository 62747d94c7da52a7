"""Runs inside the engine, to tell a gateway in another process what the model is."""

from dataclasses import asdict

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_sm_serve.profile import PROFILE_PATH, EngineProfile, read_profile


class ProfileReporter:
    """vllm serve MODEL --omni --middleware omni_sm_serve.engine.reporter.ProfileReporter"""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] == PROFILE_PATH:
            app = JSONResponse(asdict(read_profile(scope["app"].state) or EngineProfile()))
        await app(scope, receive, send)
