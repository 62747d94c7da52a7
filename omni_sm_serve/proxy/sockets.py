"""Relays a caller's WebSocket to the target's bidirectional stream."""

import asyncio
import contextlib

from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode

from omni_sm_serve.aws import AsyncClient, AsyncSocket
from omni_sm_serve.errors import InvocationError, OmniError
from omni_sm_serve.proxy import translation

_REASON_BYTES = 123  # the protocol's limit


async def relay(caller: WebSocket, client: AsyncClient) -> None:
    """Passes frames both ways until either side closes, and then closes the other with the same code and reason."""
    async with client.connect(translation.route_of(caller.scope), paced=True) as target:
        with contextlib.suppress(WebSocketDisconnect, OSError):  # the caller has left
            await caller.accept()
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(_to_caller(target, caller))
                code, reason = await _to_target(caller, target)
                answering.cancel()
            await target.close(code if _can_be_sent(code) else CloseCode.GOING_AWAY, reason)


async def deny(caller: WebSocket, error: OmniError) -> None:
    """Answers the handshake as an HTTP call with that error would be answered."""
    response = translation.error_response(error)
    del response.headers["content-length"]  # uvicorn adds it, and earlier ones would send both
    with contextlib.suppress(OSError):
        await caller.send_denial_response(response)


async def refuse(caller: WebSocket, reason: str) -> None:
    """Opens the socket and closes it, as clients show the reason for a close but not the body of a denial."""
    with contextlib.suppress(WebSocketDisconnect, OSError):
        await caller.accept()
        await caller.close(CloseCode.POLICY_VIOLATION, reason)


async def _to_target(caller: WebSocket, target: AsyncSocket) -> tuple[int, str]:
    """Returns the code and reason of the close. One that `_to_caller` sends ends this too."""
    while (message := await caller.receive())["type"] == "websocket.receive":
        await target.send(message["bytes"] if message.get("text") is None else message["text"])
    return message["code"], message.get("reason") or ""


async def _to_caller(target: AsyncSocket, caller: WebSocket) -> None:
    with contextlib.suppress(WebSocketDisconnect):
        try:
            while (frame := await target.receive()) is not None:
                await (caller.send_text(frame) if isinstance(frame, str) else caller.send_bytes(frame))
            code, reason = int(CloseCode.NORMAL_CLOSURE), target.close_reason
        except InvocationError as error:
            if error.status and _can_be_sent(error.status):
                code, reason = error.status, target.close_reason
            else:
                code, reason = CloseCode.INTERNAL_ERROR, str(error)
        await caller.close(code, reason.encode()[:_REASON_BYTES].decode(errors="ignore"))


def _can_be_sent(code: int) -> bool:
    """Returns whether a close frame may carry the code. Others, such as 1006, only describe how a socket ended."""
    return code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000
