"""Sends a request to the engine, through the queue if it must wait, and handles a caller who disconnects."""

import asyncio
import sys
from collections.abc import Awaitable

from starlette.types import Message, Receive, Scope, Send

from omni_sm_serve.concurrency import on_disk
from omni_sm_serve.errors import CallerLeftError, ConflictError
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange, playback
from omni_sm_serve.gateway.queue.admission import Admission
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.gateway.request import model_support
from omni_sm_serve.gateway.request.call import CheckedRequest, EngineRequest
from omni_sm_serve.gateway.responder import Responder
from omni_sm_serve.gateway.usage.streams import StreamMeter
from omni_sm_serve.gateway.usage.whole import tokens_in_headers
from omni_sm_serve.protocol import limits

# These headers describe the caller's body, and not the one that the engine gets.
_STALE_HEADERS = (b"content-length", b"transfer-encoding", b"expect", b"accept-encoding")
_JSON_REPLY_BYTES = 16 * 2**20


async def prepare(core: Core, exchange: Exchange) -> EngineRequest:
    """Reads and checks the caller's body, and returns the request for the engine."""
    if exchange.call.method != "POST":
        await accept_bodiless(core, exchange)
        return EngineRequest.bodiless(exchange.call)
    return await encode(core, exchange, await read_and_check(core, exchange))


async def encode(core: Core, exchange: Exchange, checked: CheckedRequest) -> EngineRequest:
    if checked.call.route.speaks and (voices := core.voices_of(checked.call)):
        await exchange.unless_left(voices.use_cached(checked.fields, checked.call.tenant, exchange.work.at_end))
    return await core.pipeline.encode(checked, exchange.reservation.size)


async def accept_bodiless(core: Core, exchange: Exchange) -> None:
    await exchange.read_body(core.settings.max_body_bytes)  # InvokeEndpoint always sends one
    model_support.check_route(exchange.call.route, core.facts.profile)


async def read_and_check(core: Core, exchange: Exchange) -> CheckedRequest:
    body = await exchange.read_body(core.settings.max_body_bytes)
    checked = await exchange.unless_left(core.pipeline.check(exchange.call, body, exchange.reservation, exchange.entry))
    if exchange.entry.ignored_fields:
        exchange.responder.ignored_fields = exchange.entry.ignored_fields
    exchange.responder.changes = checked.changes
    exchange.call = exchange.call.changed(output=checked.call.attributes.output)
    if checked.is_stream:
        set_deadline(core, exchange.work, is_stream=True)
    return checked


def set_deadline(core: Core, work: Work, *, is_stream: bool) -> None:
    """Bounds the wait for a reply to begin. Only the caller can say that a call is for a stream."""
    if seconds := core.settings.request_timeout:
        work.set_deadline(seconds, "OMNI_SM_REQUEST_TIMEOUT")
    elif core.settings.realtime and is_stream:
        work.set_deadline(limits.REALTIME_STREAM_SECONDS, "SageMaker's limit for a response stream")
    elif core.settings.realtime:
        origin = "SageMaker's limit; a response stream has 8 minutes with the custom attribute stream=true"
        work.set_deadline(limits.REALTIME_SECONDS, origin)


async def stream(core: Core, exchange: Exchange, request: EngineRequest) -> None:
    """Sends the request, and streams the engine's reply to the caller. Raises EngineError for a refusal."""
    await _forward(core, exchange, request)
    exchange.responder.take_held()


async def collect(core: Core, exchange: Exchange, request: EngineRequest, limit: int = _JSON_REPLY_BYTES) -> bytes:
    """Returns the engine's reply, for the handler to answer with. A refusal is raised as an EngineError."""
    exchange.responder.hold(limit)
    await _forward(core, exchange, request)
    body = exchange.responder.take_held()
    if body is None:
        raise CallerLeftError
    return body


async def collect_if_whole(core: Core, exchange: Exchange, request: EngineRequest, least: int) -> bytes | None:
    """Returns the reply if it declares at least `least` bytes. Otherwise streams it, and returns None."""
    exchange.responder.hold(sys.maxsize, whole_from=least)
    await _forward(core, exchange, request)
    return exchange.responder.take_held()


