"""The HTTP door: /ping, /invocations and the routes at their own paths."""

import asyncio
import contextlib
import time

import msgspec
from starlette.types import Receive, Scope, Send

from omni_sm_serve.errors import BadGatewayError, BadRequestError, CallerLeftError, RequestError
from omni_sm_serve.gateway import metrics
from omni_sm_serve.gateway.access_log import log_call
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.forward import forward
from omni_sm_serve.gateway.handlers import adapters
from omni_sm_serve.gateway.queue.work import Work
from omni_sm_serve.gateway.replies import Reply
from omni_sm_serve.gateway.request.body import parse_body
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.request.offload import offload
from omni_sm_serve.gateway.transfer import receive_body
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import routes
from omni_sm_serve.protocol.error_shape import error_body, read_engine_error

# What the engine's own /invocations says when it has no handler for a body, by kind of model.
_NO_HANDLER = ("openai_serving_completion", "Cannot find suitable handler")
_ENGINE_METRICS_SECONDS = 2.0
_JSON_REPLY_BYTES = 16 * 2**20


class HttpDoor:
    def __init__(self, core: Core) -> None:
        self._core = core

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        core, started = self._core, time.monotonic()
        call, reply = Call.from_scope(scope), Reply(send)
        try:
            await self._serve(call, scope, receive, reply)
        except RequestError as error:
            await reply.fail(error)
        except Exception:
            log.exception("Unexpected error on %s.", call.route.path)
            await reply.fail(RequestError("The gateway failed unexpectedly. Its log has the traceback."))
        finally:
            if not reply.finished:
                reply.abandon(CallerLeftError())
            if not call.route.probe:
                core.metrics.requests[call.route.path, reply.status].observe(time.monotonic() - started)
                log_call(call, reply.status, started, reply.sent_bytes, reply.error)

    async def _serve(self, call: Call, scope: Scope, receive: Receive, reply: Reply) -> None:
        core, settings = self._core, self._core.settings
        try:
            call.find_route(core.table, settings.default_route)
        finally:  # a caller without the key learns nothing, not even the routes
            if not call.route.probe and call.method != "OPTIONS":
                core.inner.keys.check(call.headers)
        if call.route is routes.PING:
            return await self._ping(reply)
        if call.route is routes.METRICS:
            return await self._metrics(reply)
        await core.admit_caller()
        with core.workload.begin(settings.request_timeout) as work:
            reply.on_stream.append(work.lift_deadline)  # a stream that has begun may run on
            if call.attributes.output:
                core.store.check_output(call.attributes.output, call.route)
            call.body += await receive_body(receive, call.headers.get(b"content-length"), settings.max_body_bytes, work)
            call.received_bytes = call.size
            if call.route in (routes.ADAPTERS, routes.ADAPTER) and call.method != "OPTIONS":
                return await self._adapters(call, receive, reply, work)
            if call.method == "POST":
                await core.pipeline.prepare(call)
            else:
                call.body = []  # InvokeEndpoint always sends one
            await self._answer(call, scope, receive, reply, work)
        return None

    async def _answer(self, call: Call, scope: Scope, receive: Receive, reply: Reply, work: Work) -> None:
        core, route, output = self._core, call.route, call.attributes.output
        new_job = route is routes.VIDEO_JOBS and call.method == "POST"
        if output or new_job or route is routes.MODELS:
            reply.hold(core.settings.max_body_bytes if output else _JSON_REPLY_BYTES)
        if new_job:
            async with core.jobs.reserve():
                await forward(core, call, scope, receive, reply, work)
        else:
            await forward(core, call, scope, receive, reply, work)
        body = reply.take_held()
        if new_job and body:
            core.jobs.note(body)
        if route is routes.VIDEO_JOB and call.method == "DELETE" and reply.status == 200:
            core.jobs.forget(call.path.rpartition("/")[2])
        if body is None:
            return
        if reply.status >= 400:
            body = self._reshape(call, reply.status, body)
        elif output:
            content_type = dict(reply.headers).get(b"content-type", b"").decode("latin-1")
            body = await core.store.put_result(output, content_type, body)
        elif route is routes.MODELS:
            body = adapters.list_models(body, core.selector)
        await reply.whole(reply.status, body)

    def _reshape(self, call: Call, status: int, body: bytes) -> bytes:
        message, kind, param = read_engine_error(status, body)
        profile = self._core.selector.profile
        no_handler = any(sign in message for sign in _NO_HANDLER) or (status == 500 and profile.kind == "diffusion")
        if call.route is routes.INVOCATIONS and (no_handler or status in (404, 415)):
            raise BadRequestError(
                "The request names no route, and the engine has no handler for this body. Add route= to the custom "
                f"attributes, as in route={profile.main_route or routes.IMAGES.path}, or set OMNI_SM_DEFAULT_ROUTE.",
                param="route",
            )
        return error_body(status, message, kind, param)

    async def _adapters(self, call: Call, receive: Receive, reply: Reply, work: Work) -> None:
        core = self._core
        if call.route is routes.ADAPTER:
            text = await adapters.unregister(call.path.rpartition("/")[2], core.selector, core.inner)
        else:
            fields = await offload(call.size, parse_body, b"".join(call.body), b"", call.route) or {}
            # It goes on if SageMaker gives up during a compilation, so that the next try finds it done.
            task = core.workload.detach(adapters.register(fields, call.query, core.selector, core.warmup, core.inner))
            text = await work.wait_for(asyncio.shield(task), receive)
        await reply.whole(200, text.encode(), b"text/plain; charset=utf-8")

    async def _ping(self, reply: Reply) -> None:
        await self._core.health.settle(0.05)
        phase, reason = self._core.health.verdict()
        if reason is None:
            await reply.whole(200, msgspec.json.encode({"phase": phase}))
        else:
            await reply.whole(503, error_body(503, f"{phase}: {reason}"))

    async def _metrics(self, reply: Reply) -> None:
        core, engine = self._core, b""
        with contextlib.suppress(BadGatewayError, TimeoutError):
            async with asyncio.timeout(_ENGINE_METRICS_SECONDS):
                response = await core.inner.get("/metrics")
            if response.status_code == 200 and response.headers.get("content-type", "").startswith("text/plain"):
                engine = response.content
        gauges = {
            "ready": core.health.verdict()[0] == "ready",
            "queue_depth": core.backlog.count,
            "queue_bytes": core.backlog.bytes,
            "admitted_requests": core.admission.policy.inside if core.admission else 0,
        }
        await reply.whole(200, core.metrics.render(gauges, core.health.restarts) + engine, metrics.CONTENT_TYPE)
