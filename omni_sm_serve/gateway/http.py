"""Serves HTTP: it answers /ping and /metrics, and routes every other request to its handler."""

import asyncio
import contextlib
import time

import msgspec
from starlette.types import Receive, Scope, Send

from omni_sm_serve import logs
from omni_sm_serve.errors import BadGatewayError, CallerLeftError, RequestError, UnexpectedError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import default, handler_table, transform
from omni_sm_serve.gateway.metrics import prometheus
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request import output_format
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.responder import Responder
from omni_sm_serve.protocol import limits, routes
from omni_sm_serve.protocol.cloudwatch import FIRST_AUDIO
from omni_sm_serve.protocol.error_shape import error_body

_ENGINE_METRICS_SECONDS = 2.0
# These do no work, or are SageMaker's own calls. Records are checked one by one.
_WITHOUT_TENANT = (
    *(routes.EXECUTION_PARAMETERS, routes.ADAPTERS, routes.ADAPTER),
    *(routes.MODELS, routes.MODEL, routes.OPENAPI, transform.RECORDS),
)


class HttpApp:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._handlers = handler_table(core, self._answer, for_tenants=False)
        self._tenants_handlers = handler_table(core, self._answer, for_tenants=True)
        # These are answered in every phase.
        self._monitors = {routes.PING: self._ping, routes.METRICS: self._metrics}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(Call.from_scope(scope), scope, receive, send)

    async def _answer(self, call: Call, scope: Scope, receive: Receive, send: Send) -> str | None:
        """Answers a request or a record. Returns the gateway's own error, if it gave one."""
        entry = LogEntry(call)
        responder = Responder(send, lambda: {} if entry.call.route.monitoring else entry.attributes())
        try:
            call = self._route(entry)
            if monitor := self._monitors.get(call.route):
                await monitor(responder)
            else:
                await self._handle(entry, scope, receive, responder)
        except RequestError as error:
            await responder.fail(error)
        except Exception:
            logs.log.exception("Unexpected error on %s.", entry.call.route.path)
            await responder.fail(UnexpectedError())
        finally:
            self._finish(entry, responder)
        return responder.error

    def _route(self, entry: LogEntry) -> Call:
        """Returns the routed call, and checks the API key.

        It updates the log entry at each step, so that a refusal is logged under the route that was reached.
        """
        core, call = self._core, entry.call
        try:
            entry.call = call = call.with_route(core.table.find(call.path))
            routes.check_method(call.route, call.method)
            if call.route.monitoring:
                return call
            entry.call = call = call.with_attributes().with_tenant_of_query()
            if call.route is routes.INVOCATIONS and transform.holds_records(call):
                entry.call = call = call.with_route(transform.RECORDS)
            elif call.route is routes.INVOCATIONS and call.method == "POST":
                target = call.attributes.route or core.settings.default_route or call.path
                entry.call = call = call.redirected(target, core.table)
                routes.check_method(call.route, call.method)
            entry.call = call = call.with_tenant_of_query()  # route= may have brought another query
            return call
        finally:  # a caller without the key learns nothing, not even the routes
            if call.needs_key:
                core.engine.keys.check(call.headers)

    async def _handle(self, entry: LogEntry, scope: Scope, receive: Receive, responder: Responder) -> None:
        entry.identify_call()
        core, call = self._core, entry.call
        if call.route not in _WITHOUT_TENANT and call.method != "OPTIONS":
            core.check_tenant(call)
        await core.check_ready()
        if call.attributes.output and call.route is not transform.RECORDS:
            core.s3_media.check_output(call.attributes.output, call.route, call.method)
            output_format.format_of_output(call.route, call.attributes.output)
        handlers = self._tenants_handlers if call.tenant else self._handlers
        handler = handlers.get((call.route, call.method), default.pass_on)
        budget = core.record_budget if call.is_record else core.budget
        with core.in_flight.begin() as work, ByteReservation(budget, call.tenant) as reservation:
            entry.work = work
            forward.set_deadline(core, work, is_stream=call.attributes.stream)
            responder.on_stream.append(work.lift_deadline)  # a stream that has begun may run on
            with core.cloudwatch.open_work if call.is_work else contextlib.nullcontext():
                await handler(core, Exchange(call, scope, receive, responder, work, reservation, entry))

    def _finish(self, entry: LogEntry, responder: Responder) -> None:
        if not responder.finished:
            responder.abandon(CallerLeftError())
        route = entry.call.route
        if not route.monitoring:
            self._measure(entry, responder)
            entry.write(responder.outcome, responder.sent_bytes, responder.error)
        if responder.is_whole and responder.sent_bytes > limits.SAGEMAKER_BYTES and not self._core.settings.batch:
            logs.log.warning(
                "A reply on %s has %s bytes, and InvokeEndpoint returns at most %s. Store it in S3 with the custom "
                "attribute output=, or use an asynchronous endpoint.",
                route.path,
                f"{responder.sent_bytes:,}",
                f"{limits.SAGEMAKER_BYTES:,}",
            )

    def _measure(self, entry: LogEntry, responder: Responder) -> None:
        call, status, cloudwatch = entry.call, responder.outcome, self._core.cloudwatch
        seconds = time.monotonic() - entry.started
        self._core.metrics.requests[call.route.path, status].observe(seconds)
        if call.is_work:
            cloudwatch.add_outcome(status, seconds)
        elif status >= 500 and (call.method == "POST" or responder.error):  # the engine repeats a job's failure
            cloudwatch.add_ending(has_failed=True)
        if call.route is routes.SPEECH and responder.started_at and not responder.is_whole:
            cloudwatch.add_time(FIRST_AUDIO, responder.started_at - entry.started)

    async def _ping(self, responder: Responder) -> None:
        await self._core.health.wait_for_first_probe(0.05)
        phase, reason = self._core.health.status()
        if reason is None:
            await responder.whole(200, msgspec.json.encode({"phase": phase}))
        else:
            await responder.whole(503, error_body(503, f"{phase}: {reason}", phase=phase))

    async def _metrics(self, responder: Responder) -> None:
        core = self._core
        engine = await self._engine_metrics()
        readings = {
            "ready": core.health.status()[0] == "ready",
            "queue_depth": core.backlog.total,
            "queue_bytes": core.budget.total,
            "admitted_requests": core.admission.policy.inside if core.admission else 0,
            "engine_restarts": core.health.restarts,
            "log_lines_dropped": logs.output.dropped,
        }
        await responder.whole(200, core.metrics.render(readings) + engine, prometheus.CONTENT_TYPE)

    async def _engine_metrics(self) -> bytes:
        with contextlib.suppress(BadGatewayError, TimeoutError):
            async with asyncio.timeout(_ENGINE_METRICS_SECONDS):
                response = await self._core.engine.get("/metrics")
            if response.status_code == 200 and response.headers.get("content-type", "").startswith("text/plain"):
                return response.content
        return b""
