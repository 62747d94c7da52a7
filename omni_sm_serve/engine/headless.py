"""Stands in for the HTTP server that a `--headless` stage does not have."""

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from omni_sm_serve.engine.relay import Relay
from omni_sm_serve.errors import BadGatewayError


class HeadlessStage(Relay):
    """Answers /health with 200 always, as `serve` itself watches the stage's process."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await super().__call__(scope, receive, send)
        if scope["type"] != "http" or scope["method"] != "GET":
            raise BadGatewayError("This container runs a headless stage. Send requests to its head.")
        return await Response(status_code=200 if scope["path"] == "/health" else 404)(scope, receive, send)