async def _forward(core: Core, exchange: Exchange, request: EngineRequest) -> None:
    call = request.call
    if request.selected:
        await exchange.unless_left(core.verifier.wait_for(request.selected.adapter, call))
    if core.admission and core.admission.holds(call.route) and call.method == "POST":
        await _send_in_turn(core, core.admission, exchange, request)
    else:
        await _send_until_left(core, exchange, request)


async def _send_in_turn(core: Core, admission: Admission, exchange: Exchange, request: EngineRequest) -> None:
    with admission.arrive(request.batch_key, request.call.tenant) as turn:
        # A diffusion engine has finished once it starts to answer, however slowly the caller reads.
        if core.facts.profile.kind == "diffusion":
            exchange.responder.on_stream.append(turn.leave)
        if turn.is_queued:
            try:
                await exchange.unless_left(turn.wait())
            finally:
                exchange.entry.queue_seconds = turn.waited
        if request.call.route.cancels or core.facts.profile.abilities.stops_renders:
            await _send_until_left(core, exchange, request)
        else:
            # The GPU stays busy whatever the caller does, so the slot stays taken until the engine answers.
            # Freeing it sooner would let each of a client's retries join the engine's queue.
            rendering = core.in_flight.detach(_send(core, exchange, request, _never))
            turn.hold_until(rendering)
            await exchange.unless_left(asyncio.shield(rendering))


def _send_until_left(core: Core, exchange: Exchange, request: EngineRequest) -> Awaitable[None]:
    if request.call.route.cancels:
        return _send(core, exchange, request, exchange.receive)
    return exchange.unless_left(_send(core, exchange, request, _never))


async def _never() -> Message:
    return await asyncio.Future[Message]()


async def _send(core: Core, exchange: Exchange, request: EngineRequest, receive: Receive) -> None:
    exchange.work.check()
    call, selected = request.call, request.selected
    size = sum(map(len, request.body))
    messages, request.body = playback(request.body, size), []  # so that the body is freed once it has been sent

    async def replay() -> Message:
        if piece := next(messages, None):
            if not piece.get("more_body"):
                exchange.reservation.release()
            return piece
        message = await receive()  # only the server knows when the caller leaves
        exchange.responder.abandon(CallerLeftError())
        return message

    if call.route.renders or selected:
        core.metrics.use_adapter(selected.adapter.id if selected else None)
    exchange.responder.sample_rate = request.sample_rate
    exchange.note_sent()
    scope = core.engine.scope_for(call, exchange.scope, _headers(request, size))
    send = _watching_files(core, request, exchange.responder)
    if call.route.renders or call.route.decodes:
        await _call_and_count(core, exchange, request, scope, replay, send)
    else:
        await core.engine.app(scope, replay, send)


async def _call_and_count(
    core: Core, exchange: Exchange, request: EngineRequest, scope: Scope, receive: Receive, send: Send
) -> None:
    """Calls the engine, and counts the request's share of its time, what was planned, and what a stream holds."""
    usage = exchange.entry.usage
    stop_clock = core.clock.start(usage, request.batch_key)

    async def counting(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = dict(message.get("headers", ()))
            if b"content-length" in headers:  # the engine has finished, however slowly the caller reads
                stop_clock()
            if message["status"] == 200:
                usage.add(request.planned | tokens_in_headers(headers))
        await send(message)

    try:
        meter = StreamMeter(counting, usage, request.sample_rate, hides_usage=request.hides_usage)
        await core.engine.app(scope, receive, counting if usage.is_for_time_alone else meter)
    finally:
        stop_clock()


def _headers(request: EngineRequest, size: int) -> dict[bytes, bytes]:
    headers = request.call.headers | request.headers
    for name in _STALE_HEADERS:
        headers.pop(name, None)
    if request.call.method == "POST":
        headers[b"content-length"] = b"%d" % size
    return headers


def _watching_files(core: Core, request: EngineRequest, responder: Responder) -> Send:
    """Returns a `send` that fails the request if the adapter's files have changed since they were validated.

    The plugin refuses changed files, so only its errors need the check. The engine's own loader would use them.
    """
    if request.selected is None or request.selected.by_name or not request.call.route.renders:
        return responder
    adapter = request.selected.adapter
    unguarded = core.facts.profile.lora_way == "engine"

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start" and (unguarded or message["status"] >= 400):
            try:
                await on_disk(adapter.check_unchanged)
            except ConflictError as error:
                await responder.fail(error)
        await responder(message)

    return send
