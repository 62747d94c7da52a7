"""Relays a WebSocket to the engine. Frames, close codes and reasons pass both ways unchanged."""

import asyncio
import contextlib

from starlette.types import Receive, Scope, Send
from websockets import Subprotocol
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.frames import EXTERNAL_CLOSE_CODES

from omni_sm_serve.engine.headers import end_to_end, target_of
from omni_sm_serve.errors import BadGatewayError


async def relay_socket(base: str, scope: Scope, receive: Receive, send: Send) -> None:
    await receive()  # websocket.connect
    headers = [
        (name.decode(), value.decode())
        for name, value in end_to_end(scope["headers"])
        if value.isascii() and not name.startswith(b"sec-websocket-")
    ]
    try:
        engine = await connect(
            base.replace("http", "ws", 1) + target_of(scope),
            additional_headers=headers,
            subprotocols=[Subprotocol(name) for name in scope.get("subprotocols", ())] or None,
            user_agent_header=None,
            proxy=None,
            compression=None,
            max_size=None,
            max_queue=4,
            ping_interval=None,  # a render can keep the engine from answering; its health is watched elsewhere
            open_timeout=60,
            close_timeout=1,
        )
    except (OSError, WebSocketException) as error:
        raise BadGatewayError(f"The engine did not open the socket: {error}") from error
    upward = asyncio.create_task(_to_engine(engine, receive))
    try:
        await send({"type": "websocket.accept", "subprotocol": engine.subprotocol})
        await _to_caller(engine, send)
    finally:
        upward.cancel()
        engine.transport.abort()
    if upward.done() and not upward.cancelled():
        upward.result()


async def _to_engine(engine: ClientConnection, receive: Receive) -> None:
    code, reason = 1011, ""
    try:
        with contextlib.suppress(ConnectionClosed):
            while (message := await receive())["type"] == "websocket.receive":
                await engine.send(message["text"] if message.get("text") is not None else message["bytes"])
                del message  # or an idle socket would hold its last one
            code, reason = _sendable(message.get("code", 1005)), message.get("reason") or ""
    finally:
        await engine.close(code, reason)


async def _to_caller(engine: ClientConnection, send: Send) -> None:
    """Forwards the engine's frames. If the engine leaves without a close frame, this sends none either."""
    try:
        while True:
            data = await engine.recv()
            await send({"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data})
            del data
    except ConnectionClosed as closed:
        if closed.rcvd:
            await send({"type": "websocket.close", "code": _sendable(closed.rcvd.code), "reason": closed.rcvd.reason})


def _sendable(code: int) -> int:
    """Returns a close code that a frame may carry. Some codes only report that there was none."""
    return code if code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000 else 1000 if code == 1005 else 1001
