"""Implements InvokeEndpointWithBidirectionalStream: it bridges the caller's HTTP/2 stream to a WebSocket."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass

from botocore.eventstream import ParserError
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode

from omni_sm_serve.local import eventstream, parameters
from omni_sm_serve.local.api_errors import InputValidationError, ModelError, ModelStreamError
from omni_sm_serve.local.container import ModelContainer
from omni_sm_serve.local.frames import PayloadPart, read_parts, receive_parts, send_parts
from omni_sm_serve.local.limits import MISSED_PONGS, PING_SECONDS, Limits

_DEFAULT_PATH = "invocations-bidirectional-stream"


@dataclass(frozen=True)
class Bidirectional:
    """Serves InvokeEndpointWithBidirectionalStream, as an ASGI app."""

    container: ModelContainer
    limits: Limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with await self._connect(self._url(request)) as socket:
            headers = parameters.for_caller({}, {}) | {"Content-Type": eventstream.MEDIA_TYPE}
            raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            ending = await self._relay(request, socket, send)
            await send({"type": "http.response.body", "body": ending.event() if ending else b""})

    def _url(self, request: Request) -> str:
        if request.scope["http_version"] != "2":
            raise InputValidationError("A bidirectional stream needs HTTP/2. Use the https port that `local` printed.")
        parameters.ENDPOINT.read(request.path_params, InputValidationError)
        path = parameters.SOCKET_PATH.read(request.headers, InputValidationError) or _DEFAULT_PATH
        query = parameters.SOCKET_QUERY.read(request.headers, InputValidationError)
        return f"ws{self.container.url.removeprefix('http')}/{path}" + (f"?{query}" if query else "")

    async def _connect(self, url: str) -> ClientConnection:
        try:
            return await connect(
                url,
                additional_headers={"X-Amzn-SageMaker-Request-Id": str(uuid.uuid4())},
                user_agent_header=None,
                compression=None,
                proxy=None,
                max_size=None,
                open_timeout=self.limits.timeout,
                ping_interval=PING_SECONDS,
                ping_timeout=PING_SECONDS * MISSED_PONGS,
            )
        except InvalidStatus as error:
            # The body of the refusal is dropped on purpose: SageMaker loses it too.
            raise ModelError("The container refused the WebSocket handshake.", error.response.status_code) from None
        except (OSError, WebSocketException) as error:
            raise ModelError(f"No WebSocket could be opened to {self.container.url}: {error!r}") from None

    async def _relay(self, request: Request, socket: ClientConnection, send: Send) -> ModelStreamError | None:
        """Returns the error that the stream ends with, if any."""
        inbound = _Inbound(request)
        try:
            async with asyncio.timeout(self.limits.bidi_timeout), asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(inbound.forward(socket))
                ending = await _to_caller(socket, send)
                sending.cancel()
        except TimeoutError:
            message = f"The stream reached its limit of {self.limits.bidi_timeout:g} s."
            return ModelStreamError("ModelInvocationTimeExceeded", message)
        return inbound.fault or ending


@dataclass
class _Inbound:
    """Forwards the caller's frames. Bad input closes the socket and sets `fault`, so the container is not blamed."""

    request: Request
    fault: ModelStreamError | None = None

    async def forward(self, socket: ClientConnection) -> None:
        try:
            await send_parts(socket, self._parts())
        except (ClientDisconnect, ConnectionClosed, ParserError):
            await socket.close(CloseCode.GOING_AWAY)
        else:
            await socket.close()

    async def _parts(self) -> AsyncIterator[PayloadPart]:
        try:
            async for part in read_parts(self.request.stream()):
                yield part
        except ParserError as error:
            self.fault = ModelStreamError("InputValidationError", f"The input stream is malformed: {error}")
            raise


async def _to_caller(socket: ClientConnection, send: Send) -> ModelStreamError | None:
    with contextlib.suppress(ConnectionClosed):
        async for part in receive_parts(socket):
            await send({"type": "http.response.body", "body": part.event(), "more_body": True})
    await socket.wait_closed()
    if socket.close_code == CloseCode.NORMAL_CLOSURE:
        return None
    return ModelStreamError(str(socket.close_code), socket.close_reason or "The container closed the WebSocket.")
