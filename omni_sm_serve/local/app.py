"""Serves SageMaker's four Invoke operations as one ASGI app. Every endpoint name leads to the same container."""

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from omni_sm_serve.errors import quoted
from omni_sm_serve.local.api_errors import ApiError, UnknownOperationException
from omni_sm_serve.local.asynchronous import AsyncQueue
from omni_sm_serve.local.bidirectional import Bidirectional
from omni_sm_serve.local.container import ModelContainer
from omni_sm_serve.local.limits import Limits
from omni_sm_serve.local.realtime import Realtime


def create_app(container_url: str, limits: Limits, async_output: str | None = None) -> Starlette:
    container = ModelContainer(container_url)
    realtime = Realtime(container, limits)
    endpoint, post = "/endpoints/{EndpointName}", ["POST"]
    routes = [
        Route(f"{endpoint}/invocations", realtime.invoke, methods=post),
        Route(f"{endpoint}/invocations-response-stream", realtime.invoke_with_response_stream, methods=post),
        Route(f"{endpoint}/async-invocations", AsyncQueue(container, async_output).invoke, methods=post),
        Route(f"{endpoint}/invocations-bidirectional-stream", Bidirectional(container, limits), methods=post),
    ]
    return Starlette(
        routes=routes, exception_handlers=dict.fromkeys((ApiError, ClientDisconnect, 404, 405), _error_response)
    )


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # nobody reads it
    message = f"{request.method} {quoted(request.url.path)} is not one of SageMaker's four Invoke operations."
    return UnknownOperationException(message).response()
