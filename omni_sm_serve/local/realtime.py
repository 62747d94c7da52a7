"""Implements InvokeEndpoint and InvokeEndpointWithResponseStream."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from omni_sm_serve.local import eventstream, parameters
from omni_sm_serve.local.api_errors import ModelError, ModelStreamError
from omni_sm_serve.local.container import ModelContainer
from omni_sm_serve.local.limits import Limits


@dataclass(frozen=True)
class Realtime:
    """Serves the two operations whose caller waits for the container's reply."""

    container: ModelContainer
    limits: Limits

    async def invoke(self, request: Request) -> Response:
        headers, body = await self._read(request, parameters.REALTIME_REQUEST)
        replied, content = await self.container.invoke(headers, body, self.limits.timeout, self.limits.payload_bytes)
        return Response(content, headers=parameters.for_caller(parameters.REALTIME_REPLY, replied))

    async def invoke_with_response_stream(self, request: Request) -> Response:
        headers, body = await self._read(request, parameters.STREAM_REQUEST)
        deadline = asyncio.get_running_loop().time() + self.limits.stream_timeout
        reply = await self.container.open(headers, body, min(self.limits.timeout, self.limits.stream_timeout))
        try:
            replied = parameters.for_caller(parameters.STREAM_REPLY, reply.headers)
        except ModelError:
            await reply.aclose()
            raise
        events = self._events(reply, deadline)
        return StreamingResponse(events, 200, replied, eventstream.MEDIA_TYPE, BackgroundTask(reply.aclose))

    async def _read(self, request: Request, table: parameters.Table) -> tuple[dict[str, str], bytes]:
        body = await parameters.read_body(request, self.limits.payload_bytes)
        parameters.ENDPOINT.read(request.path_params)
        return parameters.for_container(table, request.headers), body

    async def _events(self, reply: httpx.Response, deadline: float) -> AsyncIterator[bytes]:
        chunks = reply.aiter_raw()
        try:
            while True:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                yield eventstream.payload_part(chunk)
        except TimeoutError:
            message = f"The container did not finish its reply in {self.limits.stream_timeout:g} s."
            yield ModelStreamError("ModelInvocationTimeExceeded", message).event()
        except httpx.TransportError:
            yield ModelStreamError("StreamBroken", "The container closed the connection in mid-reply.").event()
