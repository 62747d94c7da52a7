"""Accepts or refuses WebSockets. Every refusal is a close with a reason, as SageMaker passes that on to the caller."""

import time

from starlette.types import Receive, Scope, Send

from omni_sm_serve.errors import ForbiddenError, RequestError, quoted
from omni_sm_serve.gateway.access_log import LogEntry, is_our_failure
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.websocket.caller import CallerSocket
from omni_sm_serve.gateway.websocket.session import Session
from omni_sm_serve.gateway.websocket.speech import SpeechSession
from omni_sm_serve.logs import log
from omni_sm_serve.protocol.routes import SOCKETS, SPEECH_SOCKET, WS_ALLOWED_PATHS, Route

_DEFAULT_PATH = "/invocations-bidirectional-stream"
_ABNORMAL_CLOSE = 1006
_LAST_STANDARD_CODE = 1015


class WebSocketApp:
    def __init__(self, core: Core) -> None:
        self._core = core
        known = {route.path: route for route in SOCKETS}
        allowed = core.settings.ws_allowed_paths
        paths = WS_ALLOWED_PATHS if allowed is None else allowed
        self._routes = {path: known.get(path, Route(path)) for path in paths}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        core, entry = self._core, LogEntry(Call.from_scope(scope))
        caller = CallerSocket(receive, send, core.health)
        await receive()  # websocket.connect
        core.metrics.open_sockets += 1
        try:
            core.engine.keys.check(entry.call.headers)
            entry.call = entry.call.with_route(self._route_at(entry.call.path))
            entry.call = entry.call.with_attributes().with_tenant_of_query()
            await self._converse(entry, scope, caller)
        except RequestError as error:
            await caller.fail(error)
        except Exception:
            log.exception("Unexpected error on %s.", entry.call.route.path)
        finally:
            core.metrics.open_sockets -= 1
            await caller.finish()
            self._record(entry, caller)

    def _route_at(self, path: str) -> Route:
        if route := self._routes.get(path):
            return route
        if path == _DEFAULT_PATH:
            raise ForbiddenError("No default socket. Set ModelInvocationPath, for example to v1/audio/speech/stream.")
        raise ForbiddenError(f"{quoted(path, 40)} is not an allowed socket path (OMNI_SM_WS_ALLOWED_PATHS).")

    async def _converse(self, entry: LogEntry, scope: Scope, caller: CallerSocket) -> None:
        entry.identify_call()
        core, call = self._core, entry.call
        core.check_tenant(call)
        if call.route is not SPEECH_SOCKET:
            core.hooks.check_stream()
        await core.check_ready()
        with core.in_flight.begin() as work, core.cloudwatch.open_work:
            entry.work = work
            # The handshake is checked like an empty message, as its headers may select an adapter.
            entry.selected = (await core.pipeline.check_message(call, {}, ByteReservation(core.budget), entry)).selected
            entry.sent_at = time.monotonic()
            if call.route is SPEECH_SOCKET:
                await SpeechSession(core, entry, scope, caller, work).run()
                return
            with Session(core, entry, caller, work) as session:
                await core.engine.app(core.engine.scope_for(call, scope, call.headers), session.receive, session.send)

    def _record(self, entry: LogEntry, caller: CallerSocket) -> None:
        code = caller.code or _ABNORMAL_CLOSE
        label = str(code) if code <= _LAST_STANDARD_CODE else "other"
        self._core.metrics.socket_closes[entry.call.route.path, label] += 1
        self._core.cloudwatch.add_ending(has_failed=is_our_failure(code) or caller.has_seen_failure)
        entry.write(code, caller.sent_bytes, caller.error)
