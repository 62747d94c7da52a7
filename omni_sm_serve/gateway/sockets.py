"""The WebSocket door. SageMaker passes a close reason on to the caller, so every refusal is a close with a reason."""

import asyncio
import contextlib
import re
import time
from typing import Any

import msgspec
from starlette.types import Message, Receive, Scope, Send

from omni_sm_serve.errors import BadRequestError, ForbiddenError, RequestError, TooLargeError, quoted
from omni_sm_serve.gateway.access_log import log_call
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.queue.work import Work
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.request.offload import offload
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import jsoncodec, limits
from omni_sm_serve.protocol.routes import SOCKETS, WS_ALLOWED_PATHS, Route
from omni_sm_serve.protocol.values import Fields

_DEFAULT_PATH = "/invocations-bidirectional-stream"
_REASON_BYTES = 123  # the protocol's limit
# The engine's last word on a piece of work.
_CONCLUSION = re.compile(r'"type"\s*:\s*"(session\.done|response\.done|error)"')


class SocketDoor:
    def __init__(self, core: Core) -> None:
        self._core = core
        known = {route.path: route for route in SOCKETS}
        allowed = core.settings.ws_allowed_paths
        self._routes = {
            path: known.get(path, Route(path)) for path in (WS_ALLOWED_PATHS if allowed is None else allowed)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        core, started = self._core, time.monotonic()
        call = Call.from_scope(scope)
        session = _Session(core, call, receive, send)
        await receive()  # websocket.connect
        core.metrics.open_sockets += 1
        try:
            await self._check(call)
            with core.workload.begin() as session.work:
                call.sent_at = time.monotonic()
                await core.inner.app(call.scope_from(scope), session.receive, session.send)
        except RequestError as error:
            await session.fail(error)
        except Exception:
            log.exception("Unexpected error on %s.", call.route.path)
        finally:
            core.metrics.open_sockets -= 1
            await session.finish()
            code = session.code or 1006
            core.metrics.socket_closes[call.route.path, str(code) if code < 1016 else "other"] += 1
            log_call(call, code, started, session.sent_bytes, session.error)

    async def _check(self, call: Call) -> None:
        core = self._core
        core.inner.keys.check(call.headers)
        if call.path not in self._routes:
            if call.path == _DEFAULT_PATH:
                raise ForbiddenError(
                    "No default socket. Set ModelInvocationPath, for example to v1/audio/speech/stream."
                )
            raise ForbiddenError(f"{quoted(call.path, 40)} is not an allowed socket path (OMNI_SM_WS_ALLOWED_PATHS).")
        call.route = self._routes[call.path]
        call.read_attributes()
        await core.admit_caller()
        await core.pipeline.screen(call, {}, 0)


class _Session:
    """The `receive` and `send` that the engine gets."""

    work: Work

    def __init__(self, core: Core, call: Call, receive: Receive, send: Send) -> None:
        self._core = core
        self._call = call
        self._receive = receive
        self._send = send
        self._greeted = False
        self._accepted = False
        self._reading: asyncio.Task[Message] | None = None
        self._conclusion: Fields = {}
        self.code: int | None = None
        self.error: str | None = None
        self.sent_bytes = 0

    async def receive(self) -> Message:
        if not self._greeted:
            self._greeted = True
            return {"type": "websocket.connect"}
        # The engine polls with a time-out. That must not drop a message that is being checked.
        self._reading = self._reading or asyncio.create_task(self._read())
        message = await asyncio.shield(self._reading)
        self._reading = None
        return message

    async def _read(self) -> Message:
        if self.code is None:
            message = await self._receive()
            if message["type"] == "websocket.disconnect":
                self.code = self.code or message.get("code", 1005)
                return message
            self.work.running = True
            try:
                return await self._screen(message)
            except RequestError as error:
                # A reason holds few characters, so the whole message goes first, as the engine's own errors do.
                text = msgspec.json.encode({"type": "error", "message": str(error)[:1000]}).decode()
                await self._transmit({"type": "websocket.send", "text": text})
                await self.fail(error)
        return {"type": "websocket.disconnect", "code": self.code}

    async def _screen(self, message: Message) -> Message:
        core, call = self._core, self._call
        text = message.get("text")
        data = text.encode() if text is not None else message.get("bytes") or b""
        call.received_bytes += len(data)
        if len(data) > limits.SOCKET_MESSAGE_BYTES:
            raise TooLargeError(f"A message is over the limit of {limits.SOCKET_MESSAGE_BYTES // limits.MIB} MiB.")
        if call.route.any_body or not (jsoncodec.looks_like_object(data) or data[:4096].isspace()):
            return message
        try:
            fields = await offload(len(data), jsoncodec.decode, data, "The message")
        except BadRequestError:
            if text is None:
                return message  # audio that happens to begin with a brace
            raise  # a more lenient parser in the engine would read what no guard has seen
        if not isinstance(fields, dict):
            return message
        chosen = call.choice
        await core.pipeline.screen(call, fields, len(data))
        if call.choice and fields.get("type") == "session.start":
            if proof := core.warmup.proof(call.choice.adapter, call.route):
                with core.backlog.waiting(len(data)):
                    await asyncio.shield(proof)
            call.choice.write(fields)
        elif call.choice and call.choice != chosen and not core.selector.is_default(call.choice):
            raise BadRequestError("An adapter can be chosen only in session.start.")
        else:
            call.choice = chosen
        return {"type": "websocket.receive", "text": b"".join(jsoncodec.encode(fields)).decode()}

    async def send(self, message: Message) -> None:
        if message["type"] == "websocket.close":
            return await self._close(message.get("code", 1000), message.get("reason") or "")
        if message["type"] == "websocket.accept":
            self._accepted = True
        else:
            text = message.get("text")
            self.sent_bytes += len(text or message.get("bytes") or b"")
            self._conclusion = _conclusion_in(text)
            self.work.running = self.work.running and not self._conclusion
        return await self._transmit(message)

    async def fail(self, error: RequestError) -> None:
        self.error = self.error or str(error)
        if self._core.health.phase == "draining":
            code = 1001
        else:
            code = {413: 1009, 429: 1013, 503: 1013}.get(error.status, 1011 if error.status >= 500 else 1008)
        await self._close(code, str(error))

    async def finish(self) -> None:
        """The engine often leaves without a close frame, after success too."""
        if self._reading:
            self._reading.cancel()
        if self._conclusion.get("type") == "session.done":
            await self._close(1000, "")
        else:
            await self._close(1011, str(self._conclusion.get("message") or "The engine dropped the socket."))

    async def _close(self, code: int, reason: str) -> None:
        if self.code is not None:
            return
        self.code = code
        reason = reason.encode(errors="replace")[:_REASON_BYTES].decode(errors="ignore")
        with contextlib.suppress(OSError, RuntimeError):  # how servers say that the caller has gone
            if not self._accepted:
                await self._send({"type": "websocket.accept"})
            await self._send({"type": "websocket.close", "code": code, "reason": reason})

    async def _transmit(self, message: Message) -> None:
        if self.code is None:
            with contextlib.suppress(OSError):  # the disconnect is about to arrive through `receive`
                await self._send(message)


def _conclusion_in(text: str | None) -> Fields:
    if not text or len(text) > 64 * limits.KIB or not _CONCLUSION.search(text):
        return {}
    try:
        event: dict[str, Any] = msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError:
        return {}
    return event if event.get("type") in ("session.done", "response.done", "error") else {}
