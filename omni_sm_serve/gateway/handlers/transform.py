"""Serves Batch Transform: /execution-parameters, and bodies of JSON Lines, in which each record is its own request."""

import asyncio
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable
from typing import IO

from starlette.types import Message, Receive, Scope, Send

from omni_sm_serve.concurrency import offload, on_disk, on_results
from omni_sm_serve.errors import IncompleteReplyError, QueueFullError, RequestError
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange, playback
from omni_sm_serve.gateway.handlers.transform_records import Line, LineRecord, LineReply
from omni_sm_serve.gateway.request.body import check_encoding
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import jsoncodec, limits, text
from omni_sm_serve.protocol.routes import INVOCATIONS, Route

Dispatch = Callable[[Call, Scope, Receive, Send], Awaitable[str | None]]

RECORDS = Route(INVOCATIONS.path)

_TYPES = tuple(f"application/{x}{name}" for x in ("", "x-") for name in ("jsonlines", "jsonl", "ndjson"))
_ALL_PAYLOADS_MB = 100  # SageMaker's bound on concurrency times payload
_USUAL_PAYLOAD_MB = 6
_MOST_AT_ONCE = _ALL_PAYLOADS_MB // _USUAL_PAYLOAD_MB
RETRY_SECONDS = 1.0
_ENGINE_ATTEMPTS = 5


def holds_records(call: Call) -> bool:
    """Returns whether the call brings a body of JSON Lines to be split into records."""
    if call.attributes.route or call.method != "POST":
        return False
    return (call.header(b"content-type") or "").partition(";")[0].strip().lower() in _TYPES


async def execution_parameters(core: Core, exchange: Exchange) -> None:
    """Tells SageMaker how to send records: one in each call, as a body of thousands would exceed any time-out.

    If the job sets the concurrency or the payload size, that bounds the other.
    """
    await exchange.read_body(core.settings.max_body_bytes)
    settings = core.settings
    at_once = settings.transform_concurrency or min(
        _at_once(core), max(1, _ALL_PAYLOADS_MB // (settings.transform_payload_mb or 1))
    )
    payload = settings.transform_payload_mb or max(1, min(_ALL_PAYLOADS_MB // at_once, int(settings.max_body_mb)))
    await exchange.responder.json(
        {"MaxConcurrentTransforms": at_once, "BatchStrategy": "SINGLE_RECORD", "MaxPayloadInMB": payload}
    )


def _at_once(core: Core) -> int:
    """Returns how many concurrent records keep the engine busy."""
    return min(core.admission.policy.capacity, _MOST_AT_ONCE) if core.admission else _MOST_AT_ONCE


async def answer_records(dispatch: Dispatch, core: Core, exchange: Exchange) -> None:
    """Runs each line as a request through `dispatch`, and answers with one line for each, in order."""
    body = await exchange.read_body(core.settings.max_body_bytes)
    lines = await offload(len(body), _lines_in, exchange.call, body)
    exchange.work.lift_deadline()  # each record has its own
    exchange.work.running = True
    # The results of a long body would not fit in memory, and an asynchronous endpoint needs their length first.
    with tempfile.SpooledTemporaryFile(limits.SAGEMAKER_BYTES) as results:
        await exchange.unless_left(_run_in_order(dispatch, core, exchange, lines, results))
        await exchange.responder.file("application/jsonlines", results)


def _lines_in(call: Call, body: bytes) -> list[Line]:
    """Splits the body. Where the charset allows, each line is decoded apart, so that a bad one spoils no other."""
    check_encoding(body, b"")
    charset = text.charset_of(call.headers[b"content-type"])
    if text.encoding_of(body, charset).startswith("utf"):
        body, charset = jsoncodec.as_utf8(body, "The body", charset), None
    return [Line(data, charset) for data in body.splitlines() if data.strip()]


async def _run_in_order(
    dispatch: Dispatch, core: Core, exchange: Exchange, lines: list[Line], results: IO[bytes]
) -> None:
    running: deque[asyncio.Task[bytes]] = deque()
    async with asyncio.TaskGroup() as group:
        for line in lines:
            running.append(group.create_task(_result_of(dispatch, core, exchange, line, is_alone=len(lines) == 1)))
            if len(running) >= 2 * _at_once(core):  # so that the queue has records to group
                await on_disk(results.write, await running.popleft())
        while running:
            await on_disk(results.write, await running.popleft())


async def _result_of(dispatch: Dispatch, core: Core, exchange: Exchange, line: Line, *, is_alone: bool) -> bytes:
    record = LineRecord(exchange.call, is_alone=is_alone)
    try:
        await offload(len(line.data), record.read, line, core.settings.default_route, core.facts.profile)
        reply = await _reply_when_there_is_room(dispatch, record, exchange.scope)
    except RequestError as error:
        log.warning("A record was refused. %s", error)
        reply = LineReply.of(error)
    return await on_results(record.result, reply)


async def _reply_when_there_is_room(dispatch: Dispatch, record: LineRecord, scope: Scope) -> LineReply:
    """Retries a 429. The gateway's own queue always moves on, but the engine's refusal may be for good."""
    engine_refusals = 0
    while (reply := await _reply_to(dispatch, record, scope)).status == QueueFullError.status:
        engine_refusals += not reply.is_gateways_error
        if engine_refusals == _ENGINE_ATTEMPTS:
            break
        await asyncio.sleep(RETRY_SECONDS)
    return reply


async def _reply_to(dispatch: Dispatch, record: LineRecord, scope: Scope) -> LineReply:
    reply, pieces = LineReply(), playback(record.body, sum(map(len, record.body)))

    async def receive() -> Message:
        return next(pieces, None) or await asyncio.Future[Message]()

    reply.is_gateways_error = bool(await dispatch(record.call, scope, receive, reply.take))
    if not reply.is_complete:
        return LineReply.of(IncompleteReplyError())
    return reply
